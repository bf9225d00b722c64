"""Parses a complete Messages response, and encodes one as a body or as events."""

import re
from secrets import token_hex
from typing import Any

import msgspec
from msgspec import Raw
from msgspec.json import encode

from tierwise.core.errors import InvalidResponseError, RequestError
from tierwise.core.request import RawFields, Request
from tierwise.core.response import ModelResponse, ToolCall, Usage
from tierwise.dialects import provenance, sse
from tierwise.dialects.body import decode_field
from tierwise.dialects.conversion import JsonObject
from tierwise.dialects.messages import wire
from tierwise.dialects.messages.to_chat import THINKING_DECODER
from tierwise.dialects.reported_errors import build_reported_error
from tierwise.dialects.stream_reader import NO_USAGE, decode_response, parse_finish_reason

# For each streamed block type: its field, and the type and field of its deltas.
STREAMED_BLOCKS = {
    "text": ("text", "text_delta", "text"),
    "thinking": ("thinking", "thinking_delta", "thinking"),
    "tool_use": ("input", "input_json_delta", "partial_json"),
}
INVALID_ARGUMENTS_MESSAGE = "it called a tool with arguments that are not a JSON object"

# A response with an unknown finish reason must not appear complete.
_STOP_REASONS = {"length": "max_tokens", "unknown": "max_tokens", "content_filter": "refusal"}
_STANDARD_STOP_REASONS = (
    *("end_turn", "stop_sequence", "tool_use"),
    *("max_tokens", "model_context_window_exceeded", "refusal"),
)
_INVALID_ID_CHARACTER = re.compile(r"[^\w-]", re.ASCII)
_BODY_DECODER, _FIELDS_DECODER = (
    msgspec.json.Decoder(wire.MessagesWireBody),
    msgspec.json.Decoder(RawFields),
)
_JSON_DECODER = msgspec.json.Decoder(dict[str, Any])


def parse_response(data: bytes, issuer: str) -> ModelResponse:
    body = decode_response(_BODY_DECODER, data, "a message")
    if body.error:
        raise build_reported_error(body.error)
    if body.content is None:
        raise InvalidResponseError("its response has no content")
    blocks = body.content
    calls = tuple(
        [ToolCall(b.name, get_arguments(b), b.id) for b in blocks if b.type == "tool_use"]
    )
    finish = parse_finish_reason(body.stop_reason or ("tool_use" if calls else "end_turn"))
    if body.stop_reason not in _STANDARD_STOP_REASONS and finish != "unknown":
        reason = _STOP_REASONS.get(finish, "tool_use" if calls else "end_turn")
        data = encode(
            {**decode_response(_FIELDS_DECODER, data, "a message"), "stop_reason": reason}
        )
    return ModelResponse(
        text="".join([block.text for block in blocks if block.type == "text"]),
        tool_calls=calls,
        finish=finish,
        finish_inferred=not body.stop_reason,
        usage=body.usage.to_usage(NO_USAGE) if body.usage else NO_USAGE,
        model=body.model or "",
        body=data,
        dialect="messages",
        reasoning="".join([block.thinking for block in blocks]),
        seal="".join(
            [
                provenance.encode_signature(issuer, b.signed_reasoning)
                for b in blocks
                if b.signed_reasoning
            ]
        ),
    )


def get_arguments(block: wire.MessagesWireBlock) -> str:
    return bytes(block.input).decode(errors="replace") or "{}"


def _build_native_body(response: ModelResponse) -> JsonObject:
    """Decode the body of a Messages `response`, and tag its signatures with their issuer."""
    assert response.body
    message = decode_response(_JSON_DECODER, response.body, "a message")
    message["usage"] = render_usage(response.usage) | (message.get("usage") or {})
    if response.issuer and response.seal:
        for index, block in enumerate(_BODY_DECODER.decode(response.body).content or ()):
            if block.signed_reasoning:
                signature = provenance.encode_signature(response.issuer, block.signed_reasoning)
                message["content"][index] = build_thinking_block(block.thinking, signature)
    return message


def has_valid_arguments(response: ModelResponse) -> bool:
    """Only a truncated response may have arguments that are not a JSON object."""
    calls = () if response.finish == "length" else response.tool_calls
    return all(parse_tool_input(call.arguments) is not None for call in calls)


def encode_body(request: Request, response: ModelResponse) -> bytes:
    if response.body is None or response.dialect != "messages":
        return encode(_render_body(request, response))
    return (
        encode(_build_native_body(response)) if response.issuer and response.seal else response.body
    )


