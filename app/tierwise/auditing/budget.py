"""Keeps one audit within the money reserved for it, so that `audit.daily_usd` is a hard cap."""

from collections.abc import Callable

from msgspec.structs import replace

from tierwise.core.commands import Call, Failure, FailureKind, Flow, Outcome, intercept_calls

# The most that the call's prompt can cost, and the cost of one output token, in USD.
type CostBoundFunction = Callable[[Call], tuple[float, float]]

OVER_BUDGET = Failure(FailureKind.UNSUPPORTED, "audit.daily_usd has no room for this call", 429)
_MIN_OUTPUT_TOKENS = 16
MAX_OUTPUT_TOKENS = 128_000  # the highest output limit of current models
_COMMON_OUTPUT_LIMITS = (64_000, 32_000, 16_384, 8192, 4096)
_TYPICAL_COST_FACTOR = 8
_RESERVED_SHARE = 1 / 32


def has_budget(daily_usd: float | None, spent_usd: float, typical_usd: float = 0.0) -> bool:
    """Return whether another audit may start."""
    return daily_usd is None or (spent_usd < daily_usd and spent_usd + typical_usd <= daily_usd)


def compute_reservation(unspent_usd: float, typical_usd: float | None, is_retry: bool) -> float:
    """Return how much to reserve for one audit. `typical_usd` is None before the day's first."""
    share = 1 / 2 if is_retry or typical_usd is None else _RESERVED_SHARE
    return min(unspent_usd, max(share * unspent_usd, _TYPICAL_COST_FACTOR * (typical_usd or 0)))


def apply_budget[T](
    flow: Flow[T], budget_usd: float, get_bound: CostBoundFunction
) -> Flow[tuple[T, bool]]:
    """Make the calls of `flow` one at a time, each limited to the tokens that the rest buys.

    Return its result, and whether any call needed more.
    """
    is_exceeded = False

    def make_calls(calls: tuple[Call, ...]) -> Flow[list[Outcome]]:
        nonlocal budget_usd, is_exceeded
        outcomes = []
        for call in calls:
            outcomes.append((yield from _call_within_budget(call, budget_usd, *get_bound(call))))
            budget_usd -= outcomes[-1].cost_usd
            is_exceeded |= outcomes[-1].failure is OVER_BUDGET
        return outcomes

    result = yield from intercept_calls(flow, make_calls)
    return result, is_exceeded


def _call_within_budget(
    call: Call, budget_usd: float, prompt_usd: float, token_usd: float
) -> Flow[Outcome]:
    own_limit = min(filter(None, (call.request.max_tokens, call.max_tokens, MAX_OUTPUT_TOKENS)))
    is_affordable = prompt_usd + own_limit * token_usd <= max(budget_usd, 0)
    limit = int((budget_usd - prompt_usd) / token_usd) if token_usd else 0
    if not is_affordable and limit < _MIN_OUTPUT_TOKENS:
        return Outcome(failure=OVER_BUDGET)
    outcome: Outcome = yield call if is_affordable else replace(call, max_tokens=limit)
    if is_affordable:
        return outcome
    # A model refuses a limit above its own, and a refused call is not billed.
    for lower_limit in _COMMON_OUTPUT_LIMITS:
        if lower_limit < limit and outcome.failure and outcome.failure.status == 400:
            outcome = yield replace(call, max_tokens=lower_limit)
    if outcome.response and outcome.response.finish == "length":
        outcome = replace(outcome, response=None, failure=OVER_BUDGET)
    return outcome
