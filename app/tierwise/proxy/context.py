"""The state of one request, and the ledger row and audit sample that are built from it."""

import random
import time
from collections.abc import Awaitable, Sequence

from msgspec.structs import replace

from tierwise.auditing.audit import build_abandoned_result
from tierwise.auditing.baseline import detect_cache_hit, predict_baseline, price_baseline
from tierwise.core import log
from tierwise.core.audit_records import (
    BaselineRecord,
    BaselineSample,
    CachePrediction,
)
from tierwise.core.client import ApiClient
from tierwise.core.commands import CallPurpose
from tierwise.core.decision import Attempt, AttemptReason, Decision
from tierwise.core.end_user import hash_user_id
from tierwise.core.errors import RequestError
from tierwise.core.ids import generate_id
from tierwise.core.request import Request
from tierwise.core.response import Usage
from tierwise.routing.cascade import Policy
from tierwise.routing.conversations import ConversationTurn
from tierwise.routing.fallback import apply_fallbacks, is_fallback_attempt
from tierwise.routing.sampling import compute_probability, draw_selection
from tierwise.runtime.executor import CommandExecutor, ResponseStream
from tierwise.runtime.runtime_config import CompiledRoute, RuntimeConfig
from tierwise.store.audit_queue import SampledRequest
from tierwise.store.ledger import (
    CACHED_REASON,
    AttemptRecord,
    CacheHitRecord,
    CompletionStatus,
    LedgerEntry,
    RequestDetails,
)
from tierwise.store.text.texts import encode_stored_request
from tierwise.telemetry.request_trace import CallTrace, RequestTrace
from tierwise.upstream.usage import get_requested_tier, resolve_usage


