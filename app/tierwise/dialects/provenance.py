"""Tags reasoning signatures and response ids with the upstream that issued them.

Clients return both unchanged, so a conversation carries its own routing and replicas store no
state for it. A last tier in the client's dialect is relayed verbatim, without tags.
"""

import re
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Sequence
from typing import Any

import msgspec

from tierwise.core.errors import RequestError
from tierwise.core.request import DEFAULT_ISSUER, ChatMessage

# The issuer of a response that the proxy rendered, which no upstream stores.
UNSTORED_ISSUER = "00000000"
# In the id of each output item that the proxy rendered.
GENERATED_ITEM_MARKER = "_tw0"

_SIGNATURE = re.compile(r"tierwise\.([0-9a-f]+)\.([\w=-]*);", re.ASCII)
_RESPONSE_ID = re.compile(r"resp_tw([0-9a-f]{8})_(.*)", re.DOTALL)
_REASONING_TYPES = ("thinking", "redacted_thinking", "reasoning")


def encode_signature(issuer: str, reasoning: object = None) -> str:
    """Encode signed `reasoning`, in its own dialect, as a signature. These can be concatenated."""
    content = b"" if reasoning is None else urlsafe_b64encode(msgspec.json.encode(reasoning))
    return f"tierwise.{issuer}.{content.decode()};"


def get_issuer(signature: str | None) -> str:
    if signature and signature.startswith("tierwise."):
        return signature[9:].partition(".")[0]
    return DEFAULT_ISSUER


def is_signed(signature: str) -> bool:
    """False for unsigned reasoning, which no model needs in order to continue."""
    return signature.count(".;") < max(1, signature.count(";"))


def decode_signature(signature: str | None, issuer: str) -> list[dict[str, Any]]:
    """Return the reasoning blocks that `issuer` signed: it would reject any others."""
    try:
        blocks = [
            msgspec.json.decode(urlsafe_b64decode(content), type=dict[str, Any])
            for signer, content in _SIGNATURE.findall(signature or "")
            if content and signer == issuer
        ]
    except ValueError, RecursionError:
        raise RequestError("The signature of a thinking block is corrupt.") from None
    return [reasoning for reasoning in blocks if reasoning.get("type") in _REASONING_TYPES]


def encode_response_id(issuer: str, upstream_id: str) -> str:
    return f"resp_tw{issuer}_{upstream_id}"


def decode_response_id(response_id: str) -> tuple[str, str]:
    """Return the issuer, and the id that the issuer assigned."""
    id_match = _RESPONSE_ID.fullmatch(response_id)
    return (id_match[1], id_match[2]) if id_match else (DEFAULT_ISSUER, response_id)


def find_tool_loop_signer(messages: Sequence[ChatMessage], signers: dict[int, str]) -> str | None:
    """Return the latest signer in the current tool loop. `signers` is keyed by message index."""
    for index in range(len(messages) - 1, -1, -1):
        if messages[index].role == "assistant":
            if not messages[index].tool_calls:
                return None
            if index in signers:
                return signers[index]
    return None
