"""One request's share of its key's quotas: reserved before any call, committed after the last."""

from msgspec.structs import replace

from tierwise.core.commands import Call, CallPurpose, Failure, FailureKind
from tierwise.proxy.context import RequestContext
from tierwise.quotas.cost_bound import build_cost_bound
from tierwise.quotas.key_quota import KeyQuota
from tierwise.quotas.meter_pool import QuotaManager
from tierwise.runtime.runtime_config import RuntimeConfig
from tierwise.upstream.usage import read_scalar

# A nearly exhausted budget lowers the default `max_tokens`, but not below this.
MIN_RESPONSE_TOKENS = 256

_OVER_BUDGET = Failure(FailureKind.UNSUPPORTED, "the key's budget has no room for this call", 429)


class RequestQuota(KeyQuota):
    def __init__(
        self, quota_manager: QuotaManager, runtime_config: RuntimeConfig, context: RequestContext
    ) -> None:
        super().__init__(quota_manager, context.client)
        self.max_tokens: int | None = None  # imposed on a request that sets none
        self._upstreams = runtime_config.upstreams
        self._context = context
        self._authorized_cost = 0  # maximum cost of the calls authorized so far
        self._last_tier_reserve = 0  # unavailable to drafts and checks

    async def reserve_quota(self) -> None:
        """Reserve tokens, and the cost of a maximum-length response from every tier."""
        client, request = self._client, self._context.request
        if client.tokens_per_minute:
            tokens = request.estimated_tokens + (request.max_tokens or 0) * request.choices
            await self.reserve_tokens(tokens)
        if client.budget_usd is not None:
            await self._reserve_budget()

    async def _reserve_budget(self) -> None:
        request, policy = self._context.request, self._context.policy
        bound = build_cost_bound(request)
        draft_models = [gate.model for gate in policy.gates if not gate.is_local]
        costs = [
            bound.compute_costs(self._upstreams[model].pricing)
            for model in (*draft_models, policy.last)
        ]
        fixed_cost = sum(input_cost for input_cost, _ in costs)
        cost_per_token = sum(token_cost for _, token_cost in costs) * request.choices
        max_tokens = request.max_tokens or self._client.max_tokens
        min_tokens = request.max_tokens or min(max_tokens, MIN_RESPONSE_TOKENS)
        min_cost, max_cost = (
            fixed_cost + min_tokens * cost_per_token,
            fixed_cost + max_tokens * cost_per_token,
        )
        reserved_cost = await self.reserve_cost(min_cost, max_cost)
        if cost_per_token and not request.max_tokens:
            max_tokens = self.max_tokens = (reserved_cost - fixed_cost) // cost_per_token
        self._last_tier_reserve = costs[-1][0] + costs[-1][1] * max_tokens * request.choices

    async def authorize_call(self, call: Call) -> Call | Failure:
        """Limit `call` to the reservation, extending it if necessary, or return a failure."""
        reservation, request = self._reservations["money"], call.request
        input_cost, token_cost = build_cost_bound(request).compute_costs(
            self._upstreams[call.model].pricing
        )
        token_limits = [limit for limit in (request.max_tokens, call.max_tokens) if limit]
        max_tokens = min(token_limits, default=self.max_tokens or self._client.max_tokens)
        cost = input_cost + token_cost * max_tokens * request.choices
        withheld = 0 if call.purpose == CallPurpose.ANSWER else self._last_tier_reserve
        # Each parallel call reserves only its own shortfall.
        shortfall = min(cost, self._authorized_cost + cost + withheld - reservation.amount)
        self._authorized_cost += cost
        if shortfall > 0 and not await self._quota_manager.reserve_amount(
            reservation, shortfall, shortfall
        ):
            self._authorized_cost -= cost
            return _OVER_BUDGET
        return call if token_limits or not token_cost else replace(call, max_tokens=max_tokens)

    def commit_usage(self) -> None:
        """Commit the cost of every call, and the tokens of the served response."""
        call_records = self._context.executor.call_records
        usages = [c.usage for c in call_records if c.purpose != CallPurpose.CHECK]
        token_count = usages[-1].prompt + usages[-1].completion if usages else 0
        self.commit_totals(sum(c.cost_usd for c in call_records), token_count)
        if "money" in self._reservations:
            self._record_default_tiers()

    def _record_default_tiers(self) -> None:
        """Record the tier billed for a request that named none, for later reservations."""
        if read_scalar(self._context.request, "service_tier") not in (None, "auto"):
            return
        for record in self._context.executor.call_records:
            if record.usage.service_tier and record.model in self._upstreams:
                pricing = self._upstreams[record.model].pricing
                pricing.default_service_tier = record.usage.service_tier
