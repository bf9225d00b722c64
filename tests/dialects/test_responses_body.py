"""A Responses body on the Chat Completions path, as Cursor sends it."""

import json

import pytest

from tests.dialects import wire
from tests.dialects.vendors import APIS, VendorResponse, encode_event
from tierwise.core.errors import RequestError
from tierwise.dialects import registry

PATCH = '*** Begin Patch\n+print("hi")\n*** End Patch'
CALLS = (("ApplyPatch", json.dumps({"input": PATCH})), ("Shell", '{"command": "ls"}'))
BODY = {
    "model": "auto",
    "input": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Edit it."}],
    "tools": [
        {"type": "function", "name": "Shell", "parameters": {"type": "object"}},
        {"type": "custom", "name": "ApplyPatch", "format": {"syntax": "lark", "definition": "x"}},
    ],
    "store": False,
    "include": ["reasoning.encrypted_content"],
    "reasoning": {"effort": "medium", "summary": "auto"},
    "stream": True,
    "stream_options": {"include_usage": True},
}


def parse_request(**fields):
    return registry.get_dialect("chat").parse_request(json.dumps(BODY | fields).encode(), {})


def test_body_is_converted_to_chat_completions():
    body = wire.build_upstream_body(parse_request(), "chat")
    assert body.keys() == {"model", "messages", "tools", "store", "reasoning_effort"}
    assert body["messages"] == BODY["input"]
    assert [tool["function"]["name"] for tool in body["tools"]] == ["Shell", "ApplyPatch"]


@pytest.mark.parametrize(
    "call",
    [{"type": "custom_tool_call", "input": PATCH}, {"type": "function_call", "arguments": PATCH}],
)
def test_custom_call_in_the_history_becomes_a_json_object(call):
    result = {"type": f"{call['type']}_output", "call_id": "c1", "output": "ok"}
    history = [*BODY["input"], {**call, "name": "ApplyPatch", "call_id": "c1"}, result]
    body = wire.build_upstream_body(parse_request(input=history), "messages")
    assert body["messages"][1]["content"][0]["input"] == {"input": PATCH}


@pytest.mark.parametrize("is_live", [False, True])
@pytest.mark.parametrize("api", APIS)
def test_stream_has_chat_chunks_with_the_free_text_as_arguments(api, is_live):
    request, vendor = parse_request(), VendorResponse("", calls=CALLS)
    if is_live:
        events = [encode_event(api, event) for event in vendor.build_events(api, BODY)]
        stream, _ = wire.relay_stream(request, api, events)
    else:
        response = wire.parse_response(request, api, vendor.build_body(api, BODY), "draft")
        stream = wire.encode_events(request, response)
    *chunks, usage_chunk = wire.parse_events(stream)
    arguments = ["", ""]
    for chunk in chunks:
        for call in chunk["choices"][0]["delta"].get("tool_calls", ()):
            arguments[call["index"]] += call["function"]["arguments"]
    assert (arguments[0], json.loads(arguments[1])) == (PATCH, {"command": "ls"})
    assert chunks[-1]["choices"][0]["finish_reason"] == "tool_calls"
    assert usage_chunk["usage"]["prompt_tokens"] == 1000


def test_unstreamed_response_is_a_chat_completion():
    request = parse_request(stream=False)
    body = VendorResponse("", calls=CALLS).build_body("chat", BODY)
    completion = json.loads(
        wire.encode_response(request, wire.parse_response(request, "chat", body))
    )
    assert completion["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"] == PATCH


def test_feature_without_a_chat_equivalent_is_named():
    with pytest.raises(RequestError, match=r"'previous_response_id'.*/v1/responses"):
        parse_request(previous_response_id="resp_1")


def test_empty_input_is_rejected():
    with pytest.raises(RequestError, match="at least one message"):
        parse_request(input=[])
