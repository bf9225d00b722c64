"""The functions that a request offers, and which of them its `tool_choice` permits."""

import hashlib
from typing import Any

import msgspec
from msgspec import Struct

from tierwise.core.request import Request
from tierwise.features.memo import memoize_by_size
from tierwise.features.mentions import extract_keywords
from tierwise.features.schemas import UnsupportedSchemaError, get_properties

MAX_BYTES = 1024 * 1024
_MAX_DESCRIPTION_LENGTH = 400
_CACHE_BYTES = 16 * 1024 * 1024
_EMPTY_SCHEMA = {"type": "object", "properties": {}}


class _Function(Struct):
    name: str
    description: str | None = None
    parameters: Any = None


class _Tool(Struct):
    function: _Function | None = None  # hosted and custom tools have none


class CatalogFunction(Struct, frozen=True):
    description: str  # its name and description
    schema: bytes  # JSON text
    keywords: frozenset[str]  # of its purpose and its arguments' names


class ToolCatalog(Struct, frozen=True):
    functions: dict[str, CatalogFunction] = {}
    digest: str = ""  # the same for the same tools, in any order or layout


def _build_catalog_function(function: _Function) -> CatalogFunction:
    schema = function.parameters or _EMPTY_SCHEMA
    purpose = f"{function.name} {function.description or ''}"[:_MAX_DESCRIPTION_LENGTH]
    names = " ".join(get_properties(schema) if isinstance(schema, dict) else ())[
        :_MAX_DESCRIPTION_LENGTH
    ]
    return CatalogFunction(
        purpose, msgspec.json.encode(schema), extract_keywords(f"{purpose} {names}")
    )


def _parse_catalog(source: bytes) -> ToolCatalog:
    try:
        entries = msgspec.json.decode(source)
        tools = msgspec.convert(entries, list[_Tool])
        serialized_tools = sorted(msgspec.json.encode(tool, order="sorted") for tool in entries)
    except ValueError, RecursionError:
        return ToolCatalog()
    functions = {
        tool.function.name: _build_catalog_function(tool.function)
        for tool in tools
        if tool.function
    }
    return ToolCatalog(functions, hashlib.sha256(b"".join(serialized_tools)).hexdigest()[:16])


_get_cached_catalog = memoize_by_size(
    _parse_catalog, lambda source, _: 1024 + 10 * len(source), _CACHE_BYTES
)


def get_tool_catalog(request: Request) -> ToolCatalog:
    """Return an empty catalog for missing or malformed tools. Raises `UnsupportedSchemaError`."""
    source = request.options.get("tools", b"[]")
    if len(source) > MAX_BYTES:
        raise UnsupportedSchemaError(f"the tools are larger than {MAX_BYTES // 1024} KB")
    return _get_cached_catalog(bytes(source))


class ToolChoiceConstraint(Struct, frozen=True):
    required: bool = False
    names: frozenset[str] | None = None  # None permits every function

    def permits_function(self, name: str) -> bool:
        return self.names is None or name in self.names


def parse_tool_choice(request: Request) -> ToolChoiceConstraint:
    match request.decode_field("tool_choice"):
        case None | "auto":
            return ToolChoiceConstraint()
        case "required":
            return ToolChoiceConstraint(required=True)
        case {"function": {"name": str(name)}}:
            return ToolChoiceConstraint(True, frozenset([name]))
        case {"allowed_tools": {"mode": mode, "tools": list(tools)}}:
            return ToolChoiceConstraint(mode == "required", frozenset(map(_get_tool_name, tools)))
        case other:
            return ToolChoiceConstraint(other != "none", frozenset())


def _get_tool_name(tool: object) -> str:
    match tool:
        case {"function": {"name": str(name)}}:
            return name
    return ""
