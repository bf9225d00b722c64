"""Reads a request's body, with a size limit that also applies after decompression."""

import asyncio
import random
import zlib
from collections.abc import Awaitable, Callable, Mapping
from compression import zstd
from concurrent.futures import ThreadPoolExecutor

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope

from tierwise.api.asgi import find_connection
from tierwise.core.errors import RequestError
from tierwise.dialects.body import count_item_delimiters

UPLOAD_TIMEOUT_S = 120
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_MAX_UNRESERVED_BYTES = 16 * 2**10
# One decoded JSON item takes about as much memory as this many bytes of a prompt do.
_BYTES_PER_ITEM = 48
_SAMPLE_STRIDE = 251
_ESCAPE_SEARCH_MIN_BYTES = 2**20
# A dedicated thread, since a hung database can exhaust the default pool.
_DECOMPRESSION_EXECUTOR = ThreadPoolExecutor(1)

MemoryReserver = Callable[[int], None]


async def read_body(
    scope: Scope,
    receive: Receive,
    headers: Mapping[bytes, bytes],
    limit: int,
    reserve_memory: MemoryReserver = lambda size: None,
) -> bytes:
    """`reserve_memory` is called with each increment of a large body's size, and may raise."""
    content_length = int(headers.get(b"content-length", 0))
    if content_length > limit:
        raise _build_size_error(limit)
    if content_length > _MAX_UNRESERVED_BYTES:
        reserve_memory(content_length)  # in advance, or concurrent uploads would all fail part-way
    connection = find_connection(scope)
    is_complete = connection is not None and not connection.is_uploading
    if is_complete and 0 < content_length <= _MAX_UNRESERVED_BYTES:
        # The common case: uvicorn returns all of a body that has arrived in one message.
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        body: bytes = message["body"]
    else:
        reserved_bytes = max(content_length, _MAX_UNRESERVED_BYTES)
        pending_body = _receive_body(receive, limit, reserve_memory, reserved_bytes)
        body = await (pending_body if is_complete else _apply_upload_timeout(pending_body))
    encoding = headers.get(b"content-encoding")
    if encoding is not None and (encoding := encoding.strip().lower()) != b"identity":
        body = await asyncio.wrap_future(
            _DECOMPRESSION_EXECUTOR.submit(_decompress_body, body, encoding, limit)
        )
        if len(body) > _MAX_UNRESERVED_BYTES:
            reserve_memory(len(body))
    if (
        len(body) > _MAX_UNRESERVED_BYTES
        and (extra_bytes := min(_estimate_memory_size(body), limit) - len(body)) > 0
    ):
        reserve_memory(extra_bytes)
    return body


def _estimate_memory_size(body: bytes) -> int:
    """Estimate, from a sample, the size of an ASCII prompt that takes as much memory to decode."""
    sample = body[random.randrange(_SAMPLE_STRIDE) :: _SAMPLE_STRIDE]
    item_count = count_item_delimiters(sample) * _SAMPLE_STRIDE
    # One emoji makes Python store every character of its string in four bytes.
    has_emoji = b"\xf0" in body or (
        len(body) > _ESCAPE_SEARCH_MIN_BYTES and (b"\\ud8" in body or b"\\uD8" in body)
    )
    return max(item_count * _BYTES_PER_ITEM, len(body) * (2 if has_emoji else 1))


async def _apply_upload_timeout(pending_body: Awaitable[bytes]) -> bytes:
    try:
        async with asyncio.timeout(UPLOAD_TIMEOUT_S):
            return await pending_body
    except TimeoutError:
        message = f"The body did not arrive within {UPLOAD_TIMEOUT_S} seconds."
        raise RequestError(message, status=408) from None


async def _receive_body(
    receive: Receive, limit: int, reserve_memory: MemoryReserver, reserved_bytes: int
) -> bytes:
    chunks, size, has_more = [], 0, True
    while has_more:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        chunks.append(message.get("body", b""))
        size, has_more = size + len(chunks[-1]), message.get("more_body", False)
        if size > limit:
            raise _build_size_error(limit)
        if size > reserved_bytes:
            reserve_memory(len(chunks[-1]))
    return b"".join(chunks)


def _decompress_body(body: bytes, encoding: bytes, limit: int) -> bytes:
    name = encoding.decode("latin-1")
    if name not in ("gzip", "deflate", "zstd"):
        raise RequestError(f"Content-Encoding {name!r} is not gzip, deflate or zstd.", status=415)
    decoder = zstd.ZstdDecompressor() if name == "zstd" else zlib.decompressobj(_GZIP_OR_ZLIB)
    try:
        decoded = decoder.decompress(body, limit + 1)
    except (zlib.error, zstd.ZstdError) as error:
        raise RequestError(f"The body is not valid {name}: {error}") from None
    if len(decoded) > limit:
        raise _build_size_error(limit)
    if not decoder.eof or decoder.unused_data:
        raise RequestError(f"The body is not one whole {name} stream.")
    return decoded


def _build_size_error(limit: int) -> RequestError:
    message = f"The body is larger than the limit of {limit} bytes."
    return RequestError(message, status=413, code="request_too_large")
