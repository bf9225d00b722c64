"""Looks up a `Dialect` by name, and pairs a client's dialect with an upstream's."""

from collections.abc import Mapping, Sequence

import msgspec
from msgspec.structs import replace

from tierwise.core.commands import Call, CallPurpose
from tierwise.core.errors import UnsupportedFeatureError
from tierwise.core.request import (
    LARGE_PROMPT_BYTES,
    NO_CONSTRAINTS,
    DialectName,
    Request,
    encode_raw,
)
from tierwise.core.response import ModelResponse
from tierwise.core.target import UpstreamTarget
from tierwise.dialects import parameters, reported_errors
from tierwise.dialects.base import Dialect, GenerationDialect, StreamRelay
from tierwise.dialects.body import parse_fields
from tierwise.dialects.chat.dialect import ChatDialect
from tierwise.dialects.chat.provider_rules import adapt_request
from tierwise.dialects.chat.reasoning_logprobs import remove_reasoning_logprobs
from tierwise.dialects.conversion import JsonObject, build_unsupported_error, matches_issuer
from tierwise.dialects.embeddings import EmbeddingsDialect
from tierwise.dialects.messages.dialect import MessagesDialect
from tierwise.dialects.parameters import ParameterFallback
from tierwise.dialects.responses.dialect import ResponsesDialect
from tierwise.dialects.stream_reader import ReportedCount, decode_response

BodyChunks = tuple[bytes | memoryview, ...]

_GENERATION_DIALECTS: dict[DialectName, GenerationDialect] = {
    dialect.name: dialect for dialect in (ChatDialect(), ResponsesDialect(), MessagesDialect())
}
DIALECTS: Mapping[DialectName, Dialect] = {
    **_GENERATION_DIALECTS,
    "embeddings": EmbeddingsDialect(),
}

# Fields of `params` that exclude Chat Completions, for a model that has a choice of APIs.
_RESPONSES_ONLY_FIELDS = frozenset(
    {"reasoning", "text", "truncation", "max_tool_calls", "context_management"}
)
# By a call's purpose, in the order tried. A draft has none, since it can escalate.
_FALLBACKS: dict[CallPurpose, tuple[ParameterFallback, ...]] = {
    CallPurpose.ANSWER: (
        ParameterFallback.NONE,
        ParameterFallback.SUBSTITUTE,
        ParameterFallback.FORWARD,
    ),
    CallPurpose.REFERENCE: (ParameterFallback.NONE, ParameterFallback.SUBSTITUTE),
}

# The fields that affect a token count; the counting endpoints reject the rest.
_TOKEN_COUNT_FIELDS = frozenset(
    {"model", "system", "messages", "instructions", "input", "tools", "tool_choice", "thinking"}
    | {"output_config", "context_management", "mcp_servers", "reasoning", "text"}
)


def get_dialect(name: DialectName) -> Dialect:
    return DIALECTS[name]


def parse_count_request(body: bytes, headers: Mapping[bytes, bytes]) -> Request:
    fields, extension = parse_fields(body)
    return DIALECTS["messages"].build_request(
        {"max_tokens": encode_raw(1), **fields}, extension, headers
    )


def get_upstream_dialect(request: Request, target: UpstreamTarget) -> Dialect:
    """Return the dialect in which `request` is sent to `target`."""
    return DIALECTS[target.api if request.dialect in _GENERATION_DIALECTS else request.dialect]


def resolve_targets(targets: Sequence[UpstreamTarget]) -> tuple[UpstreamTarget, ...]:
    """Return each target whose API can express its `params`, with them converted to that API.

    Raises RequestError if there is none.
    """
    resolved, errors = [], []
    for target in targets:
        native_fields = _RESPONSES_ONLY_FIELDS.intersection(target.params)
        if native_fields and target.api == "chat" and len(targets) > 1:
            errors.append(
                build_unsupported_error((f"'{name}'" for name in sorted(native_fields)), target)
            )
            continue
        try:
            params = _convert_params(target)
        except UnsupportedFeatureError as error:
            errors.append(error)
            continue
        parameters.substitute_params(params, target)
        resolved.append(target.model_copy(update={"params": _to_builtins(params)}))
    if not resolved:
        raise errors[0]
    return tuple(resolved)


