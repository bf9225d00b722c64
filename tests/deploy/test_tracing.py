"""Spans, as an OTLP collector gets them."""

import subprocess
import sys

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from tests.support.programs import find_free_port
from tests.support.proxy import Proxy, build_environment, wait_until, write_config
from tests.support.scripted import LOW_LOGPROB, ScriptedFailure, ScriptedResponse

TRACE, PARENT = "1f" * 16, "2e" * 8


def parse_spans(receiver):
    assert {post.path for post in receiver.posts} == {"/v1/traces"}
    batches = [ExportTraceServiceRequest.FromString(post.body) for post in receiver.posts]
    resources = [resource for batch in batches for resource in batch.resource_spans]
    assert {get_attributes(r.resource)["service.name"] for r in resources} == {"tierwise"}
    return [span for r in resources for scope in r.scope_spans for span in scope.spans]


def get_attributes(message):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in message.attributes}


def find_request_spans(spans, response):
    """A request's span and the spans of its calls."""
    matches = [
        s
        for s in spans
        if get_attributes(s).get("tierwise.id") == response.headers["x-tierwise-id"]
    ]
    return matches and (matches[0], [s for s in spans if s.parent_span_id == matches[0].span_id])


def test_spans_join_client_trace_without_content(configured, upstream, receiver, tmp_path):
    upstream.set_script("small", ScriptedResponse("private draft", LOW_LOGPROB))
    upstream.set_script("large", ScriptedResponse("private answer"))
    with Proxy(tmp_path, configured(tracing={"url": receiver.url})) as proxy:
        proxy.http.headers["traceparent"] = f"00-{TRACE}-{PARENT}-01"
        joined = proxy.post("private question")
        proxy.http.headers["traceparent"] = f"00-{TRACE}-{PARENT}-00"
        unsampled = proxy.post("private question")
        proxy.http.headers["traceparent"] = "nonsense"
        streamed = proxy.post("private question", stream=True)
        upstream.set_script("large", ScriptedFailure(400, "cannot read: private question"))
        failed = proxy.post("private question", "large")
    spans = parse_spans(receiver)

    request, calls = find_request_spans(spans, joined)
    assert (request.trace_id.hex(), request.parent_span_id.hex()) == (TRACE, PARENT)
    assert (request.name, request.kind) == ("POST /v1/chat/completions", Span.SPAN_KIND_SERVER)
    assert (
        get_attributes(request).items()
        >= {"tierwise.route": "auto", "tierwise.tier": "large"}.items()
    )
    assert get_attributes(request.events[0])["tierwise.reason"] == "low_score"
    assert [call.name for call in calls] == ["chat small", "chat large"]
    assert [get_attributes(call)["gen_ai.usage.input_tokens"] for call in calls] == [100, 100]
    costs = [get_attributes(span)["tierwise.cost_usd"] for span in (request, *calls)]
    assert costs[0] == costs[1] + costs[2] > 0
    assert calls[0].end_time_unix_nano < calls[1].end_time_unix_nano < request.end_time_unix_nano

    assert not find_request_spans(spans, unsampled)
    request, calls = find_request_spans(spans, streamed)
    assert (request.parent_span_id, len(calls)) == (b"", 2)
    request, [call] = find_request_spans(spans, failed)
    assert request.status.code == call.status.code == Status.STATUS_CODE_ERROR
    assert get_attributes(call)["error.type"] == "400"
    assert not any(b"private" in post.body for post in receiver.posts)


def test_content_and_sampling_are_configurable(configured, receiver, tmp_path):
    tracing = {"url": f"{receiver.url}/v1/traces", "content": True, "sample": 0}
    config = configured(tracing=tracing, cache={"routes": ["auto"]})
    with Proxy(tmp_path, config, TIERWISE_API_KEY="client-key") as proxy:
        unsampled = proxy.post()
        proxy.http.headers["traceparent"] = f"00-{TRACE}-{PARENT}-01"
        response, repeated = proxy.post("?" * 10_000), proxy.post("?" * 10_000)
        key = proxy.run("keys", "create", "shy", "--no-store-text").stdout.strip()
        proxy.http.headers["authorization"] = f"Bearer {key}"
        wait_until(lambda: proxy.http.get("/v1/models").is_success)
        opted_out = proxy.post("private question")
    spans = parse_spans(receiver)
    attributes = get_attributes(find_request_spans(spans, response)[0])
    assert (attributes["tierwise.question"], attributes["tierwise.answer"]) == ("?" * 4096, "4")
    assert not find_request_spans(spans, unsampled)
    request, calls = find_request_spans(spans, repeated)
    assert (get_attributes(request)["tierwise.reason"], calls) == (
        repeated.headers["x-tierwise-reason"],
        [],
    )
    assert get_attributes(find_request_spans(spans, opted_out)[0])["tierwise.client"] == "shy"
    assert not any(b"private" in post.body for post in receiver.posts)


def test_unreachable_collector_does_not_fail_requests(configured, tmp_path):
    with Proxy(
        tmp_path, configured(tracing={"url": f"http://127.0.0.1:{find_free_port()}"})
    ) as proxy:
        response = proxy.post()
    assert (response.status_code, proxy.process.returncode) == (200, 0)
    assert proxy.wait_for_details(response).request.ending == "served"


def test_sdk_is_required_only_with_tracing(configured, receiver, tmp_path):
    config = configured(tracing={"url": receiver.url})
    write_config(tmp_path, config)
    script = (
        "import sys; sys.modules['opentelemetry.sdk'] = None; import tierwise.api.server; "
        "from tierwise.cli import main; main()"
    )
    command = [sys.executable, "-c", script, "serve", "--port", "0"]
    completed = subprocess.run(
        command, cwd=tmp_path, env=build_environment(), capture_output=True, text=True
    )
    assert (completed.returncode, "[tracing]" in completed.stderr) == (2, True), completed.stderr
