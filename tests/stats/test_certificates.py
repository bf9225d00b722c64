from random import Random

import pytest

from tierwise.stats.certificates import (
    ThresholdHypothesis,
    build_threshold_grid,
    compute_trial_delta,
    iter_certified_indices,
)

GRID = build_threshold_grid(score / 100 for score in range(100))


def test_grid_covers_shares_from_20_to_100_percent():
    assert [c.share for c in GRID] == [percent / 100 for percent in range(20, 101, 5)]
    assert [c.threshold for c in GRID] == [percent / 100 for percent in range(80, -1, -5)]
    assert [c.share for c in GRID if c.delta_share] == [0.2, 0.4, 0.6]


def test_tied_scores_merge_and_sum_delta_shares():
    grid = build_threshold_grid([1.0] * 45 + [score / 100 for score in range(55)])
    assert grid[0] == ThresholdHypothesis(1.0, 0.45, pytest.approx(2 / 3))
    assert len(grid) == 12


def test_large_tie_keeps_higher_thresholds():
    assert [c.share for c in build_threshold_grid([0.9] * 19 + [0.5] * 81)] == [0.19, 1]


def test_any_grid_is_strictest_first_and_spends_delta_once():
    random = Random(3)
    assert build_threshold_grid([]) == ()
    for size in range(1, 200):
        scores = [round(random.random() ** 4, size % 3) for _ in range(size)]
        grid = build_threshold_grid(scores)
        thresholds = [c.threshold for c in grid]
        assert thresholds == sorted(set(thresholds), reverse=True)
        assert [c.share for c in grid] == [sum(s >= t for s in scores) / size for t in thresholds]
        assert sum(c.delta_share for c in grid) == pytest.approx(1)


def test_any_number_of_trials_stays_within_the_budget():
    assert 0.0999 < sum(compute_trial_delta(0.1, index) for index in range(1000)) < 0.1


@pytest.mark.parametrize(
    ("p_values", "delta", "share"),
    [
        ({}, 0.1, None),
        ({20: 0.03, 25: 0.03, 35: 0}, 0.1, 0.25),  # a failure at 30% ends the run
        ({25: 0, 30: 0}, 0.1, None),  # nothing is left to test these with
        ({40: 0.03, 45: 0.03}, 0.1, 0.45),  # a fresh start
        ({20: 0, 25: 0, 30: 0, 35: 0, 40: 0.06}, 0.1, 0.4),  # each passed test propagates its level
        ({20: 0, 25: 0, 30: 0, 40: 0.06}, 0.1, 0.3),
        ({20: 0.03}, 0.05, None),
    ],
)
def test_fallback_sequence_selects_loosest_certified_threshold(p_values, delta, share):
    indices = iter_certified_indices(
        [p_values.get(round(100 * candidate.share), 1) for candidate in GRID],
        [delta * candidate.delta_share for candidate in GRID],
    )
    assert max((GRID[index].share for index in indices), default=None) == share
