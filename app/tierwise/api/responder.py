"""Sends one HTTP response, and detects a client disconnect."""

import asyncio
import math
import time

from starlette.types import Send

from tierwise.api.asgi import ClientConnection
from tierwise.core.commands import Failure, FailureKind
from tierwise.core.errors import RequestError
from tierwise.dialects.base import Dialect
from tierwise.runtime.executor import ResponseStream

KEEP_ALIVE_S = 15.0
# Writes dominate the CPU cost of a stream, so chunks that arrive above 60 Hz are coalesced.
COALESCE_INTERVAL_S = 0.016
_FAST_READ_THRESHOLD, _MAX_COALESCED_BYTES = 8, 8192

_JSON_HEADER = (b"content-type", b"application/json")
_SSE_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
)


class ResponseSender:
    def __init__(self, dialect: Dialect, connection: ClientConnection, send: Send) -> None:
        self.response_headers: list[tuple[bytes, bytes]] = []
        self.is_disconnected = False
        self._keep_alive_event = b""
        self._stream: ResponseStream | None = None
        self._dialect = dialect
        self._connection = connection
        self._send = send
        self._has_started = self._has_ended = self._is_opaque = False
        self._handler: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None

    def watch_disconnect(self, keep_alive_event: bytes | None) -> None:
        """Cancel the calling task, and so its upstream call, if the client disconnects.

        For a streaming request, also send `keep_alive_event` every `KEEP_ALIVE_S`.
        """
        self._handler = asyncio.current_task()
        self._connection.on_disconnect = self._handle_disconnect
        if self._connection.is_closed:
            self._handle_disconnect()
        elif keep_alive_event is not None:
            self._keep_alive_event = keep_alive_event
            self._schedule_keep_alive()

    def release_connection(self) -> None:
        # The connection may already be serving its next request.
        if self._connection.on_disconnect == self._handle_disconnect:
            self._connection.on_disconnect = None
        if self._timer:
            self._timer.cancel()

    def _handle_disconnect(self) -> None:
        if self._handler and not self._has_ended:
            self.is_disconnected = True
            self._handler.cancel()

    def _schedule_keep_alive(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(KEEP_ALIVE_S, self._send_keep_alive)

    def _send_keep_alive(self) -> None:
        async def send_unless_ended() -> None:
            if not self._has_ended:
                await self.send_events(self._keep_alive_event)

        # Under backpressure the write would block, and could complete after the last event.
        if not self._connection.is_write_paused:
            self._keep_alive_task = asyncio.create_task(send_unless_ended())
        self._schedule_keep_alive()

    async def send_body(self, status: int, body: bytes) -> None:
        self._has_started = self._has_ended = True
        headers = [_JSON_HEADER, (b"content-length", b"%d" % len(body)), *self.response_headers]
        self._connection.join_next_writes()
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
        await self._send({"type": "http.response.body", "body": body})

    async def send_events(self, data: bytes, is_last: bool = False) -> None:
        self._has_ended = is_last
        if not self._has_started:
            self._has_started = True
            headers = [*_SSE_HEADERS, *self.response_headers]
            self._connection.join_next_writes()
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._send({"type": "http.response.body", "body": data, "more_body": not is_last})

    async def start_response(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        """Start a body of any content type. A later error can only abort the connection."""
        self._has_started = self._is_opaque = True
        headers = [*headers, *self.response_headers]
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def send_chunk(self, data: bytes, is_last: bool = False) -> None:
        self._has_ended = is_last
        await self._send({"type": "http.response.body", "body": data, "more_body": not is_last})

    async def relay_stream(self, stream: ResponseStream, model: str) -> None:
        self._stream, data, fast_read_count = stream, stream.first_bytes, 0
        while not stream.is_finished:
            await self.send_events(data)
            if fast_read_count > _FAST_READ_THRESHOLD:
                await asyncio.sleep(COALESCE_INTERVAL_S)
            read_started_at = time.monotonic()
            data = await stream.read_chunk()
            is_fast = (
                time.monotonic() - read_started_at < COALESCE_INTERVAL_S
                and len(data) < _MAX_COALESCED_BYTES
            )
            fast_read_count = fast_read_count + 1 if is_fast else 0
        await self.send_events(data, is_last=stream.failure is None)
        if stream.failure:
            await self.send_failure(model, stream.failure)

    async def send_error(self, error: RequestError, failure: Failure | None = None) -> None:
        """Send `error` as an event if the HTTP status has been sent, or else as the body."""
        if self._has_ended or self._is_opaque:
            return
        if self._has_started:
            if self._stream:
                event = self._stream.encode_error(error)
            else:
                event = self._dialect.encode_error_event(error)
            await self.send_events(event, is_last=True)
            return
        self.response_headers += [
            (name.encode(), value.encode()) for name, value in error.headers.items()
        ]
        if failure and failure.status == error.status:
            await self.send_body(error.status, self._dialect.encode_failure(failure, error))
        else:
            await self.send_body(error.status, self._dialect.encode_error(error))

    async def send_failure(self, model: str, failure: Failure) -> None:
        await self.send_error(_to_request_error(model, failure), failure)


def _to_request_error(model: str, failure: Failure) -> RequestError:
    if failure.kind == FailureKind.UNSUPPORTED:
        return RequestError(failure.message, code="unsupported_feature")
    message = f"The model {model!r} failed: {failure.message}"
    if failure.status == 401:
        # Forwarded, a 401 would blame the client's key and quote part of the upstream key.
        message = f"The model {model!r} refused the proxy's key."
        headers = {"x-should-retry": "false"}
        return RequestError(message, status=502, code="upstream_key_refused", headers=headers)
    retry_after_s = failure.retry_after_s
    return RequestError(
        message,
        status=failure.status if 400 <= failure.status < 600 else 502,
        code=failure.code or f"upstream_{failure.kind}",
        headers=None if retry_after_s is None else {"retry-after": str(math.ceil(retry_after_s))},
    )
