"""Selects a backend that works on this host, and pools its runners."""

import asyncio
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from msgspec import Struct

from tierwise.core.commands import Execute, ExecutionResult
from tierwise.sandbox.backends import BACKENDS, SandboxBackend, SandboxUnavailableError
from tierwise.sandbox.runner import START_TIMEOUT_S, SandboxRunner

PROBE_RETRY_INTERVAL_S = 60
_PROBE_JOB = Execute("def double(n): return 2 * n", "assert double(2) == 4", START_TIMEOUT_S)


class SandboxProbeResult(Struct, frozen=True):
    """The first working backend, if any, and the error of each backend before it."""

    backend: SandboxBackend | None
    problems: tuple[str, ...]


async def probe_backends(backends: Sequence[SandboxBackend] = BACKENDS) -> SandboxProbeResult:
    problems: list[str] = []
    for backend in backends:
        try:
            runner = await SandboxRunner.start_process(backend)
            try:
                result = await runner.run_job(_PROBE_JOB)
            finally:
                await runner.stop_process()
        except SandboxUnavailableError as error:
            result = ExecutionResult("unknown", str(error))
        if result.result == "passed":
            return SandboxProbeResult(backend, tuple(problems))
        problems.append(f"{backend.name}: {result.reason}")
    return SandboxProbeResult(None, tuple(problems))


class Sandbox:
    """Starts runners on first use. Cancelling a job kills its process."""

    def __init__(
        self, concurrency: int | None = None, backends: Sequence[SandboxBackend] = BACKENDS
    ) -> None:
        self._backends = backends
        self._semaphore = asyncio.Semaphore(concurrency or min(os.cpu_count() or 1, 4))
        self._probe_task: asyncio.Task[SandboxProbeResult] | None = None
        self._probed_at = 0.0
        self._idle_runners: list[SandboxRunner] = []
        self._background_tasks: set[asyncio.Task[None]] = set()

    async def execute_job(self, job: Execute) -> ExecutionResult:
        probe_result = await self.get_probe_result()
        if probe_result.backend is None:
            return ExecutionResult(
                "unknown", f"there is no sandbox: {'; '.join(probe_result.problems)}"
            )
        try:
            async with asyncio.timeout(job.timeout_s):
                await self._semaphore.acquire()
        except TimeoutError:
            return ExecutionResult("unknown", f"the sandbox was busy for {job.timeout_s:g} s")
        try:
            return await self._run_job(probe_result.backend, job)
        except SandboxUnavailableError as error:
            return ExecutionResult("unknown", f"the sandbox failed: {error}")
        finally:
            self._semaphore.release()

    async def close(self) -> None:
        """Call once no job is running."""
        await asyncio.gather(*self._background_tasks, *filter(None, [self._probe_task]))
        while self._idle_runners:
            await self._idle_runners.pop().stop_process()

    async def get_probe_result(self) -> SandboxProbeResult:
        task, now = self._probe_task, time.monotonic()
        has_no_backend = task is not None and task.done() and task.result().backend is None
        if task is None or (has_no_backend and now - self._probed_at > PROBE_RETRY_INTERVAL_S):
            task = self._probe_task = asyncio.create_task(probe_backends(self._backends))
            self._probed_at = now
        return await asyncio.shield(task)

    async def _run_job(self, backend: SandboxBackend, job: Execute) -> ExecutionResult:
        runner = (
            self._idle_runners.pop(0)
            if self._idle_runners
            else await SandboxRunner.start_process(backend)
        )
        try:
            return await runner.run_job(job)
        finally:
            if backend.reusable and runner.has_responded:
                self._idle_runners.append(runner)
            else:
                task = asyncio.create_task(self._replace_runner(runner, backend))
                self._background_tasks.add(task)
                task.add_done_callback(self._background_tasks.discard)

    async def _replace_runner(self, runner: SandboxRunner, backend: SandboxBackend) -> None:
        """Interpreter start-up dominates a job's latency, so start the next runner early."""
        await runner.stop_process()
        # If it cannot start, the next job tries again and reports why.
        with suppress(SandboxUnavailableError):
            if len(self._idle_runners) < 2:
                self._idle_runners.append(await SandboxRunner.start_process(backend))


@contextmanager
def open_blocking_sandbox(
    backends: Sequence[SandboxBackend] = BACKENDS,
) -> Iterator[Callable[[Execute], ExecutionResult]]:
    """Yield an `execute` function for `run_flow`, for callers with no event loop."""
    sandbox = Sandbox(1, backends)
    with asyncio.Runner() as loop:
        try:
            yield lambda job: loop.run(sandbox.execute_job(job))
        finally:
            loop.run(sandbox.close())
