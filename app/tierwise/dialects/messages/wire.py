"""The parts of Messages bodies and events that are parsed. Other fields are skipped."""

from typing import Any

from msgspec import Raw, Struct

from tierwise.core.response import Usage, parse_service_tier
from tierwise.dialects.chat.wire import ServerToolUse
from tierwise.dialects.conversion import ABSENT
from tierwise.dialects.stream_reader import NO_USAGE, ReportedCount


class MessagesWireBlock(Struct, gc=False):
    type: str
    text: str = ""
    id: str = ""
    name: str = ""
    input: Raw = ABSENT
    thinking: str = ""
    signature: str | None = None
    data: str = ""

    @property
    def signed_reasoning(self) -> dict[str, str] | None:
        """The block in the form that its issuer requires, if it is signed."""
        if self.type == "redacted_thinking":
            return {"type": self.type, "data": self.data}
        if self.type == "thinking" and self.signature:
            return {"type": self.type, "thinking": self.thinking, "signature": self.signature}
        return None


class OutputTokenDetails(Struct, gc=False):
    thinking_tokens: ReportedCount | None = None


class CacheCreation(Struct, gc=False):
    ephemeral_1h_input_tokens: ReportedCount | None = None


class MessagesWireUsage(Struct, gc=False):
    input_tokens: ReportedCount | None = None
    output_tokens: ReportedCount | None = None
    cache_read_input_tokens: ReportedCount | None = None
    cache_creation_input_tokens: ReportedCount | None = None
    cache_creation: CacheCreation | None = None
    output_tokens_details: OutputTokenDetails | None = None
    server_tool_use: ServerToolUse | None = None
    service_tier: Any = None
    speed: Any = None
    iterations: list[MessagesWireUsage] | None = None
    type: str = "message"  # these two are set in an entry of `iterations`
    model: str | None = None

    def to_usage(self, previous: Usage) -> Usage:
        """Counts are running totals, and an event may omit those that have not changed."""
        cached = self.cache_read_input_tokens or previous.cached
        written = self.cache_creation_input_tokens or previous.cache_written
        uncached = self.input_tokens
        if uncached is None:
            uncached = previous.prompt - previous.cached - previous.cache_written
        details, writes = self.output_tokens_details, self.cache_creation
        tool_use = self.server_tool_use
        return Usage(
            prompt=uncached + cached + written,
            completion=self.output_tokens or 0,
            cached=cached,
            cache_written=written,
            reasoning=(details and details.thinking_tokens) or 0,
            estimated=not uncached + cached + written,
            service_tier=parse_service_tier(self.service_tier or previous.service_tier),
            speed="fast" if (self.speed or previous.speed) == "fast" else "",
            cache_written_1h=(writes and writes.ephemeral_1h_input_tokens)
            or previous.cache_written_1h,
            web_searches=(tool_use and tool_use.web_search_requests) or previous.web_searches,
            iterations=_read_iterations(self.iterations)
            if self.iterations
            else previous.iterations,
            model=self.model or "",
        )


def _read_iterations(iterations: list[MessagesWireUsage]) -> tuple[Usage, ...]:
    """Top-level counts omit compaction, advisor calls and the attempts before a fallback."""
    if all(iteration.type == "message" for iteration in iterations):
        return ()
    return tuple(iteration.to_usage(NO_USAGE) for iteration in iterations)


class MessagesWireBody(Struct, gc=False):
    content: list[MessagesWireBlock] | None = None
    model: str | None = None
    stop_reason: str | None = None
    usage: MessagesWireUsage | None = None
    error: Any = None


class MessagesWireDelta(Struct, gc=False):
    text: str | None = None
    partial_json: str | None = None
    thinking: str | None = None
    signature: str | None = None
    stop_reason: str | None = None


class MessagesWireEvent(Struct, gc=False):
    type: str
    index: int = 0
    delta: MessagesWireDelta | None = None
    content_block: MessagesWireBlock | None = None
    message: MessagesWireBody | None = None
    usage: MessagesWireUsage | None = None
    error: Any = None
