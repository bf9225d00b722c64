"""Applies a model's `params` and parameter restrictions to an outgoing request body.

A parameter is named by its Chat Completions field or by a dotted path in the upstream's own API.
"""

from collections.abc import Iterable, Mapping
from enum import StrEnum
from functools import cache
from typing import Any

import msgspec

from tierwise.core.errors import RequestError, UnsupportedFeatureError
from tierwise.core.request import DialectName, Request, encode_raw
from tierwise.core.target import ParameterRestriction, UpstreamTarget
from tierwise.dialects.chat.provider_rules import remove_unknown_fields
from tierwise.dialects.conversion import JsonObject
from tierwise.dialects.responses.to_chat import LOGPROBS_INCLUDE


class ParameterFallback(StrEnum):
    """What to do with a rejected parameter that affects the output."""

    NONE = "none"
    SUBSTITUTE = "substitute"  # use its restriction's substitute, if any
    FORWARD = "forward"  # as SUBSTITUTE, and send one that has no substitute unchanged


_NATIVE_PATHS = {
    ("responses", "reasoning_effort"): "reasoning.effort",
    ("responses", "verbosity"): "text.verbosity",
    ("messages", "reasoning_effort"): "output_config.effort",
    ("messages", "stop"): "stop_sequences",
}
_EMPTY_JSON = (b"null", b"false", b"[]")
# A model's tokenizer can need more tokens than the estimate, and its template adds some.
_TOKENIZER_MARGIN, _TEMPLATE_TOKENS_PER_MESSAGE = 1.15, 5


@cache
def resolve_path(api: DialectName, name: str) -> tuple[str, str]:
    """Return the top-level field, and the key within it or an empty string."""
    field, _, key = _NATIVE_PATHS.get((api, name), name).partition(".")
    return field, key


def _decode_field(body: Mapping[str, Any], field: str) -> Any:
    value = body.get(field)
    try:
        return msgspec.json.decode(value) if isinstance(value, msgspec.Raw) else value
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestError(f"Invalid '{field}': {error}", param=field) from None


def get_parameter(body: Mapping[str, Any], api: DialectName, name: str) -> Any:
    field, key = resolve_path(api, name)
    value = _decode_field(body, field)
    if not key:
        return value
    return value.get(key) if isinstance(value, dict) else None


def remove_parameter(body: JsonObject, api: DialectName, name: str) -> None:
    field, key = resolve_path(api, name)
    if not key:
        body.pop(field, None)
    elif isinstance(parent := _decode_field(body, field), dict):
        if remaining_keys := {other: value for other, value in parent.items() if other != key}:
            body[field] = remaining_keys
        else:
            del body[field]


def _merge_field(body: JsonObject, field: str, value: Any) -> None:
    """An object keeps the client's other keys, unless `type` selects one variant of a union."""
    is_mergeable = isinstance(value, dict) and "type" not in value
    if is_mergeable and isinstance(current := _decode_field(body, field), dict):
        value = current | value
    body[field] = encode_raw(value)


def apply_params(body: JsonObject, target: UpstreamTarget) -> None:
    for field, value in target.params.items():
        _merge_field(body, field, value)


def apply_restrictions(
    body: JsonObject,
    target: UpstreamTarget,
    restrictions: Iterable[ParameterRestriction],
    fallback: ParameterFallback,
) -> None:
    """Raises UnsupportedFeatureError if the model rejects a parameter that affects the output."""
    api = target.api
    for restriction in restrictions:
        if not _is_violated(restriction, body, api):
            continue
        is_droppable = restriction.action == "drop" or not _is_enabled(body, api, restriction.field)
        if is_droppable or (restriction.substitute and fallback != ParameterFallback.NONE):
            _replace_parameter(body, api, restriction)
        elif fallback != ParameterFallback.FORWARD or restriction.action == "reject":
            raise _build_error(restriction, target)


def needs_full_validation(request: Request, target: UpstreamTarget) -> bool:
    """Whether a rule other than `restrictions` can reject the unconverted `request`."""
    if target.context_tokens:
        return True
    rules = target.chat_rules
    return bool(rules and rules.known_fields and not request.fields.keys() <= rules.known_fields)


