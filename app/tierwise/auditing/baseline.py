"""The baseline cost: what the last tier alone would have cost.

It is known where the last tier responded. For cheaply served requests it is estimated from the
references of audits, whose output and prompt are each regressed on the draft's. A prompt is priced
under three assumptions, since an audit's cache can be colder or warmer than live traffic's.
"""

import math
from collections.abc import Callable, Iterator, Mapping

from msgspec import Struct
from msgspec.structs import asdict, astuple, replace

from tierwise.core.audit_records import (
    BaselineCost,
    BaselineRecord,
    BaselineSample,
    CachePrediction,
)
from tierwise.core.response import Usage
from tierwise.stats.totals import Moments, TotalEstimate, estimate_total

type PriceFunction = Callable[[Usage], float]
# Sums of what `get_request_terms` and `get_sample_terms` yield. An absent name is zero.
type BaselineSums = Mapping[str, float]

_COMPONENTS = BaselineCost.__struct_fields__
_PROMPT_COMPONENTS = ("observed", "predicted", "warmest")
# The uncached part of a prompt is predicted from bytes, and providers cache in blocks of tokens.
_UNCACHED_TOLERANCE, _BLOCK_TOKENS = 0.5, 128
_MIN_HIT_RATE = 0.2
_MIN_MISS_COUNT = 10


class BaselineEstimate(Struct, frozen=True):
    usd: float
    low_usd: float | None  # a 95% interval; None while too few audits have measured it
    high_usd: float | None


def price_baseline(
    usage: Usage, cache: CachePrediction | None, price: PriceFunction, may_be_warmer: bool
) -> BaselineCost:
    """Price `usage` at the last tier.

    `may_be_warmer` says that a draft, a retry or a later turn may have cached more of the prompt
    than earlier traffic would have.
    """
    observed_usd = price(usage)
    if cache is None:
        prompt_usd = price(_strip_output_usage(usage))
        return BaselineCost(observed_usd - prompt_usd, prompt_usd, prompt_usd, prompt_usd)

    def price_prompt(cached: int) -> float:
        cacheable = usage.cached + usage.cache_written
        written = max(cacheable - cached, 0) if usage.cache_written else 0
        long_writes = {
            "cache_written_1h": min(usage.cache_written_1h, written),
            "cache_written_12h": min(usage.cache_written_12h, written),
        }
        prompt = _strip_output_usage(usage)
        return price(replace(prompt, cached=cached, cache_written=written, **long_writes))

    shared = round(cache.shared_share * usage.prompt)
    # Another replica may have served the conversation's earlier turns.
    possible = max(shared, round(cache.history_share * usage.prompt))
    uncached = usage.prompt - usage.cached
    observed = usage.cached
    if may_be_warmer and uncached < (usage.prompt - possible) * (1 - _UNCACHED_TOLERANCE):
        observed = possible
    is_colder = uncached > (usage.prompt - shared) * (1 + _UNCACHED_TOLERANCE) + _BLOCK_TOKENS
    predicted = shared if is_colder else observed
    warmest = max(usage.cached, possible if is_colder or not shared else 0)
    output_usd = observed_usd - price_prompt(usage.cached)
    return BaselineCost(output_usd, *map(price_prompt, (observed, predicted, warmest)))


def _strip_output_usage(usage: Usage) -> Usage:
    return replace(usage, completion=0, reasoning=0, audio_completion=0, iterations=())


def predict_baseline(
    draft_usage: Usage, cache: CachePrediction | None, price: PriceFunction
) -> BaselineCost:
    """Price a draft's token counts at the last tier, as the covariate of the estimate."""
    if cache is not None:
        draft_usage = replace(
            draft_usage, cached=0, cache_written=0, cache_written_1h=0, cache_written_12h=0
        )
    return price_baseline(draft_usage, cache, price, may_be_warmer=False)


