"""OpenTelemetry spans for requests and their calls. Imported only where `tracing` is set."""

import asyncio
import os
import threading
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from opentelemetry import trace
from opentelemetry.trace import Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from tierwise.config.telemetry import TracingSettings
from tierwise.core.errors import RequestError, UsageError
from tierwise.dialects.registry import get_dialect
from tierwise.store.ledger import LedgerEntry
from tierwise.telemetry.request_trace import CallTrace, RequestTrace

try:
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor
    from opentelemetry.sdk.trace.sampling import ParentBasedTraceIdRatio
except ImportError:
    raise UsageError("tracing: it needs an extra; run `pip install '.[tracing]'`") from None

_MAX_CHARACTERS = 4096
_FLUSH_TIMEOUT_S = 3
_ENTRY_FIELDS = ("ending", "tier", "reason", "score", "cheap", "cost_usd", "top_tier_usd", "client")
_extract_parent_context = TraceContextTextMapPropagator().extract


class RequestTracer:
    def __init__(self, settings: TracingSettings) -> None:
        self._records_content = settings.content
        name = os.environ.get("OTEL_SERVICE_NAME") or "tierwise"
        self._provider = TracerProvider(
            ParentBasedTraceIdRatio(settings.sample),
            Resource.create({"service.name": name}),
            shutdown_on_exit=False,
        )
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(settings.url)))
        self._tracer = self._provider.get_tracer("tierwise")

    def export_trace(
        self, request_trace: RequestTrace, headers: Iterable[tuple[bytes, bytes]]
    ) -> None:
        """Create the spans of a finished request, so that the pipeline carries no span state."""
        carrier = {k.decode(): v.decode("latin-1") for k, v in headers if k.startswith(b"trace")}
        dialect = request_trace.request.dialect
        span = self._tracer.start_span(
            f"POST /v1{get_dialect(dialect).path}",
            _extract_parent_context(carrier),
            SpanKind.SERVER,
            {"tierwise.id": request_trace.id, "tierwise.route": request_trace.route},
            start_time=_to_nanoseconds(request_trace.received_at),
        )
        if span.is_recording():
            for call in request_trace.calls:
                self._export_call(span, "embeddings" if dialect == "embeddings" else "chat", call)
            if request_trace.entry:
                _add_ledger_entry(span, request_trace.entry)
            if request_trace.error_status:  # never the message, which can quote the request
                _set_error_status(span, str(request_trace.error_status))
            if self._records_content and request_trace.may_store_text and dialect != "embeddings":
                _add_content(span, request_trace)
        span.end()

    def _export_call(self, parent: Span, operation: str, call: CallTrace) -> None:
        record, model = call.record, call.model
        span = self._tracer.start_span(
            f"{operation} {model.model}",
            trace.set_span_in_context(parent),
            SpanKind.CLIENT,
            {
                "gen_ai.operation.name": operation,
                "gen_ai.provider.name": model.provider or "_OTHER",
                "gen_ai.request.model": model.model,
                "gen_ai.usage.input_tokens": record.usage.prompt,
                "gen_ai.usage.output_tokens": record.usage.completion,
                **_build_attributes(record, "model", "purpose", "cost_usd"),
            },
            start_time=_to_nanoseconds(call.ended_at - record.latency_s),
        )
        if record.failure:
            _set_error_status(span, record.failure)
        span.end(_to_nanoseconds(call.ended_at))

    async def close(self) -> None:
        """Flush with a timeout, since the exporter retries an unreachable collector at length."""
        flush_thread = threading.Thread(target=self._provider.shutdown, daemon=True)
        flush_thread.start()
        await asyncio.to_thread(flush_thread.join, _FLUSH_TIMEOUT_S)


def _build_attributes(record: object, *names: str) -> dict[str, Any]:
    return {f"tierwise.{n}": v for n in names if (v := getattr(record, n)) not in (None, "")}


def _set_error_status(span: Span, kind: str) -> None:
    span.set_attribute("error.type", kind)
    span.set_status(StatusCode.ERROR)


def _to_nanoseconds(timestamp: float) -> int:
    return round(timestamp * 1e9)


def _add_ledger_entry(span: Span, entry: LedgerEntry) -> None:
    """Copy fields of `entry`, none of which holds text of the request or the response."""
    span.set_attributes(_build_attributes(entry, *_ENTRY_FIELDS))
    for attempt in entry.story.attempts:
        span.add_event(
            "attempt", _build_attributes(attempt, "tier", "reason", "score", "threshold")
        )
    if entry.ending == "failed":
        _set_error_status(span, "upstream")


def _add_content(span: Span, request_trace: RequestTrace) -> None:
    with suppress(RequestError):
        span.set_attribute("tierwise.question", request_trace.request.question[:_MAX_CHARACTERS])
    if response := request_trace.response:
        span.set_attribute("tierwise.answer", response.text[:_MAX_CHARACTERS])
