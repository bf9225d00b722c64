"""A closed-loop load generator that verifies every response, so errors never count as speed."""

import asyncio
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from time import perf_counter
from typing import cast

import httptools
import msgspec

from benchmarks.hop import BenchmarkError
from benchmarks.hop.apis import APIS
from benchmarks.hop.workloads import FIRST_TOKEN, Workload

# How long the requests still in flight when a load ends may take, beyond the model's own time.
GRACE_SECONDS = 90

_SERIAL = "#" * 12
_serials = itertools.count()


@dataclass(frozen=True)
class LoadTarget:
    """Where to send requests, and what to expect besides the response text."""

    port: int
    model: str
    api: str = "chat"
    prefix: str = ""
    headers: Mapping[str, str] = field(default_factory=dict)
    tier: str | None = None
    relays_logprobs: bool = True


def build_auth_headers(key: str) -> dict[str, str]:
    return {"authorization": f"Bearer {key}"}


@dataclass
class Timings:
    """Seconds from sending each request to its last byte and, if streamed, to its first token."""

    total: list[float] = field(default_factory=list)
    first_token: list[float] = field(default_factory=list)


@dataclass
class TimedResponse:
    status: int = 0
    tier: str | None = None
    body: bytearray = field(default_factory=bytearray)
    first_token_at: float = 0.0
    ended_at: float = 0.0


class RequestTemplate:
    """One workload's request to one target, and the validation of its response."""

    def __init__(self, target: LoadTarget, workload: Workload) -> None:
        self.target, self.workload, self.api = target, workload, APIS[target.api]
        self.expected = "".join(workload.build_response_tokens())
        fields = self.api.build_fields(f"{_SERIAL} {workload.build_prompt()}", workload)
        body = msgspec.json.encode({"model": target.model, "stream": workload.stream, **fields})
        headers = {
            "host": f"127.0.0.1:{target.port}",
            "content-type": "application/json",
            "content-length": str(len(body)),
            **target.headers,
        }
        lines = [f"POST {target.prefix}{self.api.path} HTTP/1.1", *map(": ".join, headers.items())]
        request = "\r\n".join([*lines, "", ""]).encode() + body
        self.prefix, self.suffix = request.split(_SERIAL.encode())

    def build_request(self) -> bytes:
        """Each prompt is unique, so no cache can serve it."""
        return b"%b%0*d%b" % (self.prefix, len(_SERIAL), next(_serials), self.suffix)

    def verify_response(self, response: TimedResponse) -> None:
        target, workload, body = self.target, self.workload, bytes(response.body)
        if response.status != 200:
            raise BenchmarkError(f"status {response.status}: {body[:300]!r}")
        if response.tier != target.tier:
            raise BenchmarkError(f"served by tier {response.tier}, not {target.tier}")
        text = self.api.extract_text(body, workload.stream)
        if text != self.expected:
            raise BenchmarkError(f"wrong text, {len(text)} characters: {text[:80]!r}")
        expected_count = workload.tokens if workload.logprobs and target.api == "chat" else 0
        if target.relays_logprobs and (logprob_count := body.count(b'"logprob"')) != expected_count:
            raise BenchmarkError(f"{logprob_count} logprobs, not {expected_count}")


class ClientConnection(asyncio.Protocol):
    def __init__(self) -> None:
        self.parser = httptools.HttpResponseParser(self)
        self.response = TimedResponse()
        self.response_future: asyncio.Future[TimedResponse] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        if self.response_future and not self.response_future.done():
            self.response_future.set_exception(
                BenchmarkError(f"the connection closed mid-response ({exc})")
            )

    def send_request(self, request: bytes) -> asyncio.Future[TimedResponse]:
        if self.transport.is_closing():
            raise BenchmarkError("the connection was not kept alive")
        self.response = TimedResponse()
        self.response_future = asyncio.get_running_loop().create_future()
        self.transport.write(request)
        return self.response_future

    def data_received(self, data: bytes) -> None:
        self.parser.feed_data(data)

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() == b"x-tierwise-tier":
            self.response.tier = value.decode()

    def on_body(self, chunk: bytes) -> None:
        response = self.response
        response.body += chunk
        if not response.first_token_at and FIRST_TOKEN.encode() in response.body:
            response.first_token_at = perf_counter()

    def on_message_complete(self) -> None:
        self.response.ended_at = perf_counter()
        self.response.status = self.parser.get_status_code()
        if self.response_future and not self.response_future.done():
            self.response_future.set_result(self.response)


async def run_load(
    target: LoadTarget,
    workload: Workload,
    connections: int,
    seconds: float,
    max_requests: int = 200_000,
) -> Timings:
    """Keep `connections` busy for `seconds` or `max_requests` requests, whichever comes first."""
    template, timings, request_indices = (
        RequestTemplate(target, workload),
        Timings(),
        iter(range(max_requests)),
    )
    loop, deadline = asyncio.get_running_loop(), perf_counter() + seconds

    async def run_client(index: int) -> None:
        # Stagger the streams: synchronized ones would share wake-ups, unlike real traffic.
        await asyncio.sleep(workload.token_interval_s * index / connections)
        transport, connection = await loop.create_connection(
            ClientConnection, "127.0.0.1", target.port
        )
        try:
            for _ in request_indices:
                request, sent_at = template.build_request(), perf_counter()
                response = await connection.send_request(request)
                template.verify_response(response)
                timings.total.append(response.ended_at - sent_at)
                if workload.stream:
                    timings.first_token.append(response.first_token_at - sent_at)
                if response.ended_at > deadline:
                    break
        finally:
            transport.close()

    timeout_s = seconds + workload.token_interval_s * workload.tokens + GRACE_SECONDS
    try:
        async with asyncio.timeout(timeout_s), asyncio.TaskGroup() as clients:
            for index in range(connections):
                clients.create_task(run_client(index))
    except* TimeoutError:
        raise BenchmarkError(f"no response within {timeout_s:.0f} s") from None
    except* (BenchmarkError, OSError) as failures:
        raise BenchmarkError(str(failures.exceptions[0])) from None
    return timings
