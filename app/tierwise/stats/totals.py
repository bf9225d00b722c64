"""Estimates a population total from a weighted sample and one covariate known for every unit.

This is the regression estimator of Särndal, Swensson and Wretman (1992, chapter 7), with the slope
kept between the mean estimator's and the ratio estimator's, so that a few units cannot swing it.
"""

import math
from functools import cache

from msgspec import Struct

from tierwise.stats.beta import compute_beta_quantile
from tierwise.stats.intervals import CONFIDENCE

_MAX_DEGREES_OF_FREEDOM = 200
_RELATIVE_ROUNDING_ERROR = 1e-9


class Moments(Struct, frozen=True):
    """Weighted sums over a sample, of a covariate `x` and a measurement `y`."""

    count: float = 0.0
    weight: float = 0.0
    weight_squared: float = 0.0
    x: float = 0.0
    y: float = 0.0
    xx: float = 0.0
    xy: float = 0.0
    yy: float = 0.0

    @classmethod
    def from_unit(cls, x: float, y: float, probability: float) -> Moments:
        w = 1 / probability
        return cls(1, w, w * w, w * x, w * y, w * x * x, w * x * y, w * y * y)


class TotalEstimate(Struct, frozen=True):
    """The fitted line, and the half-width of the interval of the population's total."""

    intercept: float
    slope: float
    margin: float  # infinite while the sample is too small to give one


def estimate_total(sample: Moments, unit_count: float, covariate_total: float) -> TotalEstimate:
    """The total of any `n` units whose covariates sum to `x` is `intercept * n + slope * x`."""
    mean_x, mean_y = sample.x / sample.weight, sample.y / sample.weight
    variance_x = sample.xx / sample.weight - mean_x**2
    variance_y = sample.yy / sample.weight - mean_y**2
    covariance = sample.xy / sample.weight - mean_x * mean_y
    slope = mean_y / mean_x if mean_x else 0.0
    leverage = 0.0
    if variance_x > _RELATIVE_ROUNDING_ERROR * mean_x**2:
        slope = min(max(covariance / variance_x, 0.0), slope)
        leverage = (covariate_total / unit_count - mean_x) ** 2 / variance_x

    effective_size = sample.weight**2 / sample.weight_squared
    unsampled_share = max(1 - sample.count / unit_count, 0.0)
    degrees_of_freedom = round(effective_size) - 2
    if not unsampled_share:
        margin = 0.0
    elif degrees_of_freedom < 1:
        margin = math.inf
    else:
        residual_variance = max(variance_y - 2 * slope * covariance + slope**2 * variance_x, 0.0)
        variance = residual_variance / degrees_of_freedom * (1 + leverage) * unsampled_share
        quantile = _get_t_quantile(min(degrees_of_freedom, _MAX_DEGREES_OF_FREEDOM))
        margin = quantile * unit_count * math.sqrt(variance)
    return TotalEstimate(mean_y - slope * mean_x, slope, margin)


@cache
def _get_t_quantile(degrees_of_freedom: int) -> float:
    x = compute_beta_quantile(1 - CONFIDENCE, degrees_of_freedom / 2, 0.5)
    return math.sqrt(degrees_of_freedom * (1 / x - 1))
