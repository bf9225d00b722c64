"""A simulated Chat Completions upstream with negligible CPU cost: `mock PORT`.

Each distinct response is encoded once. `GET /v1/models` lists the models, and any other GET returns
`RequestCounts`. Every call under `UNAVAILABLE_PREFIX` gets status 503.
"""

import asyncio
import random
import sys
from functools import cache
from typing import Any, cast

import httptools
import msgspec
import uvloop

from benchmarks.hop.workloads import CHEAP, STRONG, Workload

UNAVAILABLE_PREFIX = "/unavailable"
MODEL_LIST = {
    "object": "list",
    "data": [
        {"id": name, "object": "model", "created": 1_700_000_000, "owned_by": "mock"}
        for name in (CHEAP, STRONG)
    ],
}
STREAM_HEAD = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
)


class StreamOptions(msgspec.Struct):
    include_usage: bool = False


class MockRequest(msgspec.Struct):
    model: str
    messages: msgspec.Raw
    stream: bool = False
    logprobs: bool | None = None
    top_logprobs: int | None = None
    stream_options: StreamOptions | None = None


class ResponseSpec(msgspec.Struct, frozen=True):
    """Everything that a response depends on."""

    workload: Workload
    model: str
    stream: bool
    logprobs: bool
    alternatives: int
    usage: bool


class RequestCounts(msgspec.Struct):
    calls: int = 0
    open: int = 0
    unavailable: int = 0  # calls that got status 503, which `calls` excludes


def _encode_json_response(status: bytes, value: object) -> bytes:
    body = msgspec.json.encode(value)
    head = b"HTTP/1.1 %b\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
    return head % (status, len(body)) + body


def _encode_event(data: bytes) -> bytes:
    return b"%x\r\ndata: %b\n\n\r\n" % (len(data) + len(b"data: \n\n"), data)


def _build_logprobs(
    spec: ResponseSpec, tokens: list[str], rng: random.Random
) -> dict[str, Any] | None:
    if not spec.logprobs:
        return None
    lowest, highest = (
        (-3, -1) if spec.workload.low_confidence and spec.model == CHEAP else (-0.1, 0)
    )
    entries = [
        {"token": t, "logprob": round(rng.uniform(lowest, highest), 9), "bytes": list(t.encode())}
        for t in tokens
    ]
    return {"content": [e | {"top_logprobs": [e] * spec.alternatives} for e in entries]}


@cache
def encode_response(spec: ResponseSpec) -> list[bytes]:
    """Return the response as the chunks that are sent `token_interval_s` apart."""
    tokens, rng = spec.workload.build_response_tokens(spec.model), random.Random(0)
    prompt_tokens = spec.workload.prompt_bytes // 4
    usage = {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": len(tokens),
        "total_tokens": prompt_tokens + len(tokens),
    }
    envelope = {"id": "chatcmpl-mock", "created": 1_700_000_000, "model": spec.model}
    if not spec.stream:
        message = {"role": "assistant", "content": "".join(tokens)}
        logprobs = _build_logprobs(spec, tokens, rng)
        choice = {"index": 0, "message": message, "logprobs": logprobs, "finish_reason": "stop"}
        body = envelope | {"object": "chat.completion", "choices": [choice], "usage": usage}
        return [_encode_json_response(b"200 OK", body)]

    def encode_chunk(**fields: object) -> bytes:
        return _encode_event(
            msgspec.json.encode(envelope | {"object": "chat.completion.chunk"} | fields)
        )

    def encode_delta(fields: object, logprobs: object = None, finish: str | None = None) -> bytes:
        choice = {"index": 0, "delta": fields, "logprobs": logprobs, "finish_reason": finish}
        return encode_chunk(choices=[choice])

    chunks = [
        encode_delta({"content": token}, _build_logprobs(spec, [token], rng)) for token in tokens
    ]
    chunks[0] = STREAM_HEAD + encode_delta({"role": "assistant", "content": ""}) + chunks[0]
    chunks[-1] += encode_delta({}, finish="stop")
    chunks[-1] += encode_chunk(choices=[], usage=usage) if spec.usage else b""
    chunks[-1] += _encode_event(b"[DONE]") + b"0\r\n\r\n"
    return chunks if spec.workload.token_interval_s else [b"".join(chunks)]


class MockConnection(asyncio.Protocol):
    decode = msgspec.json.Decoder(MockRequest).decode

    def __init__(self, counts: RequestCounts) -> None:
        self.counts = counts
        self.loop = asyncio.get_running_loop()
        self.body: list[bytes] = []
        self.on_body = self.body.append
        self.url = b""
        self.parser = httptools.HttpRequestParser(self)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self.parser.feed_data(data)

    def on_url(self, part: bytes) -> None:
        self.url += part

    def on_message_complete(self) -> None:
        body, path, self.url = b"".join(self.body), self.url.decode(), b""
        self.body.clear()
        if self.parser.get_method() == b"GET":
            value = MODEL_LIST if path == "/v1/models" else self.counts
            self.transport.write(_encode_json_response(b"200 OK", value))
            return
        if path.startswith(UNAVAILABLE_PREFIX):
            self.counts.unavailable += 1
            error = {"error": {"message": "this deployment is unavailable"}}
            self.transport.write(_encode_json_response(b"503 Service Unavailable", error))
            return
        call = self.decode(body)
        workload = Workload.from_messages(memoryview(call.messages))
        if workload is None:
            error = {"error": {"message": "the mock did not get a complete benchmark prompt"}}
            self.transport.write(_encode_json_response(b"400 Bad Request", error))
            return
        self.handle_request(call, workload)

    def handle_request(self, call: MockRequest, workload: Workload) -> None:
        # A gateway that drops the client's `logprobs` field still reads the same response.
        logprobs = bool(call.logprobs) or workload.logprobs
        usage = call.stream_options is not None and call.stream_options.include_usage
        spec = ResponseSpec(
            workload, call.model, call.stream, logprobs, call.top_logprobs or 0, usage
        )
        self.counts.calls += 1
        self.counts.open += 1
        if workload.token_interval_s:
            # A buffered response takes as long to generate as a streamed one.
            due_at = self.loop.time() + workload.token_interval_s * (
                1 if call.stream else workload.tokens
            )
            self.loop.call_at(
                due_at, self.send_chunk, encode_response(spec), 0, due_at, workload.token_interval_s
            )
        else:
            self.send_chunk(encode_response(spec), 0, 0, 0)

    def send_chunk(self, chunks: list[bytes], index: int, due_at: float, interval_s: float) -> None:
        if not self.transport.is_closing():
            self.transport.write(chunks[index])
            if index + 1 < len(chunks):
                self.loop.call_at(
                    due_at + interval_s,
                    self.send_chunk,
                    chunks,
                    index + 1,
                    due_at + interval_s,
                    interval_s,
                )
                return
        self.counts.open -= 1


async def run_server(port: int) -> None:
    counts = RequestCounts()
    loop = asyncio.get_running_loop()
    server = await loop.create_server(
        lambda: MockConnection(counts), "127.0.0.1", port, backlog=4096
    )
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(run_server(int(sys.argv[1])))