def encode_events(request: Request, response: ModelResponse) -> bytes:
    """Encode the complete `response` as an event stream."""
    is_native = response.body is not None and response.dialect == "messages"
    message = _build_native_body(response) if is_native else _render_body(request, response)
    events = [encode_message_start(message)]
    for index, block in enumerate(message["content"]):
        events.append(encode_block_start(index, block))
        if block["type"] in STREAMED_BLOCKS:
            name, delta_type, key = STREAMED_BLOCKS[block["type"]]
            value = encode(block.get(name, {})).decode() if name == "input" else block.get(name, "")
            events.append(
                sse.encode_typed_event(
                    "content_block_delta", index=index, delta={"type": delta_type, key: value}
                )
            )
        events.append(encode_block_stop(index, block.get("signature")))
    return b"".join([*events, encode_message_stop(message)])


def encode_message_start(message: JsonObject) -> bytes:
    usage = {**message["usage"], "output_tokens": 0}
    initial_fields = {"stop_reason": None, "stop_sequence": None, "usage": usage}
    return sse.encode_typed_event(
        "message_start", message={**message, **initial_fields, "content": []}
    )


def encode_block_start(index: int, block: JsonObject) -> bytes:
    empty_fields: JsonObject = {}
    if block["type"] in STREAMED_BLOCKS:
        name = STREAMED_BLOCKS[block["type"]][0]
        empty_fields = {name: {} if name == "input" else ""}
        if "signature" in block:
            empty_fields["signature"] = ""
    return sse.encode_typed_event(
        "content_block_start", index=index, content_block=block | empty_fields
    )


def encode_block_stop(index: int, signature: str | None) -> bytes:
    stop_event = sse.encode_typed_event("content_block_stop", index=index)
    if not signature:
        return stop_event
    delta = {"type": "signature_delta", "signature": signature}
    return sse.encode_typed_event("content_block_delta", index=index, delta=delta) + stop_event


def encode_message_stop(message: JsonObject) -> bytes:
    names = ("stop_reason", "stop_sequence", "stop_details", "container")
    delta = {name: message[name] for name in names if name in message}
    return sse.encode_typed_event(
        "message_delta", delta=delta, usage=message["usage"]
    ) + sse.encode_typed_event("message_stop")


def build_envelope(response: ModelResponse) -> JsonObject:
    default_reason = (
        "refusal" if response.refusal else "tool_use" if response.tool_calls else "end_turn"
    )
    return {
        "id": f"msg_{token_hex(12)}",
        "type": "message",
        "role": "assistant",
        "model": response.model,
        "content": [],
        "stop_reason": _STOP_REASONS.get(response.finish, default_reason),
        "stop_sequence": None,
        "usage": render_usage(response.usage),
    }


def _render_body(request: Request, response: ModelResponse) -> JsonObject:
    if not has_valid_arguments(response):
        raise RequestError(f"The model failed: {INVALID_ARGUMENTS_MESSAGE}.", status=502)
    message = build_envelope(response)
    content = message["content"]
    if response.seal and includes_thinking(request):
        content.append(build_thinking_block(response.reasoning, response.seal))
    content += [
        {"type": "text", "text": text} for text in (response.text, response.refusal) if text
    ]
    content += [
        build_tool_use_block(c.id, c.name, parse_tool_input(c.arguments) or {})
        for c in response.tool_calls
    ]
    return message


def includes_thinking(request: Request) -> bool:
    """Without `thinking`, clients expect text in the first block; but a tool loop may need it."""
    thinking = decode_field(request.fields, "thinking", THINKING_DECODER)
    return "tools" in request.options or bool(thinking and thinking.type != "disabled")


def build_thinking_block(text: str, signature: str) -> JsonObject:
    return {"type": "thinking", "thinking": text, "signature": signature}


def build_tool_use_block(call_id: str, name: str, tool_input: object) -> JsonObject:
    return {
        "type": "tool_use",
        "id": call_id or normalize_tool_id(None),
        "name": name,
        "input": tool_input,
    }


def normalize_tool_id(call_id: str | None) -> str:
    return _INVALID_ID_CHARACTER.sub("_", call_id) if call_id else f"toolu_{token_hex(12)}"


def parse_tool_input(text: str) -> Raw | None:
    """Return the arguments in `text` as a JSON object, or None if they are not one."""
    data = text.encode().strip() or b"{}"
    try:
        _FIELDS_DECODER.decode(data)
    except msgspec.DecodeError, RecursionError:
        return None
    return Raw(data)


def render_usage(usage: Usage) -> JsonObject:
    return {
        "input_tokens": max(0, usage.prompt - usage.cached - usage.cache_written),
        "cache_read_input_tokens": usage.cached,
        "cache_creation_input_tokens": usage.cache_written,
        "output_tokens": usage.completion,
        "output_tokens_details": {"thinking_tokens": usage.reasoning},
    }
