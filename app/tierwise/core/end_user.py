"""The end user that a request names, and the keyed hash that is stored in its place."""

import hmac
from collections.abc import Iterator
from contextlib import suppress

import msgspec
from msgspec import Raw

from tierwise.core.request import RawFields, encode_raw

_HASH_BYTES = 16
_TOP_LEVEL_FIELDS = ("user", "safety_identifier")

_decode_object = msgspec.json.Decoder(RawFields).decode
_decode_user_id = msgspec.json.Decoder(str | int).decode


def hash_user_id(secret: bytes, user_id: str) -> str:
    message = user_id.strip().encode(errors="replace")
    return hmac.digest(secret, message, "sha256")[:_HASH_BYTES].hex()


def read_user_ids(fields: RawFields) -> dict[str, str]:
    """Return the ids in `user`, `safety_identifier` and `metadata.user_id`, by top-level field."""
    if not ("user" in fields or "safety_identifier" in fields or "metadata" in fields):
        return {}
    user_ids = {}
    for name, value in _iterate_id_values(fields):
        with suppress(msgspec.DecodeError, UnicodeDecodeError):
            if user_id := str(_decode_user_id(value)).strip():
                user_ids[name] = user_id
    return user_ids


def _iterate_id_values(fields: RawFields) -> Iterator[tuple[str, Raw]]:
    yield from ((name, fields[name]) for name in _TOP_LEVEL_FIELDS if name in fields)
    if "metadata" in fields:
        with suppress(msgspec.DecodeError, UnicodeDecodeError, KeyError):
            yield "metadata", _decode_object(fields["metadata"])["user_id"]


def replace_user_ids(fields: RawFields, hashes: dict[str, str]) -> RawFields:
    """Return a copy of `fields` with `hashes`, which has the keys of `read_user_ids`."""
    replaced = dict(fields)
    for name, value in hashes.items():
        replaced[name] = encode_raw(
            _decode_object(fields[name]) | {"user_id": value} if name == "metadata" else value
        )
    return replaced
