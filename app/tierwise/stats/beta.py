"""The regularised incomplete beta function and its inverse.

SciPy has both, but importing it would take the proxy past its memory limit.
"""

import math

from tierwise.stats.logistic import compute_logit

_UNDERFLOW_GUARD = 1e-300
_HALF_LOG_TWO_PI = math.log(2 * math.pi) / 2


def compute_beta_cdf(x: float, a: float, b: float) -> float:
    """P(X ≤ x) for X ~ Beta(a, b), with a and b positive."""
    if not 0 < x < 1:
        return float(x >= 1)
    # The fraction converges quickly below the mean, and symmetry covers the rest.
    if x < (a + 1) / (a + b + 2):
        return min(1.0, _compute_beta_kernel(x, a, b) * _evaluate_continued_fraction(x, a, b) / a)
    return max(
        0.0, 1 - _compute_beta_kernel(x, a, b) * _evaluate_continued_fraction(1 - x, b, a) / b
    )


def compute_beta_quantile(level: float, a: float, b: float) -> float:
    """Return the x at which `compute_beta_cdf` equals `level`, for 0 < `level` < 1."""
    # Newton's method on log P against logit(x). That curve is concave, so the first step
    # may overshoot to the left and every later one climbs towards the root.
    if level > 0.5:
        return 1 - compute_beta_quantile(1 - level, b, a)
    centre = math.log(a / b)
    odds = centre + compute_logit(level) / 2 * math.sqrt(1 / (a + 1) + 1 / (b + 1))
    for _ in range(100):
        x = _from_log_odds(odds)
        if not 0 < x < 1:
            return x  # indistinguishable from 0 or 1 in floating point
        cdf, slope = compute_beta_cdf(x, a, b), _compute_beta_kernel(x, a, b)
        if min(cdf, slope) < _UNDERFLOW_GUARD:
            odds = (odds + centre) / 2  # the tail probability underflows
            continue
        step = math.log(level / cdf) * cdf / slope
        odds += step
        if abs(step) < 1e-9:
            break
    return _from_log_odds(odds)


def compute_binomial_cdf(successes: int, trials: int, probability: float) -> float:
    """P(X ≤ successes) for X ~ Binomial(trials, chance)."""
    if successes >= trials:
        return 1.0
    return compute_beta_cdf(1 - probability, trials - successes, successes + 1)


def _from_log_odds(odds: float) -> float:
    # Unlike `compute_sigmoid`, this keeps its relative precision near 0.
    return math.exp(min(odds, 0)) / (1 + math.exp(-abs(odds)))


def _compute_beta_kernel(x: float, a: float, b: float) -> float:
    """x^a (1-x)^b / B(a, b), arranged so that the large terms cancel before they are rounded."""
    total = a + b
    excess = x * b - (1 - x) * a
    exponent = a * _compute_log_ratio(x * total, a, excess) + b * _compute_log_ratio(
        (1 - x) * total, b, -excess
    )
    exponent += (
        _compute_stirling_error(total) - _compute_stirling_error(a) - _compute_stirling_error(b)
    )
    return math.sqrt(a * b / total) * math.exp(exponent - _HALF_LOG_TWO_PI)


def _compute_log_ratio(numerator: float, denominator: float, difference: float) -> float:
    if abs(difference) < denominator / 2:
        return math.log1p(difference / denominator)
    return math.log(max(numerator, math.ulp(0))) - math.log(denominator)


def _compute_stirling_error(z: float) -> float:
    """log Γ(z) less Stirling's approximation to it (DLMF 5.11.1)."""
    if z < 30:
        return math.lgamma(z) - (z - 0.5) * math.log(z) + z - _HALF_LOG_TWO_PI
    square = z * z
    return (1 / 12 - (1 / 360 - (1 / 1260 - 1 / (1680 * square)) / square) / square) / z


def _evaluate_continued_fraction(x: float, a: float, b: float) -> float:
    """The continued fraction of DLMF 8.17.22, by Lentz's method."""
    value, upper, lower = 1.0, 1.0, 0.0
    for m in range(100 + 2 * int(math.sqrt(a + b))):
        middle = a + 2 * m + 1
        odd = -(a + m) * (a + b + m) * x / ((a + 2 * m) * middle)
        even = (m + 1) * (b - m - 1) * x / (middle * (middle + 1))
        before = value
        for term in (odd, even):
            lower = 1 / (1 + term * lower or _UNDERFLOW_GUARD)
            upper = 1 + term / upper or _UNDERFLOW_GUARD
            value *= upper * lower
        if abs(value - before) < 1e-15 * abs(value):
            break
    return 1 / value
