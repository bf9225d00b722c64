"""Tests of a mean loss by betting (Waudby-Smith and Ramdas, 2024), valid at any stopping time.

A loss is 1 (worse), 0 (equivalent) or -1 (better). Each stake is a constant share of the wealth,
so the wealth depends only on the counts, and can be evaluated for any tolerance.
"""

import math
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

_STAKES = (0.1, 0.3, 0.6, 0.95)
_MAX_LOG_WEALTH = 700.0  # keeps `math.exp` finite
_BISECTION_STEPS = 20


class Losses(NamedTuple):
    total: float
    worse: float = 0
    better: float = 0

    @property
    def mean(self) -> float:
        return (self.worse - self.better) / self.total if self.total else 0.0


def compute_p_value(losses: Losses, tolerance: float) -> float:
    """Test the null hypothesis that the mean loss is at least `tolerance`."""
    return 1 / max(_compute_wealth(losses, tolerance, 1 / (1 - tolerance)), 1.0)


def compute_excess_evidence(losses: Losses, tolerance: float) -> float:
    """Return the wealth of the opposite bet, that the mean loss is above `tolerance`."""
    return _compute_wealth(losses, tolerance, -1 / (1 + tolerance))


def compute_upper_bound(losses: Losses, level: float) -> float | None:
    """Return the lowest tolerance at which `losses` pass at `level`, or None if there is none."""
    low, high = 0.0, 0.999
    if compute_p_value(losses, high) > level:
        return None
    for _ in range(_BISECTION_STEPS):
        middle = (low + high) / 2
        low, high = (low, middle) if compute_p_value(losses, middle) <= level else (middle, high)
    return high


def forecast_example_count(tested: Losses, rates: Losses, tolerance: float, level: float) -> float:
    """Return how many more examples at `rates` would pass `tested` at `level`, or infinity."""
    if compute_p_value(tested, tolerance) <= level:
        return 0.0
    target, count = math.log(len(_STAKES) / level), math.inf
    for factors in _compute_log_factors(tolerance, 1 / (1 - tolerance)):
        if (growth := _sum_log_factors(rates, factors) / rates.total) > 0:
            count = min(count, (target - _sum_log_factors(tested, factors)) / growth)
    return count


def _compute_wealth(losses: Losses, tolerance: float, scale: float) -> float:
    return sum(
        math.exp(min(_sum_log_factors(losses, factors), _MAX_LOG_WEALTH))
        for factors in _compute_log_factors(tolerance, scale)
    ) / len(_STAKES)


@lru_cache(maxsize=64)
def _compute_log_factors(tolerance: float, scale: float) -> tuple[tuple[float, ...], ...]:
    """Return, for each stake, the log of the wealth's factor at losses of 0, 1 and -1."""
    return tuple(
        tuple(math.log1p(stake * scale * (tolerance - loss)) for loss in (0, 1, -1))
        for stake in _STAKES
    )


def _sum_log_factors(losses: Losses, factors: Iterable[float]) -> float:
    equivalent, worse, better = factors
    return (
        (losses.total - losses.worse - losses.better) * equivalent
        + losses.worse * worse
        + losses.better * better
    )
