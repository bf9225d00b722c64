"""Rates with their confidence intervals."""

import math
from functools import lru_cache
from statistics import NormalDist

from msgspec import Struct

from tierwise.stats.beta import compute_beta_quantile

CONFIDENCE = 0.95


class Estimate(Struct, frozen=True):
    value: float
    low: float
    high: float
    n: int  # the number of observations


class RegressionEstimate(Struct, frozen=True):
    """The mean signed loss with its interval. `estimate` is `worse - better`."""

    estimate: float
    low: float
    high: float
    worse: float
    better: float
    # Each share's own interval, which holds whatever made verdicts go missing.
    worse_low: float
    worse_high: float
    better_low: float
    better_high: float


class WeightedCount(Struct, frozen=True):
    """A set of audits, as the sums of 1, 1/π and 1/π² over their inclusion probabilities π."""

    count: int = 0
    weight: float = 0.0
    weight_squared: float = 0.0

    @classmethod
    def from_probability(cls, probability: float, count: int = 1) -> WeightedCount:
        return cls(count, count / probability, count / probability**2)

    def __add__(self, other: WeightedCount) -> WeightedCount:
        return WeightedCount(
            self.count + other.count,
            self.weight + other.weight,
            self.weight_squared + other.weight_squared,
        )


def compute_wilson_interval(successes: int, n: int, confidence: float = CONFIDENCE) -> Estimate:
    """Close to the stated coverage on average."""
    rate = _compute_rate(successes, n)
    return Estimate(rate, *compute_wilson_limits(rate, n, confidence), n)


def compute_wilson_limits(
    rate: float, size: float, confidence: float = CONFIDENCE
) -> tuple[float, float]:
    """Wilson's limits for an effective sample size, which need not be whole."""
    z_squared_over_n = NormalDist().inv_cdf((1 + confidence) / 2) ** 2 / size
    centre = (rate + z_squared_over_n / 2) / (1 + z_squared_over_n)
    half_width = math.sqrt(z_squared_over_n * (rate * (1 - rate) + z_squared_over_n / 4)) / (
        1 + z_squared_over_n
    )
    return max(0.0, min(rate, centre - half_width)), min(1.0, max(rate, centre + half_width))


def compute_clopper_pearson(successes: int, n: int, confidence: float = CONFIDENCE) -> Estimate:
    """At least the stated coverage at every rate."""
    rate, tail = _compute_rate(successes, n), (1 - confidence) / 2
    failures = n - successes
    return Estimate(
        rate,
        _compute_exact_lower_bound(successes, failures, tail),
        1 - _compute_exact_lower_bound(failures, successes, tail),
        n,
    )


def estimate_disagreement(
    agree: WeightedCount, disagree: WeightedCount, missing: WeightedCount
) -> Estimate | None:
    """Return the disagreement rate of served responses, or None before the first verdict.

    `value` and `n` leave out missing verdicts. `low` takes them all as agreeing and `high` as
    disagreeing, so the interval holds whatever made them go missing.
    """
    verdicts = agree.count + disagree.count
    if not verdicts:
        return None
    rate = disagree.weight / (agree.weight + disagree.weight)
    return Estimate(rate, *_compute_share_limits(disagree, agree, missing), verdicts)


def estimate_regression(
    agree: WeightedCount,
    disagree: WeightedCount,
    missing: WeightedCount,
    better: WeightedCount,
    *,
    is_signed: bool = True,
) -> RegressionEstimate | None:
    """Return the regression of served responses, or None before the first verdict.

    `low` takes missing verdicts as better and `high` as worse. Pass `is_signed=False` where no
    verdict can be `better`: the interval is then that of `estimate_disagreement`.
    """
    total = agree.weight + disagree.weight + better.weight
    if not total:
        return None
    worse_rate, better_rate = disagree.weight / total, better.weight / total
    worse_limits = _compute_share_limits(disagree, agree + better, missing)
    if is_signed or better.count:
        low = _compute_difference_lower_bound(disagree, better + missing, agree)
        high = -_compute_difference_lower_bound(better, disagree + missing, agree)
        better_limits = _compute_share_limits(better, agree + disagree, missing)
    else:
        (low, high), better_limits = worse_limits, (0.0, 0.0)
    return RegressionEstimate(
        worse_rate - better_rate, low, high, worse_rate, better_rate, *worse_limits, *better_limits
    )


def _compute_share_limits(
    members: WeightedCount, others: WeightedCount, missing: WeightedCount
) -> tuple[float, float]:
    """Bound the share of `members`. Only the upper limit counts `missing` among them."""
    return (
        _compute_weighted_lower_bound(members, others + missing),
        1 - _compute_weighted_lower_bound(others, members + missing),
    )


def _compute_difference_lower_bound(
    positive: WeightedCount, negative: WeightedCount, zero: WeightedCount
) -> float:
    """Bound the share of `positive` minus that of `negative` by MOVER (Zou & Donner, 2008)."""
    total = positive.weight + negative.weight + zero.weight
    p, q = positive.weight / total, negative.weight / total
    p_margin = p - _compute_weighted_lower_bound(positive, negative + zero)
    q_margin = 1 - _compute_weighted_lower_bound(positive + zero, negative) - q
    # The shares are negatively correlated, which widens the interval of their difference.
    residuals = (
        (positive.weight_squared, 1 - p, -q),
        (negative.weight_squared, -p, 1 - q),
        (zero.weight_squared, -p, -q),
    )
    covariance = sum(weight * x * y for weight, x, y in residuals)
    scale = math.sqrt(
        sum(weight * x * x for weight, x, _ in residuals)
        * sum(weight * y * y for weight, _, y in residuals)
    )
    correlation = min(0.0, covariance / scale) if scale else 0.0
    margin = math.sqrt(p_margin**2 + q_margin**2 - 2 * correlation * p_margin * q_margin)
    return max(-1.0, p - q - margin)


def _compute_rate(successes: int, n: int) -> float:
    if n <= 0 or not 0 <= successes <= n:
        raise ValueError(f"{successes} out of {n} is not a rate: 0 <= successes <= n and n > 0")
    return successes / n


# A regression's limits reuse those of its two shares, and each status repeats most of the last.
@lru_cache(maxsize=2048)
def _compute_exact_lower_bound(successes: float, failures: float, tail: float) -> float:
    return compute_beta_quantile(tail, successes, failures + 1) if successes else 0.0


def _compute_weighted_lower_bound(successes: WeightedCount, failures: WeightedCount) -> float:
    """Clopper and Pearson's limit at an effective sample size (Korn & Graubard, 1998)."""
    total = successes.weight + failures.weight
    rate, rest = successes.weight / total, failures.weight / total
    size = total**2 / (successes.weight_squared + failures.weight_squared)
    if rate and rest:
        variance = successes.weight_squared * rest**2 + failures.weight_squared * rate**2
        size = min(size, successes.weight * failures.weight / variance)
    return _compute_exact_lower_bound(size * rate, size * rest, (1 - CONFIDENCE) / 2)