def _to_builtins(fields: JsonObject) -> JsonObject:
    return msgspec.json.decode(msgspec.json.encode(fields), type=JsonObject)


def _convert_params(target: UpstreamTarget) -> JsonObject:
    if target.api == "chat" or not target.params:
        return dict(target.params)
    dialect = _GENERATION_DIALECTS[target.api]
    convert = dialect.convert_request
    converted = convert(Request.from_messages([], **target.params), target)
    # The conversion of any request adds these, and each request's own conversion decides them.
    for name in (*convert(Request.from_messages([]), target), "include"):
        if name not in target.params:
            converted.pop(name, None)
    params = _to_builtins(converted)
    for name, value in target.params.items():
        current = params.get(name)
        if isinstance(value, dict) and isinstance(current, dict):
            params[name] = value if "type" in value else current | value
        elif name in dialect.unconverted_params:
            params[name] = value
    return params


def select_target(
    call: Call, targets: Sequence[UpstreamTarget], live: bool
) -> tuple[UpstreamTarget, JsonObject]:
    """Return the first of `targets` that accepts `call`, and the body. The client's API is first.

    Raises UnsupportedFeatureError if there is none.
    """
    if len(targets) > 1:
        client_api = (call.request.original or call.request).dialect
        targets = sorted(targets, key=lambda target: target.api != client_api)
    errors = []
    for fallback in _FALLBACKS.get(call.purpose, (ParameterFallback.NONE,)):
        for target in targets:
            try:
                return target, build_upstream_fields(call, target, live, fallback)
            except UnsupportedFeatureError as error:
                errors.append(str(error))
    raise UnsupportedFeatureError(" ".join(dict.fromkeys(errors)), code="unsupported_feature")


def build_upstream_fields(
    call: Call,
    target: UpstreamTarget,
    live: bool,
    fallback: ParameterFallback = ParameterFallback.NONE,
) -> JsonObject:
    """Raises UnsupportedFeatureError, naming the feature, if `target` cannot be sent `call`."""
    request = call.request
    if request.constraints is not NO_CONSTRAINTS:
        _check_constraints(call, target)
    dialect = get_upstream_dialect(request, target)
    body: JsonObject
    if dialect.name != request.dialect:
        body = _GENERATION_DIALECTS[target.api].convert_request(request, target)
    elif dialect.name == target.api or _GENERATION_DIALECTS[target.api].has_embeddings:
        body = {**request.fields}
    else:
        raise build_unsupported_error([dialect.name], target)
    body["model"] = target.model
    if live:
        body["stream"] = True
    else:
        body.pop("stream", None)
    dialect.patch_request(body, call, target, live)
    # The user's `params` are applied after these rules, which never drop them.
    chat_rules = target.chat_rules if dialect.name == "chat" else None
    if chat_rules:
        adapt_request(body, request, chat_rules)
    if target.params:
        parameters.apply_params(body, target)
    for name in target.omit:
        body.pop(name, None)
        parameters.remove_parameter(body, dialect.name, name)
    if target.restrictions:
        parameters.apply_restrictions(body, target, target.restrictions, fallback)
    if dialect.name != request.dialect and dialect.parameter_ranges:
        parameters.apply_restrictions(body, target, dialect.parameter_ranges, fallback)
    if chat_rules:
        parameters.check_known_fields(body, target, fallback)
    # A reference is sent the prompt that the last tier was sent.
    if target.context_tokens and call.purpose not in _FALLBACKS:
        parameters.check_context_length(request, target, target.context_tokens)
    return body


