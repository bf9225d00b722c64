"""Runs the workloads' campaigns against real models, highest baseline cost first."""

import asyncio
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AsyncExitStack
from itertools import batched

from tierwise.auditing.audit import AuditOutput
from tierwise.config.schema import Config
from tierwise.core.commands import Failure
from tierwise.lab.collecting.budget import EvaluationBudget
from tierwise.lab.collecting.cache import OutcomeCache
from tierwise.lab.estimate.campaign import LogCampaign, StopCause
from tierwise.lab.estimate.executor import ExampleExecutor
from tierwise.lab.estimate.spool import CallSpool, LoggedCall
from tierwise.lab.tasks import compute_digest
from tierwise.routing.route import Route
from tierwise.runtime.executor import SandboxExecutor
from tierwise.runtime.tier_selector import TierSelector
from tierwise.upstream.client import create_upstreams
from tierwise.upstream.http import open_session
lazy from tierwise.sandbox import Sandbox

# Examples between decisions. It is fixed, so that the result does not depend on the concurrency.
BATCH_SIZE = 10
# A decider has no drafts until it is trained, so this exceeds its first training intervals.
_MAX_SAMPLES_WITHOUT_DRAFT = 1000


class CampaignRunner:
    def __init__(
        self, config: Config, route: Route, spool: CallSpool, cap_usd: float, concurrency: int
    ) -> None:
        self.failure_counts: Counter[str] = Counter()  # by model
        self.last_failures: dict[str, Failure] = {}
        self.is_aborted = False  # every example of a batch met an endpoint's error
        self._config, self._route, self._spool = config, route, spool
        self._cap_usd, self._concurrency = cap_usd, concurrency
        self._execute: SandboxExecutor | None = None
        self._fit_lock = asyncio.Lock()  # a fit's thread limit applies to the whole process

    async def run_campaigns(
        self, campaigns: Sequence[LogCampaign], cache: OutcomeCache, on_step: Callable[[], object]
    ) -> None:
        async with AsyncExitStack() as stack:
            models = {name: self._config.models[name] for name in self._route.get_model_names()}
            upstreams = create_upstreams(models, await stack.enter_async_context(open_session()))
            self.budget = EvaluationBudget(upstreams, cache, self._cap_usd)
            self._selector = TierSelector(self._route, upstreams)
            self._semaphore = asyncio.Semaphore(self._concurrency)
            if self._route.runs_code:
                sandbox = Sandbox()
                stack.push_async_callback(sandbox.close)
                self._execute = sandbox.execute_job
            pending = (campaign for campaign in campaigns if campaign.stop_cause is None)
            async with asyncio.TaskGroup() as group:
                for _ in range(math.ceil(self._concurrency / BATCH_SIZE)):
                    group.create_task(self._run_worker(pending, on_step))

    async def _run_worker(
        self, pending: Iterator[LogCampaign], on_step: Callable[[], object]
    ) -> None:
        # Workloads are still tried past the cap, since all of their calls may be cached.
        for campaign in pending:
            campaign.finish_campaign(await self._run_campaign(campaign, on_step))
            on_step()

    async def _run_campaign(
        self, campaign: LogCampaign, on_step: Callable[[], object]
    ) -> StopCause:
        copy_counts: Counter[str] = Counter()
        for indexes in batched(campaign.workload.sample_indexes, BATCH_SIZE, strict=False):
            if cause := await self._run_batch(campaign, indexes, copy_counts):
                return cause
            while campaign.is_fit_due():
                async with self._fit_lock:
                    await asyncio.to_thread(campaign.run_fit)
            on_step()
            if not campaign.is_learning:
                return StopCause.DECIDED
            has_drafts = campaign.state.campaign.race.example_count > 0
            if not has_drafts and campaign.sampled_count >= _MAX_SAMPLES_WITHOUT_DRAFT:
                return StopCause.NO_DRAFTS
        return StopCause.LOG_EXHAUSTED if has_drafts else StopCause.NO_DRAFTS

    async def _run_batch(
        self, campaign: LogCampaign, indexes: Sequence[int], copy_counts: Counter[str]
    ) -> StopCause | None:
        """A batch counts whole or not at all, since its cheapest examples are a biased sample."""
        if self.is_aborted:
            return StopCause.CALLS_FAILED
        calls, executors, tasks = list(map(self._spool.read_call, indexes)), [], []
        async with asyncio.TaskGroup() as group:
            for index, call in zip(indexes, calls, strict=True):
                digest = compute_digest(call.request.fields)
                executors.append(ExampleExecutor(self.budget, self._execute, copy_counts[digest]))
                copy_counts[digest] += 1
                tasks.append(
                    group.create_task(self._run_example(campaign, index, call, executors[-1]))
                )
        for executor in executors:
            self.failure_counts.update(model for model, _ in executor.failures)
            self.last_failures.update(executor.failures)
        if any(executor.is_over_budget for executor in executors):
            return StopCause.SPEND_CAP
        results = [task.result() for task in tasks]
        outage_count = sum(any(f.is_endpoint_error for _, f in e.failures) for e in executors)
        if outage_count >= max(sum(result is not None for result in results), BATCH_SIZE // 2):
            self.is_aborted = True
            return StopCause.CALLS_FAILED
        campaign.add_results(list(zip(calls, results, strict=True)))
        return None

    async def _run_example(
        self, campaign: LogCampaign, index: int, call: LoggedCall, executor: ExampleExecutor
    ) -> AuditOutput | None:
        call = call._replace(request=self._selector.resolve_issuer(call.request))
        # A replay of such a request could run a hosted tool, or send credentials to a provider.
        if not self._selector.is_auditable(call.request):
            return None
        async with self._semaphore:
            return await executor.run_flow(campaign.build_audit(index, call))
