"""Detects tools that the vendor runs. A request that has one is sent exactly once."""

from typing import Any

import msgspec
from msgspec import Raw, Struct

from tierwise.core.request import RawFields
from tierwise.dialects.conversion import ABSENT, is_field_active

# Top-level fields that enable such a tool. Gateways accept them in any dialect.
HOSTED_FIELDS = frozenset(
    {
        "web_search_options",  # OpenAI
        "mcp_servers",  # Anthropic
        "plugins",  # OpenRouter
        "data_sources",  # Azure
        "search_parameters",  # xAI
        "enable_search",  # Alibaba
        "search_settings",  # Groq
        "compound_custom",  # Groq
    }
)


class _ChatTool(Struct):
    type: Any = None
    function: Raw = ABSENT


_decode_chat_tools = msgspec.json.Decoder(list[_ChatTool] | None).decode


def find_hosted_field(fields: RawFields) -> str | None:
    """Describe a top-level field that enables a hosted tool, for `ProviderConstraints.effect`."""
    if HOSTED_FIELDS.isdisjoint(fields):
        return None
    for name in sorted(HOSTED_FIELDS.intersection(fields)):
        # An empty object enables the tool with its default options.
        if is_field_active(fields, name) or bytes(fields[name]) == b"{}":
            return f"'{name}'"
    return None


def find_hosted_chat_tool(fields: RawFields) -> str | None:
    """Every Chat Completions tool is hosted, except for the types `function` and `custom`."""
    if "tools" not in fields:
        return None
    try:
        tools = _decode_chat_tools(fields["tools"]) or ()
    except msgspec.ValidationError:
        return "'tools' of an unknown shape"
    for tool in tools:
        if tool.type not in ("function", "custom") and not (tool.type is None and tool.function):
            return f"the hosted tool '{tool.type}'"
    return None
