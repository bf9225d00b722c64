"""The body of a relayed request: the part that is held in memory, and the part that streams."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass

import msgspec
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from tierwise.api import body as body_reader
from tierwise.api.passthrough import multipart
from tierwise.core.errors import RequestError
from tierwise.core.request import RawFields, encode_raw
from tierwise.dialects.body import STRING_DECODER, decode_field, parse_fields

# The SDKs send a form's text fields before its files, so `model` is within this prefix.
_FORM_PREFIX_BYTES = 2**17


@dataclass
class RelayedBody:
    content: bytes = b""
    remainder: AsyncIterator[bytes] | None = None  # follows `content`
    remainder_size: int | None = 0  # None if the client sent no Content-Length
    model: str | None = None
    fields: RawFields | None = None  # of a JSON body, in place of `content`
    delimiter: bytes | None = None  # of a form, whose `content` lacks its `model` field

    def encode_content(self) -> bytes:
        """Encode the bytes that precede `remainder`, with exactly the model that was authorized."""
        if self.fields is not None:
            fields = {name: value for name, value in self.fields.items() if name.lower() != "model"}
            return msgspec.json.encode(
                {"model": encode_raw(self.model), **fields} if self.model else fields
            )
        if self.delimiter and self.model:
            return multipart.prepend_model(self.content, self.delimiter, self.model)
        return self.content


def parse_json_body(content: bytes) -> RelayedBody:
    fields, _ = parse_fields(content)
    return RelayedBody(fields=fields, model=decode_field(fields, "model", STRING_DECODER))


def parse_form_body(content: bytes, delimiter: bytes) -> RelayedBody:
    content, model = multipart.remove_model(content, delimiter, is_strict=True)
    return RelayedBody(content, model=model, delimiter=delimiter)


async def open_streamed_body(
    receive: Receive, size: int | None, delimiter: bytes | None
) -> RelayedBody:
    """With a `delimiter`, read the first bytes of the form to find its model."""
    chunks, prefix = _receive_chunks(receive), bytearray()
    if delimiter is None:
        return RelayedBody(remainder=chunks, remainder_size=size)
    while len(prefix) < _FORM_PREFIX_BYTES and (chunk := await anext(chunks, b"")):
        prefix += chunk
    content, model = multipart.remove_model(bytes(prefix), delimiter, is_strict=False)
    remainder_size = None if size is None else size - len(prefix)
    return RelayedBody(content, chunks, remainder_size, model, delimiter=delimiter)


async def _receive_chunks(receive: Receive) -> AsyncIterator[bytes]:
    has_more = True
    while has_more:
        try:
            async with asyncio.timeout(body_reader.UPLOAD_TIMEOUT_S):
                message = await receive()
        except TimeoutError:
            reason = f"No part of the body arrived for {body_reader.UPLOAD_TIMEOUT_S} seconds."
            raise RequestError(reason, status=408) from None
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        has_more = message.get("more_body", False)
        if chunk := message.get("body"):
            yield chunk
