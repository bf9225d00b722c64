import json

import pytest
from msgspec.structs import replace

from tests.dialects.vendors import APIS, PAIRS, VendorResponse, encode_event
from tests.dialects.wire import (
    build_request,
    encode_events,
    encode_response,
    parse_events,
    parse_response,
    relay_stream,
)
from tests.support.scripted import build_chunk
from tierwise.core.errors import InvalidResponseError, RequestError
from tierwise.core.response import ModelResponse, ToolCall, Usage
from tierwise.dialects import registry, sse

REQUEST_BODY = {"model": "m"}
TOOL_CALL_RESPONSE = VendorResponse(
    calls=(("f", '{"a": "%s\\n"}'), ("g", "{}")), thinking="100% sure"
)


def encode_stream(api, vendor_response):
    return b"".join(
        encode_event(api, event) for event in vendor_response.build_events(api, REQUEST_BODY)
    )


def get_keep_alive(request):
    return registry.get_dialect(request.dialect).get_keep_alive(request)


def summarize_response(response):
    calls = [(call.id, call.name, json.loads(call.arguments)) for call in response.tool_calls]
    return response.text, calls, response.finish, response.usage


EXPECTED_SUMMARY = (
    TOOL_CALL_RESPONSE.text,
    [("call_0", "f", {"a": "%s\n"}), ("call_1", "g", {})],
    "tool_calls",
    Usage(1000, 5, 900),
)


@pytest.mark.parametrize(("client", "api"), PAIRS)
def test_relay_accepts_stream_split_at_every_byte(client, api):
    request, stream = (
        build_request(client, stream_options={"include_usage": True}),
        encode_stream(api, TOOL_CALL_RESPONSE),
    )
    output, response = relay_stream(
        request, api, [bytes([b]) for b in stream.replace(b"\n", b"\r\n")]
    )
    assert (
        summarize_response(response)
        == summarize_response(relay_stream(request, client, [output])[1])
        == EXPECTED_SUMMARY
    )


@pytest.mark.parametrize("api", ["responses", "messages"])
def test_same_dialect_passes_through_unchanged(api):
    request, body = build_request(api), TOOL_CALL_RESPONSE.build_body(api, REQUEST_BODY)
    stream = encode_stream(api, TOOL_CALL_RESPONSE)
    assert json.loads(encode_response(request, parse_response(request, api, body))) == body
    assert relay_stream(request, api, [stream])[0] == stream


@pytest.mark.parametrize(("client", "api"), PAIRS)
def test_edited_response_is_encoded_from_fields(client, api):
    request = build_request(client)
    edited = replace(
        parse_response(request, api, TOOL_CALL_RESPONSE.build_body(api, REQUEST_BODY)),
        text="Edited",
        body=None,
    )
    body = parse_response(request, client, json.loads(encode_response(request, edited)))
    streamed = relay_stream(request, client, [encode_events(request, edited)])[1]
    assert (
        summarize_response(body)[:3]
        == summarize_response(streamed)[:3]
        == ("Edited", *EXPECTED_SUMMARY[1:3])
    )


@pytest.mark.parametrize("client", APIS)
@pytest.mark.parametrize(
    ("response", "finishes"),
    [
        (ModelResponse("Half", finish="unknown"), ("length", "unknown")),
        (ModelResponse(finish="content_filter"), ("content_filter",)),
    ],
)
def test_encoding_preserves_abnormal_finish_reason(client, response, finishes):
    request = build_request(client)
    assert (
        parse_response(request, client, json.loads(encode_response(request, response))).finish
        in finishes
    )


@pytest.mark.parametrize("client", ["responses", "messages"])
def test_relay_separates_tool_calls_with_same_index(client):
    calls = [{"index": 0, "id": n, "function": {"name": n, "arguments": "{}"}} for n in "fg"]
    chunks = [*(build_chunk({"tool_calls": [call]}) for call in calls), build_chunk({}, "stop")]
    output, _ = relay_stream(
        build_request(client), "chat", [encode_event("chat", c) for c in chunks]
    )
    response = relay_stream(build_request(client), client, [output])[1]
    assert response.tool_calls == (ToolCall("f", "{}", "f"), ToolCall("g", "{}", "g"))
    assert response.finish == "tool_calls"


def test_encoding_restores_custom_and_namespaced_calls():
    namespace = {"type": "namespace", "name": "sky", "tools": [{"type": "function", "name": "now"}]}
    request = build_request("responses", tools=[{"type": "custom", "name": "patch"}, namespace])
    vendor_response = VendorResponse("", calls=(("patch", '{"input": "+x"}'), ("sky__now", "{}")))
    body = json.loads(
        encode_response(
            request,
            parse_response(request, "chat", vendor_response.build_body("chat", REQUEST_BODY)),
        )
    )
    streamed = parse_events(
        relay_stream(request, "chat", [encode_stream("chat", vendor_response)])[0]
    )[-1]["response"]
    for patch, now in (body["output"], streamed["output"]):
        assert (patch["type"], patch["input"]) == ("custom_tool_call", "+x")
        assert (now["namespace"], now["name"]) == ("sky", "now")


def test_messages_rejects_non_object_arguments():
    request, vendor_response = build_request("messages"), VendorResponse("", calls=(("f", "[1]"),))
    with pytest.raises(RequestError, match="not a JSON object"):
        encode_response(
            request,
            parse_response(request, "chat", vendor_response.build_body("chat", REQUEST_BODY)),
        )
    with pytest.raises(InvalidResponseError, match="not a JSON object"):
        relay_stream(request, "chat", [encode_stream("chat", vendor_response)])


@pytest.mark.parametrize(
    ("thinking", "first"), [(None, "text"), ({"type": "adaptive"}, "thinking")]
)
def test_messages_includes_thinking_only_if_requested(thinking, first):
    request, vendor_response = (
        build_request("messages", thinking=thinking),
        VendorResponse(thinking="Hm"),
    )
    body = json.loads(
        encode_response(
            request,
            parse_response(request, "chat", vendor_response.build_body("chat", REQUEST_BODY)),
        )
    )
    streamed = parse_events(
        relay_stream(request, "chat", [encode_stream("chat", vendor_response)])[0]
    )
    assert body["content"][0]["type"] == streamed[1]["content_block"]["type"] == first


def test_prompt_tokens_include_cache_writes():
    body = VendorResponse().build_body("messages", REQUEST_BODY)
    body["usage"]["cache_creation_input_tokens"] = 50
    assert parse_response(build_request("chat"), "messages", body).usage == Usage(1050, 5, 900, 50)


def test_stream_overload_error_keeps_status_529():
    with pytest.raises(InvalidResponseError) as raised:
        relay_stream(
            build_request("chat"),
            "messages",
            [encode_stream("messages", VendorResponse(stream_failure="error"))],
        )
    assert raised.value.status == 529


def test_responses_keep_alive_is_event_only_for_codex():
    assert (
        get_keep_alive(build_request("responses"))
        == get_keep_alive(build_request("chat"))
        == sse.KEEP_ALIVE
    )
    assert parse_events(get_keep_alive(build_request("responses", {b"originator": b"codex_exec"})))
    assert parse_events(get_keep_alive(build_request("messages"))) == [{"type": "ping"}]