def measure_baseline(
    sample: BaselineSample, reference_usage: Usage, choice_count: int, price: PriceFunction
) -> BaselineSample:
    """Add an audit's measurement. The reference wrote one choice, at the standard service tier."""
    usage = replace(
        reference_usage,
        completion=reference_usage.completion * choice_count,
        reasoning=reference_usage.reasoning * choice_count,
        service_tier=sample.service_tier,
        speed=sample.speed,
    )
    measured = price_baseline(usage, sample.cache, price, may_be_warmer=True)
    return replace(sample, measured=measured, cache_hit=detect_cache_hit(usage, sample.cache))


def detect_cache_hit(usage: Usage, cache: CachePrediction | None) -> bool | None:
    """Return whether a call to the last tier was cached, or None if a miss would prove nothing."""
    if cache is None:
        return None
    return bool(usage.cached or usage.cache_written) or (False if cache.is_warm else None)


def get_request_terms(record: BaselineRecord, recorded_usd: float) -> Iterator[tuple[str, float]]:
    """Yield what one request adds to the sums. `recorded_usd` is its provisional baseline."""
    prefix = "measured" if record.is_measured else "cheap"
    yield "recorded", recorded_usd
    yield f"{prefix}.count", 1
    yield from zip(_REQUEST_TERMS[prefix], astuple(record.cost), strict=True)
    yield from _get_cache_terms(record.cache_hit)


def get_sample_terms(sample: BaselineSample, probability: float) -> Iterator[tuple[str, float]]:
    """Yield what the audit of one cheaply served request adds to the sums."""
    if sample.measured is None:
        return
    for component in _COMPONENTS:
        x, y = getattr(sample.predicted, component), getattr(sample.measured, component)
        for name, value in asdict(Moments.from_unit(x, y, probability)).items():
            yield f"sample.{component}.{name}", value
    yield from _get_cache_terms(sample.cache_hit)


def _get_cache_terms(cache_hit: bool | None) -> Iterator[tuple[str, float]]:
    if cache_hit is not None:
        yield "cache.hits" if cache_hit else "cache.misses", 1


_REQUEST_TERMS = {p: [f"{p}.{name}" for name in _COMPONENTS] for p in ("measured", "cheap")}


class BaselineModel:
    """Fitted on a route's sums, and applied to them or to those of one period."""

    def __init__(self, sums: BaselineSums) -> None:
        hit_count, miss_count = sums.get("cache.hits", 0), sums.get("cache.misses", 0)
        self.reference_caches = hit_count >= _MIN_HIT_RATE * (hit_count + miss_count)
        self._may_cache = bool(hit_count) or miss_count < _MIN_MISS_COUNT
        self._regressions = {component: _fit_line(sums, component) for component in _COMPONENTS}

    def estimate_cost(self, sums: BaselineSums, recorded_usd: float) -> BaselineEstimate:
        """`recorded_usd` sums the provisional baselines, including requests that `sums` omits."""
        base_usd = recorded_usd - sums.get("recorded", 0)
        costs = {component: self._compute_cost(sums, component) for component in _COMPONENTS}
        usd = base_usd + BaselineCost(**costs).get_total(self.reference_caches)
        bounds: list[float] = []
        for component in _PROMPT_COMPONENTS if self._may_cache else ("observed",):
            center = base_usd + costs["output"] + costs[component]
            margin = self._regressions["output"].margin + self._regressions[component].margin
            bounds += max(center - margin, 0.0), center + margin
        if math.isinf(max(bounds)):
            return BaselineEstimate(usd, None, None)
        return BaselineEstimate(usd, min(bounds), max(bounds))

    def _compute_cost(self, sums: BaselineSums, component: str) -> float:
        line = self._regressions[component]
        return (
            sums.get(f"measured.{component}", 0)
            + line.intercept * sums.get("cheap.count", 0)
            + line.slope * sums.get(f"cheap.{component}", 0)
        )


def _fit_line(sums: BaselineSums, component: str) -> TotalEstimate:
    request_count = sums.get("cheap.count", 0)
    sample = Moments(*(sums.get(f"sample.{component}.{n}", 0) for n in Moments.__struct_fields__))
    if not (request_count and sample.count):
        return TotalEstimate(intercept=0.0, slope=1.0, margin=math.inf if request_count else 0.0)
    return estimate_total(sample, request_count, sums.get(f"cheap.{component}", 0))
