"""Sends one task to every tier through `try_tier`, and grades the responses."""

from collections import Counter
from random import Random

from msgspec.structs import asdict, replace

from tierwise.auditing.panel import ReferenceSet
from tierwise.comparison.compare import compare_responses
from tierwise.core.audit_records import ComparisonResult, Verdict
from tierwise.core.commands import (
    NOT_RUN,
    Call,
    Execute,
    ExecutionResult,
    Flow,
    Outcome,
)
from tierwise.core.errors import TierwiseError
from tierwise.core.response import ModelResponse
from tierwise.lab.collecting.budget import SPEND_CAP_FAILURE, EvaluationBudget
from tierwise.lab.grading import get_reference_name
from tierwise.lab.replay import compute_call_digest, is_repeat_call
from tierwise.lab.tasks import EvaluationTask, compute_digest
from tierwise.lab.traces import RecordedResponse, Trace
from tierwise.routing.cascade import Gate, try_tier
from tierwise.routing.route import Route, TierSettings
from tierwise.runtime.executor import CommandExecutor, SandboxExecutor
from tierwise.signals.logprob import Logprob


class SpendCapError(TierwiseError):
    exit_status = 4


class CallFailedError(TierwiseError):
    pass


class TraceCollector(CommandExecutor):
    """Collects one trace, with `samples` responses from each cheap tier."""

    def __init__(
        self,
        route: Route,
        task: EvaluationTask,
        budget: EvaluationBudget,
        execute: SandboxExecutor | None,
        samples: int,
    ) -> None:
        super().__init__({}, execute=self._run_code)
        self._route, self._task, self._request = route, task, task.to_request()
        self._budget, self._sandbox, self._sample_count = budget, execute, samples
        self._repeat_counts: Counter[str] = Counter()
        # In call order, which a replay reproduces.
        self._calls: list[Call] = []
        self._outcomes: dict[int, Outcome] = {}
        self._runs: list[tuple[str, ExecutionResult]] = []

    async def collect_trace(self) -> Trace:
        route, last_tier = self._route, self._route.tiers[-1]
        last_result = await self._query_tier(last_tier, 1)
        known_outcomes = {} if last_tier.template else {last_tier.model: self._outcomes[0]}
        # Seeded by the task, so that a resumed run finds its judge calls in the cache.
        random = Random(compute_digest(self._task))
        reference_set = ReferenceSet(route, self._request, known_outcomes, random)
        responses = {}
        for tier in route.cheap_tiers:
            responses[tier.model] = await self._grade_with_samples(
                *await self._query_tier(tier, self._sample_count), reference_set
            )
        responses[last_tier.model] = await self._grade_with_samples(*last_result, None)
        return Trace(**asdict(self._task), answers=responses, reference=get_reference_name(route))

    async def _query_tier(
        self, tier: TierSettings, samples: int
    ) -> tuple[RecordedResponse, ModelResponse]:
        """Return the tier's recorded response, and the response that it would serve."""
        start, self._runs = len(self._calls), []
        gate = Gate(tier.model, tier.signal or Logprob(), None, template=tier.template)
        attempt = await self.run_flow(try_tier(gate, self._request))
        first = self._calls[start]
        for _ in range(samples - sum(is_repeat_call(call, first) for call in self._calls[start:])):
            await self._execute_call(first)
        self._raise_on_failure()
        recorded_calls = [
            (call, RecordedResponse.from_outcome(self._outcomes[index]))
            for index, call in enumerate(self._calls)
            if index >= start
        ]
        recorded = replace(
            recorded_calls[0][1],
            samples=tuple(
                other for call, other in recorded_calls[1:] if is_repeat_call(call, first)
            ),
            checks=tuple(
                (compute_call_digest(call), other)
                for call, other in recorded_calls
                if not is_repeat_call(call, first)
            ),
            runs=tuple(self._runs),
        )
        assert attempt.response
        return recorded, attempt.response

    async def _grade_with_samples(
        self, recorded: RecordedResponse, served: ModelResponse, reference_set: ReferenceSet | None
    ) -> RecordedResponse:
        if recorded.samples:
            served = recorded.to_response(self._task)
        graded = await self.run_flow(self._grade_response(recorded, served, reference_set))
        samples = [
            await self._grade_with_samples(sample, sample.to_response(self._task), reference_set)
            for sample in recorded.samples
        ]
        self._raise_on_failure()
        return replace(graded, samples=tuple(samples))

    def _grade_response(
        self,
        recorded: RecordedResponse,
        response: ModelResponse,
        reference_set: ReferenceSet | None,
    ) -> Flow[RecordedResponse]:
        if self._task.gold is not None:
            rules, judge, gold = self._route.audit.compare, self._route.judge_model, self._task.gold
            comparison = yield from compare_responses(
                rules, self._request, response, ModelResponse(gold), judge
            )
            recorded = replace(recorded, correct=_to_agreement_flag(comparison))
        if reference_set:
            comparison = yield from reference_set.judge_response(response)
            recorded = replace(
                recorded,
                agrees=_to_agreement_flag(comparison),
                better=comparison.verdict == Verdict.BETTER,
            )
        return recorded

    async def _execute_call(self, call: Call) -> Outcome:
        index, key = len(self._calls), compute_call_digest(call)
        self._calls.append(call)
        self._repeat_counts[key] += 1
        outcome = await self._budget.execute_call(call, self._repeat_counts[key])
        self._outcomes[index] = outcome or Outcome(failure=SPEND_CAP_FAILURE)
        return self._outcomes[index]

    async def _run_code(self, job: Execute) -> ExecutionResult:
        result = await self._sandbox(job) if self._sandbox else NOT_RUN
        self._runs.append((compute_digest(job), result))
        return result

    def _raise_on_failure(self) -> None:
        """Raise if a call failed: an outage is no evidence of quality, so it yields no trace."""
        for index, outcome in self._outcomes.items():
            if outcome.failure is SPEND_CAP_FAILURE:
                raise SpendCapError
            if outcome.failure:
                raise CallFailedError(
                    f"{self._calls[index].model} failed: {outcome.failure.message}"
                )


def _to_agreement_flag(comparison: ComparisonResult) -> bool | None:
    return None if comparison.verdict == "missing" else comparison.verdict == "agree"
