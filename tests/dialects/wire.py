"""Calls the dialect registry as the proxy does, with no sockets."""

import json

from tierwise.core.commands import Call
from tierwise.core.target import UpstreamTarget
from tierwise.dialects import registry, sse

ISSUER = "0123abcd"
QUESTIONS = {
    "chat": {"messages": [{"role": "user", "content": "Hi"}]},
    "responses": {"input": "Hi"},
    "messages": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 100},
}


def build_target(api, **settings):
    return UpstreamTarget(api=api, model="m", **{"issuer": ISSUER, **settings})


def build_request(api, headers=None, **fields):
    body = json.dumps({"model": "auto", **QUESTIONS[api], **fields}).encode()
    return registry.get_dialect(api).parse_request(body, headers or {})


def build_upstream_body(request, api, purpose="answer", **settings):
    return json.loads(
        b"".join(
            registry.encode_upstream_body(
                Call("m", request, purpose), build_target(api, **settings), False
            )
        )
    )


def parse_response(request, api, body, purpose="answer"):
    return registry.parse_response(
        Call("m", request, purpose), build_target(api), json.dumps(body).encode()
    )


def encode_response(request, response):
    return registry.get_dialect(request.dialect).encode_response(request, response)


def encode_events(request, response):
    return registry.get_dialect(request.dialect).encode_events(request, response)


def relay_stream(request, api, chunks, purpose="answer"):
    """Return the client's bytes for the upstream's `chunks`, and the accumulated response."""
    relay, splitter = (
        registry.create_relay(Call("m", request, purpose), build_target(api)),
        sse.EventSplitter(),
    )
    output = [relay.feed_event(data) for chunk in chunks for data in splitter.feed_chunk(chunk)]
    return b"".join([*output, relay.end_stream()]), relay.build_response()


def parse_events(stream):
    return [
        json.loads(data) for data in sse.EventSplitter().feed_chunk(stream) if data != b"[DONE]"
    ]
