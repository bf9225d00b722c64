"""The path of one request, from admission to its ledger row. HTTP and the Python API share it."""

import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol

from msgspec import Struct
from msgspec.structs import replace

from tierwise.core import log
from tierwise.core.client import ApiClient
from tierwise.core.commands import Failure
from tierwise.core.decision import Decision
from tierwise.core.end_user import read_user_ids
from tierwise.core.errors import RequestError
from tierwise.core.request import Request
from tierwise.core.response import ModelResponse
from tierwise.dialects.registry import get_dialect
from tierwise.proxy import cache
from tierwise.proxy.context import RequestContext, get_last_score
from tierwise.proxy.erasure_listener import ErasureListener
from tierwise.proxy.quota_reservation import RequestQuota
from tierwise.proxy.recorder import LedgerRecorder
from tierwise.quotas.meter_pool import QuotaManager
from tierwise.routing.fallback import is_fallback_attempt
from tierwise.runtime.executor import ResponseStream
from tierwise.runtime.runtime_config import CompiledRoute, RuntimeConfig
from tierwise.store.audit_queue import SampledRequest
from tierwise.store.ledger import CACHED_REASON, CallRecord, LedgerEntry
from tierwise.telemetry.metrics import ProcessMetrics
from tierwise.upstream.response_headers import select_response_headers
from tierwise.workers.discovery import WorkloadDiscoverer
lazy from tierwise.telemetry.tracing import RequestTracer

type HeaderList = Sequence[tuple[bytes, bytes]]

_LOGGED_FIELDS = ("id", "route", "ending", "tier", "reason", "score", "cost_usd", "latency_s")


class Caller(Protocol):
    """The state that the pipeline shares with the recipient of a response."""

    # Appended to as values become known: an error or a keep-alive may precede the response.
    response_headers: list[tuple[bytes, bytes]]

    @property
    def is_disconnected(self) -> bool:
        """Whether the caller abandoned the request, which is then `cancelled`, not `failed`."""


class PipelineResponse(Struct):
    """Exactly one of `body`, `stream` and `failure` is set."""

    id: str
    tier: str
    reason: str
    score: float | None = None
    calls: Sequence[CallRecord] = ()  # those that have ended
    body: bytes | None = None  # in the client's dialect: JSON, or events if it asked for a stream
    stream: ResponseStream | None = None  # readable only until `send_response` returns
    failure: Failure | None = None
    decoded: ModelResponse | None = None  # what `body` encodes; None for a cache hit


class RequestPipeline:
    def __init__(
        self,
        quota_manager: QuotaManager,
        response_cache: cache.ResponseCache,
        erasure_listener: ErasureListener,
        recorder: LedgerRecorder,
        discoverer: WorkloadDiscoverer,
        metrics: ProcessMetrics,
        tracer: RequestTracer | None = None,
        logs_requests: bool = False,
    ) -> None:
        self._quota_manager = quota_manager
        self._cache = response_cache
        self._erasure_listener = erasure_listener
        self._recorder = recorder
        self._discoverer = discoverer
        self._metrics = metrics
        self._tracer = tracer
        self._logs_requests = logs_requests

    async def serve_request(
        self,
        runtime_config: RuntimeConfig,
        client: ApiClient,
        request: Request,
        request_headers: HeaderList,
        caller: Caller,
        send_response: Callable[[PipelineResponse], Awaitable[None]],
    ) -> None:
        """Pass the response to `send_response`, then close its stream and record the request.

        Raises `RequestError` if the request is not admitted, and then records no ledger row.
        """
        headers, cache_settings = caller.response_headers, runtime_config.config.cache
        decision: Decision | None = None
        stream: ResponseStream | None = None
        entry: LedgerEntry | None = None
        error_status: int | None = None

        # 1. Admission: the route, and the key's request rate.
        _apply_group_header(request, request_headers)
        context = _create_context(runtime_config, client, request)
        if user_ids := read_user_ids(request.fields):
            context.assign_end_user(user_ids, self._erasure_listener.secret)
        route_name = context.compiled_route.name
        quota = (
            RequestQuota(self._quota_manager, runtime_config, context)
            if client.has_limits
            else None
        )
        try:
            if quota:
                await quota.count_request()

            # 2. Workload and plan. Later steps read only `context.compiled_plan`, so a request is
            # cached, budgeted, routed and sampled under one plan, whatever is published meanwhile.
            if workload_id := context.assign_workload():
                headers.append((b"x-tierwise-workload", workload_id.encode()))

            # 3. Cache lookup.
            cache_key = None
            if cache_settings and route_name in cache_settings.routes:
                may_read, may_store = cache.parse_cache_control(request_headers)
                cache_key = cache.compute_cache_key(context) if may_store else None
            if cache_settings and cache_key:
                if may_read and (hit := await self._cache.read_entry(cache_key, cache_settings)):
                    entry = context.build_cache_hit_entry(hit.tier, hit.to_record())
                    self.record_entry(entry, None)
                    headers += _build_cache_hit_headers(context, hit)
                    await send_response(
                        PipelineResponse(context.id, hit.tier, CACHED_REASON, body=hit.body)
                    )
                    return
                headers.append((b"x-tierwise-cache", b"miss"))

            # 4. Reservation of the key's tokens and budget.
            if quota:
                await quota.reserve_quota()
                if quota.max_tokens:
                    headers.append((b"x-tierwise-max-tokens", b"%d" % quota.max_tokens))
                if client.budget_usd is not None:
                    context.executor.authorize_call = quota.authorize_call

            headers.append((b"x-tierwise-id", context.id.encode()))
            try:
                # 5. Cascade. Any tier may be served live; its decision exists once the stream ends.
                result = await context.run_cascade()
                if isinstance(result, ResponseStream):
                    stream = result
                    if cache_key:
                        stream.start_capture(cache.MAX_BODY_BYTES)
                else:
                    decision = result

                # 6. Response.
                response = _build_response(context, result, headers)
                if request.stream and not response.failure:
                    latency_s = time.monotonic() - context.started_at
                    self._metrics.first_token_latency(route_name, response.tier).observe(latency_s)
                await send_response(response)
            finally:
                # 7. Ledger row and audit sample, however the request ended.
                if stream:
                    decision = stream.close()
                entry, sampled = context.finalize_request(decision, caller.is_disconnected)
                self.record_entry(entry, sampled)
        except Exception as error:
            error_status = error.status if isinstance(error, RequestError) else 500
            raise
        finally:
            if quota:
                quota.commit_usage()
            if self._tracer:
                trace = context.build_trace(decision, entry, error_status)
                self._tracer.export_trace(trace, request_headers)

        # 8. Discovery sample and cache fill, after the caller has the whole response.
        if workload_id and context.client.store_text and entry and entry.ending == "served":
            self._discoverer.sample_request(
                context.compiled_route, workload_id, request, context.group, entry
            )
        if cache_settings and cache_key and decision:
            body = stream.captured_body if stream else response.body
            if cache_entry := cache.build_cache_entry(context, decision, body):
                await self._cache.write_entry(cache_key, cache_entry, cache_settings)

    async def count_tokens(
        self, runtime_config: RuntimeConfig, client: ApiClient, request: Request
    ) -> tuple[str, int | Failure | None]:
        """Return the last tier and its count of input tokens, or None if it cannot count them.

        Only admission applies: no model generates, so nothing is billed or recorded.
        """
        context = _create_context(runtime_config, client, request)
        quota = RequestQuota(self._quota_manager, runtime_config, context)
        try:
            await quota.count_request()
        finally:
            quota.commit_usage()
        model = context.compiled_route.route.last_model
        request = context.compiled_route.tier_selector.resolve_issuer(request)
        return model, await runtime_config.upstreams[model].count_tokens(request)

    def record_entry(self, entry: LedgerEntry, sampled: SampledRequest | None) -> None:
        self._recorder.add_entry(entry, sampled)
        self._metrics.count_entry(entry)
        if self._logs_requests:
            log.debug("request", **{name: getattr(entry, name) for name in _LOGGED_FIELDS})


