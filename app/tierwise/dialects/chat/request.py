"""Parses a Chat Completions request, and patches it for an upstream."""

from collections.abc import Mapping
from typing import Annotated, Any

from msgspec import Meta, Raw

from tierwise.core.commands import Call, CallPurpose
from tierwise.core.errors import RequestError
from tierwise.core.request import (
    NO_CONSTRAINTS,
    ChatMessage,
    ProviderConstraints,
    RawFields,
    Request,
    RequestExtension,
    encode_raw,
)
from tierwise.core.target import UpstreamTarget
from tierwise.dialects import provenance
from tierwise.dialects.body import (
    BOOL_DECODER,
    STRING_DECODER,
    build_missing_error,
    build_optional_decoder,
    decode_field,
    require_field,
)
from tierwise.dialects.chat import responses_body, signatures
from tierwise.dialects.conversion import (
    JsonObject,
    get_token_limit,
    matches_issuer,
    needs_reasoning_filter,
)
from tierwise.dialects.hosted_tools import find_hosted_chat_tool, find_hosted_field
from tierwise.dialects.privacy import apply_privacy, set_default_field

_LIMIT_FIELDS = ("max_completion_tokens", "max_tokens")
_OBJECT_DECODER, _OBJECTS_DECODER = (
    build_optional_decoder(dict[str, Any]),
    build_optional_decoder(list[dict[str, Any]]),
)
_INTEGER_DECODER, _CHOICES_DECODER = (
    build_optional_decoder(int),
    build_optional_decoder(Annotated[int, Meta(ge=1, le=128)]),
)
_TRUE = encode_raw(True)


def parse_request(
    fields: RawFields, extension: RequestExtension, headers: Mapping[bytes, bytes]
) -> Request:
    model = require_field(fields, "model", STRING_DECODER)
    if "messages" not in fields:
        if "input" not in fields:
            raise build_missing_error("messages")
        chat_fields, custom_tools = responses_body.convert_body(fields)
        request = parse_request(chat_fields, extension, headers)
        request.custom_tools = custom_tools
        return request
    limit = decode_field(fields, _LIMIT_FIELDS[0], _INTEGER_DECODER) or decode_field(
        fields, _LIMIT_FIELDS[1], _INTEGER_DECODER
    )
    request = Request(
        fields,
        model,
        stream=bool(decode_field(fields, "stream", BOOL_DECODER)),
        requests_logprobs=bool(decode_field(fields, "logprobs", BOOL_DECODER)),
        max_tokens=limit if limit and limit > 0 else None,  # local servers take -1 for no limit
        choices=decode_field(fields, "n", _CHOICES_DECODER) or 1,
        extension=extension,
    )
    if not request.messages:
        raise RequestError("'messages' must hold at least one message.", param="messages")
    decode_field(fields, "stream_options", _OBJECT_DECODER)
    request.constraints = _build_constraints(fields, request.messages)
    return request


def _build_constraints(fields: RawFields, messages: list[ChatMessage]) -> ProviderConstraints:
    signers = {
        index: provenance.get_issuer(message.reasoning_signature)
        for index, message in enumerate(messages)
        if message.role == "assistant" and _is_signed(message)
    }
    decode_field(fields, "web_search_options", _OBJECT_DECODER)
    effect = find_hosted_field(fields) or find_hosted_chat_tool(fields)
    if not (signers or effect):
        return NO_CONSTRAINTS
    return ProviderConstraints(
        effect=effect,
        signed_by=provenance.find_tool_loop_signer(messages, signers),
        reasoning_issuers=frozenset(signers.values()),
    )


def _is_signed(message: ChatMessage) -> bool:
    if message.reasoning_signature or message.reasoning_details:
        return True
    return any(call.extra_content for call in message.tool_calls or ())


def convert_request(request: Request, target: UpstreamTarget) -> JsonObject:
    return {**request.chat_fields}


def includes_usage(request: Request) -> bool:
    options = decode_field(request.fields, "stream_options", _OBJECT_DECODER)
    return bool(options and options.get("include_usage"))


def patch_request(body: JsonObject, call: Call, target: UpstreamTarget, live: bool) -> None:
    """Set the fields that `call` and `target` require, and leave the others unchanged."""
    request = call.request
    if needs_reasoning_filter(request, target):
        body["messages"] = _filter_reasoning(request, target)
    client_options: Raw | None = body.pop("stream_options", None)
    if live and target.stream_usage_option:
        options = (client_options and _OBJECT_DECODER.decode(client_options)) or {}
        body["stream_options"] = encode_raw(options | {"include_usage": True})
    if call.is_background:
        apply_privacy(body, call, target)
    if call.logprobs and not call.request.requests_logprobs:
        body["logprobs"] = _TRUE
        for name, value in target.logprob_fields.items():
            set_default_field(body, name, value)
    if call.purpose == CallPurpose.REFERENCE:
        # An audit needs one choice, without logprobs.
        for name in ("n", "logprobs", "top_logprobs"):
            body.pop(name, None)
    _limit_tokens(body, call, target)


def _filter_reasoning(request: Request, target: UpstreamTarget) -> list[dict[str, Any]]:
    messages: list[dict[str, Any]] = (
        decode_field(request.chat_fields, "messages", _OBJECTS_DECODER) or []
    )
    for message in messages:
        signature = message.pop("reasoning_signature", None)
        if not matches_issuer(target, request, provenance.get_issuer(signature)):
            signatures.remove_reasoning(message)
        elif signature:
            signatures.restore_reasoning(message, signature, target.issuer)
    return messages


def _limit_tokens(body: JsonObject, call: Call, target: UpstreamTarget) -> None:
    client_limit, limit = call.request.max_tokens, get_token_limit(call, target)
    if limit is None or (limit == client_limit and target.token_limit_field is None):
        return
    client_fields = [name for name in _LIMIT_FIELDS if body.pop(name, None) is not None]
    for name in (
        [target.token_limit_field] if target.token_limit_field else client_fields or ["max_tokens"]
    ):
        body[name] = encode_raw(limit)
