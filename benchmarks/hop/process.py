"""Runs a server on loopback, and reads the resource usage of its process tree."""

import asyncio
import os
import signal
import socket
import subprocess
import tempfile
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter
from typing import Any

import aiohttp
import psutil

from benchmarks.hop import BenchmarkError

START_TIMEOUT_S = 180
MEGABYTE = 1_000_000


@dataclass(frozen=True)
class LaunchSpec:
    """How to start a server in its own empty directory."""

    command: Sequence[str | Path]
    port: int | None  # None where the server picks its own
    files: Mapping[str, str] = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=dict)
    ready_path: str | None = None  # for a server that listens before it can serve


class ServerProcess:
    def __init__(self, launch: LaunchSpec, directory: Path) -> None:
        self.directory, self.log = directory, directory / "log"
        for name, text in launch.files.items():
            (directory / name).write_text(text)
        # Nothing else is inherited, so no real key, database or proxy setting reaches it.
        environment = {"PATH": os.environ["PATH"], "HOME": str(directory), **launch.environment}
        self.port = launch.port or 0
        self.launched_at = perf_counter()
        with self.log.open("wb") as log:
            self.root = psutil.Popen(
                launch.command,
                cwd=directory,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def _map_processes(self, read: Callable[[psutil.Process], Any]) -> list[Any]:
        if self.root.poll() is not None:
            raise BenchmarkError(
                f"the server exited: {self.log.read_text(errors='replace')[-1500:]}"
            )
        values = []
        for process in (self.root, *self.root.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                values.append(read(process))
        return values

    def get_cpu_seconds(self) -> float:
        """User and system time, with that of children that have ended."""
        return float(sum(self._map_processes(lambda process: sum(process.cpu_times()[:4]))))

    def get_memory_mb(self) -> float:
        return float(sum(self._map_processes(lambda process: process.memory_info().rss))) / MEGABYTE

    def get_listen_addresses(self) -> set[tuple[str, int]]:
        sockets = (
            s
            for connections in self._map_processes(lambda p: p.net_connections("tcp"))
            for s in connections
        )
        return {tuple(s.laddr) for s in sockets if s.status == psutil.CONN_LISTEN}

    async def wait_for_port(self) -> None:
        while perf_counter() < self.launched_at + START_TIMEOUT_S:
            if self.port and self.root.poll() is None:
                with suppress(ConnectionError), socket.create_connection(("127.0.0.1", self.port)):
                    return
            else:
                self.port = next((port for _, port in self.get_listen_addresses()), 0)
            await asyncio.sleep(0.01)
        raise BenchmarkError(f"the server did not listen within {START_TIMEOUT_S} s")

    async def wait_until_ready(self, path: str) -> None:
        while True:
            try:
                await self.get_json(path)
                return
            except BenchmarkError:
                if (
                    self.root.poll() is not None
                    or perf_counter() > self.launched_at + START_TIMEOUT_S
                ):
                    raise
            await asyncio.sleep(0.01)

    async def get_json(self, path: str, headers: Mapping[str, str] | None = None) -> Any:
        url = f"http://127.0.0.1:{self.port}{path}"
        try:
            async with aiohttp.request("GET", url, headers=headers) as response:
                response.raise_for_status()
                return await response.json()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise BenchmarkError(f"GET {path}: {error}") from None

    def stop(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.root.pid, signal.SIGKILL)
        self.root.wait()


@asynccontextmanager
async def run_server(launch: LaunchSpec, listens: bool = True) -> AsyncIterator[ServerProcess]:
    with tempfile.TemporaryDirectory(prefix="tierwise-hop-") as directory:
        server = ServerProcess(launch, Path(directory))
        try:
            if listens:
                await server.wait_for_port()
            if exposed := {host for host, _ in server.get_listen_addresses()} - {"127.0.0.1"}:
                raise BenchmarkError(f"the server listens beyond loopback, on {', '.join(exposed)}")
            if launch.ready_path:
                await server.wait_until_ready(launch.ready_path)
            yield server
        finally:
            server.stop()
