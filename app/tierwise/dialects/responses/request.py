"""Parses a Responses request, and patches one for an upstream."""

from collections.abc import Mapping
from typing import Annotated, Any

from msgspec import Meta

from tierwise.core.commands import Call
from tierwise.core.errors import RequestError
from tierwise.core.request import DEFAULT_ISSUER, RawFields, Request, RequestExtension
from tierwise.core.target import UpstreamTarget
from tierwise.dialects import provenance
from tierwise.dialects.body import (
    BOOL_DECODER,
    STRING_DECODER,
    build_missing_error,
    build_optional_decoder,
    decode_field,
    require_field,
    select_headers,
)
from tierwise.dialects.conversion import (
    JsonObject,
    get_token_limit,
    is_field_active,
    matches_issuer,
    needs_reasoning_filter,
)
from tierwise.dialects.privacy import apply_privacy
from tierwise.dialects.responses import to_chat

_LIMIT_DECODER, _ITEMS_DECODER = (
    build_optional_decoder(Annotated[int, Meta(ge=1)]),
    build_optional_decoder(list[dict[str, Any]]),
)
_MIN_OUTPUT_TOKENS = 16  # OpenAI rejects a lower `max_output_tokens`


def parse_request(
    fields: RawFields, extension: RequestExtension, headers: Mapping[bytes, bytes]
) -> Request:
    model = require_field(fields, "model", STRING_DECODER)
    stream = bool(decode_field(fields, "stream", BOOL_DECODER))
    view, constraints = to_chat.convert_request(fields)
    if not view.messages:
        raise build_missing_error("input")
    if constraints.stored_at == provenance.UNSTORED_ISSUER:
        raise RequestError(
            "'previous_response_id' names a response that was not stored. Send the whole "
            "conversation as 'input', or send 'store': true to stay on the models that store.",
            code="previous_response_not_found",
            param="previous_response_id",
        )
    if is_field_active(fields, "background") and not stream:
        message = "'background' needs 'stream' here, or `passthrough` and a model with no `params`."
        raise RequestError(message, code="unsupported_feature", param="background")
    return Request(
        fields,
        model,
        "responses",
        stream=stream,
        requests_logprobs=to_chat.LOGPROBS_INCLUDE
        in (decode_field(fields, "include", to_chat.INCLUDE_DECODER) or ()),
        max_tokens=decode_field(fields, "max_output_tokens", _LIMIT_DECODER),
        extension=extension,
        headers=select_headers(headers, b"originator"),
        view=view,
        constraints=constraints,
    )


def is_stored(request: Request) -> bool:
    """Whether a Responses upstream stores the response to `request`, which is its default."""
    return request.dialect == "responses" and bytes(request.fields.get("store", b"")) != b"false"


def patch_request(body: JsonObject, call: Call, target: UpstreamTarget, live: bool) -> None:
    request = call.request
    if limit := get_token_limit(call, target):
        client_limit = request.max_tokens or _MIN_OUTPUT_TOKENS
        body["max_output_tokens"] = max(limit, min(client_limit, _MIN_OUTPUT_TOKENS))
    if not live:
        body.pop("stream_options", None)
    if call.logprobs and not request.requests_logprobs:
        included = body.get("include")
        if not isinstance(included, list):
            included = decode_field(body, "include", to_chat.INCLUDE_DECODER) or []
        body["include"] = [*included, to_chat.LOGPROBS_INCLUDE]
    if call.is_background:
        apply_privacy(body, call, target)
    elif (original := request.original) and original.dialect == "responses":
        # The chat view, from which a rewritten prompt is converted, omits these fields.
        for name in ("store", "storage_routing", "metadata"):
            if name in original.fields:
                body[name] = original.fields[name]
    if request.dialect != "responses":
        return
    if request.constraints.stored_at and (
        previous := decode_field(request.fields, "previous_response_id", STRING_DECODER)
    ):
        body["previous_response_id"] = provenance.decode_response_id(previous)[1]
    if needs_reasoning_filter(request, target) or _has_generated_items(request):
        _filter_items(body, request, target)


def _has_generated_items(request: Request) -> bool:
    has_assistant_message = any(message.role == "assistant" for message in request.messages)
    return has_assistant_message and provenance.GENERATED_ITEM_MARKER.encode() in bytes(
        request.fields["input"]
    )


def _filter_items(body: JsonObject, request: Request, target: UpstreamTarget) -> None:
    filtered, dropped_reasoning = [], False
    for item in decode_field(request.fields, "input", _ITEMS_DECODER) or ():
        if item.get("type") != "reasoning":
            # An id makes the upstream require the reasoning item that preceded this one.
            if (
                dropped_reasoning or provenance.GENERATED_ITEM_MARKER in (item.get("id") or "")
            ) and len(item) > 2:
                item.pop("id", None)
            filtered.append(item)
            continue
        if provenance.get_issuer(item.get("encrypted_content")) != DEFAULT_ISSUER:
            reasoning_items = provenance.decode_signature(item["encrypted_content"], target.issuer)
        else:
            reasoning_items = [item] if matches_issuer(target, request, DEFAULT_ISSUER) else []
        filtered += reasoning_items
        dropped_reasoning = not reasoning_items
    body["input"] = filtered
