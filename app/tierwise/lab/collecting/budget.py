"""Executes an evaluation's calls from the cache, or upstream within the spend cap."""

import asyncio
from collections.abc import Mapping

from msgspec.structs import replace

from tierwise.auditing.budget import MAX_OUTPUT_TOKENS, apply_budget, compute_reservation
from tierwise.core.commands import Call, CallPurpose, Failure, FailureKind, Flow, Outcome
from tierwise.core.response import Usage
from tierwise.lab.collecting.cache import OutcomeCache
from tierwise.lab.replay import compute_call_digest
from tierwise.quotas.cost_bound import compute_usd_bound
from tierwise.upstream.client import Upstream
from tierwise.upstream.prices import ModelPricing

# The assumed length of a response with no token limit.
DEFAULT_COMPLETION_TOKENS = 400
SPEND_CAP_FAILURE = Failure(FailureKind.CANCELLED, "the spend cap is reached")


def estimate_call_cost(pricing: ModelPricing, call: Call) -> float:
    tokens = call.max_tokens or call.request.max_tokens or DEFAULT_COMPLETION_TOKENS
    return pricing.compute_cost(Usage(call.request.estimated_tokens, tokens))


class EvaluationBudget:
    """A hard cap: each call reserves an amount, and is limited to the tokens that it buys."""

    def __init__(
        self, upstreams: Mapping[str, Upstream], cache: OutcomeCache, cap_usd: float
    ) -> None:
        self.spent_usd = 0.0
        self.call_count = self.cache_hit_count = 0
        self._upstreams, self._cache, self._cap_usd = upstreams, cache, cap_usd
        self._reservations_usd: list[float] = []
        self._max_cost_by_model = dict[str, float]()
        self._reservation_released = asyncio.Event()

    async def execute_call(self, call: Call, repeat_index: int) -> Outcome | None:
        """Return None if the call would exceed the cap. `repeat_index` identifies the sample."""
        upstream = self._upstreams[call.model]
        key = f"{upstream.model.identity} {compute_call_digest(call)} {repeat_index}"
        if cached := self._cache.read_outcome(key):
            self.cache_hit_count += 1
            return replace(cached, cost_usd=upstream.pricing.compute_cost(cached.usage))
        # No client is waiting, so drafts get the last tier's retries and timeout.
        final_call = (
            call
            if call.purpose == CallPurpose.REFERENCE
            else replace(call, purpose=CallPurpose.ANSWER)
        )
        for is_retry in (False, True):
            outcome, is_final = await self._call_within_cap(upstream, final_call, is_retry)
            if is_final:
                break
        if outcome and outcome.response:
            self._cache.write_outcome(key, outcome)
        return outcome

    async def _call_within_cap(
        self, upstream: Upstream, call: Call, is_retry: bool
    ) -> tuple[Outcome | None, bool]:
        """Return the outcome, and whether a larger reservation cannot change it."""
        bound = compute_usd_bound(call.request, upstream.pricing)
        reservation_usd = await self._reserve_cost(call, *bound, is_retry)
        if reservation_usd is None:
            return None, True
        try:
            flow = apply_budget(_issue_call(call), reservation_usd, lambda _: bound)
            outcome, is_exceeded = await self._run_flow(upstream, flow)
        finally:
            self._reservations_usd.remove(reservation_usd)
            self._reservation_released.set()
        return (None, False) if is_exceeded else (outcome, True)

    async def _reserve_cost(
        self, call: Call, prompt_usd: float, token_usd: float, is_retry: bool
    ) -> float | None:
        """Wait until an amount is available for `call`. Return None if the cap has no room."""
        own_limit = min(filter(None, (call.request.max_tokens, call.max_tokens)), default=0)
        max_usd = prompt_usd + (own_limit or MAX_OUTPUT_TOKENS) * token_usd
        while True:
            unspent_usd = max(self._cap_usd - self.spent_usd, 0)
            typical_usd = self._max_cost_by_model.get(call.model)
            likely_usd = prompt_usd + max(
                compute_reservation(unspent_usd, typical_usd, False),
                DEFAULT_COMPLETION_TOKENS * token_usd,
            )
            # A call's own limit is never lowered: a thinking budget may depend on it.
            amount_usd = (
                max_usd
                if own_limit
                else min(max_usd, unspent_usd, unspent_usd if is_retry else likely_usd)
            )
            if amount_usd <= unspent_usd - sum(self._reservations_usd):
                self._reservations_usd.append(amount_usd)
                return amount_usd
            if not self._reservations_usd:
                return None
            self._reservation_released.clear()
            await self._reservation_released.wait()

    async def _run_flow[T](self, upstream: Upstream, flow: Flow[T]) -> T:
        outcome: Outcome | None = None
        while True:
            try:
                call = flow.send(outcome)
            except StopIteration as stop:
                result: T = stop.value
                return result
            assert isinstance(call, Call)
            outcome = await self._call_upstream(upstream, call)

    async def _call_upstream(self, upstream: Upstream, call: Call) -> Outcome:
        outcome = await upstream.execute_call(call)
        self.call_count += 1
        self.spent_usd += outcome.cost_usd
        if outcome.response:
            previous_usd = self._max_cost_by_model.get(call.model, 0)
            self._max_cost_by_model[call.model] = max(previous_usd, outcome.cost_usd)
        return outcome


def _issue_call(call: Call) -> Flow[Outcome]:
    outcome: Outcome = yield call
    return outcome
