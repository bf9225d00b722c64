"""An upper bound on the cost of one call, computed before the call is made."""

import math
import re

from msgspec import Struct

from tierwise.core.request import Request
from tierwise.quotas.meter import UNITS_PER_USD
from tierwise.upstream.prices import ModelPricing
from tierwise.upstream.rates import UnitRates
from tierwise.upstream.usage import get_requested_tier, read_scalar

# Tokens that the provider adds to a request's own bytes.
_TEMPLATE_TOKENS, _TOOL_PROMPT_TOKENS, _ATTACHMENT_TOKENS = 64, 1000, 50_000
_DEFAULT_SEARCH_COUNT = 10  # for a request with a search tool and no `max_tool_calls`
_MAX_SEARCH_COUNT = 1000

_INLINE_IMAGE = re.compile(rb'"data:image\\?/\w+;base64,[^"]*"')
# The key `ttl`, which any long cache write needs, with or without JSON escapes.
_TTL_KEY = re.compile(rb'"(?:t|\\u0074){2}(?:l|\\u006[cC])"')
_SEARCH_TOOL = re.compile(rb'"type"\s*:\s*"(?:web|file)_search')


class CostBound(Struct, frozen=True):
    """The properties of a request that determine its maximum cost on any model."""

    prompt_tokens: int
    service_tier: str
    speed: str
    has_cache_ttl: bool
    has_audio_input: bool
    has_audio_output: bool
    has_output: bool
    search_count: int

    def compute_costs(self, pricing: ModelPricing) -> tuple[int, int]:
        """Return the fixed cost and the cost of each output token, in meter units."""
        # A provider may serve the request at the standard tier instead of the requested one.
        tiers = {("", ""), (self.service_tier or pricing.default_service_tier, self.speed)}
        candidates = [pricing.get_rates(self.prompt_tokens, *tier) for tier in tiers]
        return max(map(self._compute_fixed_cost, candidates)), max(
            map(self._compute_token_cost, candidates)
        )

    def _compute_fixed_cost(self, rates: UnitRates) -> int:
        rate = max(rates.input, rates.cached_input, rates.cache_write)
        if self.has_cache_ttl:
            rate = max(rate, rates.cache_write_1h, rates.cache_write_12h)
        if self.has_audio_input:
            rate = max(rate, rates.audio_input)
        fees_usd = self.search_count * max(rates.web_search_usd, rates.file_search_usd)
        fees_usd += rates.request_usd
        return math.ceil(self.prompt_tokens * rate * UNITS_PER_USD / 1e6 + fees_usd * UNITS_PER_USD)

    def _compute_token_cost(self, rates: UnitRates) -> int:
        rate = max(rates.output, rates.reasoning, rates.audio_output * self.has_audio_output)
        return math.ceil(rate * UNITS_PER_USD / 1e6) if self.has_output else 0


def build_cost_bound(request: Request) -> CostBound:
    parts = [part for m in request.messages if isinstance(m.content, list) for part in m.content]
    has_audio_output = "audio" in request.fields or "modalities" in request.fields
    service_tier, speed = get_requested_tier(request)
    return CostBound(
        prompt_tokens=_count_max_prompt_tokens(request, sum(part.text is None for part in parts)),
        service_tier=service_tier,
        speed=speed,
        has_cache_ttl=any(_TTL_KEY.search(bytes(value)) for value in request.fields.values()),
        # An earlier audio response is sent back as audio input, by its id.
        has_audio_input=has_audio_output or any("audio" in part.type for part in parts),
        has_audio_output=has_audio_output,
        has_output=request.dialect != "embeddings",
        search_count=_count_max_searches(request),
    )


def _count_max_prompt_tokens(request: Request, attachment_count: int) -> int:
    """A token is at least one byte. Images are billed by pixels, so they get a fixed bound."""
    size = _TEMPLATE_TOKENS + sum(_count_decoded_bytes(bytes(v)) for v in request.fields.values())
    if "tools" in request.fields:
        size += _TOOL_PROMPT_TOKENS
    if request.constraints.stored_at or request.constraints.effect:
        size += _ATTACHMENT_TOKENS  # earlier turns or a tool's results, which only the vendor has
    if attachment_count:
        inline_bytes = sum(
            len(match[0]) for match in _INLINE_IMAGE.finditer(request.chat_fields["messages"])
        )
        size += attachment_count * _ATTACHMENT_TOKENS - inline_bytes
    return size


def _count_decoded_bytes(data: bytes) -> int:
    r"""An upper bound: the six bytes of a `\uXXXX` escape decode to at most three."""
    escape_count = data.count(b"\\u")
    return len(data) - 3 * (escape_count and escape_count - data.count(b"\\\\u"))


def _count_max_searches(request: Request) -> int:
    fields = request.fields
    if "web_search_options" not in fields and not _SEARCH_TOOL.search(
        bytes(fields.get("tools", b""))
    ):
        return 0
    limit = read_scalar(request, "max_tool_calls")
    is_limited = isinstance(limit, int) and limit > 0
    return min(int(limit or 0), _MAX_SEARCH_COUNT) if is_limited else _DEFAULT_SEARCH_COUNT


def compute_usd_bound(request: Request, pricing: ModelPricing) -> tuple[float, float]:
    """Return the fixed cost, and the cost of one output token in all choices, in USD."""
    fixed_units, token_units = build_cost_bound(request).compute_costs(pricing)
    return fixed_units / UNITS_PER_USD, request.choices * token_units / UNITS_PER_USD
