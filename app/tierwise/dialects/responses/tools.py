"""Converts Responses tools to function tools, the only type that every upstream supports."""

from typing import Any

import msgspec
from msgspec import Raw, Struct

from tierwise.core.request import RawFields
from tierwise.dialects.body import build_optional_decoder, decode_field
from tierwise.dialects.chat import options as chat
from tierwise.dialects.conversion import ABSENT, omit_none
from tierwise.dialects.history import HistoryBuilder

# OpenAI defines these tools, but the client runs them.
_CLIENT_TOOL_TYPES = ("local_shell", "apply_patch", "computer", "computer_use_preview")
_CLIENT_TOOL_SEARCH = ("tool_search", "client")
_FREE_TEXT_SCHEMA = Raw(
    b'{"type":"object","properties":{"input":{"type":"string"}},"required":["input"],'
    b'"additionalProperties":false}'
)


class _Grammar(Struct):
    syntax: str = ""
    definition: str = ""


class ResponsesTool(Struct):
    type: str
    name: str = ""
    description: str | None = None
    parameters: Raw = ABSENT
    strict: bool | None = None
    format: _Grammar | None = None
    tools: list[ResponsesTool] | None = None
    execution: str | None = None


class DeclaredTool(Struct, frozen=True):
    """A tool as the client declared it."""

    name: str
    namespace: str | None = None
    custom: bool = False  # it takes free text in place of JSON


class _Input(Struct):
    input: str


TOOLS_DECODER = build_optional_decoder(list[ResponsesTool])


def flatten_name(name: str, namespace: str | None) -> str:
    return f"{namespace}__{name}" if namespace else name


def convert_tools(
    tools: list[ResponsesTool], history: HistoryBuilder, namespace_tool: ResponsesTool | None = None
) -> list[chat.ChatTool]:
    functions = []
    for tool in tools:
        if tool.type == "namespace" and not namespace_tool:
            functions += convert_tools(tool.tools or [], history, tool)
        elif tool.type in ("function", "custom"):
            functions.append(chat.ChatTool("function", _build_definition(tool, namespace_tool)))
        elif tool.type in _CLIENT_TOOL_TYPES or (tool.type, tool.execution) == _CLIENT_TOOL_SEARCH:
            history.unsupported.append(f"the tool '{tool.type}'")
        else:
            history.add_hosted_feature(f"the hosted tool '{tool.type}'")
    return functions


def _build_definition(
    tool: ResponsesTool, namespace_tool: ResponsesTool | None
) -> chat.FunctionDefinition:
    descriptions = [namespace_tool.description if namespace_tool else None, tool.description]
    if tool.format and tool.format.definition:
        descriptions.append(
            f"`input` follows this {tool.format.syntax} grammar:\n{tool.format.definition}"
        )
    return chat.FunctionDefinition(
        flatten_name(tool.name, namespace_tool.name if namespace_tool else None),
        "\n".join(filter(None, descriptions)) or None,
        _FREE_TEXT_SCHEMA if tool.type == "custom" else tool.parameters,
        tool.strict or None,
    )


def get_declared_tools(fields: RawFields) -> dict[str, DeclaredTool]:
    """Return the request's tools, keyed by the flattened names that other dialects are sent."""
    declared_tools = {}
    for outer in decode_field(fields, "tools", TOOLS_DECODER) or ():
        namespace = outer.name if outer.type == "namespace" else None
        for tool in (outer.tools or ()) if namespace else (outer,):
            declared_tool = DeclaredTool(tool.name, namespace, tool.type == "custom")
            declared_tools[flatten_name(tool.name, namespace)] = declared_tool
    return declared_tools


def wrap_input(free_text: str) -> str:
    return msgspec.json.encode(_Input(free_text)).decode()


def unwrap_input(arguments: str) -> str:
    try:
        return msgspec.json.decode(arguments, type=_Input).input
    except msgspec.DecodeError, RecursionError:
        return arguments  # the client's tool reports the invalid input to the model


def build_call_item(
    tool: DeclaredTool, item_id: str, call_id: str, arguments: str
) -> dict[str, Any]:
    item = omit_none(id=item_id, call_id=call_id, name=tool.name, namespace=tool.namespace)
    if tool.custom:
        return {"type": "custom_tool_call", **item, "input": unwrap_input(arguments)}
    return {"type": "function_call", **item, "arguments": arguments, "status": "completed"}
