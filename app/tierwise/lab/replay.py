"""Runs the proxy's routing code on a trace, with recorded responses for its calls."""

import msgspec
from msgspec import Struct

from tierwise.core.commands import Call, Execute, ExecutionResult, Flow, Outcome, T, run_flow
from tierwise.core.errors import UsageError
from tierwise.lab.tasks import compute_digest
from tierwise.lab.traces import RecordedResponse, Trace
from tierwise.routing.cascade import Gate, try_tier
from tierwise.signals.base import Signal


class ReplayCost(Struct):
    """Totals over calls; an amount is None if any call's is unknown."""

    usd: float | None = 0.0
    tokens: int = 0
    latency_s: float | None = 0.0
    calls: int = 0


class ReplayedDraft(Struct, frozen=True, gc=False):
    score: float | None  # None where no threshold would serve it
    response: RecordedResponse
    cost: ReplayCost


def compute_call_digest(call: Call) -> str:
    return compute_digest([call.model, call.request.fields, call.logprobs, call.max_tokens])


def is_repeat_call(call: Call, first: Call) -> bool:
    """Return whether `call` requests another sample of the response to `first`."""
    same_model = call.model == first.model
    return (
        same_model and call.request.chat_fields["messages"] == first.request.chat_fields["messages"]
    )


class TraceReplayer:
    """Replays the calls of one request. An unrecorded call raises `UsageError`."""

    __slots__ = ("_checks", "_first", "_runs", "_samples", "_trace", "cost")

    def __init__(self, trace: Trace) -> None:
        self.cost = ReplayCost()
        self._trace = trace
        self._first: Call | None = None
        self._samples: list[RecordedResponse] = []
        self._checks: list[tuple[str, RecordedResponse]] = []
        self._runs: tuple[tuple[str, ExecutionResult], ...] = ()

    def replay_flow(self, flow: Flow[T]) -> T:
        return run_flow(flow, self._replay_call, self._replay_execution)

    def _replay_execution(self, job: Execute) -> ExecutionResult:
        if result := dict(self._runs).get(compute_digest(job)):
            return result
        raise self._build_missing_error("a run of the draft's code")

    def _replay_call(self, call: Call) -> Outcome:
        recorded = self._find_response(call)
        response, cost = recorded.to_response(self._trace, call.model), self.cost
        cost.calls += 1
        cost.tokens += response.usage.prompt + response.usage.completion
        cost.usd = _add_optional(cost.usd, recorded.cost_usd)
        cost.latency_s = _add_optional(cost.latency_s, recorded.latency_s)
        return Outcome(
            response, None, response.usage, recorded.cost_usd or 0.0, recorded.latency_s or 0.0
        )

    def _find_response(self, call: Call) -> RecordedResponse:
        if self._first and is_repeat_call(call, self._first):
            if self._samples:
                return self._samples.pop(0)
        elif call.purpose == "check":
            expected_digest = compute_call_digest(call)
            for index, (digest, _) in enumerate(self._checks):
                if digest == expected_digest:
                    return self._checks.pop(index)[1]
            draft = self._trace.answers.get(call.model)
            if draft and draft.self_check_prob is not None:
                return _build_self_check_response(draft.self_check_prob, call)
        elif recorded := self._trace.answers.get(call.model):
            self._first, self._samples = call, list(recorded.samples)
            self._checks, self._runs = list(recorded.checks), recorded.runs
            return recorded
        raise self._build_missing_error(f"a call to {call.model}")

    def _build_missing_error(self, description: str) -> UsageError:
        return UsageError(
            f"trace {self._trace.id!r} lacks {description}, which this signal needs; "
            "set the signal in the route, and run `tierwise eval` again"
        )


def replay_draft(trace: Trace, model: str, signal: Signal) -> ReplayedDraft:
    """Replay one tier's attempt, regardless of its threshold."""
    replayer = TraceReplayer(trace)
    attempt = replayer.replay_flow(try_tier(Gate(model, signal, 0.0), trace.to_request()))
    recorded = trace.answers[model]
    if attempt.response:
        recorded = recorded.find_served_sample(attempt.response)
    score = attempt.score.value if attempt.score and attempt.reason == "accepted" else None
    return ReplayedDraft(score, recorded, replayer.cost)


def replay_ungated(trace: Trace, model: str) -> ReplayedDraft:
    """Replay a tier that has no gate."""
    recorded = trace.answers[model]
    usage = recorded.get_usage(trace)
    cost = ReplayCost(recorded.cost_usd, usage.prompt + usage.completion, recorded.latency_s, 1)
    return ReplayedDraft(None, recorded, cost)


def _build_self_check_response(probability: float, call: Call) -> RecordedResponse:
    """Render `probability` as a monitor response. The draft's cost and latency include it."""
    text = "Y" if call.logprobs else f'{{"reason": "", "probability": {min(probability, 1)}}}'
    zero_usage = {"prompt_tokens": 0, "completion_tokens": 0, "cost_usd": 0, "latency_s": 0}
    return msgspec.convert(
        {"text": text, "answer_prob": probability, **zero_usage}, RecordedResponse
    )


def _add_optional(total: float | None, amount: float | None) -> float | None:
    return None if total is None or amount is None else total + amount
