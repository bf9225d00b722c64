"""Validity checks that reject a response before any signal scores it."""

from contextlib import suppress

import msgspec
from msgspec import Raw, Struct

from tierwise.core.commands import Call, CallPurpose
from tierwise.core.decision import AttemptReason
from tierwise.core.request import Request, encode_raw
from tierwise.core.response import ModelResponse
from tierwise.features.markup import find_call_marker, has_plain_text_call, is_reasoning_only
from tierwise.features.tool_catalog import ToolChoiceConstraint, parse_tool_choice


class _Named(Struct, gc=False):
    name: str = ""


class _Tool(Struct, gc=False):
    function: _Named | None = None
    custom: _Named | None = None  # takes free text instead of JSON
    name: str = ""  # in the legacy `functions` field


_scan_json = msgspec.json.Decoder(Raw).decode
_decode_tools = msgspec.json.Decoder(list[_Tool] | None).decode


def get_invalid_reason(response: ModelResponse, call: Call) -> AttemptReason | None:
    """Return why `response` is invalid (refused, truncated, empty, malformed), or None."""
    if response.refusal or response.finish == "content_filter":
        return AttemptReason.REFUSED
    if response.finish == "unknown" or (
        response.finish == "length" and not _reached_client_limit(response, call)
    ):
        return AttemptReason.TRUNCATED
    if response.finish_inferred and _reached_token_cap(response, call):
        return AttemptReason.TRUNCATED
    if response.is_empty or (not response.tool_calls and is_reasoning_only(response.text)):
        return AttemptReason.EMPTY
    # A reference is only compared.
    if call.purpose == CallPurpose.REFERENCE:
        return None
    return AttemptReason.MALFORMED if describe_format_error(response, call.request) else None


def describe_format_error(response: ModelResponse, request: Request) -> str | None:
    """Return how `response` violates the output format of `request`. Never quotes `response`."""
    options = request.options
    has_tools = "tools" in options or "functions" in options
    tools = _read_tools(request) if has_tools else {}
    marker = find_call_marker(response.text)
    # Without `tools`, a prompt that shows the markup is asking for it, or about it.
    if marker and (tools or not any(marker in message.text for message in request.messages)):
        return "it has a tool call written as text"
    if (tools or response.tool_calls) and (error := _describe_call_error(response, request, tools)):
        return error
    # Output truncated by the client's token limit cannot be valid JSON.
    if response.finish == "length":
        return None
    if response.tool_calls:
        is_valid = all(tools.get(c.name) or _is_json(c.arguments) for c in response.tool_calls)
    else:
        is_valid = (
            "response_format" not in options
            or _is_json(response.text)
            or not requires_json(request)
        )
    return None if is_valid else "it is not valid JSON"


def _describe_call_error(
    response: ModelResponse, request: Request, tools: dict[str, bool]
) -> str | None:
    choice = _read_tool_choice(request)
    if not response.tool_calls:
        if choice.required:
            return "`tool_choice` requires a tool call, and it has none"
        if response.finish == "tool_calls":
            return "it ends as a tool call, and has none"
        is_text_call = not requires_json(request) and has_plain_text_call(response.text, tools)
        return "it has a tool call written as text" if is_text_call else None
    for call in response.tool_calls:
        if call.name not in tools and not _is_native_tool(call.name, request):
            return "it calls a tool that the request does not declare"
        if not choice.permits_function(call.name):
            return "it calls a tool that `tool_choice` does not permit"
    if len(response.tool_calls) > 1 and request.decode_field("parallel_tool_calls") is False:
        return "it has several tool calls, and `parallel_tool_calls` is false"
    return None


def _read_tools(request: Request) -> dict[str, bool]:
    """Map each declared tool's name to whether it takes free text."""
    tools: list[_Tool] = []
    for field in ("tools", "functions"):
        # The upstream rejects a list that does not decode; no call to it is valid.
        with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            tools += _decode_tools(request.options.get(field, b"null")) or ()
    return {(tool.function or tool.custom or tool).name: bool(tool.custom) for tool in tools}


def _read_tool_choice(request: Request) -> ToolChoiceConstraint:
    """Extend `parse_tool_choice` to custom tools and the legacy `function_call` field."""
    match request.decode_field("tool_choice") or request.decode_field("function_call"):
        case None | "auto" | {"type": "auto"}:
            return ToolChoiceConstraint()
        case "none":
            return ToolChoiceConstraint(names=frozenset())
        case "any":  # Mistral
            return ToolChoiceConstraint(required=True)
        case {"custom": {"name": str(name)}} | {"name": str(name)}:
            return ToolChoiceConstraint(True, frozenset([name]))
        case {"allowed_tools": {"mode": mode, "tools": list()} as allowed}:
            allowed_request = Request({"tools": encode_raw(allowed["tools"])})
            return ToolChoiceConstraint(mode == "required", frozenset(_read_tools(allowed_request)))
    return parse_tool_choice(request)


def _is_native_tool(name: str, request: Request) -> bool:
    """Return whether `name` is declared in a form that the chat view omits, such as `bash`."""
    if request.view is None or not request.constraints.features:
        return False
    quoted = msgspec.json.encode(name)
    return any(quoted in bytes(request.fields.get(field, b"")) for field in ("tools", "input"))


def _reached_token_cap(response: ModelResponse, call: Call) -> bool:
    limits = [limit for limit in (call.max_tokens, call.request.max_tokens) if limit]
    return bool(limits) and response.token_count >= min(limits) - 1


def requires_json(request: Request) -> bool:
    response_format = request.decode_field("response_format")
    return isinstance(response_format, dict) and response_format.get("type") in (
        "json_object",
        "json_schema",
    )


def _is_json(text: str) -> bool:
    try:
        _scan_json(text)
    except msgspec.DecodeError, RecursionError:
        return False
    return True


def _reached_client_limit(response: ModelResponse, call: Call) -> bool:
    """Return whether the client's token limit, not our cap or the context, ended `response`."""
    limit = call.request.max_tokens
    if limit is None or (call.max_tokens is not None and call.max_tokens < limit):
        return False
    # Servers differ by one on whether the token that hit the limit counts.
    return response.usage.estimated or bool(response.others) or response.token_count >= limit - 1
