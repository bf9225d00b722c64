"""Builds a `Request` from a logged body, and detects which API it belongs to."""

import re
from typing import Any

from msgspec.json import encode

from tierwise.core.request import DialectName, Request
from tierwise.dialects.messages.request import DEFAULT_MAX_TOKENS
from tierwise.dialects.registry import get_dialect
from tierwise.lab.logs.cells import decode_cell
from tierwise.lab.logs.parameters import restore_integers, select_parameters
from tierwise.lab.logs.records import JsonObject, SkipCause, SkippedRowError

_ENDPOINT_DIALECTS: dict[str, DialectName] = {
    "/chat/completions": "chat",
    "/responses": "responses",
    "/messages": "messages",
}
_OTHER_ENDPOINT = re.compile(
    r"/(?:embeddings|moderations|completions|count_tokens|input_tokens|rerank)$|/(?:images|audio)/"
)
_CHAT_ONLY_ROLES = ("system", "developer", "tool", "function")
_ROLES = ("user", "assistant", *_CHAT_ONLY_ROLES)
_CONTENT_FIELDS = frozenset({"content", "tool_calls", "function_call", "refusal", "audio"})
_MESSAGES_FIELDS = frozenset({"system", "stop_sequences", "output_config", "mcp_servers"})
_RESPONSES_FIELDS = frozenset({"instructions", "max_output_tokens", "previous_response_id", "text"})
MESSAGES_BLOCK_TYPES = ("tool_use", "tool_result", "thinking", "redacted_thinking", "image")
RESPONSES_PART_TYPES = ("input_text", "input_image", "input_file", "output_text")
RESPONSES_ITEM_TYPES = (
    *("message", "reasoning", "function_call", "function_call_output"),
    *("custom_tool_call", "custom_tool_call_output"),
)
_PROMPT_OPTIONS = frozenset({"instructions", "tools", "tool_choice", "parallel_tool_calls"})
_CONVERSATION_TEXT = re.compile(
    r"""\s*"?[\[{].{0,200}?["']role\\*["']\s*:\s*\\*["'](?:system|developer|user|assistant)\b""",
    re.DOTALL,
)


def is_conversation(value: Any) -> bool:
    """Return whether `value` holds messages, even as truncated JSON text."""
    decoded = decode_cell(value)
    if isinstance(decoded, str):
        return bool(_CONVERSATION_TEXT.match(decoded))
    if not isinstance(decoded, dict):
        return any(map(_is_message, get_objects(decoded)))
    if "input" in decoded and not _PROMPT_OPTIONS.isdisjoint(decoded):
        return True
    return _is_message(decoded) or is_conversation(decoded.get("messages", decoded.get("input")))


def _is_message(item: JsonObject) -> bool:
    if "role" in item or item.get("type") in ("human", "ai"):
        return "parts" in item or not _CONTENT_FIELDS.isdisjoint(item)
    return item.get("type") in RESPONSES_ITEM_TYPES and "call_id" in item


def get_objects(value: Any) -> list[JsonObject]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def has_part_type(messages: list[JsonObject], types: tuple[str, ...]) -> bool:
    for message in messages:
        for part in get_objects(message.get("content")):
            if part.get("type") in types:
                return True
    return False


def build_body(prompt: Any, parameters: JsonObject) -> JsonObject:
    """Build a request body from a prompt and parameters that were logged separately."""
    if is_conversation(decoded := decode_cell(prompt)):
        prompt = decoded
    if isinstance(prompt, dict) and "role" in prompt:
        prompt = [prompt]
    elif isinstance(prompt, dict):
        parameters = parameters | select_parameters(prompt)
        prompt = prompt.get("messages", prompt.get("input"))
    if isinstance(prompt, str):
        if is_conversation(prompt):
            raise ValueError("its messages are not complete JSON")
        prompt = [{"role": "user", "content": prompt}]
    if not isinstance(prompt, list):
        raise ValueError("its prompt is neither text nor a list of messages")
    if not _is_responses_input(get_objects(prompt), parameters):
        return {**parameters, "messages": prompt}
    body = {**parameters, "input": prompt}
    if limit := body.pop("max_tokens", None):
        body.setdefault("max_output_tokens", limit)
    if effort := body.pop("reasoning_effort", None):
        body["reasoning"] = {"effort": effort, **body.get("reasoning", {})}
    if verbosity := body.pop("verbosity", None):
        body["text"] = {"verbosity": verbosity, **body.get("text", {})}
    if output_format := body.pop("response_format", None):
        flat_format = {"type": output_format.get("type"), **output_format.get("json_schema", {})}
        body["text"] = {"format": flat_format, **body.get("text", {})}
    return body


def _is_responses_input(items: list[JsonObject], parameters: JsonObject) -> bool:
    if any("tool_calls" in item or item.get("role") == "tool" for item in items):
        return False
    return (
        not _RESPONSES_FIELDS.isdisjoint(parameters)
        or any(item.get("type") in RESPONSES_ITEM_TYPES for item in items)
        or has_part_type(items, RESPONSES_PART_TYPES)
        or any(
            tool.get("type") == "function" and "function" not in tool
            for tool in get_objects(parameters.get("tools"))
        )
    )


def get_endpoint_dialect(endpoint: str) -> DialectName | None:
    """Return None if `endpoint` is unknown. Raises SkippedRowError if it generates no chat."""
    path = endpoint.partition("?")[0].rstrip("/")
    for suffix, dialect in _ENDPOINT_DIALECTS.items():
        if path.endswith(suffix):
            return dialect
    if _OTHER_ENDPOINT.search(path):
        raise SkippedRowError(SkipCause.NOT_GENERATION, f"it is a call to {path}")
    return None


def detect_dialect(body: JsonObject, response_dialect: DialectName | None) -> DialectName:
    if "messages" not in body:
        if "input" not in body:
            raise ValueError("its request has neither `messages` nor `input`")
        if "encoding_format" in body or "dimensions" in body or "embed" in str(body.get("model")):
            raise SkippedRowError(SkipCause.NOT_GENERATION, "it is an embeddings request")
        return "responses"
    messages, tools = get_objects(body["messages"]), get_objects(body.get("tools"))
    if any("function" in tool for tool in tools) or any("tool_calls" in m for m in messages):
        return "chat"
    if (
        not _MESSAGES_FIELDS.isdisjoint(body)
        or any("input_schema" in tool for tool in tools)
        or has_part_type(messages, (*MESSAGES_BLOCK_TYPES, "document"))
    ):
        return "messages"
    has_chat_role = any(message.get("role") in _CHAT_ONLY_ROLES for message in messages)
    return "messages" if response_dialect == "messages" and not has_chat_role else "chat"


def parse_request(body: JsonObject, dialect: DialectName, model: str) -> Request:
    """Validate `body` as the proxy does. `model` applies if it names none."""
    for message in get_objects(body.get("messages")):
        if message.get("role") not in _ROLES:
            raise ValueError(f"a message has the unknown role {str(message.get('role'))[:40]!r}")
        if _CONTENT_FIELDS.isdisjoint(message):
            raise ValueError(f"a message has no `content`, only {', '.join(message)[:80]}")
    fields = restore_integers(body)
    if isinstance(extra_fields := fields.pop("extra_body", None), dict):
        fields |= extra_fields  # as the SDKs do
    fields["model"] = body.get("model") or model
    if dialect == "messages":
        fields.setdefault("max_tokens", DEFAULT_MAX_TOKENS)
    return get_dialect(dialect).parse_request(encode(fields), {})
