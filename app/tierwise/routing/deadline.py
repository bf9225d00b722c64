"""Limits the time that a request spends on drafts and checks."""

from collections.abc import Callable

from msgspec.structs import replace

from tierwise.core.commands import (
    NOT_RUN,
    Call,
    CallPurpose,
    Command,
    Execute,
    Failure,
    FailureKind,
    Flow,
    Outcome,
    ParallelCalls,
)
from tierwise.core.decision import Attempt, AttemptReason, Decision

DEADLINE_EXCEEDED = Failure(FailureKind.OVERDUE, "the route's max_hold_s ran out", 504)


def apply_deadline(
    flow: Flow[Decision], max_hold_s: float, clock: Callable[[], float]
) -> Flow[Decision]:
    """Give the drafts and checks of `flow` one deadline, after which the request escalates."""
    deadline = clock() + max_hold_s
    result: object = None
    while True:
        try:
            command = flow.send(result)
        except StopIteration as stop:
            return _set_deadline_reasons(stop.value)
        remaining_s = deadline - clock()
        if isinstance(command, Call) and command.purpose == CallPurpose.ANSWER:
            result = yield command
        elif remaining_s > 0:
            result = yield _apply_timeout(command, remaining_s)
        elif isinstance(command, ParallelCalls):
            result = [Outcome(failure=DEADLINE_EXCEEDED)] * len(command.calls)
        else:
            result = NOT_RUN if isinstance(command, Execute) else Outcome(failure=DEADLINE_EXCEEDED)


def _apply_timeout(command: Command, remaining_s: float) -> Command:
    if isinstance(command, ParallelCalls):
        return ParallelCalls(tuple(replace(call, within_s=remaining_s) for call in command.calls))
    # `Execute` keeps its own timeout: a shorter one would be scored as a test failure.
    return command if isinstance(command, Execute) else replace(command, within_s=remaining_s)


def _set_deadline_reasons(decision: Decision) -> Decision:
    *drafts, served = decision.attempts
    drafts = [
        replace(a, reason=AttemptReason.MAX_HOLD) if _has_missed_deadline(a) else a for a in drafts
    ]
    latest = next((draft for draft in reversed(drafts) if draft.outcome), None)
    if latest and _has_missed_deadline(latest) and served.reason == AttemptReason.DRAFT_FAILED:
        served = replace(served, reason=AttemptReason.MAX_HOLD)
    return replace(decision, attempts=(*drafts, served))


def _has_missed_deadline(attempt: Attempt) -> bool:
    return bool(attempt.outcome and attempt.outcome.failure == DEADLINE_EXCEEDED)
