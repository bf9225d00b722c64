"""Parses the JSON object in the request body of every client API."""

import re
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import msgspec
from msgspec import Raw

from tierwise.core.errors import RequestError
from tierwise.core.request import RawFields, RequestExtension

MAX_NESTING = 64
# Array elements and object members at any depth; an empty array or object counts once more.
# It admits OpenAI's largest embeddings request, which has 300,000 token ids.
MAX_ITEMS = 400_000

# No request chooses an upstream's address or credential, even at a gateway behind this one.
_STRIPPED_FIELDS = frozenset({"tierwise", "api_base", "base_url", "api_key", "extra_headers"})

_decode_fields = msgspec.json.Decoder(RawFields).decode
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{},"'))
_DEPTH_STEPS = bytes.maketrans(b"[]{}", b"\x01\xff\x01\xff")
_ITEM_DELIMITERS = (b",", b"[", b"{")
_NO_EXTENSION = RequestExtension()
_HIGH_SURROGATE, _LOW_SURROGATE = rb"\\ud[89ab][0-9a-f]{2}", rb"\\ud[c-f][0-9a-f]{2}"
_LONE_SURROGATE = re.compile(
    rb"%b(?!%b)|(?<!%b)%b" % (_HIGH_SURROGATE, _LOW_SURROGATE, _HIGH_SURROGATE, _LOW_SURROGATE),
    re.IGNORECASE,
)


def parse_fields(body: bytes) -> tuple[RawFields, RequestExtension]:
    """Return the fields to forward, and the `tierwise` object."""
    _check_structure(body)
    try:
        if not body.isascii():
            body.decode()  # raw fields are not otherwise checked
        fields = _decode_object(body.removeprefix(b"\xef\xbb\xbf"))
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestError(f"The body is not a JSON object: {error}") from None
    if _STRIPPED_FIELDS.isdisjoint(fields):
        return fields, _NO_EXTENSION
    extension = decode_field(fields, "tierwise", _EXTENSION_DECODER) or _NO_EXTENSION
    return {k: v for k, v in fields.items() if k not in _STRIPPED_FIELDS}, extension


def _decode_object(body: bytes) -> RawFields:
    try:
        return _decode_fields(body)
    except msgspec.DecodeError:
        if b"\\ud" not in body and b"\\uD" not in body:
            raise
        # JavaScript emits a lone surrogate when it truncates a string inside an emoji.
        masked = body.replace(b"\\\\", b"\xff")  # a byte that never occurs in UTF-8
        return _decode_fields(_LONE_SURROGATE.sub(rb"\\ufffd", masked).replace(b"\xff", b"\\\\"))


def build_optional_decoder(value_type: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(value_type | None)


STRING_DECODER, BOOL_DECODER = build_optional_decoder(str), build_optional_decoder(bool)
_EXTENSION_DECODER = build_optional_decoder(RequestExtension)


def decode_field[T](fields: RawFields, name: str, decoder: msgspec.json.Decoder[T]) -> T | None:
    value: Raw | None = fields.get(name)
    try:
        return None if value is None else decoder.decode(value)
    except msgspec.DecodeError as error:
        raise RequestError(f"Invalid '{name}': {error}", param=name) from None


def require_field[T](fields: RawFields, name: str, decoder: msgspec.json.Decoder[T | None]) -> T:
    value = decode_field(fields, name, decoder)
    if value is None:
        raise build_missing_error(name)
    return value


def select_headers(headers: Mapping[bytes, bytes], *names: bytes) -> dict[str, str]:
    values = {name.decode(): headers[name].decode("latin-1") for name in names if name in headers}
    return {name: text for name, text in values.items() if text.isascii() and text.isprintable()}


def build_missing_error(name: str) -> RequestError:
    message = f"Missing required parameter: '{name}'."
    return RequestError(message, code="missing_required_parameter", param=name)


def count_item_delimiters(text: bytes) -> int:
    """An upper bound on the JSON items in `text`, since it counts delimiters in strings too."""
    return sum(map(text.count, _ITEM_DELIMITERS))


def _check_structure(body: bytes) -> None:
    """Enforces MAX_ITEMS and MAX_NESTING without allocating an object for each item."""
    bracket_count = _count_to_limit(body, b"{") + _count_to_limit(body, b"[")
    if bracket_count <= MAX_NESTING and (
        len(body) <= MAX_ITEMS
        or _count_to_limit(body, b",") <= MAX_NESTING
        or body.count(b",") + bracket_count <= MAX_ITEMS
    ):
        return
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    # A body has fewer items than bytes, so only a large one needs its commas counted.
    ignored = _NOT_STRUCTURE if len(body) > MAX_ITEMS else _NOT_STRUCTURE + b","
    delimiters = unescaped.translate(None, ignored)
    # An item has at most two strings and two brackets. Both bounds keep the next step small.
    _check_item_count(delimiters.count(b'"') // 4)
    structure = b"".join(delimiters.replace(b'""', b"").split(b'"')[::2])
    _check_item_count(max(count_item_delimiters(structure), len(structure) // 2))
    depth_steps = memoryview(structure.translate(_DEPTH_STEPS, b",")).cast("b")
    if max(accumulate(depth_steps), default=0) > MAX_NESTING:
        raise RequestError(f"The body nests deeper than the limit of {MAX_NESTING} levels.")


def _check_item_count(item_count: int) -> None:
    if item_count > MAX_ITEMS:
        raise RequestError(
            f"The body exceeds the limit of {MAX_ITEMS} JSON items "
            "(array elements and object members, at any depth).",
            code="too_many_items",
        )


def _count_to_limit(body: bytes, delimiter: bytes) -> int:
    # `find` skips through a long prompt many times faster than `count`.
    count = position = 0
    while count <= MAX_NESTING and (position := body.find(delimiter, position) + 1):
        count += 1
    return count
