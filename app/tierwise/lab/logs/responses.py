"""Builds a `ModelResponse` from a logged body, stream, message or text."""

import re
from typing import Any

from msgspec.json import encode
from msgspec.structs import replace

from tierwise.core.files.json_text import decode_json
from tierwise.core.request import DEFAULT_ISSUER, DialectName
from tierwise.core.response import ModelResponse
from tierwise.dialects.base import GenerationDialect
from tierwise.dialects.registry import get_dialect
from tierwise.dialects.sse import EventSplitter
from tierwise.lab.logs.cells import decode_cell
from tierwise.lab.logs.records import JsonObject, SkipCause, SkippedRowError
from tierwise.lab.logs.requests import (
    MESSAGES_BLOCK_TYPES,
    RESPONSES_ITEM_TYPES,
    RESPONSES_PART_TYPES,
    get_objects,
    has_part_type,
    is_conversation,
)

_EVENT_STREAM = re.compile(r"(?:\s*(?:event|id)?:.*\n)*\s*data: ?\{")
_BODY_TEXT = re.compile(
    r"""\s*"?[\[{].{0,400}?["'](?:choices|assistant|chat\.completion|chatcmpl-|resp_|msg_)""",
    re.DOTALL,
)


def decode_response(value: Any) -> Any:
    """Decode `value` if it is the text of a body, a message or a stream, and not model output."""
    if not isinstance(value, str):
        return value
    if _EVENT_STREAM.match(value):
        events = EventSplitter().feed_chunk(value.encode() + b"\n\n")
        return [decode_json(event.decode()) for event in events if event != b"[DONE]"]
    decoded = decode_cell(value)
    if isinstance(decoded, str):
        if _BODY_TEXT.match(value):
            raise ValueError("its response is not complete JSON")
        return value
    return decoded if _is_structured_response(decoded) or is_conversation(decoded) else value


def decode_output(value: Any) -> Any:
    """Like `decode_response`, for a field in which any other JSON value is the model's output."""
    output = decode_response(value)
    if output is None or isinstance(output, str) or _is_structured_response(output):
        return output
    return output if is_conversation(output) else encode(output).decode()


def _is_structured_response(value: Any) -> bool:
    return bool(_detect_stream_dialect(value) or _wrap_as_body(value))


def parse_response(value: Any) -> ModelResponse | None:
    """Parse the result of `decode_response`. Return None if it is empty."""
    if value in (None, "", {}, []):
        return None
    if dialect := _detect_stream_dialect(value):
        return _parse_stream(dialect, get_objects(value))
    if not (wrapped := _wrap_as_body(value)):
        raise ValueError("its response is not of the Chat Completions, Responses or Messages API")
    dialect, body = wrapped
    if error := body.get("error"):
        raise SkippedRowError(SkipCause.FAILED, f"the call failed: {format_error(error)}")
    if dialect == "embeddings":
        raise SkippedRowError(SkipCause.NOT_GENERATION, "it is an embeddings request")
    return replace(get_dialect(dialect).parse_response(encode(body), DEFAULT_ISSUER), body=None)


def format_error(error: Any) -> str:
    return str(error.get("message", error) if isinstance(error, dict) else error)[:120]


def get_creation_time(value: Any) -> Any:
    body = value[0] if isinstance(value, list) and value else value
    if isinstance(body, dict) and isinstance(body.get("response"), dict):
        body = body["response"]
    return (body.get("created") or body.get("created_at")) if isinstance(body, dict) else None


def _wrap_as_body(value: Any) -> tuple[DialectName, JsonObject] | None:
    """Return the dialect and the complete body of `value`, or None if it has another shape."""
    if isinstance(value, str):
        return "chat", {"choices": [{"message": {"content": value}}]}
    if isinstance(value, dict):
        if get_objects(value.get("choices")):
            return "chat", value
        is_response = value.get("object") == "response"
        if is_response or _has_output_items(get_objects(value.get("output"))):
            return "responses", value
        if value.get("object") == "list":
            return "embeddings", value
        if isinstance(value.get("error"), dict) and "message" in value["error"]:
            return "chat", value
        if isinstance(value.get("content"), list) and (
            "stop_reason" in value
            or has_part_type([value], MESSAGES_BLOCK_TYPES)
            or (value.get("type") == "message" and has_part_type([value], ("text",)))
        ):
            return "messages", value
    items = [value] if isinstance(value, dict) else get_objects(value)
    if _has_output_items(items):
        return "responses", {"output": items, "status": "completed"}
    if items and all(item.get("role") == "assistant" and "parts" not in item for item in items):
        return "chat", {"choices": [{"message": convert_message(item)} for item in items]}
    if items and all(_is_content_block(item) for item in items) and isinstance(value, list):
        return "messages", {"content": items}
    return None


def _has_output_items(items: list[JsonObject]) -> bool:
    return has_part_type(items, RESPONSES_PART_TYPES) or any(
        item.get("type") in RESPONSES_ITEM_TYPES and "call_id" in item for item in items
    )


def _is_content_block(item: JsonObject) -> bool:
    return item.get("type") in MESSAGES_BLOCK_TYPES or (
        item.get("type") == "text" and "text" in item
    )


def convert_message(message: JsonObject) -> JsonObject:
    """Convert LangChain's tool calls to those of Chat Completions, and drop non-API fields."""
    converted = {k: v for k, v in message.items() if k not in ("additional_kwargs", "weight")}
    if calls := get_objects(message.get("tool_calls")):
        converted["tool_calls"] = list(map(_convert_tool_call, calls))
    return converted


def _convert_tool_call(call: JsonObject) -> JsonObject:
    if "function" in call or "name" not in call:
        return call
    arguments = call.get("args", call.get("arguments", {}))
    text = arguments if isinstance(arguments, str) else encode(arguments).decode()
    function = {"name": call["name"], "arguments": text}
    return {"id": call.get("id"), "type": "function", "function": function}


def _detect_stream_dialect(value: Any) -> DialectName | None:
    for event in get_objects(value):
        if any("delta" in choice for choice in get_objects(event.get("choices"))):
            return "chat"
        if event.get("type") == "message_start":
            return "messages"
        if str(event.get("type")).startswith("response."):
            return "responses"
    return None


def _parse_stream(name: DialectName, events: list[JsonObject]) -> ModelResponse:
    dialect = get_dialect(name)
    assert isinstance(dialect, GenerationDialect)
    reader, model = dialect.create_stream_reader(DEFAULT_ISSUER, None), ""
    for event in events:
        reader.feed_event(encode(event))
        body = event.get("message") or event.get("response") or event
        model = model or (str(body.get("model") or "") if isinstance(body, dict) else "")
    reader.end_stream()
    return replace(reader.build_response(), model=model, dialect=name)
