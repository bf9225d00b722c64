"""`LiveStream`: an upstream's response while it is streaming."""

import time
from collections.abc import Awaitable, Callable
from typing import Protocol

from tierwise.core.commands import Failure
from tierwise.core.errors import InvalidResponseError
from tierwise.dialects import sse
from tierwise.dialects.base import StreamRelay

# The text is buffered for the ledger. An event takes about 300 bytes, or 2,000 with logprobs.
MAX_STREAM_BYTES = 256 * 2**20


class StreamSource(Protocol):
    """A transport's response body."""

    error_types: tuple[type[Exception], ...]  # the exceptions that mean an upstream failure
    read_chunk: Callable[[], Awaitable[bytes]]  # returns no bytes at the end of the body

    async def drain_body(self) -> None: ...
    def close(self) -> None: ...
    def build_failure(self, error: BaseException) -> Failure: ...


class LiveStream:
    """Yields the client's bytes. Once `is_finished`, `failure` is set if the stream failed."""

    def __init__(self, source: StreamSource, relay: StreamRelay, idle_timeout_s: float) -> None:
        self.relay = relay
        self.is_finished = False
        self.failure: Failure | None = None
        self.close = source.close
        self._source = source
        self._splitter = sse.EventSplitter()
        self._idle_timeout_s = idle_timeout_s
        self._remaining_bytes = MAX_STREAM_BYTES

    async def read_chunk(self) -> bytes:
        """Return the next bytes for the client, which are empty only once `is_finished`."""
        output: list[bytes] = []
        idle_since = None
        try:
            while not output:
                chunk = await self._source.read_chunk()
                self._remaining_bytes -= len(chunk)
                if self._remaining_bytes < 0:
                    raise InvalidResponseError(
                        f"its stream is longer than {MAX_STREAM_BYTES} bytes"
                    )
                if events := self._splitter.feed_chunk(chunk):
                    idle_since = None
                elif chunk:  # a gateway's SSE comments reset the socket timeout, but are not output
                    idle_since = idle_since or time.monotonic()
                    if time.monotonic() - idle_since > self._idle_timeout_s:
                        raise TimeoutError
                for data in events:
                    if encoded := self.relay.feed_event(data):
                        output.append(encoded)
                if not chunk or self.relay.finished:
                    output.append(self.relay.end_stream())
                    self.is_finished = True
                    await self._source.drain_body()
        except self._source.error_types as error:
            self.is_finished = True
            self.failure = self._source.build_failure(error)
        return b"".join(output)
