"""The types that every log format is converted to."""

from enum import StrEnum
from typing import Any

from msgspec import Struct

from tierwise.core.request import Request
from tierwise.core.response import ModelResponse, Usage

type JsonObject = dict[str, Any]


class LogRecord(Struct, frozen=True):
    """One logged call."""

    location: str  # the file and the line
    request: Request  # in the API in which it was logged; `model` is "" if the log has none
    response: ModelResponse | None  # `usage.estimated` is set, with no counts, if the log has none
    timestamp: float | None  # Unix time


class LogEntry(Struct, frozen=True):
    """The fields that a format extracts from a row, before they are validated."""

    body: JsonObject
    response: Any = None  # a response body, a stream, a message or text
    model: str = ""  # this and `usage` apply where `response` has none
    usage: Usage | None = None
    time: Any = None
    endpoint: str = ""
    # Whether a final assistant message without a `response` is a prefill, not the response.
    allows_prefill: bool = False


class SkipCause(StrEnum):
    INVALID = "invalid"
    FAILED = "failed call"
    NOT_GENERATION = "not a text generation"
    INCOMPLETE = "text missing, truncated or redacted"
    CACHE_HIT = "cache hit"
    NOT_REPLAYABLE = "not replayable"
    DUPLICATE = "duplicate"


class SkippedRowError(ValueError):
    def __init__(self, cause: SkipCause, reason: str) -> None:
        super().__init__(reason)
        self.cause = cause