def check_known_fields(
    body: JsonObject, target: UpstreamTarget, fallback: ParameterFallback
) -> None:
    """The last tier is sent an unknown field, since its provider may have added it."""
    rules = target.chat_rules
    if not (rules and rules.known_fields):
        return
    names = remove_unknown_fields(body, target, rules)
    if names and fallback != ParameterFallback.FORWARD:
        message = f"{target.model} rejects {', '.join(map(repr, names))} on the chat API."
        raise UnsupportedFeatureError(message, code="unsupported_feature", param=names[0])


def check_context_length(request: Request, target: UpstreamTarget, context_tokens: int) -> None:
    token_count = round(request.estimated_tokens * _TOKENIZER_MARGIN)
    token_count += _TEMPLATE_TOKENS_PER_MESSAGE * len(request.messages)
    if token_count > context_tokens:
        raise UnsupportedFeatureError(
            f"The prompt has about {token_count} tokens, and `context_tokens` of {target.model} "
            f"is {context_tokens}.",
            code="unsupported_feature",
        )


def substitute_params(params: JsonObject, target: UpstreamTarget) -> None:
    """Replaces a rejected value in `params`, so that its substitute overrides the client's too."""
    for restriction in target.restrictions:
        if restriction.substitute and _is_violated(restriction, params, target.api):
            _replace_parameter(params, target.api, restriction)


def _replace_parameter(
    body: JsonObject, api: DialectName, restriction: ParameterRestriction
) -> None:
    remove_parameter(body, api, restriction.field)
    for name, value in restriction.substitute.items():
        if get_parameter(body, api, name) is None:
            field, key = resolve_path(api, name)
            _merge_field(body, field, {key: value} if key else value)


def _is_violated(restriction: ParameterRestriction, body: JsonObject, api: DialectName) -> bool:
    name = restriction.field
    if resolve_path(api, name)[0] not in body and not _includes_logprobs(body, api, name):
        return False
    if restriction.is_value_dependent and not restriction.rejects_value(
        get_parameter(body, api, name)
    ):
        return False
    return not restriction.is_exempt(lambda other: get_parameter(body, api, other))


def _includes_logprobs(body: JsonObject, api: DialectName, name: str) -> bool:
    """The Responses API requests logprobs through `include`, not through a field."""
    if name != "logprobs" or api != "responses":
        return False
    included = _decode_field(body, "include")
    return isinstance(included, list) and LOGPROBS_INCLUDE in included


def _is_enabled(body: JsonObject, api: DialectName, name: str) -> bool:
    """False for an empty value, such as `stop: []`. A long `tools` array is not decoded."""
    value = body.get(resolve_path(api, name)[0])
    if isinstance(value, msgspec.Raw):
        return len(value) > len(b"false") or bytes(value) not in _EMPTY_JSON
    return bool(value) or _includes_logprobs(body, api, name)


def _build_error(
    restriction: ParameterRestriction, target: UpstreamTarget
) -> UnsupportedFeatureError:
    subject = "this value of " if restriction.is_value_dependent else ""
    if restriction.max_items is not None:
        subject = f"more than {restriction.max_items} items in "
    conditions = " and ".join(
        f"'{name}' is {' or '.join(map(repr, values))}"
        for name, values in restriction.unless.items()
    )
    return UnsupportedFeatureError(
        f"{target.model} rejects {subject}'{restriction.field}' on the {target.api} API"
        f"{f' unless {conditions}' if conditions else ''}.",
        code="unsupported_feature",
        param=restriction.field,
    )


def accepts_logprobs(request: Request, target: UpstreamTarget) -> bool:
    """Whether the restrictions allow logprobs, given the request and the model's `params`."""

    def get_effective_value(name: str) -> Any:
        if name in target.omit or resolve_path(target.api, name)[0] in target.omit:
            return None
        value = get_parameter(target.params, target.api, name)
        return get_parameter(request.options, "chat", name) if value is None else value

    return all(
        restriction.is_exempt(get_effective_value)
        for restriction in target.restrictions
        if restriction.field == "logprobs" and restriction.action != "drop"
    )
