"""Gives a background call the client's privacy settings, and removes its priority settings.

A background call is one whose response the client never receives: a reference, a judge, a
check, or any call that an audit makes.
"""

from typing import Any

import msgspec
from msgspec import Raw

from tierwise.core.commands import Call
from tierwise.core.request import DialectName, RawFields, encode_raw
from tierwise.core.target import UpstreamTarget
from tierwise.dialects.conversion import JsonObject

_OPENAI_DIALECTS: tuple[DialectName, ...] = ("chat", "responses")
_ALL_DIALECTS: tuple[DialectName, ...] = (*_OPENAI_DIALECTS, "messages")

# Each privacy field, with the dialects into which it is copied from another.
PRIVACY_FIELDS: dict[str, tuple[DialectName, ...]] = {
    "store": _OPENAI_DIALECTS,
    "prompt_cache_retention": _OPENAI_DIALECTS,
    "storage_routing": ("responses",),
    "inference_geo": ("messages",),
    "provider": _ALL_DIALECTS,  # OpenRouter
    "providerOptions": _ALL_DIALECTS,  # Vercel AI Gateway
    "no-log": _ALL_DIALECTS,  # LiteLLM
    "cache_salt": _OPENAI_DIALECTS,  # vLLM
}

_STANDARD_SERVICE_TIERS = ("auto", "default", "flex", "standard_only")
# OpenRouter's routing filters that were chosen for the client's model, and could exclude a judge.
_MODEL_SPECIFIC_FILTERS = ("max_price", "quantizations")
_FALSE = encode_raw(False)
_decode_value = msgspec.json.Decoder(float_hook=float).decode


def apply_privacy(body: JsonObject, call: Call, target: UpstreamTarget) -> None:
    """Edit `body`, which is in the dialect `target.api`, for the background call `call`."""
    request = call.request
    source = request.subject or request.original or request
    settings = _get_privacy_settings(source.fields, is_question=request.subject is not None)
    for name, value in settings.items():
        if call.privacy_fields is not None and name not in call.privacy_fields:
            body.pop(name, None)
        elif target.api == source.dialect or target.api in PRIVACY_FIELDS[name]:
            body[name] = value
    if target.api == "responses":
        body["store"] = _FALSE  # the default of this API is true
    if target.api != "messages":
        body.pop("metadata", None)  # it labels a stored completion, and requires `store: true`
    body.pop("speed", None)
    if _decode_field(body, "service_tier") not in _STANDARD_SERVICE_TIERS:
        body.pop("service_tier", None)


def _get_privacy_settings(fields: RawFields, is_question: bool) -> JsonObject:
    settings: JsonObject = {
        name: fields[name]
        for name in PRIVACY_FIELDS
        if name in fields and bytes(fields[name]) != b"null"
    }
    if "store" in settings:
        settings["store"] = _FALSE
    if is_question and isinstance(routing := _decode_field(settings, "provider"), dict):
        filters = {
            key: value for key, value in routing.items() if key not in _MODEL_SPECIFIC_FILTERS
        }
        settings["provider"] = encode_raw(filters)
    return settings


def set_default_field(body: JsonObject, name: str, default: object) -> None:
    """Like `dict.setdefault`, except that two objects are merged and the keys in `body` win."""
    value = _decode_field(body, name)
    if isinstance(value, dict) and isinstance(default, dict):
        body[name] = encode_raw(default | value)
    elif value is None:
        body[name] = encode_raw(default)


def _decode_field(body: JsonObject, name: str) -> Any:
    value = body.get(name)
    return _decode_value(value) if isinstance(value, Raw) else value
