"""Serves a client from a fallback model when every deployment of the last tier has failed."""

from collections.abc import Sequence

from msgspec.structs import replace

from tierwise.core.commands import Call, CallPurpose, FailureKind, Flow, Outcome
from tierwise.core.decision import Attempt, Decision

FALLBACK_REASON = "fallback"


def is_fallback_attempt(attempt: Attempt) -> bool:
    return attempt.reason == FALLBACK_REASON


def apply_fallbacks(flow: Flow[Decision], fallbacks: Sequence[str]) -> Flow[Decision]:
    """Append an attempt by the first of `fallbacks` that succeeds, if the last tier fails.

    Only live requests run through this, so drafts, audits and the lab never fall back.
    """
    result: object = None
    last_call: Call | None = None
    while True:
        try:
            command = flow.send(result)
        except StopIteration as stop:
            decision: Decision = stop.value
            break
        if (
            isinstance(command, Call)
            and command.purpose == CallPurpose.ANSWER
            and _can_fall_back(command)
        ):
            last_call, command = command, replace(command, has_fallback=True)
        result = yield command

    *drafts, served = decision.attempts
    failure = served.outcome.failure if served.outcome else None
    if not (last_call and failure and failure.is_endpoint_error):
        return decision
    for index, model in enumerate(fallbacks, 1):
        has_fallback = index < len(fallbacks)
        outcome: Outcome = yield replace(
            last_call, model=model, is_fallback=True, has_fallback=has_fallback
        )
        if outcome.failure is None:
            return Decision((*decision.attempts, Attempt(model, FALLBACK_REASON, outcome)), False)
    if failure.kind != FailureKind.CIRCUIT_OPEN:
        return decision
    outcome = yield last_call  # no alternative is left, so this call bypasses the breakers
    return Decision((*drafts, replace(served, outcome=outcome)), False)


def _can_fall_back(call: Call) -> bool:
    """A hosted tool may have run already, and stored state is unavailable to another model."""
    constraints = call.request.constraints
    return constraints.effect is None and constraints.stored_at is None
