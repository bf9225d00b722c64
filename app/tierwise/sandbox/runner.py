"""The proxy's handle on one runner process."""

import asyncio
import os
import signal
from asyncio.subprocess import PIPE, STDOUT, Process
from contextlib import suppress

import msgspec

from tierwise.core.commands import Execute, ExecutionResult
from tierwise.sandbox.backends import SandboxBackend, SandboxUnavailableError

START_TIMEOUT_S = 20
MAX_REASON_LENGTH = 200


class SandboxRunner:
    def __init__(self, process: Process) -> None:
        assert process.stdin and process.stdout
        self._process, self._input, self._output = process, process.stdin, process.stdout
        self.has_responded = False

    @classmethod
    async def start_process(cls, backend: SandboxBackend) -> SandboxRunner:
        """Return without waiting for the runner to become ready."""
        try:
            process = await asyncio.create_subprocess_exec(
                *backend.command(),
                stdin=PIPE,
                stdout=PIPE,
                stderr=STDOUT,
                env={},
                start_new_session=True,
            )
        except OSError as error:
            raise SandboxUnavailableError(f"it could not be started: {error}") from None
        return cls(process)

    async def run_job(self, job: Execute) -> ExecutionResult:
        self.has_responded = False
        await self._wait_until_ready()
        try:
            async with asyncio.timeout(job.timeout_s):
                self._input.write(msgspec.json.encode(job) + b"\n")
                result = msgspec.json.decode(await self._output.readline(), type=ExecutionResult)
        except TimeoutError:
            return ExecutionResult("failed", f"the code ran for over {job.timeout_s:g} s")
        except ValueError, ConnectionError:
            return ExecutionResult("failed", "the run ended before the tests did")
        self.has_responded = True
        return ExecutionResult(result.result, result.reason[:MAX_REASON_LENGTH])

    async def _wait_until_ready(self) -> None:
        last_output = b"it stopped without a message"
        try:
            async with asyncio.timeout(START_TIMEOUT_S):
                async for line in self._output:
                    if line == b"ready\n":
                        return
                    last_output = line
        except TimeoutError:
            raise SandboxUnavailableError(f"it did not start in {START_TIMEOUT_S} s") from None
        raise SandboxUnavailableError(last_output.decode(errors="replace").strip())

    async def stop_process(self) -> None:
        if self._process.returncode is None:
            # macOS refuses to signal a group that holds only exited processes.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._input.close()
        while await self._output.read(1 << 16):
            pass
        await self._process.wait()
