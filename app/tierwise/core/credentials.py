"""Finds and redacts the credentials that a request's fields hold for a third party."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Raw

REDACTED = "[redacted]"

_CREDENTIAL_KEY = re.compile(
    r"(?:^|[_-])(?:authorization|authentication|headers|api[_-]?key|access_key|secrets?|password"
    r"|credentials?|(?:authorization|auth|access|bearer|session|credit)_token)$",
    re.IGNORECASE,
)
_URL_KEYS = ("server_url", "url")
# Userinfo, path and query can each hold a token; the scheme and host cannot.
_URL = re.compile(r"(\w+://)(?:[^/?#]*@)?([^/?#]*)")
# These hold prompt text, JSON Schemas or tool arguments, whose keys the application chooses.
_OPAQUE_KEYS = frozenset(
    {"system", "instructions", "functions", "response_format", "text", "output_config"}
    | {"output_format", "prediction", "input_schema", "output_schema", "schema"}
    | {"input_examples", "properties", "arguments", "input", "messages"}
)
_FUNCTION_TYPES = ("function", "custom")
_COMMON_SCALARS = frozenset(
    {"model", "stream", "temperature", "top_p", "max_tokens", "max_completion_tokens", "store"}
    | {"max_output_tokens", "n", "seed", "user", "reasoning_effort", "parallel_tool_calls"}
)
# Tool definitions are checked by key only. One that nests credentials is a hosted tool.
_NOT_SCANNED = _OPAQUE_KEYS | _COMMON_SCALARS | {"tools"}
_PLAIN_TOOL_KEYS = frozenset(
    {"type", "function", "name", "description", "parameters", "input_schema", "strict"}
)
_decode_tools = msgspec.json.Decoder(list[dict[str, Raw]] | None).decode
# `float_hook` reads a number such as 1e999, which the default decoder rejects.
_decode_value = msgspec.json.Decoder(float_hook=float).decode


def has_credentials(fields: Mapping[str, Raw]) -> bool:
    """Whether a setting or a tool definition may hold a credential. The prompt is not scanned."""
    try:
        return _scan_fields(fields)
    except msgspec.ValidationError:  # an integer has more digits than Python converts
        return True


def _scan_fields(fields: Mapping[str, Raw]) -> bool:
    for name in fields.keys() - _NOT_SCANNED:
        if _has_credential_key({name: _decode_value(fields[name])}):
            return True
    if "tools" not in fields:
        return False
    try:
        tools = _decode_tools(fields["tools"]) or ()
    except msgspec.ValidationError:
        return _has_credential_key(_decode_value(fields["tools"]))
    return any(
        _has_credential_key({key: _decode_value(tool[key])})
        for tool in tools
        if not _PLAIN_TOOL_KEYS.issuperset(tool)
        for key in tool.keys() - _PLAIN_TOOL_KEYS
    )


def _has_credential_key(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_has_credential_key, value))
    return isinstance(value, dict) and any(
        (item and _CREDENTIAL_KEY.search(key)) or _has_credential_key(item)
        for key, item in value.items()
        if not _is_opaque(key, value)
    )


def _is_opaque(key: str, parent: Mapping[str, Any]) -> bool:
    """`parameters` is a JSON Schema in a function, but holds settings in Azure's `data_sources`."""
    if key == "parameters":
        return "name" in parent or parent.get("type") in _FUNCTION_TYPES
    return key in _OPAQUE_KEYS


def redact_fields(fields: Mapping[str, Raw]) -> dict[str, Raw]:
    """Replace credentials with `REDACTED`. A field that has none keeps its original bytes."""
    result = dict(fields)
    for name, encoded in fields.items():
        is_history = name in ("input", "messages")
        if name in _COMMON_SCALARS or (name in _OPAQUE_KEYS and not is_history):
            continue
        try:
            value = _decode_value(encoded)
        except msgspec.ValidationError:  # as in `has_credentials`
            result[name] = Raw(msgspec.json.encode(REDACTED))
            continue
        if name == "metadata" and not _has_credential_key(value):
            continue  # a `url` here is the application's own label
        redacted = _redact_history(value) if is_history else _redact_entry(name, value)
        if redacted != value:
            result[name] = Raw(msgspec.json.encode(redacted))
    return result


def _redact_history(value: Any) -> Any:
    """A Responses input item or a Messages content block can define tools inline."""
    if isinstance(value, list):
        return [_redact_history(item) for item in value]
    if not isinstance(value, dict):
        return value
    tools = {key: redact_value(value[key]) for key in ("tools", "tool") if key in value}
    content = {"content": _redact_history(value["content"])} if "content" in value else {}
    return value | tools | content


def redact_value(value: Any) -> Any:
    """A copy of a decoded JSON value, with credentials replaced and URLs cut to their origin."""
    if isinstance(value, list):
        return [redact_value(item) for item in value]
    if isinstance(value, dict):
        return {
            key: item if _is_opaque(key, value) else _redact_entry(key, item)
            for key, item in value.items()
        }
    return value


def _redact_entry(key: str, value: Any) -> Any:
    if not value:
        return value
    if _CREDENTIAL_KEY.search(key):
        return REDACTED
    if key in _URL_KEYS and isinstance(value, str):
        match = _URL.match(value)
        return match[1] + match[2] if match else REDACTED
    return redact_value(value)
