"""Unit prices for one service tier and prompt length, and the cost of a Usage at those prices."""

from datetime import UTC, datetime
from typing import Any

from msgspec import Struct
lazy from genai_prices.types import ModelPrice

from tierwise.config.models import PriceSettings
from tierwise.core.response import Usage
from tierwise.upstream.catalog import CatalogListing

# Anthropic's 1-hour and OpenAI's 12-hour cache writes both cost twice the input rate.
_LONG_WRITE_MULTIPLIER = 2
# For a configured `price`: the usual list multipliers and fees.
_TIER_MULTIPLIERS = {"": 1, "flex": 0.5, "priority": 2, "fast": 2, "ultrafast": 6}
_WEB_SEARCH_USD, _FILE_SEARCH_USD = 0.01, 0.0025


class UnitRates(Struct, frozen=True, gc=False):
    """Token rates are in USD per million tokens, and the `_usd` fees in USD each."""

    input: float
    output: float
    cached_input: float
    cache_write: float
    cache_write_1h: float
    cache_write_12h: float
    audio_input: float
    cached_audio_input: float
    audio_output: float
    reasoning: float
    web_search_usd: float
    file_search_usd: float
    request_usd: float = 0.0

    def compute_cost(self, usage: Usage) -> float:
        uncached = usage.prompt - usage.cached - usage.cache_written
        if uncached < 0:
            uncached = 0
        micro_usd = (
            uncached * self.input
            + usage.cached * self.cached_input
            + usage.cache_written * self.cache_write
            + usage.completion * self.output
        )
        # Each count below is part of one above, so it adds the difference between the two rates.
        if usage.cache_written:
            written_1h = min(usage.cache_written_1h, usage.cache_written)
            written_12h = min(usage.cache_written_12h, usage.cache_written - written_1h)
            micro_usd += written_1h * (self.cache_write_1h - self.cache_write)
            micro_usd += written_12h * (self.cache_write_12h - self.cache_write)
        if usage.audio_prompt:
            # No API reports cached audio: audio counts as cached only where it must have been.
            uncached_audio = min(usage.audio_prompt, uncached)
            cached_audio = min(usage.audio_prompt - uncached_audio, usage.cached)
            micro_usd += uncached_audio * (self.audio_input - self.input)
            micro_usd += cached_audio * (self.cached_audio_input - self.cached_input)
        if usage.audio_completion:
            audio = min(usage.audio_completion, usage.completion)
            micro_usd += audio * (self.audio_output - self.output)
        if usage.reasoning and self.reasoning != self.output:
            micro_usd += min(usage.reasoning, usage.completion) * (self.reasoning - self.output)
        usd = micro_usd / 1e6
        if usage.web_searches or usage.file_searches:
            usd += usage.web_searches * self.web_search_usd
            usd += usage.file_searches * self.file_search_usd
        # A refused call has no tokens, and is not billed.
        return usd + self.request_usd if usage.prompt else usd


# Each entry applies to prompts longer than its token count; the longest comes first.
RateTable = list[tuple[int, UnitRates]]


def build_configured_table(price: PriceSettings, service_tier: str, speed: str) -> RateTable:
    """`price` is for the standard tier. Other tiers scale it."""
    multiplier = _TIER_MULTIPLIERS.get(speed or service_tier, 1)

    def scale_rate(rate: float | None, default: float = 0.0) -> float:
        return multiplier * (default if rate is None else rate)

    default_long_write = max(_LONG_WRITE_MULTIPLIER * price.input, price.cache_write or 0)
    long_write = scale_rate(price.cache_write_1h, default_long_write)
    cached_input = scale_rate(price.cached_input, price.input)
    is_free = not (price.input or price.output)
    rates = UnitRates(
        input=scale_rate(price.input),
        output=scale_rate(price.output),
        cached_input=cached_input,
        cache_write=scale_rate(price.cache_write, price.input),
        cache_write_1h=long_write,
        cache_write_12h=long_write,
        audio_input=scale_rate(price.audio_input, price.input),
        cached_audio_input=cached_input
        if price.audio_input is None
        else scale_rate(price.audio_input),
        audio_output=scale_rate(price.audio_output, price.output),
        reasoning=scale_rate(price.output),
        web_search_usd=0.0 if is_free else _WEB_SEARCH_USD,
        file_search_usd=0.0 if is_free else _FILE_SEARCH_USD,
    )
    return [(-1, rates)]


def build_listed_table(listing: CatalogListing, service_tier: str, speed: str) -> RateTable:
    context = {"service_tier": service_tier, "speed": speed} if listing.has_tier_prices else None
    prices = listing.info.get_prices(datetime.now(UTC), context)
    starts = {tier.start for rate in vars(prices).values() for tier in getattr(rate, "tiers", ())}
    return [(start, _read_rates(prices, start)) for start in sorted({-1, *starts}, reverse=True)]


def _read_rates(prices: ModelPrice, start: int) -> UnitRates:
    def read_rate(key: str, default: float = 0.0) -> float:
        rate: Any = getattr(prices, key)
        if rate is None:
            return default
        if not hasattr(rate, "tiers"):
            return float(rate)
        return float([rate.base, *(tier.price for tier in rate.tiers if tier.start <= start)][-1])

    input_rate, output_rate = read_rate("input_mtok"), read_rate("output_mtok")
    cached_input = read_rate("cache_read_mtok", input_rate)
    cache_write = read_rate("cache_write_mtok", input_rate)
    return UnitRates(
        input=input_rate,
        output=output_rate,
        cached_input=cached_input,
        cache_write=cache_write,
        cache_write_1h=read_rate("cache_write_1h_mtok", cache_write),
        # The catalog has no unit for this rate, and gives it only in a comment.
        cache_write_12h=max(_LONG_WRITE_MULTIPLIER * input_rate, cache_write),
        audio_input=read_rate("input_audio_mtok", input_rate),
        cached_audio_input=read_rate(
            "cache_audio_read_mtok", read_rate("input_audio_mtok", cached_input)
        ),
        audio_output=read_rate("output_audio_mtok", output_rate),
        reasoning=read_rate("output_reasoning_mtok", output_rate),
        web_search_usd=read_rate("web_searches_kcount") / 1000,
        file_search_usd=read_rate("storage_searches_kcount") / 1000,
        request_usd=read_rate("requests_kcount") / 1000,
    )
