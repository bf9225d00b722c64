"""`HangDetector`: distinguishes a deployment that hangs from one that is generating slowly.

Elapsed time cannot: a reasoning model may send nothing for minutes. So a deployment that has
been silent for `SILENCE_S` is sent a probe of a few tokens. Its calls are aborted only if it
does not answer that either, and another deployment or a fallback can take them.
"""

import asyncio
import time
from collections.abc import Coroutine, Sequence

from tierwise.core import log
from tierwise.core.commands import Call, CallPurpose, Failure, FailureKind
from tierwise.core.request import Request
from tierwise.dialects.registry import get_dialect
from tierwise.upstream.deployment import Deployment
from tierwise.upstream.dispatch import DispatchRecord
from tierwise.upstream.transport import SendResult

SILENCE_S = 10.0
PROBE_TIMEOUT_S = 5.0
# Without a second deployment to compare with, only a much longer silence is evidence.
_UNCONFIRMED_TIMEOUT_FACTOR = 12
_PROBE_MAX_TOKENS = 16

PROBE_REQUEST = Request.from_messages([{"role": "user", "content": "Reply with the word OK."}])
EMBEDDING_PROBE_REQUEST = get_dialect("embeddings").parse_request(
    b'{"model": "", "input": "OK"}', {}
)
_FIRST_BYTE_TIMEOUT = Failure(
    FailureKind.TIMEOUT, "it hung, or exceeded `first_byte_timeout_s`", 504
)


class HangDetector:
    def __init__(self, deployments: Sequence[Deployment], has_fallback: bool) -> None:
        self._deployments = deployments
        self._has_fallback = has_fallback
        # The calls that await their first byte: whether each may be aborted, by its timeout.
        self._pending: dict[Deployment, dict[asyncio.Timeout, bool]] = {d: {} for d in deployments}
        self._silent_since = dict.fromkeys(deployments, 0.0)
        self._timers: dict[Deployment, asyncio.TimerHandle] = {}
        self._tasks: dict[Deployment, asyncio.Task[None]] = {}

    async def send_call(
        self, deployment: Deployment, call: Call, live: bool, record: DispatchRecord
    ) -> SendResult:
        """Send `call` once. The result is a timeout failure if `deployment` is found to hang."""
        pending, is_abortable = self._pending[deployment], not call.request.constraints.effect
        timeout = asyncio.timeout(deployment.model.first_byte_timeout_s if is_abortable else None)
        if not pending:
            self._silent_since[deployment] = time.monotonic()
        if deployment not in self._timers and not deployment.model.command:
            self._schedule_check(deployment, _build_probe(call), SILENCE_S)
        try:
            async with timeout:
                pending[timeout] = is_abortable
                deployment.unanswered_calls.add(timeout)
                result = await deployment.send_call(call, live, record)
        except TimeoutError:
            return _FIRST_BYTE_TIMEOUT
        finally:
            del pending[timeout]
            deployment.unanswered_calls.discard(timeout)
        if not isinstance(result, Failure):
            self._record_response(deployment)
        return result

    def probe_recovery(self, deployment: Deployment, call: Call) -> None:
        """Probe a hung deployment in the background, so that no client waits for it."""
        if deployment not in self._tasks:
            self._start_task(deployment, self._probe_recovery(deployment, _build_probe(call)))

    def _record_response(self, deployment: Deployment) -> None:
        self._silent_since[deployment] = time.monotonic()
        deployment.unanswered_calls.clear()
        deployment.is_hung = False

    def _schedule_check(self, deployment: Deployment, probe: Call, delay_s: float) -> None:
        self._timers[deployment] = asyncio.get_running_loop().call_later(
            delay_s, self._check_silence, deployment, probe
        )

    def _check_silence(self, deployment: Deployment, probe: Call) -> None:
        if not self._pending[deployment]:
            del self._timers[deployment]
            return
        remaining_s = self._silent_since[deployment] + SILENCE_S - time.monotonic()
        if remaining_s <= 0 and deployment not in self._tasks:
            self._start_task(deployment, self._abort_if_hung(deployment, probe))
        # The longer interval limits the probes that one slow response causes.
        self._schedule_check(deployment, probe, remaining_s if remaining_s > 0 else 3 * SILENCE_S)

    def _start_task(self, deployment: Deployment, coroutine: Coroutine[None, None, None]) -> None:
        task = self._tasks[deployment] = asyncio.create_task(coroutine)
        task.add_done_callback(lambda _: self._tasks.pop(deployment))

    async def _abort_if_hung(self, deployment: Deployment, probe: Call) -> None:
        silent_since = self._silent_since[deployment]
        probe_task = asyncio.create_task(deployment.send_call(probe, False, DispatchRecord()))
        try:
            await asyncio.wait([probe_task], timeout=PROBE_TIMEOUT_S)
            if not probe_task.done():
                is_confirmed = await self._probe_another(deployment, probe)
                if not (is_confirmed or self._has_fallback):
                    return
                factor = 1 if is_confirmed else _UNCONFIRMED_TIMEOUT_FACTOR
                await asyncio.wait([probe_task], timeout=factor * PROBE_TIMEOUT_S)
            if probe_task.done() and not _is_timeout(probe_task.result()):
                return
        finally:
            probe_task.cancel()
        if self._silent_since[deployment] != silent_since:
            return
        log.warning("deployment_hung", model=probe.model, deployment=deployment.name)
        deployment.is_hung = True
        deployment.breaker.open_circuit(time.monotonic())
        for timeout, is_abortable in self._pending[deployment].items():
            if is_abortable and not timeout.expired():
                timeout.reschedule(0)

    async def _probe_another(self, deployment: Deployment, probe: Call) -> bool:
        others = (d for d in self._deployments if d is not deployment and not d.breaker.is_open)
        other = min(others, key=lambda d: len(d.unanswered_calls), default=None)
        return other is not None and await _send_probe(other, probe, PROBE_TIMEOUT_S)

    async def _probe_recovery(self, deployment: Deployment, probe: Call) -> None:
        if await _send_probe(deployment, probe, _UNCONFIRMED_TIMEOUT_FACTOR * PROBE_TIMEOUT_S):
            self._record_response(deployment)
            deployment.breaker.record_success()


def _build_probe(call: Call) -> Call:
    is_embedding = call.request.dialect == "embeddings"
    request = EMBEDDING_PROBE_REQUEST if is_embedding else PROBE_REQUEST
    return Call(call.model, request, CallPurpose.ANSWER, max_tokens=_PROBE_MAX_TOKENS)


def _is_timeout(result: SendResult) -> bool:
    return isinstance(result, Failure) and result.kind == FailureKind.TIMEOUT


async def _send_probe(deployment: Deployment, probe: Call, timeout_s: float) -> bool:
    """Return whether `deployment` responded in time, without an endpoint error."""
    try:
        async with asyncio.timeout(timeout_s):
            result = await deployment.send_call(probe, False, DispatchRecord())
    except TimeoutError:
        return False
    return not (isinstance(result, Failure) and result.is_endpoint_error)
