"""The input of the tracer, in a module that does not import OpenTelemetry."""

from collections.abc import Sequence

from msgspec import Struct

from tierwise.config.models import Model
from tierwise.core.request import Request
from tierwise.core.response import ModelResponse
from tierwise.store.ledger import CallRecord, LedgerEntry


class CallTrace(Struct, frozen=True):
    record: CallRecord
    model: Model
    ended_at: float


class RequestTrace(Struct, frozen=True):
    """A request that has ended."""

    id: str
    route: str
    received_at: float
    request: Request
    response: ModelResponse | None
    may_store_text: bool
    calls: Sequence[CallTrace]
    entry: LedgerEntry | None  # None if the request was not admitted
    error_status: int | None  # the HTTP status of the exception that ended it