def _check_constraints(call: Call, target: UpstreamTarget) -> None:
    request, constraints = call.request, call.request.constraints
    if constraints.features and target.api != (request.original or request).dialect:
        raise build_unsupported_error(constraints.features, target)
    if constraints.features and request.original:
        message = (
            f"A prompt that the route rewrites cannot carry {', '.join(constraints.features)}."
        )
    elif constraints.effect and call.purpose != CallPurpose.ANSWER:
        message = f"Only the final answer may use {constraints.effect}."
    elif constraints.stored_at is not None and not matches_issuer(
        target, request, constraints.stored_at
    ):
        message = f"'previous_response_id' or a file is not held by the vendor of {target.model}."
    elif call.purpose == CallPurpose.REFERENCE or constraints.signed_by is None:
        return  # a reference call omits another vendor's reasoning
    elif not matches_issuer(target, request, constraints.signed_by):
        message = f"This tool loop holds thinking that the vendor of {target.model} did not sign."
    else:
        return
    raise UnsupportedFeatureError(message, code="unsupported_feature")


def encode_upstream_body(call: Call, target: UpstreamTarget, live: bool) -> BodyChunks:
    return encode_body(build_upstream_fields(call, target, live))


def encode_body(fields: JsonObject) -> BodyChunks:
    """A large, unchanged prompt is a view of the client's bytes, not a copy."""
    name = "messages" if "messages" in fields else "input"
    prompt = fields.get(name)
    if not (isinstance(prompt, msgspec.Raw) and len(prompt) > LARGE_PROMPT_BYTES):
        return (msgspec.json.encode(fields),)
    del fields[name]
    return b'%b,"%b":' % (msgspec.json.encode(fields)[:-1], name.encode()), memoryview(prompt), b"}"


def encode_count_body(request: Request, target: UpstreamTarget) -> bytes:
    fields = build_upstream_fields(
        Call("", request, CallPurpose.ANSWER),
        target,
        live=False,
        fallback=ParameterFallback.FORWARD,
    )
    return msgspec.json.encode(
        {name: fields[name] for name in fields if name in _TOKEN_COUNT_FIELDS}
    )


class _TokenCountBody(msgspec.Struct):
    input_tokens: ReportedCount


def parse_token_count(body: bytes) -> int:
    return decode_response(
        msgspec.json.Decoder(_TokenCountBody), body, "a token count"
    ).input_tokens


def parse_response(call: Call, target: UpstreamTarget, body: bytes) -> ModelResponse:
    response = get_upstream_dialect(call.request, target).parse_response(body, target.issuer)
    if target.reasoning_end_markers and response.logprobs and response.dialect == "chat":
        response = remove_reasoning_logprobs(response, body, target.reasoning_end_markers)
    if call.purpose != CallPurpose.ANSWER:
        return replace(response, issuer=target.issuer)
    return response


def create_relay(call: Call, target: UpstreamTarget) -> StreamRelay:
    """Within one dialect, events pass through, except a scored draft's, which have logprobs."""
    request = call.request.original or call.request
    upstream_dialect = _GENERATION_DIALECTS[target.api]
    if request.dialect == target.api and not request.custom_tools:
        if call.purpose == CallPurpose.ANSWER:
            return upstream_dialect.create_passthrough_relay(request, target.issuer)
        is_ungated = call.first_tokens == 0 and not call.logprobs
        if is_ungated and (relay := upstream_dialect.create_draft_relay(request, target.issuer)):
            return relay
    writer = _GENERATION_DIALECTS[request.dialect].create_stream_writer(request, target.issuer)
    writer.model = target.model
    reader = upstream_dialect.create_stream_reader(target.issuer, writer)
    reader.ignores_reasoning_logprobs = bool(target.reasoning_end_markers)
    return reader


class _ErrorDetail(msgspec.Struct):
    message: str


class _ErrorEnvelope(msgspec.Struct):
    error: _ErrorDetail


def parse_error_message(body: bytes) -> str | None:
    """Return the message of the error in `body`, or None if it has no error object."""
    body = reported_errors.normalize_error_body(body)
    try:
        return msgspec.json.decode(body, type=_ErrorEnvelope).error.message
    except msgspec.DecodeError, UnicodeDecodeError, RecursionError:
        return None
