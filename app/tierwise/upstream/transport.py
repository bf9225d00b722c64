"""`Transport`: how one request reaches one deployment of a model."""

from typing import Protocol

from tierwise.config.models import Model
from tierwise.core.commands import Call, CallPurpose, Failure, FailureKind
from tierwise.core.request import Request
from tierwise.core.response import ModelResponse
from tierwise.core.target import UpstreamTarget
from tierwise.upstream.dispatch import DispatchRecord
from tierwise.upstream.live_stream import LiveStream
from tierwise.upstream.request_builder import PreparedRequest

MAX_RESPONSE_BYTES = 64 * 2**20
TIMEOUT_FAILURE = Failure(FailureKind.TIMEOUT, "it did not answer in time", 504)
ESCALATING_PURPOSES = frozenset({CallPurpose.DRAFT, CallPurpose.CHECK})

# A stream that has started, and its first bytes for the client.
OpenedStream = tuple[LiveStream, bytes]
SendResult = ModelResponse | OpenedStream | Failure


class Transport(Protocol):
    """Owns a deployment's address and credentials. It neither retries nor raises a failure."""

    async def send_request(self, request: PreparedRequest, record: DispatchRecord) -> SendResult:
        """Send `request` once. The result can be a stream only if `request.live` is true."""

    async def count_tokens(self, request: Request, target: UpstreamTarget) -> int | Failure | None:
        """Return the upstream's count of input tokens, or None if it is unavailable."""

    async def fetch_shutdown_date(self) -> str | None:
        """Return the shutdown date that the provider announces for the model, if any."""


def can_escalate(call: Call) -> bool:
    """Whether the next tier takes over if `call` fails, so that it should fail fast."""
    return call.purpose in ESCALATING_PURPOSES


def get_draft_timeout_s(model: Model) -> float:
    """Return the timeout of a call that can escalate."""
    return min(model.draft_timeout_s, model.timeout_s)
