"""`ProgramTransport`: runs a local program, with the prompt on stdin and the response on stdout."""

import asyncio
import os
import shutil
import signal
from contextlib import suppress
from subprocess import DEVNULL, PIPE

from tierwise.config.models import Model
from tierwise.core.commands import Failure, FailureKind
from tierwise.core.errors import UsageError
from tierwise.core.request import Request
from tierwise.core.response import ModelResponse, Usage
from tierwise.core.target import UpstreamTarget
from tierwise.upstream.dispatch import DispatchRecord
from tierwise.upstream.request_builder import PreparedRequest
from tierwise.upstream.secrets import Redactor
from tierwise.upstream.transport import (
    MAX_RESPONSE_BYTES,
    TIMEOUT_FAILURE,
    can_escalate,
    get_draft_timeout_s,
)


class ProgramTransport:
    def __init__(self, name: str, model: Model, secret_names: set[str], redact: Redactor) -> None:
        if shutil.which(model.command[0]) is None:
            raise UsageError(
                f"models.{name}.command: {model.command[0]!r} is not a program that can be run; "
                "write its full path"
            )
        hidden_names = secret_names - {model.key_env}
        # A client's prompt may control the program, so its environment has only its own key.
        self._environment = {
            variable: value
            for variable, value in os.environ.items()
            if variable not in hidden_names and not variable.startswith("TIERWISE_")
        }
        self._model = model
        self._redact = redact
        self._semaphore = asyncio.Semaphore(model.processes)

    async def send_request(
        self, request: PreparedRequest, record: DispatchRecord
    ) -> ModelResponse | Failure:
        model = self._model
        timeout_s = get_draft_timeout_s(model) if can_escalate(request.call) else model.timeout_s
        try:
            async with asyncio.timeout(timeout_s), self._semaphore:
                output, exit_status = await self._run_process(b"".join(request.body))
        except TimeoutError:
            return TIMEOUT_FAILURE
        except OSError as error:
            return Failure(FailureKind.CONNECTION, f"it could not be started ({error.strerror})")
        if exit_status is None:
            return Failure(
                FailureKind.MALFORMED, f"its response is larger than {MAX_RESPONSE_BYTES} bytes"
            )
        if exit_status:
            return Failure(FailureKind.STATUS, f"it exited with status {exit_status}")
        text = self._redact(output.decode(errors="replace")).removesuffix("\n")
        return ModelResponse(text, usage=Usage(estimated=True))

    async def count_tokens(self, request: Request, target: UpstreamTarget) -> None:
        """A program has no token counting endpoint."""

    async def fetch_shutdown_date(self) -> None:
        """A program has no model list."""

    async def _run_process(self, prompt: bytes) -> tuple[bytes, int | None]:
        process = await asyncio.create_subprocess_exec(
            *self._model.command,
            stdin=PIPE,
            stdout=PIPE,
            stderr=DEVNULL,  # it may quote the prompt, which must not be logged
            env=self._environment,
            start_new_session=True,
        )
        assert process.stdin and process.stdout
        try:
            # asyncio writes the prompt while stdout is read, so a full pipe blocks neither side.
            with suppress(RuntimeError):  # the program has exited already
                process.stdin.write(prompt)
                process.stdin.close()
            try:
                return await process.stdout.readexactly(MAX_RESPONSE_BYTES + 1), None
            except asyncio.IncompleteReadError as error:
                return error.partial, await process.wait()
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
