"""Makes an audit's calls at a provider's flex service tier, which is cheaper and slower."""

import dataclasses
from typing import Protocol

from msgspec.structs import replace

from tierwise.core.commands import Call, FailureKind, Flow, Outcome, ParallelCalls, intercept_calls
from tierwise.core.request import Request, encode_raw
from tierwise.core.response import Usage

FLEX_TIER = "flex"
_FLEX_FIELD = {"service_tier": encode_raw(FLEX_TIER)}
_MIN_TIMEOUT_S = 0.5
# These failures occur before a request is sent, so they say nothing about the service tier.
_LOCAL_FAILURES = (FailureKind.UNSUPPORTED, FailureKind.CIRCUIT_OPEN)


class FlexModels(Protocol):
    def get_timeout_s(self, model: str) -> float | None:
        """Return the timeout of one flex call, or None if `model` has no flex tier now."""

    def record_failure(self, model: str) -> None: ...

    def compute_cost(self, model: str, usage: Usage) -> float: ...


def apply_flex[T](flow: Flow[T], models: FlexModels, max_wait_s: float) -> Flow[tuple[T, float]]:
    """Make the calls of `flow` at the flex tier, and repeat a failed one at the standard tier.

    Flex calls take at most `max_wait_s` in total. `flow` receives outcomes priced at the standard
    tier, as serving would be. Return its result, and the cost that was actually billed.
    """
    billed_usd = 0.0

    def make_calls(calls: tuple[Call, ...]) -> Flow[list[Outcome]]:
        nonlocal billed_usd, max_wait_s
        sent_calls = tuple(_build_flex_call(call, models, max_wait_s) for call in calls)
        outcomes: list[Outcome] = list((yield ParallelCalls(sent_calls)))
        billed_usd += sum(outcome.cost_usd for outcome in outcomes)
        flex_indexes = [index for index, call in enumerate(calls) if sent_calls[index] is not call]
        max_wait_s -= max((outcomes[index].latency_s for index in flex_indexes), default=0)
        failed_indexes = []
        for index in flex_indexes:
            model, outcome = calls[index].model, outcomes[index]
            if outcome.failure is None:
                outcomes[index] = _reprice_outcome(outcome, model, models)
                continue
            failed_indexes.append(index)
            if outcome.failure.kind not in _LOCAL_FAILURES:
                models.record_failure(model)
        if failed_indexes:
            retried = yield ParallelCalls(tuple(calls[index] for index in failed_indexes))
            for index, outcome in zip(failed_indexes, retried, strict=True):
                outcomes[index] = outcome
                billed_usd += outcome.cost_usd
        return outcomes

    result = yield from intercept_calls(flow, make_calls)
    return result, billed_usd


def _build_flex_call(call: Call, models: FlexModels, max_wait_s: float) -> Call:
    """Return `call` itself if it cannot use the flex tier, or its client already chose it."""
    timeout_s = min(models.get_timeout_s(call.model) or 0, max_wait_s)
    if timeout_s < _MIN_TIMEOUT_S or call.within_s is not None:
        return call
    if call.request.decode_field("service_tier") == FLEX_TIER:
        return call
    request = _set_flex_tier(call.request)
    return replace(call, request=request, within_s=timeout_s, is_best_effort=True)


def _set_flex_tier(request: Request) -> Request:
    """Unlike `Request.replace_fields`, this keeps the request's dialect."""
    view = request.view and replace(request.view, options=request.view.options | _FLEX_FIELD)
    return dataclasses.replace(request, fields=request.fields | _FLEX_FIELD, view=view)


def _reprice_outcome(outcome: Outcome, model: str, models: FlexModels) -> Outcome:
    if outcome.usage.service_tier != FLEX_TIER:
        return outcome
    usage = replace(outcome.usage, service_tier="")
    return replace(outcome, usage=usage, cost_usd=models.compute_cost(model, usage))
