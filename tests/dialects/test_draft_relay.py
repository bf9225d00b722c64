"""An ungated draft's Chat Completions events reach a Chat Completions client unchanged."""

import json
import random

import pytest

from tests.dialects.wire import ISSUER, build_request, build_target, parse_events
from tests.support.scripted import build_chunk
from tierwise.core.commands import Call, CallPurpose
from tierwise.dialects import provenance, registry, sse

ROLE, TEXT = build_chunk({"role": "assistant"}), build_chunk({"content": "Once"})
SIGNED_CALL = {
    "index": 0,
    "id": "call_1",
    "function": {"name": "f", "arguments": "{}"},
    "extra_content": {"google": {"thought_signature": "abc"}},
}
DETAILS = [{"type": "reasoning.encrypted", "data": "xyz"}]


def create_relay(first_tokens=0, logprobs=False, **fields):
    request = build_request("chat", stream=True, **fields)
    call = Call("m", request, CallPurpose.DRAFT, logprobs=logprobs, first_tokens=first_tokens)
    return registry.create_relay(call, build_target("chat"))


def feed_chunks(relay, *chunks):
    return b"".join(relay.feed_event(json.dumps(chunk).encode()) for chunk in chunks)


def test_unknown_fields_are_relayed():
    relay = create_relay(stream_options={"include_usage": True})
    usage = {"prompt_tokens": 3, "completion_tokens": 1, "cost": 0.1}
    chunks = [ROLE, TEXT | {"citations": ["a"]}, build_chunk({}, "stop")]
    chunks.append(TEXT | {"choices": [], "usage": usage})
    assert parse_events(feed_chunks(relay, *chunks) + relay.end_stream()) == chunks
    assert (relay.build_response().text, relay.build_response().usage.prompt) == ("Once", 3)


@pytest.mark.parametrize(
    ("field", "attribute"),
    [("content", "text"), ("reasoning", "reasoning"), ("refusal", "refusal")],
)
def test_events_are_buffered_until_first_token(field, attribute):
    relay, token = create_relay(), build_chunk({field: "a"})
    assert feed_chunks(relay, ROLE) == b""
    assert parse_events(feed_chunks(relay, token)) == [ROLE, token]
    assert getattr(relay.build_response(), attribute) == "a"


@pytest.mark.parametrize("is_single_chunk", [False, True])
def test_signatures_are_tagged_before_finish_reason(is_single_chunk):
    relay, delta = create_relay(), {"tool_calls": [SIGNED_CALL], "reasoning_details": DETAILS}
    chunks = [build_chunk(delta), build_chunk({}, "tool_calls")]
    if is_single_chunk:
        chunks = [build_chunk(delta, "tool_calls")]
    stream = feed_chunks(relay, *chunks) + relay.end_stream()
    *_, signed, last = events = parse_events(stream)
    signature = signed["choices"][0]["delta"]["reasoning_signature"]
    assert provenance.decode_signature(signature, ISSUER) == [
        {"type": "reasoning", "details": DETAILS, "calls": {"0": SIGNED_CALL["extra_content"]}}
    ]
    assert relay.build_response().seal == signature
    assert last["choices"][0]["finish_reason"] == "tool_calls"
    assert {event["id"] for event in events} == {ROLE["id"]}
    assert b"extra_content" not in stream
    assert b"reasoning_details" not in stream


def test_added_logprobs_are_not_relayed():
    relay, chunk = create_relay(first_tokens=16, logprobs=True), build_chunk({"content": "a"})
    chunk["choices"][0]["logprobs"] = {"content": [{"token": "a", "logprob": -0.25}]}
    assert b"-0.25" not in feed_chunks(relay, chunk)
    assert relay.logprobs == [-0.25]


def test_split_events_do_not_depend_on_chunk_boundaries():
    rng = random.Random(0)
    pieces = [b"data: ", b"data: a\n\n", b"\n\n", b"\n", b"\r", b" ", b"b", b": c", b"event: d\n"]
    for _ in range(2000):
        chunks = [b"".join(rng.choices(pieces, (4, 8, 4, 1, 1, 1, 2, 1, 1), k=3)) for _ in range(3)]
        by_chunk, by_byte = sse.EventSplitter(), sse.EventSplitter()
        expected = [e for byte in b"".join(chunks) for e in by_byte.feed_chunk(bytes([byte]))]
        assert [e for chunk in chunks for e in by_chunk.feed_chunk(chunk)] == expected
