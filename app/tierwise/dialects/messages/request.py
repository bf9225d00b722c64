"""Parses a Messages request, and patches one for an upstream."""

from collections.abc import Mapping
from typing import Annotated, Any

from msgspec import Meta
from msgspec.structs import replace

from tierwise.core.commands import Call
from tierwise.core.errors import RequestError
from tierwise.core.request import DEFAULT_ISSUER, RawFields, Request, RequestExtension
from tierwise.core.target import UpstreamTarget
from tierwise.dialects import provenance
from tierwise.dialects.body import (
    BOOL_DECODER,
    STRING_DECODER,
    build_optional_decoder,
    decode_field,
    require_field,
    select_headers,
)
from tierwise.dialects.conversion import (
    JsonObject,
    get_token_limit,
    matches_issuer,
    needs_reasoning_filter,
)
from tierwise.dialects.messages import to_chat
from tierwise.dialects.messages.client_metadata import remove_billing_header
from tierwise.dialects.messages.response import normalize_tool_id
from tierwise.dialects.privacy import apply_privacy

# This API requires `max_tokens`, and the others do not.
DEFAULT_MAX_TOKENS = 8192

_TOOL_ID_FIELDS = {"tool_use": "id", "tool_result": "tool_use_id"}
_LIMIT_DECODER, _MESSAGES_DECODER = (
    build_optional_decoder(Annotated[int, Meta(ge=0)]),
    build_optional_decoder(list[dict[str, Any]]),
)


def parse_request(
    fields: RawFields, extension: RequestExtension, headers: Mapping[bytes, bytes]
) -> Request:
    model = require_field(fields, "model", STRING_DECODER)
    limit = require_field(fields, "max_tokens", _LIMIT_DECODER)
    view, constraints = to_chat.convert_request(fields)
    if not (constraints.features or any(message.role != "system" for message in view.messages)):
        raise RequestError("'messages' must hold at least one message.", param="messages")
    if limit == 0:
        # It only writes the prompt cache, so only the last tier is called.
        constraints = replace(constraints, effect=constraints.effect or "'max_tokens': 0")
    return Request(
        fields,
        model,
        "messages",
        stream=bool(decode_field(fields, "stream", BOOL_DECODER)),
        max_tokens=limit or 1,  # the other APIs have no limit of 0
        extension=extension,
        headers=select_headers(headers, b"anthropic-version", b"anthropic-beta"),
        view=view,
        constraints=constraints,
    )


def patch_request(body: JsonObject, call: Call, target: UpstreamTarget, live: bool) -> None:
    request = call.request
    limit = get_token_limit(call, target)
    if limit == 1 and _is_cache_write(request.original or request):
        body["max_tokens"] = 0
    elif limit:
        body["max_tokens"] = limit
    if not target.reads_billing_header:
        remove_billing_header(body)
    body.setdefault("max_tokens", DEFAULT_MAX_TOKENS)
    if call.is_background:
        apply_privacy(body, call, target)
    if request.dialect != "messages":
        return
    filters_reasoning = needs_reasoning_filter(request, target)
    if filters_reasoning or _has_invalid_tool_id(request):
        turns = decode_field(request.fields, "messages", _MESSAGES_DECODER) or []
        for turn in turns:
            if not isinstance(turn["content"], list):
                continue
            _normalize_tool_ids(turn["content"])
            if filters_reasoning:
                turn["content"] = _filter_reasoning(turn["content"], request, target)
        body["messages"] = [turn for turn in turns if turn["content"]]


def _has_invalid_tool_id(request: Request) -> bool:
    """A client is given another API's ids unchanged, since their own model may parse them."""
    ids = "".join([message.tool_call_id for message in request.messages if message.tool_call_id])
    return bool(ids) and normalize_tool_id(ids) != ids


def _normalize_tool_ids(blocks: list[dict[str, Any]]) -> None:
    for block in blocks:
        if (name := _TOOL_ID_FIELDS.get(block["type"])) and block.get(name):
            block[name] = normalize_tool_id(block[name])


def _is_cache_write(request: Request) -> bool:
    return request.dialect == "messages" and bytes(request.fields["max_tokens"]) == b"0"


def _filter_reasoning(
    blocks: list[dict[str, Any]], request: Request, target: UpstreamTarget
) -> list[Any]:
    filtered = []
    for block in blocks:
        if block["type"] not in ("thinking", "redacted_thinking"):
            filtered.append(block)
        elif provenance.get_issuer(block.get("signature")) != DEFAULT_ISSUER:
            filtered += provenance.decode_signature(block["signature"], target.issuer)
        elif matches_issuer(target, request, DEFAULT_ISSUER):
            filtered.append(block)
    return filtered
