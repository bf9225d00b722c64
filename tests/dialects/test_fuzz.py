"""Mutated input raises only RequestError or InvalidResponseError, and never corrupts a body."""

import json
import os
import random
from contextlib import suppress

import pytest

from tests.dialects.conversations import CONVERSATIONS
from tests.dialects.vendors import APIS, PAIRS, VendorResponse, encode_event
from tests.dialects.wire import (
    ISSUER,
    build_request,
    build_target,
    build_upstream_body,
    encode_events,
    encode_response,
    parse_events,
    relay_stream,
)
from tierwise.core.commands import Call
from tierwise.core.errors import InvalidResponseError, RequestError
from tierwise.dialects import provenance, registry

ROUNDS = int(os.environ.get("TIERWISE_FUZZ_ROUNDS", 300))
VENDOR_RESPONSE = VendorResponse(
    calls=(("f", '{"a": 1}'), ("g", "{}")), thinking="Hm", include_signature=True
)
REQUEST_BODY = {"model": "m", "logprobs": True, "include": ["message.output_text.logprobs"]}
SIGNATURE = provenance.encode_signature(ISSUER, {"type": "thinking"})
UNUSUAL_VALUES = [
    *(None, True, 0, -1, 1.5, 10**30, 10**400, "", "x", "a\nb", "%s", "\0", "\ud800", [], {}, [[]]),
    *(
        [None],
        [{}],
        {"type": None},
        SIGNATURE,
        SIGNATURE[:-4] + ";",
        f"tierwise.{ISSUER}.W10=;",
        "tierwise.",
    ),
    *("thinking", "redacted_thinking", "reasoning", "message", "text", "tool_use", "tool_result"),
    *("function_call", "custom_tool_call", "output_text", "refusal", "namespace", "custom"),
    *("assistant", "system", "tool", "error", "summary_text", "file", "image_url", "incomplete"),
]
REASONING_MESSAGES = {
    "chat": {"role": "assistant", "reasoning_signature": SIGNATURE, "reasoning_content": "Hm"},
    "responses": {
        "type": "reasoning",
        "id": "rs_tw0",
        "summary": [],
        "encrypted_content": SIGNATURE,
    },
    "messages": {"role": "assistant", "content": [{"type": "thinking", "signature": SIGNATURE}]},
}


def iter_locations(tree):
    keys = tree if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ()
    for key in keys:
        yield tree, key
        yield from iter_locations(tree[key])


def mutate_tree(tree, rng):
    tree = json.loads(json.dumps(tree))
    for _ in range(rng.randint(1, 3)):
        locations = list(iter_locations(tree))
        (parent, key), (donor, part) = rng.choice(locations), rng.choice(locations)
        value = json.loads(json.dumps(rng.choice([rng.choice(UNUSUAL_VALUES), donor[part]])))
        if rng.random() < 0.2:
            del parent[key]
        elif isinstance(parent, dict) and isinstance(part, str) and rng.random() < 0.2:
            parent[part] = value
        else:
            parent[key] = value
    return tree


def corrupt_bytes(data, rng):
    offset = rng.randrange(len(data))
    noise = rng.choice([b"", b"\n", b"\r", b"\xff", b'"', b"\n\n", b"[" * 5000])
    return (
        data[:offset] + noise + data[offset + rng.randint(0, 3) :] if rng.random() < 0.2 else data
    )


@pytest.mark.parametrize("client", APIS)
def test_mutated_request_parses_or_raises_request_error(client):
    rng, parsed_count = random.Random(client), 0
    valid_input = json.loads(json.dumps({"model": "auto", **CONVERSATIONS[client]}))
    valid_input["input" if client == "responses" else "messages"].insert(
        1, REASONING_MESSAGES[client]
    )
    for _ in range(3 * ROUNDS):
        body = corrupt_bytes(json.dumps(mutate_tree(valid_input, rng)).encode(), rng)
        try:
            request = registry.get_dialect(client).parse_request(body, {})
        except RequestError as error:
            assert error.status == 400
            continue
        parsed_count += 1
        assert (
            request.estimated_tokens and request.chat_fields and isinstance(request.question, str)
        )
        for api in APIS:
            with suppress(RequestError):
                build_upstream_body(request, api, rng.choice(["answer", "reference"]))
    assert ROUNDS / 2 < parsed_count < 3 * ROUNDS


@pytest.mark.parametrize(("client", "api"), PAIRS)
def test_mutated_response_parses_or_raises_invalid_response(client, api):
    rng, request, parsed_count = (
        random.Random(client + api),
        build_request(client, **CONVERSATIONS[client]),
        0,
    )
    valid_input = VENDOR_RESPONSE.build_body(api, REQUEST_BODY)
    for _ in range(ROUNDS):
        body = corrupt_bytes(json.dumps(mutate_tree(valid_input, rng)).encode(), rng)
        call = Call("m", request, rng.choice(["answer", "draft"]))
        with suppress(InvalidResponseError):
            response, parsed_count = (
                registry.parse_response(call, build_target(api), body),
                parsed_count + 1,
            )
            with suppress(RequestError):
                assert encode_response(request, response)
                assert parse_events(
                    encode_events(request, response).decode(errors="replace").encode()
                )
    assert ROUNDS / 10 < parsed_count < ROUNDS


@pytest.mark.parametrize(("client", "api"), PAIRS)
def test_mutated_stream_relays_or_raises_invalid_response(client, api):
    rng, request, parsed_count = (
        random.Random(client + api),
        build_request(client, **CONVERSATIONS[client]),
        0,
    )
    valid_input = VENDOR_RESPONSE.build_events(api, REQUEST_BODY)
    for _ in range(ROUNDS):
        frames = [
            encode_event("chat", json.dumps(event)) for event in mutate_tree(valid_input, rng)
        ]
        stream = corrupt_bytes(b"".join(frames), rng).replace(b'"[DONE]"', b"[DONE]")
        with suppress(InvalidResponseError):
            output, _ = relay_stream(request, api, [stream], rng.choice(["answer", "draft"]))
            assert parse_events(output.decode(errors="replace").encode())
            parsed_count += 1
    assert ROUNDS / 10 < parsed_count < ROUNDS
