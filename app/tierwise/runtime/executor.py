"""Executes the commands of pure decision logic, and records the cost of each call."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from tierwise.core.commands import (
    NOT_RUN,
    Call,
    CallPurpose,
    Command,
    Execute,
    ExecutionResult,
    Failure,
    FailureKind,
    Flow,
    Outcome,
    ParallelCalls,
)
from tierwise.core.decision import Attempt, Decision
from tierwise.core.error_messages import sanitize_error_message
from tierwise.core.errors import RequestError
from tierwise.routing.deadline import DEADLINE_EXCEEDED
from tierwise.store.ledger import CallRecord
from tierwise.upstream.client import Upstream
from tierwise.upstream.dispatch import DispatchRecord
from tierwise.upstream.live_stream import LiveStream

CANCELLED = Failure(FailureKind.CANCELLED, "the request was cancelled", 499)
_STREAMING_OUTCOME = Outcome()

SandboxExecutor = Callable[[Execute], Awaitable[ExecutionResult]]


@dataclass(slots=True)
class _StreamingCall:
    """A call whose stream is open, and which has not been billed yet."""

    call: Call
    started_at: float
    dispatch: DispatchRecord
    stream: LiveStream
    first_bytes: bytes
    outcome: Outcome  # provisional; what the flow is sent


class CommandExecutor:
    """Executes the flows of one request or audit.

    `call_records` is in order of completion. A stream ends before the next command starts, so
    only the members of one `ParallelCalls` overlap.
    """

    def __init__(
        self, upstreams: Mapping[str, Upstream], execute: SandboxExecutor | None = None
    ) -> None:
        self.call_records: list[CallRecord] = []
        self.call_end_times: list[float] = []  # Unix time of each of `call_records`
        self.dispatches: dict[str, DispatchRecord] = {}  # of each model's latest call
        # Applied to every call, which a key's budget may shorten or refuse.
        self.authorize_call: Callable[[Call], Awaitable[Call | Failure]] | None = None
        self._upstreams = upstreams
        self._execute = execute

    @property
    def cost_usd(self) -> float:
        return sum([record.cost_usd for record in self.call_records])

    async def run_flow[T](self, flow: Flow[T]) -> T:
        """Run `flow` with every response buffered."""
        result: object = None
        while True:
            try:
                command = flow.send(result)
            except StopIteration as stop:
                value: T = stop.value
                return value
            result = await self._execute_command(command)

    async def run_streaming_flow(self, flow: Flow[Decision]) -> Decision | ResponseStream:
        """Run a cascade for a streaming client. The caller must close a `ResponseStream`.

        A stream stays open only if the flow's very next step is to serve it. Any other step ends
        its attempt: another command, an exception, or a decision for another tier.
        """
        result: object = None
        pending: _StreamingCall | None = None
        while True:
            try:
                command = flow.send(result)
            except StopIteration as stop:
                decision: Decision = stop.value
                outcome = decision.served.outcome
                assert outcome
                if pending and not outcome.failure and outcome.response is pending.outcome.response:
                    stream, pending = ResponseStream(self, pending, decision), None
                    return stream
                if outcome.response and outcome.response.partial:
                    message = f"tier {decision.served.tier!r} was accepted after its stream closed"
                    raise RuntimeError(message) from None
                return decision
            finally:
                if pending:
                    self.close_stream(pending)
                    pending = None
            if isinstance(command, Call) and (
                command.purpose == CallPurpose.ANSWER or command.first_tokens is not None
            ):
                result = await self._open_stream(command)
                if isinstance(result, _StreamingCall):
                    pending, result = result, result.outcome
            else:
                result = await self._execute_command(command)

    def _execute_command(self, command: Command) -> Awaitable[object]:
        if isinstance(command, Call):
            return self._execute_call(command)
        if isinstance(command, ParallelCalls):
            return self._execute_parallel(command.calls)
        return self._execute_code(command)

    async def _execute_code(self, command: Execute) -> ExecutionResult:
        return await self._execute(command) if self._execute else NOT_RUN

    async def _execute_parallel(self, calls: tuple[Call, ...]) -> list[Outcome]:
        if len(calls) == 1:
            return [await self._execute_call(calls[0])]
        # Unlike `gather`, a group waits for its cancelled calls, so each is billed in time.
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(self._execute_call(call)) for call in calls]
        return [task.result() for task in tasks]

    async def _execute_call(self, call: Call) -> Outcome:
        if self.authorize_call:
            if isinstance(authorized := await self.authorize_call(call), Failure):
                return Outcome(failure=authorized)
            call = authorized
        upstream, started_at = self._upstreams[call.model], time.monotonic()
        dispatch = self.dispatches[call.model] = DispatchRecord()
        try:
            if call.within_s is None:  # even `asyncio.timeout(None)` costs microseconds
                return self._record_call(
                    call, await upstream.execute_call(call, dispatch), dispatch
                )
            async with asyncio.timeout(call.within_s):
                return self._record_call(
                    call, await upstream.execute_call(call, dispatch), dispatch
                )
        except TimeoutError:
            return self._abort_call(call, DEADLINE_EXCEEDED, started_at, dispatch)
        except asyncio.CancelledError:
            self._abort_call(call, CANCELLED, started_at, dispatch)
            raise

    async def _open_stream(self, call: Call) -> Outcome | _StreamingCall:
        """Start a streamed call. An `Outcome` means that it has already ended and been billed."""
        if self.authorize_call:
            if isinstance(authorized := await self.authorize_call(call), Failure):
                return Outcome(failure=authorized)
            call = authorized
        started_at = time.monotonic()
        dispatch = self.dispatches[call.model] = DispatchRecord()
        try:
            if call.within_s is None:
                opened = await self._upstreams[call.model].open_stream(call, dispatch)
            else:
                async with asyncio.timeout(call.within_s):
                    opened = await self._upstreams[call.model].open_stream(call, dispatch)
        except TimeoutError:
            return self._abort_call(call, DEADLINE_EXCEEDED, started_at, dispatch)
        except asyncio.CancelledError:
            self._abort_call(call, CANCELLED, started_at, dispatch)
            raise
        if isinstance(opened, Outcome):
            return self._record_call(call, opened, dispatch)
        pending = _StreamingCall(call, started_at, dispatch, *opened, _STREAMING_OUTCOME)
        if call.first_tokens is None:
            return pending
        elapsed_s = time.monotonic() - started_at
        try:
            async with asyncio.timeout(call.within_s and call.within_s - elapsed_s):
                await self._read_first_tokens(pending, call.first_tokens)
        except TimeoutError:
            return self.close_stream(pending, DEADLINE_EXCEEDED)
        except BaseException:
            self.close_stream(pending)
            raise
        return self.close_stream(pending) if pending.stream.failure else pending

    def _abort_call(
        self, call: Call, cause: Failure, started_at: float, dispatch: DispatchRecord
    ) -> Outcome:
        upstream = self._upstreams[call.model]
        outcome = upstream.build_outcome(call.request, cause, started_at, None, dispatch)
        return self._record_call(call, outcome, dispatch)

    async def _read_first_tokens(self, pending: _StreamingCall, token_count: int) -> None:
        """Buffer the tokens that the gate scores, and make them the provisional outcome."""
        stream, chunks = pending.stream, [pending.first_bytes]
        while not (stream.is_finished or _has_tokens(stream, token_count)):
            chunks.append(await stream.read_chunk())
        if stream.failure:
            return
        pending.first_bytes, response = b"".join(chunks), stream.relay.build_response()
        if not stream.is_finished:
            response = replace(response, finish="stop", partial=True)
        upstream = self._upstreams[pending.call.model]
        pending.outcome = upstream.build_outcome(pending.call.request, response, pending.started_at)

    def close_stream(self, pending: _StreamingCall, cause: Failure = CANCELLED) -> Outcome:
        """Close and bill a stream. `cause` is its failure if it has not finished."""
        call, stream = pending.call, pending.stream
        stream.close()
        upstream, response = self._upstreams[call.model], stream.relay.build_response()
        result = stream.failure or (response if stream.is_finished else cause)
        outcome = upstream.build_outcome(
            call.request, result, pending.started_at, response, pending.dispatch
        )
        return self._record_call(call, outcome, pending.dispatch)

    def _record_call(self, call: Call, outcome: Outcome, dispatch: DispatchRecord) -> Outcome:
        code = message = None
        if failure := outcome.failure:
            code = _get_failure_code(failure)
            # The upstream wrote these messages, so they can quote the request.
            if failure.kind in (FailureKind.STATUS, FailureKind.MALFORMED):
                message = sanitize_error_message(failure.message, call.request)
            elif failure.kind in (FailureKind.TIMEOUT, FailureKind.CONNECTION):
                message = failure.message
        retried = tuple(map(_get_failure_code, dispatch.retried)) if dispatch.retried else ()
        latency_s = round(outcome.latency_s, 4)
        self.call_records.append(
            CallRecord(
                call.model,
                call.purpose,
                outcome.usage,
                outcome.cost_usd,
                latency_s,
                code,
                message,
                retried,
            )
        )
        self.call_end_times.append(time.time())
        return outcome


def _get_failure_code(failure: Failure) -> str:
    return str(failure.status) if failure.kind == FailureKind.STATUS else failure.kind


def _has_tokens(stream: LiveStream, token_count: int) -> bool:
    """With a `token_count` of 0, wait for any content: until then the request can escalate."""
    if token_count:
        return len(stream.relay.logprobs) >= token_count
    response = stream.relay.build_response()
    return bool(response.text or response.tool_calls or response.reasoning or response.refusal)


class ResponseStream:
    """The served attempt of a cascade, still arriving. `close` returns the cascade's decision."""

    def __init__(
        self, executor: CommandExecutor, pending: _StreamingCall, provisional: Decision
    ) -> None:
        self.attempts: tuple[Attempt, ...] = provisional.attempts  # the last has no final outcome
        self.first_bytes = pending.first_bytes
        # Bound directly, so that relaying a chunk costs no extra coroutine.
        self.read_chunk: Callable[[], Awaitable[bytes]] = pending.stream.read_chunk
        self._executor = executor
        self._pending = pending
        self._stream = pending.stream
        self._is_cheap = provisional.cheap
        self._captured: bytearray | None = None
        self._max_captured_bytes = 0

    @property
    def is_finished(self) -> bool:
        return self._stream.is_finished

    @property
    def failure(self) -> Failure | None:
        return self._stream.failure

    @property
    def captured_body(self) -> bytes | None:
        """All bytes read, or None if they were not captured or exceeded the limit."""
        return None if self._captured is None else bytes(self._captured)

    def encode_error(self, error: RequestError) -> bytes:
        """Encode `error` as the next event of this stream."""
        return self._stream.relay.encode_error(error)

    def start_capture(self, max_bytes: int) -> None:
        """Copy up to `max_bytes` to `captured_body`. Call it before the first `read_chunk`."""
        self._captured, self._max_captured_bytes = bytearray(self.first_bytes), max_bytes
        self.read_chunk = self._read_and_capture_chunk

    async def _read_and_capture_chunk(self) -> bytes:
        chunk = await self._stream.read_chunk()
        if self._captured is not None:
            self._captured += chunk
            if len(self._captured) > self._max_captured_bytes:
                self._captured = None
        return chunk

    def close(self) -> Decision:
        """Close and bill the stream, finished or not. Call it exactly once."""
        self.read_chunk = self._stream.read_chunk  # breaks the reference cycle of a capture
        *rejected, served = self.attempts
        served = replace(served, outcome=self._executor.close_stream(self._pending))
        return Decision((*rejected, served), self._is_cheap)
