"""The parts of Responses bodies and events that are parsed. Other fields are skipped."""

from typing import Any

from msgspec import Struct

from tierwise.core.response import FinishReason, ToolCall, Usage, parse_service_tier
from tierwise.dialects.chat.wire import TokenDetails, TokenLogprob, build_usage
from tierwise.dialects.conversion import JsonObject
from tierwise.dialects.reported_errors import build_reported_error
from tierwise.dialects.responses import tools
from tierwise.dialects.stream_reader import ReportedCount, parse_finish_reason

TOOL_CALL_TYPES = ("function_call", "custom_tool_call")

# Opening or reading a page is a `web_search_call` too, but only a search is billed.
_FREE_WEB_ACTIONS = ("open_page", "find_in_page", "find")


class ResponsesWirePart(Struct, gc=False):
    type: str
    text: str = ""
    refusal: str = ""
    logprobs: list[TokenLogprob] | None = None


class ResponsesWireItem(Struct, gc=False):
    type: str
    id: str | None = None
    content: list[ResponsesWirePart] | None = None
    summary: list[ResponsesWirePart] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: Any = None  # text only in a function call
    input: Any = None
    action: Any = None

    @property
    def is_web_search(self) -> bool:
        if self.type != "web_search_call":
            return False
        return not (isinstance(self.action, dict) and self.action.get("type") in _FREE_WEB_ACTIONS)

    @property
    def tool_call(self) -> ToolCall:
        arguments = self.input if self.type == "custom_tool_call" else self.arguments
        text = arguments if isinstance(arguments, str) else ""
        return ToolCall(
            tools.flatten_name(self.name or "", self.namespace),
            tools.wrap_input(text) if self.type == "custom_tool_call" else text,
            self.call_id or "",
        )

    @property
    def reasoning(self) -> str:
        return "".join([part.text for part in self.content or self.summary or ()])

    def get_signed_reasoning(self, stored: bool) -> JsonObject | None:
        """Return the item in the form that its issuer requires, or None if it is not reusable."""
        if not (self.encrypted_content or stored):
            return None
        summary = [{"type": part.type, "text": part.text} for part in self.summary or ()]
        item: JsonObject = {"type": self.type, "id": self.id, "summary": summary}
        if self.content:
            item["content"] = [{"type": part.type, "text": part.text} for part in self.content]
        return item | {"encrypted_content": self.encrypted_content}


class ResponsesWireUsage(Struct, gc=False):
    input_tokens: ReportedCount | None = None
    output_tokens: ReportedCount | None = None
    input_tokens_details: TokenDetails | None = None
    output_tokens_details: TokenDetails | None = None


class IncompleteDetails(Struct, gc=False):
    reason: str | None = None


class ResponsesWireBody(Struct, gc=False):
    id: str | None = None
    model: str | None = None
    status: str | None = None
    store: bool | None = None
    output: list[ResponsesWireItem] | None = None
    usage: ResponsesWireUsage | None = None
    incomplete_details: IncompleteDetails | None = None
    error: Any = None
    service_tier: Any = None

    def get_finish_reason(self, has_tool_calls: bool) -> FinishReason:
        if self.status == "incomplete":
            details = self.incomplete_details or IncompleteDetails()
            finish = parse_finish_reason(details.reason)
            return finish if finish in ("length", "content_filter") else "unknown"
        if self.status and parse_finish_reason(self.status) != "stop":
            raise build_reported_error(self.error or f"its status is {self.status}")
        return "tool_calls" if has_tool_calls else "stop"

    def read_usage(self) -> Usage:
        usage = self.usage
        if usage is None or usage.input_tokens is None:
            return Usage(estimated=True, service_tier=parse_service_tier(self.service_tier))
        searches = [item for item in self.output or () if item.type.endswith("_search_call")]
        return build_usage(
            usage.input_tokens,
            usage.output_tokens or 0,
            usage.input_tokens_details,
            usage.output_tokens_details,
            self.service_tier,
            web_searches=sum([item.is_web_search for item in searches]),
            file_searches=sum([item.type == "file_search_call" for item in searches]),
        )


class ResponsesWireEvent(Struct, gc=False):
    type: str = "error"  # a bare envelope has none
    delta: Any = None
    logprobs: list[TokenLogprob] | None = None
    output_index: int | None = None
    sequence_number: int | None = None
    item: ResponsesWireItem | None = None
    response: ResponsesWireBody | None = None
    error: Any = None
    code: Any = None
    message: Any = None
