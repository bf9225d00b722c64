"""Renders a conversation and its responses for a judge, within size limits."""

from typing import Any

import msgspec

from tierwise.core.credentials import redact_value
from tierwise.core.request import Request
from tierwise.core.response import ModelResponse

# In characters. With two responses the total is about 25,000 tokens of English.
_MAX_CONVERSATION_LENGTH = 40_000
_MAX_TOOLS_LENGTH = 12_000
_MAX_RESPONSE_LENGTH = 24_000
_MAX_MESSAGES = 60
_MAX_IMAGES = 8


def build_judge_requests(
    instructions: str, request: Request, *cases: dict[str, Any]
) -> list[Request]:
    """Return one judge request for each case, all with the same rendered conversation.

    All user and model text is inside JSON strings, which it cannot escape from.
    """
    images: list[dict[str, Any]] = []
    context = build_context(request, images)
    judge_requests = []
    for case in cases:
        text = msgspec.json.encode(context | case).decode()
        content = [{"type": "text", "text": text}, *images] if images else text
        system = {"role": "system", "content": instructions}
        judge_request = Request.from_messages([system, {"role": "user", "content": content}])
        judge_request.subject = request.original or request
        judge_requests.append(judge_request)
    return judge_requests


def build_context(request: Request, images: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the conversation, tools and response format. Append its images to `images`."""
    context: dict[str, Any] = {
        "conversation": _render_conversation(request.decode_field("messages"), images)
    }
    for name in ("tools", "response_format"):
        if name in request.options:
            context[name] = _render_definitions(request, name)
    return context


def render_response(response: ModelResponse, other: ModelResponse | None = None) -> dict[str, Any]:
    """Render `response` without any field that identifies its model."""
    view: dict[str, Any] = {
        "text": truncate_text(response.text, _MAX_RESPONSE_LENGTH, other.text if other else None)
    }
    if response.tool_calls:
        calls = _format_tool_calls(response)
        view["tool_calls"] = truncate_text(
            calls, _MAX_RESPONSE_LENGTH, _format_tool_calls(other) if other else None
        )
    if response.refusal:
        view["refusal"] = truncate_text(response.refusal, _MAX_TOOLS_LENGTH)
    return view


def truncate_text(text: str, limit: int, other: str | None = None) -> str:
    """Keep both ends of a long text, and the span where it first differs from `other`."""
    if len(text) <= limit:
        return text
    span_length = limit // 3
    start = (
        span_length if other is None else _get_common_prefix_length(text, other) - span_length // 4
    )
    start = max(span_length, min(start, len(text) - 2 * span_length))
    spans = ((0, span_length), (start, start + span_length), (len(text) - span_length, len(text)))
    pieces, position = [], 0
    for begin, end in spans:
        if begin > position:
            pieces.append(f"[… {begin - position} characters left out …]")
        pieces.append(text[begin:end])
        position = end
    return "".join(pieces)


def _get_common_prefix_length(a: str, b: str) -> int:
    step = 256
    starts = range(0, len(a), step)
    return next((i for i in starts if a[i : i + step] != b[i : i + step]), len(a))


def _format_tool_calls(response: ModelResponse) -> str:
    return "\n".join(call.call_text for call in response.tool_calls)


def _render_definitions(request: Request, name: str) -> Any:
    """If the definitions exceed `_MAX_TOOLS_LENGTH`, truncate each to an equal length."""
    value = request.decode_field(name)
    if name == "tools":
        value = redact_value(value)
    if len(request.options[name]) <= _MAX_TOOLS_LENGTH:
        return value
    items = value[:128] if isinstance(value, list) else [value]
    return [
        truncate_text(msgspec.json.encode(item).decode(), _MAX_TOOLS_LENGTH // len(items))
        for item in items
    ]


def _render_conversation(messages: list[dict[str, Any]], images: list[dict[str, Any]]) -> list[Any]:
    """Render the first messages, which set the task, and the latest. Append to `images`."""
    omitted_count = max(0, len(messages) - _MAX_MESSAGES)
    kept_messages = messages[:4] + messages[4 + omitted_count :]
    texts = [_format_message(message, images) for message in reversed(kept_messages)][::-1]
    limit = _compute_length_limit([len(text) for text in texts])
    view: list[Any] = [
        {"role": truncate_text(message["role"], 30), "content": truncate_text(text, limit)}
        for message, text in zip(kept_messages, texts, strict=True)
    ]
    if omitted_count:
        view.insert(4, f"{omitted_count} messages left out")
    return view


def _compute_length_limit(lengths: list[int]) -> int:
    """Return the per-message length limit at which all messages fit."""
    remaining_length = _MAX_CONVERSATION_LENGTH
    for index, length in enumerate(sorted(lengths)):
        if length > (share := remaining_length // (len(lengths) - index)):
            return share
        remaining_length -= length
    return _MAX_CONVERSATION_LENGTH


def _format_message(message: dict[str, Any], images: list[dict[str, Any]]) -> str:
    content = message.get("content") or ""
    lines = (
        [content] if isinstance(content, str) else [_format_part(part, images) for part in content]
    )
    for call in message.get("tool_calls") or ():
        function = call.get("function", {})
        lines.append(f"[called {function.get('name')}({function.get('arguments')})]")
    return "\n".join(lines).strip()


def _format_part(part: dict[str, Any], images: list[dict[str, Any]]) -> str:
    if part.get("type") == "image_url" and len(images) < _MAX_IMAGES:
        images.append({"type": "image_url", "image_url": part.get("image_url")})
        return f"[attached image {len(images)}]"
    text: str | None = part.get("text")
    return f"[{part.get('type')} not shown]" if text is None else text
