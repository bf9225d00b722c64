"""Every use of uvicorn's internals: an HTTP protocol with limits, and the worker supervisor."""

import os
import signal
import socket
from asyncio import Transport
from collections.abc import Callable
from typing import cast

import httptools
from prometheus_client.multiprocess import mark_process_dead
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle
from uvicorn.supervisors import Multiprocess

from tierwise.api.asgi import CONNECTION_KEY

MAX_HEADER_BYTES = 64 * 2**10
TCP_TIMEOUT_S = 120


def configure_tcp_timeouts(listener: socket.socket) -> None:
    """Make the kernel close a connection whose peer stops reading or becomes unreachable."""
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # Linux alone
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, TCP_TIMEOUT_S)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, TCP_TIMEOUT_S * 1000)


class _HeaderBufferTransport:
    """Replaces a response's transport until its second write."""

    def __init__(self, cycle: RequestResponseCycle) -> None:
        self._cycle, self._transport, self._buffered_headers = cycle, cycle.transport, b""
        self.close, self.is_closing = cycle.transport.close, cycle.transport.is_closing

    def write(self, data: bytes) -> None:
        if self._buffered_headers:
            self._cycle.transport = self._transport
            self._transport.writelines((self._buffered_headers, data))
        else:
            self._buffered_headers = data


class HttpConnection(HttpToolsProtocol):
    """A `ClientConnection` that costs far less than a task that waits on `receive`."""

    _header_bytes: int | None = None  # of headers that are still arriving
    on_disconnect: Callable[[], None] | None = None

    @property
    def is_uploading(self) -> bool:
        return self.cycle.more_body

    @property
    def is_closed(self) -> bool:
        return self.transport.is_closing()

    @property
    def is_write_paused(self) -> bool:
        return self.flow.write_paused

    def join_next_writes(self) -> None:
        """Write the headers with the first body chunk, which saves a system call and a packet."""
        if self.cycle.transport is self.transport and not self.pipeline:
            self.cycle.transport = cast(Transport, _HeaderBufferTransport(self.cycle))

    def connection_made(self, transport) -> None:  # type: ignore[no-untyped-def]
        super().connection_made(transport)
        self.app_state = {**self.app_state, CONNECTION_KEY: self}
        self._start_idle_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self.on_disconnect:
            self.on_disconnect()

    def data_received(self, data: bytes | memoryview) -> None:
        if self.parser is None:  # the connection is lost
            return
        self._unset_keepalive_if_required()
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError:
            self.send_400_response("The request is not valid HTTP.")
            return
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(bytes(data[upgrade.args[0] :]))
            return
        cycle = self.cycle
        if cycle and cycle.scope is self.scope:
            self._header_bytes = None
        else:
            # The first part is not counted, since it may begin with the last request's body.
            self._header_bytes = 0 if self._header_bytes is None else self._header_bytes + len(data)
            if self._header_bytes > MAX_HEADER_BYTES:
                self.send_400_response(f"The headers pass the limit of {MAX_HEADER_BYTES} bytes.")
                return
        if not cycle or cycle.response_complete:
            self._start_idle_timer()

    def _start_idle_timer(self) -> None:
        self.timeout_keep_alive_task = self.loop.call_later(
            self.timeout_keep_alive, self.timeout_keep_alive_handler
        )

    def _should_upgrade(self) -> bool:
        """Defer a request that offers an upgrade until `_decline_upgrade` parses it again."""
        return True

    def _decline_upgrade(self, remaining_data: bytes) -> None:
        """Java's client offers HTTP/2 with every request, and the parser then skips the body."""
        method = self.parser.get_method()
        if method == b"CONNECT":
            self.send_400_response("This is not a forward proxy.")
            return
        lines = [b"%b %b HTTP/1.1" % (method, self.url)]
        lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self.data_received(b"\r\n".join([*lines, b"", remaining_data]))


class WorkerSupervisor(Multiprocess):
    def handle_hup(self) -> None:
        """Forward SIGHUP, so that workers reload in place. A restart would abort their streams."""
        for process in self.processes:
            if process.pid and process.is_ready():
                os.kill(process.pid, signal.SIGHUP)

    def keep_subprocess_alive(self) -> None:
        previous_pids = {process.pid for process in self.processes}
        super().keep_subprocess_alive()
        for pid in previous_pids - {process.pid for process in self.processes}:
            mark_process_dead(pid)  # type: ignore[no-untyped-call]

    def get_failure_exit_codes(self) -> list[int]:
        """After a graceful shutdown, a worker raises the signal that requested it again."""
        graceful = (-signal.SIGTERM, -signal.SIGINT)
        return [p.exitcode for p in self.processes if p.exitcode and p.exitcode not in graceful]