class RequestContext:
    def __init__(
        self,
        runtime_config: RuntimeConfig,
        compiled_route: CompiledRoute,
        request: Request,
        client: ApiClient,
    ) -> None:
        self.received_at = time.time()
        self.started_at = time.monotonic()
        self.id = generate_id(self.received_at)
        self.request = request
        self.compiled_route = compiled_route
        self.client = client
        self.executor = CommandExecutor(runtime_config.upstreams, runtime_config.execute)
        self._turn: ConversationTurn | None = None
        self._cache_prediction: CachePrediction | None = None
        self._prefix_key = 0
        self._upstreams = runtime_config.upstreams
        self._last_upstream = runtime_config.upstreams[compiled_route.last_model]
        self.compiled_plan = compiled_route.get_compiled_plan(None)
        self.workload: str | None = None
        self.end_user: str | None = None
        self._user_hashes: dict[str, str] | None = None
        self.group = compiled_route.route.resolve_group(request.extension.group)

    def assign_end_user(self, user_ids: dict[str, str], secret: bytes | None) -> None:
        """Without `secret` the text could not be erased, so it is not stored."""
        if secret is None:
            self.client = replace(self.client, store_text=False)
        elif self.client.store_text:
            self._user_hashes = {name: hash_user_id(secret, v) for name, v in user_ids.items()}
            self.end_user = " ".join(set(self._user_hashes.values()))

    def assign_workload(self) -> str | None:
        """Set the workload and its current plan. Returns None if the route has one tier."""
        self.workload = self.compiled_route.assign_workload(self.request, self.group)
        self.compiled_plan = self.compiled_route.get_compiled_plan(self.workload)
        return self.workload

    @property
    def policy(self) -> Policy:
        return self.compiled_plan.get_policy(self.group)

    async def run_cascade(self) -> Decision | ResponseStream:
        """Run the plan's policy. If a gate raises, fall back to the last tier alone."""
        policy = self.policy
        try:
            return await self._run_policy(policy)
        except Exception as error:
            if not policy.gates:
                raise
            if not isinstance(error, RequestError):
                log.exception("gate_failed", id=self.id, route=self.compiled_route.name)
            return await self._run_policy(
                replace(policy, gates=(), reason=AttemptReason.GATE_FAILED)
            )

    def _run_policy(self, policy: Policy) -> Awaitable[Decision | ResponseStream]:
        if policy.gates and self._cache_prediction is None:
            self._predict_cache()
        flow, self._turn = self.compiled_route.tier_selector.build_flow(
            policy, self.request, self.client.name
        )
        if fallbacks := self._last_upstream.model.fallbacks:
            flow = apply_fallbacks(flow, fallbacks)
        if self.request.is_large and not policy.uses_prompt_text:
            self.request.release_messages()
        if self.request.stream:
            return self.executor.run_streaming_flow(flow)
        return self.executor.run_flow(flow)

    def _predict_cache(self) -> None:
        price = self._last_upstream.pricing.get_rates()
        if price.cached_input is not None and price.cached_input < price.input:
            predicted = self.compiled_route.prefix_cache.predict_cache(
                self.request, self.started_at
            )
            self._cache_prediction, self._prefix_key = predicted or (None, 0)

    def finalize_request(
        self, decision: Decision | None, is_cancelled: bool
    ) -> tuple[LedgerEntry, SampledRequest | None]:
        """Build the ledger row and sample it for audit. `decision` is None if none was reached."""
        served = decision.attempts[-1] if decision else None
        outcome = served.outcome if served else None
        cheap = bool(decision and decision.cheap)
        ending: CompletionStatus = (
            "served" if outcome and outcome.response else "cancelled" if is_cancelled else "failed"
        )
        score = get_last_score(decision.attempts) if decision else None
        call_records = self.executor.call_records
        prompt_tokens = completion_tokens = 0
        cost_usd = top_tier_usd = 0.0
        estimated = False
        for record in call_records:
            prompt_tokens += record.usage.prompt
            completion_tokens += record.usage.completion
            estimated |= record.usage.estimated
            cost_usd += record.cost_usd
            if record.purpose == CallPurpose.ANSWER:
                top_tier_usd = record.cost_usd
        # A fallback's response is no evidence about the route: it saves nothing and is not audited.
        is_routed = ending == "served" and not (served and is_fallback_attempt(served))
        baseline = None  # where it is simply the cost of the last tier's response
        if served and is_routed and (cheap or served.added_tokens or self._cache_prediction):
            baseline = self._price_baseline(served, cheap)
            top_tier_usd = baseline.cost.get_total(baseline.cache_hit is not False)
        if decision and self._turn and not is_fallback_attempt(decision.served):
            self._turn.record_outcome(decision, cost_usd)
        probability, sampled = 0.0, None
        if decision and is_routed and self.client.store_text:
            probability, sampled = self._sample_for_audit(
                decision, score if cheap else None, baseline
            )
        if self._cache_prediction and (sampled or (is_routed and not cheap)):
            self.compiled_route.prefix_cache.mark_sent(self._prefix_key, time.monotonic())
        attempts = (
            [_to_attempt_record(a, self.client) for a in decision.attempts] if decision else []
        )
        entry = LedgerEntry(
            id=self.id,
            at=self.received_at,
            route=self.compiled_route.name,
            api=self.request.dialect,
            client=self.client.name,
            request_group=self.group,
            workload=self.workload,
            end_user=self.end_user,
            ending=ending,
            tier=served.tier if served else None,
            reason=served.reason if served else None,
            cheap=cheap,
            score=score,
            prompt_tokens=prompt_tokens,
            completion_tokens=completion_tokens,
            estimated=estimated,
            cost_usd=cost_usd,
            top_tier_usd=top_tier_usd,
            latency_s=time.monotonic() - self.started_at,
            audit_probability=probability,
            story=RequestDetails(
                attempts,
                call_records,
                self.compiled_plan.version,
                not self.client.store_text,
                None,
                baseline,
            ),
        )
        return entry, sampled

    def _price_baseline(self, served: Attempt, is_cheap: bool) -> BaselineRecord:
        cache, compute_cost = self._cache_prediction, self._last_upstream.pricing.compute_cost
        assert served.response
        usage = _subtract_added_tokens(
            resolve_usage(self.request, served.response), served.added_tokens
        )
        if is_cheap:
            return BaselineRecord(predict_baseline(usage, cache, compute_cost), is_measured=False)
        # A draft by the same model, as at a lower reasoning effort, warms the whole prompt.
        models = (
            self._upstreams[call.model].model.model for call in self.executor.call_records[:-1]
        )
        cost = price_baseline(usage, cache, compute_cost, self._last_upstream.model.model in models)
        return BaselineRecord(cost, True, detect_cache_hit(usage, cache))

    def _sample_for_audit(
        self, decision: Decision, score: float | None, baseline: BaselineRecord | None
    ) -> tuple[float, SampledRequest | None]:
        """Return the inclusion probability and any sample. `score` is None unless it was cheap."""
        rates, factors = self.compiled_route.route.audit, self.compiled_plan.sampling_factors
        probability = compute_probability(rates, factors, score)
        # `is_auditable` scans the request for credentials, so it is read only if it can matter.
        if not (probability and self.request.is_auditable):
            return 0.0, None
        if (uniform := random.random()) >= probability:
            return probability, None
        if not self.compiled_route.tier_selector.is_auditable(self.request):
            return 0.0, None
        selection = draw_selection(rates, factors, score, uniform)
        assert selection
        tier = decision.served.tier if decision.cheap else None
        reason = "it could not be audited before its text expired or was dropped"
        fallback = build_abandoned_result(
            self.compiled_plan.plan.stamp, selection, tier, score, reason
        )
        if baseline and decision.cheap:
            sample = BaselineSample(
                baseline.cost, self._cache_prediction, *get_requested_tier(self.request)
            )
            fallback = replace(fallback, baseline=sample)
        text = encode_stored_request(self.request, self.group, decision, self._user_hashes)
        route_name = self.compiled_route.name
        return probability, SampledRequest(
            self.id,
            self.received_at,
            route_name,
            fallback,
            text,
            self.compiled_plan.owner,
            self.client.name,
            self.end_user,
        )

    def build_cache_hit_entry(self, tier: str, hit: CacheHitRecord) -> LedgerEntry:
        """Build the row of a request that made no call, and is never audited."""
        return LedgerEntry(
            id=self.id,
            at=self.received_at,
            route=self.compiled_route.name,
            api=self.request.dialect,
            client=self.client.name,
            request_group=self.group,
            workload=self.workload,
            ending="served",
            tier=tier,
            reason=CACHED_REASON,
            cheap=False,
            score=None,
            prompt_tokens=0,
            completion_tokens=0,
            estimated=False,
            cost_usd=0.0,
            top_tier_usd=0.0,
            latency_s=time.monotonic() - self.started_at,
            audit_probability=0.0,
            story=RequestDetails([], [], self.compiled_plan.version, repeats=hit),
        )

    def build_trace(
        self, decision: Decision | None, entry: LedgerEntry | None, error_status: int | None
    ) -> RequestTrace:
        calls = zip(self.executor.call_records, self.executor.call_end_times, strict=True)
        return RequestTrace(
            id=self.id,
            route=self.compiled_route.name,
            received_at=self.received_at,
            request=self.request,
            response=decision.served.response if decision else None,
            may_store_text=self.client.store_text,
            calls=[CallTrace(call, self._upstreams[call.model].model, at) for call, at in calls],
            entry=entry,
            error_status=error_status,
        )


def get_last_score(attempts: Sequence[Attempt]) -> float | None:
    """Return the last score that a gate computed."""
    for attempt in reversed(attempts):
        if attempt.score and attempt.score.value is not None:
            return attempt.score.value
    return None


def _subtract_added_tokens(usage: Usage, added: int) -> Usage:
    """Exclude tokens that the route added to the prompt, which would overstate the saving."""
    if not added:
        return usage
    return replace(usage, prompt=max(usage.prompt - added, usage.cached + usage.cache_written))


def _to_attempt_record(attempt: Attempt, client: ApiClient) -> AttemptRecord:
    score = attempt.score
    if score is None:
        return AttemptRecord(attempt.tier, attempt.reason, None, attempt.threshold)
    # Reasons quote no text, but may name the client's tools and their fields.
    reasons = score.reasons if client.store_text else ()
    return AttemptRecord(attempt.tier, attempt.reason, score.value, attempt.threshold, reasons)
