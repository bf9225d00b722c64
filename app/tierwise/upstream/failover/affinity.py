"""Keys that keep related requests on one deployment, for its prompt cache and its stored state."""

import re
from zlib import crc32

from msgspec import Struct

from tierwise.core.errors import RequestError
from tierwise.core.request import Request
from tierwise.dialects.provenance import decode_response_id

# Providers cache a prefix from about 1,024 tokens.
CACHEABLE_PREFIX_BYTES = 4096

_RESPONSE_ID = re.compile(rb'"(resp[_-][^"]+)"')
_ID_SEARCH_BYTES = 2048


class AffinityKeys(Struct, frozen=True, gc=False):
    conversation: int | None = None  # equal for every turn of one conversation
    prefix: int | None = None  # None if the prompt is too short to be cached
    previous_response: str | None = None
    is_continuation: bool = False  # the history has an assistant message


def uses_vendor_state(request: Request) -> bool:
    """Whether `request` refers to a stored response, a file or signed thinking."""
    constraints = request.constraints
    return constraints.stored_at is not None or bool(constraints.reasoning_issuers)


def compute_affinity_keys(request: Request) -> AffinityKeys:
    if request.dialect == "embeddings":
        return AffinityKeys()
    raw_id = request.fields.get("previous_response_id")
    previous_response = None if raw_id is None else find_response_id(bytes(raw_id))
    try:
        opening = _encode_opening(request)
        is_continuation = any(message.role == "assistant" for message in request.messages)
    except RequestError:  # the upstream reports invalid messages
        return AffinityKeys(previous_response=previous_response)
    prefix = None
    if request.size_bytes >= CACHEABLE_PREFIX_BYTES:
        cache_key = request.fields.get("prompt_cache_key")
        prefix = crc32(bytes(cache_key) if cache_key else opening[:CACHEABLE_PREFIX_BYTES])
    return AffinityKeys(crc32(opening), prefix, previous_response, is_continuation)


def find_response_id(data: bytes) -> str | None:
    """Return the upstream's id of the Responses object with which `data` starts."""
    id_match = _RESPONSE_ID.search(data, 0, _ID_SEARCH_BYTES)
    return decode_response_id(id_match[1].decode(errors="replace"))[1] if id_match else None


def _encode_opening(request: Request) -> bytes:
    """Encode the tools and the messages up to the first user message."""
    parts = [bytes(request.options.get("tools", b""))]
    for message in request.messages:
        parts.append(message.text.encode(errors="replace"))
        if message.role == "user":
            break
    return b"\0".join(parts)
