"""Bounds the cost of a relayed request in advance, and prices the usage in its response."""

import json
import re
from datetime import UTC, datetime
from typing import Annotated, Any

from msgspec import Meta
lazy from genai_prices import Usage as CatalogUsage

from tierwise.api.passthrough.endpoints import Billing
from tierwise.config.models import Model
from tierwise.core.request import RawFields, encode_raw
from tierwise.core.response import Usage
from tierwise.core.tokens import estimate_json_tokens
from tierwise.dialects.body import STRING_DECODER, build_optional_decoder, decode_field
from tierwise.upstream.catalog import find_listing
from tierwise.upstream.prices import ModelPricing

# Billed quantities, by their names in the price catalog.
type UnitCounts = dict[str, int]

_DEFAULT_COMPLETION_TOKENS = 16  # the default `max_tokens` of OpenAI's `/completions`
_MAX_COUNT = 2**25
_EDGE_BYTES = 2**16
_USAGE_KEY = re.compile(r'"usage"\s*:\s*(?=\{)')
_COUNT_DECODER = build_optional_decoder(Annotated[int, Meta(ge=0, le=_MAX_COUNT)])
_PROMPT_DECODER = build_optional_decoder(str | list[Any])
# For each unit, the paths in a `usage` object that report it.
_USAGE_PATHS = {
    "input_tokens": ("input_tokens", "prompt_tokens"),
    "output_tokens": ("output_tokens", "completion_tokens"),
    "cache_read_tokens": (
        "input_tokens_details.cached_tokens",
        "prompt_tokens_details.cached_tokens",
    ),
    "input_image_tokens": ("input_tokens_details.image_tokens",),
    "output_image_tokens": ("output_tokens_details.image_tokens",),
    "input_audio_tokens": ("input_token_details.audio_tokens",),
    "audio_seconds": ("seconds",),
    "input_audio_seconds": ("seconds",),
}


def estimate_input(billing: Billing, fields: RawFields | None) -> UnitCounts:
    if not fields or billing is Billing.FREE:
        return {}
    if billing is Billing.CHARACTERS:
        return {"input_characters": len(decode_field(fields, "input", STRING_DECODER) or "")}
    prompt = fields.get("input") or fields.get("prompt") or b""
    return {"input_tokens": round(estimate_json_tokens(prompt))}


def count_max_output(billing: Billing, fields: RawFields | None) -> int:
    if billing is not Billing.COMPLETION_TOKENS or not fields:
        return 0
    max_tokens, *choice_counts = (
        decode_field(fields, name, _COUNT_DECODER) for name in ("max_tokens", "n", "best_of")
    )
    prompt = decode_field(fields, "prompt", _PROMPT_DECODER)
    # A list of integers is the token ids of one prompt.
    prompt_count = sum(not isinstance(p, int) for p in prompt) if isinstance(prompt, list) else 1
    choice_count = max(count or 1 for count in choice_counts)
    return (max_tokens or _DEFAULT_COMPLETION_TOKENS) * choice_count * max(prompt_count, 1)


def apply_token_limit(fields: RawFields) -> None:
    """Make the default `max_tokens` explicit, since some servers have none."""
    if decode_field(fields, "max_tokens", _COUNT_DECODER) is None:
        fields["max_tokens"] = encode_raw(_DEFAULT_COMPLETION_TOKENS)


def compute_max_cost(billing: Billing, model: Model, fields: RawFields | None) -> float | None:
    """Return an upper bound in USD, or None if the request or the price does not give one."""
    if billing is Billing.FREE:
        return 0.0
    if fields is None or billing in (Billing.REPORTED, Billing.DEFERRED):
        return None
    if billing is Billing.CHARACTERS:
        # A speech model that is priced by tokens reports none in its audio response.
        return compute_cost(model, estimate_input(billing, fields)) or None
    max_input = sum(map(len, fields.values()))  # a token is at least one byte
    max_output = count_max_output(billing, fields)
    return compute_cost(model, {"input_tokens": max_input, "output_tokens": max_output})


def compute_cost(model: Model, units: UnitCounts) -> float | None:
    """Return the cost in USD, or None if `model` has no known price."""
    if model.price:
        return ModelPricing(model.model, model).compute_cost(to_token_usage(units))
    if (listing := find_listing(model, model.model)) is None:
        return None
    prices = listing.info.get_prices(datetime.now(UTC))
    try:
        return float(prices.calc_price(CatalogUsage(**units))["total_price"])
    except ValueError:  # the reported details contradict the totals
        return ModelPricing(model.model, model).compute_cost(to_token_usage(units))


def to_token_usage(units: UnitCounts, is_estimated: bool = False) -> Usage:
    prompt = units.get("input_tokens", 0)
    cached = min(prompt, units.get("cache_read_tokens", 0))
    return Usage(prompt, units.get("output_tokens", 0), cached, estimated=is_estimated)


class UsageScanner:
    """Finds `usage` in the first or last bytes of a JSON body or event stream of any size."""

    def __init__(self) -> None:
        self.event_count = 0
        self._head = self._tail = b""

    def feed_chunk(self, chunk: bytes) -> None:
        self.event_count += chunk.count(b"data: {")
        self._head += chunk[: _EDGE_BYTES - len(self._head)]
        self._tail = (self._tail + chunk)[-_EDGE_BYTES:]

    def parse_units(self) -> UnitCounts:
        for edge in (self._tail, self._head):
            text = edge.decode("latin-1")
            for key_match in reversed(list(_USAGE_KEY.finditer(text))):
                try:
                    usage, _ = json.JSONDecoder().raw_decode(text, key_match.end())
                except ValueError, RecursionError:
                    continue
                if units := _read_units(usage):
                    return units
        return {}


def _read_units(usage: dict[str, Any]) -> UnitCounts:
    units = {}
    for unit, paths in _USAGE_PATHS.items():
        for path in paths:
            value: Any = usage
            for key in path.split("."):
                value = value.get(key) if isinstance(value, dict) else None
            if isinstance(value, int | float) and 0 < value <= _MAX_COUNT:
                units[unit] = round(value)
    return units
