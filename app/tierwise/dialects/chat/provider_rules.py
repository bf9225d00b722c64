"""Adapts a Chat Completions request to a provider's `ChatRules`."""

import hashlib
import re
from typing import Any

import msgspec
from msgspec import Raw

from tierwise.core.errors import RequestError
from tierwise.core.request import Request, encode_raw
from tierwise.core.target import ChatRules, UpstreamTarget
from tierwise.dialects.conversion import JsonObject, is_field_active

# Values stay encoded, so that the text of a prompt is neither decoded nor copied.
_RawMessage = dict[str, Raw]

_decode_messages = msgspec.json.Decoder(list[_RawMessage]).decode
_decode_value = msgspec.json.Decoder(float_hook=float).decode
_REASONING_FIELDS = ("reasoning_content", "reasoning")
_TOOL_CALL_FIELDS = frozenset({"id", "type", "function", "custom"})
_NULL = Raw(b"null")
_GENERATED_ID_LENGTH = 9  # the only length that every provider accepts


def adapt_request(body: JsonObject, request: Request, rules: ChatRules) -> None:
    for name in rules.dropped_fields:
        body.pop(name, None)
    for name, provider_name in rules.renamed_fields.items():
        if name in body:
            body.setdefault(provider_name, body.pop(name))
    if not (rules.has_message_rules or request.has_tool_results):
        return
    source = body["messages"]
    encoded = body["messages"] = source if isinstance(source, Raw) else encode_raw(source)
    try:
        messages = _decode_messages(encoded)
        adapted = _adapt_messages(messages, rules)
    except msgspec.DecodeError as error:
        raise RequestError(f"Invalid 'messages': {error}", param="messages") from None
    if adapted != messages:
        body["messages"] = adapted


def remove_unknown_fields(body: JsonObject, target: UpstreamTarget, rules: ChatRules) -> list[str]:
    """Remove the unknown fields that have an empty value, and return the names of the others."""
    active_names = []
    for name in body.keys() - rules.known_fields - target.params.keys():
        if is_field_active({name: encode_raw(body[name])}, name):
            active_names.append(name)
        else:
            del body[name]
    return sorted(active_names)


def _adapt_messages(messages: list[_RawMessage], rules: ChatRules) -> list[_RawMessage]:
    needs_reasoning = rules.reasoning_placeholder and any("tool_call_id" in m for m in messages)
    adapted: list[_RawMessage] = []
    previous_role: str | None = None
    for source in messages:
        message, role = dict(source), _decode_value(source["role"])
        if role in ("system", "developer"):
            role = _get_instruction_role(role, previous_role, rules)
            message["role"] = encode_raw(role)
            if role == previous_role == "system" and rules.single_system_message:
                text = f"{_get_text(adapted[-1])}\n\n{_get_text(message)}"
                adapted[-1]["content"] = encode_raw(text)
                continue
        elif role == "assistant":
            _adapt_reasoning(
                message, rules, rules.reasoning_placeholder if needs_reasoning else None
            )
            _adapt_tool_calls(message, rules)
        elif role == "tool" and rules.tool_id_pattern:
            call_id = _decode_value(message.get("tool_call_id", _NULL))
            if (valid_id := _normalize_tool_id(call_id, rules.tool_id_pattern)) != call_id:
                message["tool_call_id"] = encode_raw(valid_id)
        if (previous_role, role) == ("tool", "user") and rules.tool_result_acknowledgement:
            content = encode_raw(rules.tool_result_acknowledgement)
            adapted.append({"role": encode_raw("assistant"), "content": content})
        if rules.message_fields:
            message = _remove_message_fields(message, role, rules)
        adapted.append(message)
        previous_role = role
    return adapted


def _get_instruction_role(role: str, previous_role: str | None, rules: ChatRules) -> str:
    """A later instruction keeps its position as a user message, so the prefix stays cached."""
    if rules.single_system_message:
        return "system" if previous_role in (None, "system") else "user"
    return role if rules.developer_role else "system"


def _get_text(message: _RawMessage) -> str:
    content = _decode_value(message.get("content", _NULL))
    if isinstance(content, list):
        return "\n".join(part.get("text") or "" for part in content)
    return content or ""


def _adapt_reasoning(message: _RawMessage, rules: ChatRules, placeholder: str | None) -> None:
    if rules.reasoning_field is None:
        return
    values = [message.pop(name, _NULL) for name in _REASONING_FIELDS]
    texts = [
        value for value in values if len(value) > len('""') and memoryview(value)[0] == ord('"')
    ]
    if texts or placeholder:
        message[rules.reasoning_field] = texts[0] if texts else encode_raw(placeholder)


def _adapt_tool_calls(message: _RawMessage, rules: ChatRules) -> None:
    calls: list[dict[str, Any]] = _decode_value(message.get("tool_calls", _NULL)) or []
    allowed_fields = _TOOL_CALL_FIELDS | rules.tool_call_fields
    # Of a model's own parallel calls, only the first has a signature.
    is_signed = any(call.get(name) for call in calls for name in rules.unsigned_call_fields)
    adapted = []
    for source in calls:
        call = {k: v for k, v in source.items() if k in allowed_fields or not rules.message_fields}
        if rules.tool_id_pattern:
            call["id"] = _normalize_tool_id(call.get("id"), rules.tool_id_pattern)
        adapted.append(call if is_signed else call | rules.unsigned_call_fields)
    if adapted != calls:
        message["tool_calls"] = encode_raw(adapted)


def _normalize_tool_id(call_id: str | None, pattern: re.Pattern[str]) -> str:
    """The replacement is a hash, so it is the same in the call, its result and later turns."""
    if call_id and pattern.fullmatch(call_id):
        return call_id
    return hashlib.sha256((call_id or "").encode()).hexdigest()[:_GENERATED_ID_LENGTH]


def _remove_message_fields(message: _RawMessage, role: str, rules: ChatRules) -> _RawMessage:
    """Keep `message_fields`. An assistant's `refusal` and a user's `name` become content."""
    if message.keys() <= rules.message_fields:
        return message
    removed = {name: message.pop(name) for name in message.keys() - rules.message_fields}
    if (refusal := _decode_value(removed.get("refusal", _NULL))) and not _get_text(message):
        message["content"] = encode_raw(refusal)
    if role == "user" and (name := _decode_value(removed.get("name", _NULL))):
        content = _decode_value(message.get("content", _NULL)) or []
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        message["content"] = encode_raw([{"type": "text", "text": f"{name}:"}, *parts])
    return message
