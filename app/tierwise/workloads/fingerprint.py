"""A request's fingerprint: hashes of its instructions, tools' names, response schema and group.

The instructions are the system and developer messages or, without any, the first user message.
Under a generic system prompt, the first user message holds further instructions.
A fingerprint holds no text, but a dictionary attack recovers text from shingles: retain it no
longer than the request itself.
"""

from functools import lru_cache
from hashlib import blake2b
from typing import Literal

import msgspec
from msgspec import Struct

from tierwise.core.request import ChatMessage, Request
from tierwise.workloads.shingles import TRUNCATION_CHARACTER, hash_shingles, tokenize_text

type Source = Literal["system", "user"]

SYSTEM_ROLES = ("system", "developer")
# The characters read at the start and at the end of the instructions.
WINDOWS: dict[Source, tuple[int, int]] = {"system": (5000, 3000), "user": (3000, 1000)}
_BILLING_HEADER = "x-anthropic-billing-header"
_MAX_CACHED_SCHEMA_BYTES = 16 * 2**10


class Partition(Struct, frozen=True, cache_hash=True):
    """What all requests of a template share exactly. An absent value has an empty hash."""

    source: Source
    group_hash: str = ""
    tools_hash: str = ""
    schema_hash: str = ""
    parent: str = ""  # the id of the generic template of the system prompt

    @property
    def has_tools_or_schema(self) -> bool:
        return bool(self.tools_hash or self.schema_hash)


class Fingerprint(Struct, frozen=True):
    partition: Partition
    shingles: bytes
    conversation_hash: str  # of the first user message, so equal in all turns of a conversation
    is_follow_up: bool = False


class _Named(Struct):
    name: str = ""


class _Tool(Struct):
    type: str = ""
    name: str = ""
    function: _Named | None = None
    custom: _Named | None = None


_decode_tools = msgspec.json.Decoder(list[_Tool] | None).decode


def hash_bytes(data: bytes, size: int = 8) -> str:
    return blake2b(data, digest_size=size).hexdigest() if data else ""


def hash_group(group: str) -> str:
    return hash_bytes(group.encode(errors="replace"), 4)


def _hash_tool_names(tools: msgspec.Raw) -> str:
    try:
        decoded = _decode_tools(tools) or ()
    except msgspec.DecodeError, UnicodeDecodeError:  # the upstream reports invalid tools
        return hash_bytes(bytes(tools))
    names = sorted((tool.function or tool.custom or tool).name or tool.type for tool in decoded)
    return hash_bytes("\n".join(names).encode())


def _hash_schema(response_format: bytes) -> str:
    try:
        value = msgspec.json.decode(response_format)
    except msgspec.DecodeError, UnicodeDecodeError:
        return hash_bytes(response_format)
    if value is None or value == {"type": "text"}:
        return ""
    return hash_bytes(msgspec.json.encode(value, order="sorted"))


_hash_cached_schema = lru_cache(maxsize=256)(_hash_schema)


def _read_system_text(message: ChatMessage) -> str:
    content = message.content or ""
    texts = [content] if isinstance(content, str) else [part.text or "" for part in content]
    return "\n".join(
        text.partition("\n")[2] if text.startswith(_BILLING_HEADER) else text for text in texts
    ).strip()


def find_first_user_message(request: Request) -> ChatMessage | None:
    return next((message for message in request.messages if message.role == "user"), None)


def read_instructions(request: Request, skips_system: bool = False) -> tuple[Source, str]:
    if not skips_system:
        texts = [_read_system_text(m) for m in request.messages if m.role in SYSTEM_ROLES]
        if text := "\n\n".join(filter(None, texts)):
            return "system", text
    message = find_first_user_message(request)
    return "user", message.text.strip() if message else ""


def truncate_instructions(source: Source, text: str) -> str:
    """Replace the middle of a `text` that exceeds its window with TRUNCATION_CHARACTER."""
    head_size, tail_size = WINDOWS[source]
    parts = [text[:head_size], text[-tail_size:]] if len(text) > head_size + tail_size else [text]
    return TRUNCATION_CHARACTER.join([part.replace(TRUNCATION_CHARACTER, " ") for part in parts])


def compute_partition(request: Request, source: Source, group: str) -> Partition:
    options = request.options
    tools_hash = schema_hash = ""
    if (tools := options.get("tools") or options.get("functions")) is not None:
        tools_hash = _hash_tool_names(tools)
    if (schema := options.get("response_format")) is not None:
        is_small = len(schema) <= _MAX_CACHED_SCHEMA_BYTES
        schema_hash = (_hash_cached_schema if is_small else _hash_schema)(bytes(schema))
    return Partition(source, hash_group(group), tools_hash, schema_hash)


def compute_fingerprint(
    request: Request, group: str = "", partition: Partition | None = None
) -> Fingerprint:
    """`group` is from `Route.resolve_group`. `partition` is a `Template.child_partition`."""
    source, text = read_instructions(request, skips_system=partition is not None)
    message = find_first_user_message(request)
    first_text = truncate_instructions("user", message.text) if message else ""
    return Fingerprint(
        partition or compute_partition(request, source, group),
        hash_shingles(tokenize_text(truncate_instructions(source, text))),
        hash_bytes(first_text.encode(errors="replace")),
        is_follow_up=any(m.role == "assistant" for m in request.messages),
    )
