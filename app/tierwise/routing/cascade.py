"""The cascade: try each cheap tier in turn, and serve the first draft that its gate accepts."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from tierwise.core.commands import Call, CallPurpose, Flow, Outcome
from tierwise.core.decision import Attempt, AttemptReason, Decision, Score
from tierwise.core.request import Request
from tierwise.core.response import ModelResponse
from tierwise.features.validity import get_invalid_reason
from tierwise.routing.preflight import Preflight
from tierwise.routing.prompting import PromptTemplate, build_tier_request
from tierwise.routing.selector import Selector
from tierwise.signals.base import Signal
from tierwise.tiers.base import Draft, GateSettings, Tier
from tierwise.tiers.local import LocalTier
from tierwise.tiers.model import ModelTier

# Escalation reasons that concern a draft or a prompt, not the upstream's health.
REJECTION_REASONS = frozenset(
    (
        AttemptReason.LOW_SCORE,
        AttemptReason.NO_SCORE,
        AttemptReason.CHECK_FAILED,
        AttemptReason.PREFLIGHT,
        AttemptReason.REFUSED,
        AttemptReason.TRUNCATED,
        AttemptReason.EMPTY,
        AttemptReason.MALFORMED,
    )
)


class Gate(Struct, frozen=True):
    model: str
    signal: GateSettings
    threshold: float | None  # None generates and scores a training example, and accepts nothing
    preflight: Preflight | None = None
    template: PromptTemplate | None = None
    contextual: bool = False  # its prompt includes the previous tier's rejected draft

    @property
    def is_local(self) -> bool:
        return self.signal.is_local

    def build_tier(self) -> ModelTier | LocalTier:
        if self.signal.is_local is True:
            return LocalTier(self.model, self.signal)
        return ModelTier(self.model, self.signal)


class Policy(Struct, frozen=True):
    gates: tuple[Gate, ...]
    last: str
    reason: str = AttemptReason.DIRECT  # why the last tier serves when there is no gate
    template: PromptTemplate | None = None  # `template` and `contextual` apply to the last tier
    contextual: bool = False

    @property
    def uses_prompt_text(self) -> bool:
        return any(gate.preflight or not gate.signal.requires_logprobs() for gate in self.gates)


def run_cascade(
    policy: Policy, request: Request, selectors: Sequence[Selector] = ()
) -> Flow[Decision]:
    """Return the attempts in chronological order, including the tiers that `selectors` skip."""
    attempts: list[Attempt] = []
    previous = None  # the latest attempt that `selectors` did not skip
    for gate in policy.gates:
        tier = gate.build_tier()
        if skip_reason := _get_skip_reason(selectors, tier, request):
            attempts.append(Attempt(gate.model, skip_reason, threshold=gate.threshold))
            continue
        previous = yield from _run_gate(gate, tier, request, previous)
        attempts.append(previous)
        if previous.reason == AttemptReason.ACCEPTED:
            return Decision(tuple(attempts), cheap=True)
    rejected = previous if policy.contextual else None
    tier_request, added_tokens = build_tier_request(request, policy.template, rejected)
    outcome: Outcome = yield Call(policy.last, tier_request, CallPurpose.ANSWER)
    reason = (previous or attempts[-1]).reason if attempts else policy.reason
    served = Attempt(policy.last, reason, outcome, added_tokens=added_tokens)
    return Decision((*attempts, served), cheap=False)


def try_tier(gate: Gate, request: Request, previous: Attempt | None = None) -> Flow[Attempt]:
    return _run_gate(gate, gate.build_tier(), request, previous)


def _get_skip_reason(selectors: Sequence[Selector], tier: Tier, request: Request) -> str | None:
    for selector in selectors:
        if reason := selector.get_skip_reason(tier, request):
            return reason
    return None


def _run_gate(gate: Gate, tier: Tier, request: Request, previous: Attempt | None) -> Flow[Attempt]:
    # A preflight is certified with its gate, so audits and replays apply it too.
    if gate.preflight and (reason := gate.preflight.get_skip_reason(tier, request)):
        return Attempt(gate.model, reason, threshold=gate.threshold)
    rejected = previous if gate.contextual else None
    tier_request, added_tokens = build_tier_request(request, gate.template, rejected)
    draft = yield from tier.generate_draft(Call(gate.model, tier_request), gate.threshold)
    attempt = yield from _evaluate_draft(gate, draft, request)
    return replace(attempt, added_tokens=added_tokens) if added_tokens else attempt


def _evaluate_draft(gate: Gate, draft: Draft, request: Request) -> Flow[Attempt]:
    call, outcome, response = draft.call, draft.outcome, draft.outcome.response
    if draft.abstention:
        return Attempt(
            gate.model, AttemptReason.ABSTAINED, outcome, draft.abstention, gate.threshold
        )
    if response is None:
        return Attempt(gate.model, AttemptReason.DRAFT_FAILED, outcome, threshold=gate.threshold)
    choices = (response, *response.others)
    if len(choices) < request.choices:
        return Attempt(gate.model, AttemptReason.TOO_FEW_CHOICES, outcome, threshold=gate.threshold)
    # The first chunk of an ungated stream is too short to validate, unless it is a refusal.
    is_first_chunk = response.partial and call.first_tokens == 0 and not response.refusal
    for choice in () if is_first_chunk else choices:
        if reason := get_invalid_reason(choice, call):
            return Attempt(gate.model, reason, outcome, threshold=gate.threshold)
    if gate.signal.is_local is True:
        assert draft.score
        reason = get_attempt_reason(draft.score, gate.threshold)
        return Attempt(gate.model, reason, outcome, draft.score, gate.threshold)
    score, chosen = yield from gate.signal.assess_draft(call, request, response)
    if response.others:
        score, chosen = yield from _assess_others(
            gate.signal, call, request, score, chosen, response
        )
    if chosen is not response:
        outcome = replace(outcome, response=chosen)
    return Attempt(
        gate.model, get_attempt_reason(score, gate.threshold), outcome, score, gate.threshold
    )


def _assess_others(
    signal: Signal,
    call: Call,
    request: Request,
    score: Score,
    first: ModelResponse,
    response: ModelResponse,
) -> Flow[tuple[Score, ModelResponse]]:
    """The client receives every choice, so the lowest score applies."""
    others: list[ModelResponse] = []
    for choice in response.others:
        other_score, other = yield from signal.assess_draft(call, request, choice)
        score = min(score, other_score, key=lambda s: (s.value is not None, not s.veto, s.value))
        others.append(other)
    if first is response and tuple(others) == response.others:
        return score, response
    return score, replace(first, others=tuple(others), body=None)


def get_attempt_reason(score: Score, threshold: float | None) -> AttemptReason:
    if score.value is None:
        return AttemptReason.NO_SCORE
    if score.veto:
        return AttemptReason.CHECK_FAILED
    return (
        AttemptReason.ACCEPTED
        if threshold is not None and score.meets_threshold(threshold)
        else AttemptReason.LOW_SCORE
    )
