"""Certifies thresholds: Learn-then-Test (Angelopoulos et al., 2021) with a fallback sequence.

A trial takes its candidates from `build_threshold_grid` and their p-values from `betting`, and may
serve any that `iter_certified_indices` yields, at any time. On independent, identically distributed
traffic, the probability that it ever serves one whose mean loss is above the tolerance is at most
the sum of its deltas. Examples must be sampled uniformly across scores, and must not have been
used to fit the gate or the grid.
"""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, groupby

from msgspec import Struct

DELTA = 0.1  # the error budget of one workload
_RESTART_PERCENTILES = (20, 40, 60)  # each gets an equal part of delta


class ThresholdHypothesis(Struct, frozen=True):
    """The policy of serving every score at or above `threshold`."""

    threshold: float
    share: float  # of the scores that fixed the grid, how many it serves
    delta_share: float  # the part of delta that is added to the test level here


def build_threshold_grid(scores: Iterable[float], step: int = 5) -> tuple[ThresholdHypothesis, ...]:
    """Candidates serving from 20% to 100% of unlabelled scores, `step` points apart.

    No threshold can split tied scores, so each takes the nearest share that can be served.
    Those that coincide are merged, and their shares of delta are summed.
    """
    ties = [(score, len(list(tied))) for score, tied in groupby(sorted(scores, reverse=True))]
    if not ties:
        return ()
    served = list(accumulate(count for _, count in ties))
    delta_shares: dict[int, float] = {}
    for percent in sorted({*range(20, 100, step), *_RESTART_PERCENTILES, 100}):
        index = _find_nearest_index(served, served[-1] * percent / 100)
        delta_shares[index] = delta_shares.get(index, 0) + (percent in _RESTART_PERCENTILES) / len(
            _RESTART_PERCENTILES
        )
    return tuple(
        ThresholdHypothesis(ties[index][0], served[index] / served[-1], delta_share)
        for index, delta_share in delta_shares.items()
    )


def compute_trial_delta(budget: float, index: int) -> float:
    """Return the part of `budget` for the trial at `index`. All the parts sum to `budget`."""
    return budget * ((index + 1) ** -2 - (index + 2) ** -2)


def compute_min_distinct_count(tolerance: float) -> int:
    """Return the number of distinct requests on which a certificate must rest."""
    return math.ceil(round(3 / tolerance, 6))


def iter_certified_indices(p_values: Sequence[float], deltas: Sequence[float]) -> Iterator[int]:
    """A candidate that passes hands its level to the next; one that fails loses it (Wiens)."""
    level = 0.0
    for index, (p_value, delta) in enumerate(zip(p_values, deltas, strict=True)):
        level += delta
        if level > 0 and p_value <= level:
            yield index
        else:
            level = 0.0


def _find_nearest_index(sorted_values: Sequence[int], target: float) -> int:
    above = bisect_left(sorted_values, math.ceil(target))
    return (
        above - 1
        if above and target - sorted_values[above - 1] < sorted_values[above] - target
        else above
    )
