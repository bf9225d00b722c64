"""The interface of a client connection, and its implementation for any ASGI caller."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Protocol

from starlette.types import Message, Receive, Scope, Send

CONNECTION_KEY = "tierwise.connection"


class ClientConnection(Protocol):
    on_disconnect: Callable[[], None] | None  # called when the client disconnects

    @property
    def is_uploading(self) -> bool:
        """Whether reading the rest of the request's body may block."""

    @property
    def is_closed(self) -> bool: ...

    @property
    def is_write_paused(self) -> bool: ...

    def join_next_writes(self) -> None:
        """A hint that a response's headers and first body chunk may share one write."""


ConnectionHandler = Callable[[Scope, Receive, Send, ClientConnection], Coroutine[None, None, None]]


def find_connection(scope: Scope) -> ClientConnection | None:
    """Return the connection that `tierwise serve` provides, or None under another caller."""
    state = scope.get("state")
    return state.get(CONNECTION_KEY) if state else None


class AsgiConnection:
    """A `ClientConnection` for one request, which uses only `receive` and `send`."""

    def __init__(self, receive: Receive, send: Send) -> None:
        self.on_disconnect: Callable[[], None] | None = None
        self.is_uploading = True
        self.is_closed = self.is_write_paused = False
        self._receive = receive
        self._send = send
        self._listener: asyncio.Task[None] | None = None

    def join_next_writes(self) -> None:
        """ASGI has no means to combine writes."""

    async def run_handler(self, handler: ConnectionHandler, scope: Scope) -> None:
        """Run `handler` in its own task, since a disconnect must not cancel the caller's task."""
        caller = asyncio.current_task()
        assert caller
        cancellation_count = caller.cancelling()
        try:
            await asyncio.create_task(handler(scope, self._receive_body, self._send_message, self))
        except asyncio.CancelledError:
            # A handler that never suspends after a disconnect ends with the cancellation pending.
            if not self.is_closed:
                raise
        finally:
            if self._listener:
                self._listener.cancel()
        if caller.cancelling() > cancellation_count:  # the handler suppressed the CancelledError
            raise asyncio.CancelledError

    async def _receive_body(self) -> Message:
        message = await self._receive()
        if message["type"] == "http.request" and not message.get("more_body"):
            self.is_uploading = False
            self._listener = asyncio.create_task(self._wait_for_disconnect())
        return message

    async def _send_message(self, message: Message) -> None:
        self.is_write_paused = True
        try:
            await self._send(message)
        except OSError:  # how ASGI 2.4 reports a closed connection
            self._report_disconnect()
        finally:
            self.is_write_paused = False

    async def _wait_for_disconnect(self) -> None:
        if (await self._receive())["type"] == "http.disconnect":
            self._report_disconnect()

    def _report_disconnect(self) -> None:
        was_closed, self.is_closed = self.is_closed, True
        if self.on_disconnect and not was_closed:
            self.on_disconnect()
