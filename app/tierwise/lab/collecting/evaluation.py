"""Runs tasks concurrently, and writes their traces even if the run is interrupted."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from tierwise.config.schema import Config
from tierwise.core.commands import Call
from tierwise.core.errors import TierwiseError, UsageError
from tierwise.core.files.atomic_files import open_atomic_writer
from tierwise.lab.collecting.budget import EvaluationBudget, estimate_call_cost
from tierwise.lab.collecting.cache import OutcomeCache
from tierwise.lab.collecting.collector import CallFailedError, SpendCapError, TraceCollector
from tierwise.lab.collecting.task_spool import TaskSpool
from tierwise.lab.tasks import EvaluationTask
from tierwise.routing.route import Route
from tierwise.runtime.executor import SandboxExecutor
from tierwise.upstream.client import create_upstreams
from tierwise.upstream.http import open_session
from tierwise.upstream.prices import ModelPricing
lazy from tierwise.sandbox import Sandbox

MAX_CONSECUTIVE_FAILURES = 20


@dataclass
class EvaluationRun:
    config: Config
    route: Route
    tasks: TaskSpool
    output_path: Path
    cap_usd: float = 5.0
    concurrency: int = 8
    samples: int = 1

    budget: EvaluationBudget = field(init=False)
    failures: list[str] = field(init=False, default_factory=list)
    _encoded_traces: dict[int, bytes] = field(init=False, default_factory=dict)
    _consecutive_failures: int = field(init=False, default=0)
    _is_budget_exhausted: bool = field(init=False, default=False)

    def __post_init__(self) -> None:
        # A local tier makes no call to record.
        self.route = self.route.remove_local_tiers()

    @property
    def cache_file(self) -> Path:
        return self.output_path.with_name(f"{self.output_path.name}.cache")

    @property
    def completed_count(self) -> int:
        return len(self._encoded_traces)

    def estimate_cost_usd(self) -> float:
        """Estimate the cost of the tiers' responses with an empty cache."""
        pricing_by_model = {
            tier.model: ModelPricing(tier.model, self.config.models[tier.model])
            for tier in self.route.tiers
        }
        return sum(
            estimate_call_cost(pricing, Call(model, request))
            * (1 if model == self.route.last_model else self.samples)
            for request in map(EvaluationTask.to_request, self.tasks)
            for model, pricing in pricing_by_model.items()
        )

    def run_tasks(self, on_task: Callable[[], object] = lambda: None) -> None:
        if self.output_path.exists() and not self.cache_file.exists():
            raise UsageError(
                f"{self.output_path} exists, and is no earlier run's; name another with -o"
            )
        with closing(OutcomeCache(self.cache_file)) as cache:
            try:
                asyncio.run(self._collect_traces(cache, on_task))
            finally:
                self._write_traces()
        if self._is_budget_exhausted:
            raise SpendCapError(
                f"the spend cap of ${self.cap_usd:g} is reached; "
                "run it again, or with a higher --max-usd, to go on from here"
            )
        if self.failures:
            is_aborted = self._consecutive_failures >= MAX_CONSECUTIVE_FAILURES
            abort_detail = f", {MAX_CONSECUTIVE_FAILURES} of them in a row" if is_aborted else ""
            raise TierwiseError(
                f"{len(self.failures):,} tasks failed{abort_detail}; run it again to retry"
            )

    async def _collect_traces(self, cache: OutcomeCache, on_task: Callable[[], object]) -> None:
        async with AsyncExitStack() as stack:
            models = {name: self.config.models[name] for name in self.route.get_model_names()}
            upstreams = create_upstreams(models, await stack.enter_async_context(open_session()))
            self.budget = EvaluationBudget(upstreams, cache, self.cap_usd)
            execute = None
            if self.route.runs_code:
                sandbox = Sandbox()
                stack.push_async_callback(sandbox.close)
                execute = sandbox.execute_job
            pending = enumerate(self.tasks)
            async with asyncio.TaskGroup() as group:
                for _ in range(self.concurrency):
                    group.create_task(self._run_worker(pending, execute, on_task))

    async def _run_worker(
        self,
        pending: Iterator[tuple[int, EvaluationTask]],
        execute: SandboxExecutor | None,
        on_task: Callable[[], object],
    ) -> None:
        # Tasks are still tried past the cap, since all of their calls may be cached.
        for index, task in pending:
            try:
                trace = await TraceCollector(
                    self.route, task, self.budget, execute, self.samples
                ).collect_trace()
                self._encoded_traces[index], self._consecutive_failures = (
                    msgspec.json.encode(trace) + b"\n",
                    0,
                )
            except SpendCapError:
                self._is_budget_exhausted = True
            except CallFailedError as failure:
                self.failures.append(f"task {task.id}: {failure}")
                self._consecutive_failures += 1
            on_task()
            if self._consecutive_failures >= MAX_CONSECUTIVE_FAILURES:
                return
            await asyncio.sleep(0)  # cached tasks never yield, which would block Ctrl-C

    def _write_traces(self) -> None:
        if self._encoded_traces:
            with open_atomic_writer(self.output_path) as write:
                for index in sorted(self._encoded_traces):
                    write(self._encoded_traces[index])