def find_route(runtime_config: RuntimeConfig, client: ApiClient, name: str) -> CompiledRoute:
    """Raise the same 404 for a route that `client` may not use as for an unknown one."""
    if (compiled_route := runtime_config.routes.get(name)) and client.can_use_route(name):
        return compiled_route
    allowed = ", ".join(filter(client.can_use_route, runtime_config.routes))
    message = f"The model {name[:200]!r} does not exist{' for this key' * bool(client.routes)}."
    hint = f" Use one of: {allowed}." if allowed else ""
    raise RequestError(message + hint, status=404, code="model_not_found", param="model")


def _apply_group_header(request: Request, request_headers: HeaderList) -> None:
    """Use `x-tierwise-group` as `tierwise.group`, unless the body sets that."""
    if request.extension.group is None:
        for name, value in request_headers:
            if name == b"x-tierwise-group":
                group = value.decode(errors="replace")
                request.extension = replace(request.extension, group=group)


def _create_context(
    runtime_config: RuntimeConfig, client: ApiClient, request: Request
) -> RequestContext:
    compiled_route = find_route(runtime_config, client, request.model)
    if request.dialect == "embeddings" and request.model in runtime_config.config.routes:
        message = "Embeddings from different models cannot be mixed: name a model, not a route."
        raise RequestError(message, param="model")
    return RequestContext(runtime_config, compiled_route, request, client)


def _build_response(
    context: RequestContext, result: Decision | ResponseStream, headers: list[tuple[bytes, bytes]]
) -> PipelineResponse:
    """Encode the served attempt, and append the headers that describe it."""
    request, served = context.request, result.attempts[-1]
    outcome, score = served.outcome, get_last_score(result.attempts)
    headers.append((b"x-tierwise-tier", served.tier.encode()))
    headers.append((b"x-tierwise-reason", served.reason.encode()))
    if score is not None:
        headers.append((b"x-tierwise-score", b"%r" % score))
    response = PipelineResponse(
        context.id, served.tier, served.reason, score, context.executor.call_records
    )
    assert outcome
    if is_fallback_attempt(served):
        headers.append((b"x-tierwise-fallback", result.attempts[-2].tier.encode()))
    if dispatch := context.executor.dispatches.get(served.tier):
        headers += select_response_headers(dispatch.raw_headers)
    if isinstance(result, ResponseStream):
        response.stream = result
    elif outcome.response:
        dialect = get_dialect(request.dialect)
        encode = dialect.encode_events if request.stream else dialect.encode_response
        response.body, response.decoded = encode(request, outcome.response), outcome.response
    else:
        failure = response.failure = outcome.failure
        assert failure
        # A retry by the client would run a hosted tool again.
        should_retry = False if request.constraints.effect else failure.should_retry
        if should_retry is not None and failure.status != 401:
            headers.append((b"x-should-retry", b"true" if should_retry else b"false"))
    return response


def _build_cache_hit_headers(context: RequestContext, hit: cache.CacheEntry) -> HeaderList:
    return [
        (b"x-tierwise-id", context.id.encode()),
        (b"x-tierwise-tier", hit.tier.encode()),
        (b"x-tierwise-reason", CACHED_REASON.encode()),
        (b"x-tierwise-cache", b"hit"),
        (b"age", b"%d" % max(0, context.received_at - hit.at)),
    ]
