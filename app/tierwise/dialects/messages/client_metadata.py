"""Client metadata in a Messages request: the end user's id, and Claude Code's billing header."""

import hashlib
import re
from typing import Any

from msgspec import Raw

from tierwise.dialects.body import build_optional_decoder, decode_field
from tierwise.dialects.conversion import JsonObject

# This line changes with each request, so as prompt text it would defeat every prefix cache.
_BILLING_HEADER = "x-anthropic-billing-header:"
_ENCODED_BILLING_HEADER = re.compile(_BILLING_HEADER.encode())
_SEARCHED_PREFIX_BYTES = 256  # it begins the first block
_SYSTEM_DECODER = build_optional_decoder(str | list[dict[str, Any]])
# OpenAI's limit for `user`, which is below Anthropic's for `metadata.user_id`.
_MAX_USER_ID_LENGTH = 64


def normalize_user_id(user_id: object) -> str | None:
    """Hash an id that another API would reject: a long one, or an email address."""
    if not (isinstance(user_id, str) and user_id):
        return None
    if len(user_id) <= _MAX_USER_ID_LENGTH and "@" not in user_id:
        return user_id
    return hashlib.sha256(user_id.encode()).hexdigest()


def strip_billing_header(text: str) -> str:
    return text.partition("\n")[2].lstrip("\n") if text.startswith(_BILLING_HEADER) else text


def remove_billing_header(body: JsonObject) -> None:
    """Remove the header from the `system` field of a client's unconverted `body`."""
    encoded = body.get("system")
    if not isinstance(encoded, Raw) or not _ENCODED_BILLING_HEADER.search(
        memoryview(encoded), 0, _SEARCHED_PREFIX_BYTES
    ):
        return
    system = decode_field(body, "system", _SYSTEM_DECODER) or []
    first, *rest = [{"type": "text", "text": system}] if isinstance(system, str) else system
    text = strip_billing_header(first.get("text", ""))
    body["system"] = [first | {"text": text}, *rest] if text else rest
    if not body["system"]:
        del body["system"]
