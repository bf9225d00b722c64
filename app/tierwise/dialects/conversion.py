"""Helpers shared by the request conversions between dialects."""

from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec import Raw, Struct

from tierwise.core.commands import Call
from tierwise.core.errors import RequestError, UnsupportedFeatureError
from tierwise.core.request import DEFAULT_ISSUER, RawFields, Request
from tierwise.core.target import UpstreamTarget

# An outgoing body: its values are `Raw`, or not yet encoded.
JsonObject = dict[str, Any]

ABSENT = Raw()
NO_PARAMETERS = Raw(b'{"type":"object","properties":{}}')

_EMPTY_VALUES = frozenset({b"null", b"false", b"0", b"0.0", b"[]", b"{}", b'""'})
_ACTIVE_WHEN_EMPTY = ("seed", "web_search_options")
_DEFAULT_VALUES = {"n": b"1", "truncation": b'"disabled"', "modalities": b'["text"]'}


class ConversionRules(Struct, frozen=True):
    """How top-level fields are converted. A field in neither set is forwarded unchanged."""

    consumed: frozenset[str]  # converted elsewhere, or a hint that cannot change the output
    unsupported: frozenset[str]  # with no equivalent

    def partition_fields(self, fields: RawFields) -> tuple[JsonObject, list[str]]:
        """Return the fields to forward, and the unsupported features in use."""
        forwarded, unsupported = {}, []
        for name, value in fields.items():
            if name in self.unsupported:
                if is_field_active(fields, name):
                    unsupported.append(f"'{name}'")
            elif name not in self.consumed:
                forwarded[name] = value
        return forwarded, unsupported


def build_rules(consumed: str, unsupported: str) -> ConversionRules:
    return ConversionRules(frozenset(consumed.split()), frozenset(unsupported.split()))


def is_field_active(fields: RawFields, name: str) -> bool:
    if name not in fields:
        return False
    value = bytes(fields[name])
    if name in _ACTIVE_WHEN_EMPTY:
        return value != b"null"
    return value not in _EMPTY_VALUES and value != _DEFAULT_VALUES.get(name)


def build_unsupported_error(
    features: Iterable[str], target: UpstreamTarget
) -> UnsupportedFeatureError:
    return UnsupportedFeatureError(
        f"{target.model} is called through the {target.api} API, which has no equivalent of "
        f"{', '.join(dict.fromkeys(features))}.",
        code="unsupported_feature",
    )


def convert_value[T](value: object, value_type: type[T], name: str) -> T:
    """Validate `value`, an untyped part of the request field `name`."""
    try:
        return msgspec.convert(value, value_type)
    except msgspec.ValidationError as error:
        raise RequestError(f"Invalid '{name}': {error}", param=name) from None


def omit_none(**values: object) -> JsonObject:
    return {name: value for name, value in values.items() if value is not None}


def get_token_limit(call: Call, target: UpstreamTarget) -> int | None:
    """Return the lowest of the client's, the call's and the model's token limits."""
    limits = (call.request.max_tokens, call.max_tokens, target.max_output_tokens)
    return min(filter(None, limits), default=None)


def matches_issuer(target: UpstreamTarget, request: Request, issuer: str) -> bool:
    default_issuer = request.constraints.home
    if issuer == DEFAULT_ISSUER and default_issuer is None:
        return target.api == (request.original or request).dialect
    return target.issuer == (issuer or default_issuer)


def needs_reasoning_filter(request: Request, target: UpstreamTarget) -> bool:
    """Whether the history has reasoning that cannot be sent to `target` unchanged."""
    issuers = request.constraints.reasoning_issuers
    return bool(issuers) and not (
        issuers == {DEFAULT_ISSUER} and matches_issuer(target, request, DEFAULT_ISSUER)
    )
