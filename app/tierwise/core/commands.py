"""The commands through which pure decision logic performs I/O.

A flow is a generator that yields commands and is sent their results. `CommandExecutor` executes
them; a replay reads their results from records.
"""

from collections.abc import Callable, Generator
from enum import StrEnum
from typing import Any, Literal, TypeVar

from msgspec import Struct, field

from tierwise.core.request import Request
from tierwise.core.response import ModelResponse, Usage


class CallPurpose(StrEnum):
    """A `draft` may be discarded, an `answer` is served unconditionally, and a `check` is used
    to score a draft. `reference` and `judge` calls belong to audits.
    """

    DRAFT = "draft"
    ANSWER = "answer"
    CHECK = "check"
    REFERENCE = "reference"
    JUDGE = "judge"


class FailureKind(StrEnum):
    """Why a call produced no response."""

    STATUS = "status"
    TIMEOUT = "timeout"
    CONNECTION = "connection"
    MALFORMED = "malformed"
    CIRCUIT_OPEN = "circuit_open"
    UNSUPPORTED = "unsupported"
    CANCELLED = "cancelled"
    OVERDUE = "overdue"


class Call(Struct, frozen=True):
    """Call a model. The result is an `Outcome`; a failure is never raised."""

    model: str  # a key of the configuration's `models`
    request: Request
    purpose: CallPurpose = CallPurpose.DRAFT
    logprobs: bool = False
    max_tokens: int | None = None  # the proxy's limit, used if it is below the client's
    first_tokens: int | None = None  # the gate reads only this many tokens of a stream
    within_s: float | None = None  # a timeout that does not count as a failure of the model
    # The privacy fields that the model's provider accepts; None if the provider is unknown.
    privacy_fields: tuple[str, ...] | None = None
    has_fallback: bool = False  # another model takes over if every deployment fails
    is_fallback: bool = False  # `model` is serving in place of the last tier
    is_best_effort: bool = False  # it is sent once, and its failure says nothing of the model

    @property
    def is_background(self) -> bool:
        """Whether no client can receive the response."""
        return self.purpose not in (CallPurpose.DRAFT, CallPurpose.ANSWER) or self.request.is_replay


class Failure(Struct, frozen=True):
    kind: FailureKind
    message: str
    status: int = 502
    body: bytes | None = None  # the upstream's own error, with secrets removed
    dialect: str = "chat"
    retry_after_s: float | None = None
    should_retry: bool | None = None  # `x-should-retry`, or False for a permanent error
    code: str | None = None  # the upstream's error code, from a body or stream with status 200

    @property
    def is_endpoint_error(self) -> bool:
        """Whether the endpoint or its account failed, so that another might serve the request."""
        if self.kind not in (FailureKind.STATUS, FailureKind.MALFORMED):
            return self.kind in (
                FailureKind.CONNECTION,
                FailureKind.TIMEOUT,
                FailureKind.CIRCUIT_OPEN,
            )
        if self.status in (401, 402, 403, 404, 408, 409, 429):
            return True
        return (
            self.status >= 500
            if self.kind == FailureKind.STATUS
            else self.should_retry is not False
        )

    @property
    def safe_summary(self) -> str:
        """A summary that is safe to store; `message` may quote the request."""
        return f"{self.kind} ({self.status})"


class Outcome(Struct, frozen=True):
    """Exactly one of `response` and `failure` is set."""

    response: ModelResponse | None = field(default=None, name="reply")
    failure: Failure | None = None
    usage: Usage = Usage()
    cost_usd: float = 0.0
    latency_s: float = 0.0


class ParallelCalls(Struct, frozen=True):
    """Execute `calls` concurrently. The result is their outcomes, in order."""

    calls: tuple[Call, ...]


class Execute(Struct, frozen=True):
    """Run a draft's Python against tests, in a sandbox. Its result is an `ExecutionResult`."""

    code: str
    tests: str
    timeout_s: float = 3.0
    memory_mb: int = 256


class ExecutionResult(Struct, frozen=True):
    """`unknown` means that the code or the tests could not be run on this host."""

    result: Literal["passed", "failed", "unknown"]
    reason: str = ""  # never holds a value from the tests


NOT_RUN = ExecutionResult("unknown", "no code is run here")

Command = Call | ParallelCalls | Execute

T = TypeVar("T")
Flow = Generator[Command, Any, T]


def intercept_calls[T](
    flow: Flow[T], make_calls: Callable[[tuple[Call, ...]], Flow[list[Outcome]]]
) -> Flow[T]:
    """Run `flow`, with `make_calls` in place of each `Call` and `ParallelCalls`."""
    result: object = None
    while True:
        try:
            command = flow.send(result)
        except StopIteration as stop:
            value: T = stop.value
            return value
        if isinstance(command, Execute):
            result = yield command
        elif isinstance(command, ParallelCalls):
            result = yield from make_calls(command.calls)
        else:
            (result,) = yield from make_calls((command,))


def run_flow[T](
    flow: Flow[T],
    perform: Callable[[Call], Outcome],
    execute: Callable[[Execute], ExecutionResult] | None = None,
) -> T:
    """Run `flow` synchronously, for replays and simulations."""
    result: object = None
    try:
        while True:
            command = flow.send(result)
            if isinstance(command, ParallelCalls):
                result = [perform(call) for call in command.calls]
            elif isinstance(command, Execute):
                result = execute(command) if execute else NOT_RUN
            else:
                result = perform(command)
    except StopIteration as stop:
        value: T = stop.value
        return value
