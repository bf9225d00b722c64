"""While a large request waits for its upstream, it holds only JSON."""

import dataclasses
import json
import tracemalloc

import pytest

from tests.dialects.wire import build_request, build_target
from tierwise.core.commands import Call, CallPurpose
from tierwise.dialects import registry

PROMPT = 'café "paid"\n' * 20_000
MESSAGES = [{"role": "user", "content": PROMPT}]
FIELDS = {
    "chat": {"messages": MESSAGES},
    "responses": {"input": PROMPT},
    "messages": {"messages": MESSAGES},
}


def encode_body(request, api):
    call = Call("m", request, CallPurpose.ANSWER)
    return registry.encode_upstream_body(call, build_target(api), False)


@pytest.mark.parametrize("api", FIELDS)
def test_compaction_frees_decoded_prompt_of_request_and_copy(api):
    encode_body(build_request(api), "chat")  # allocations of a first call are not the request's
    tracemalloc.start()
    try:
        request = build_request(api, **FIELDS[api])
        copy = dataclasses.replace(request, model="other")
        assert request.is_large
        request.release_messages()
        body = encode_body(copy, "chat")
        copy.compact_messages()
        retained_bytes = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    converted_bytes = 0 if api == "chat" else sum(map(len, body))
    assert retained_bytes < request.size_bytes + converted_bytes + len(PROMPT) // 2
    assert json.loads(b"".join(body))["messages"] == MESSAGES


@pytest.mark.parametrize("upstream_api", FIELDS)
@pytest.mark.parametrize("api", FIELDS)
def test_compacted_request_encodes_same_body(api, upstream_api):
    request = build_request(api, **FIELDS[api])
    expected = b"".join(encode_body(request, upstream_api))
    request.release_messages()
    encode_body(request, "chat")
    request.compact_messages()
    assert b"".join(encode_body(request, upstream_api)) == expected
    assert request.question == PROMPT


def test_messages_are_kept_unless_released():
    request = build_request("chat", messages=MESSAGES)
    messages = request.messages
    request.compact_messages()
    assert request.messages is messages
    assert request.replace_fields(messages=[{"role": "user", "content": "Hi"}]).question == "Hi"
    assert request.messages is messages


def test_large_replay_is_compacted_without_release():
    request = build_request("chat", messages=MESSAGES)
    messages, request.is_replay = request.messages, True
    request.compact_messages()
    assert request.messages is not messages
    assert request.messages == messages
