"""A quick, seeded part of `python -m benchmarks.scenarios`."""

from random import Random

import numpy as np
import pytest

from benchmarks.scenarios import figures, windows
from benchmarks.scenarios.__main__ import SCENARIOS
from tierwise.stats.intervals import WeightedCount, estimate_disagreement

RUNS = {"A1": 15, "A2": 200, "A5": 200, "A7": 20, "A8": 15, "A15": 60} | dict.fromkeys(
    ("A10", "A11", "A12", "A13", "A14"), 40
)


@pytest.mark.parametrize("name", RUNS)
def test_scenario_meets_its_targets(name):
    found = list(SCENARIOS[name](RUNS[name], Random(f"{name} 0")))
    assert found
    assert [figure for figure in found if not figure.passed] == []


def test_figure_far_from_its_target_fails():
    assert [figures.check_mean("", [x], 100).passed for x in (89, 91, 109, 111)] == [0, 1, 1, 0]
    outcomes = [[n < hits for n in range(1000)] for hits in (50, 51, 101, 102)]
    assert [figures.check_probability("", runs, 0.076).passed for runs in outcomes] == [0, 1, 1, 0]


def test_windowed_rule_alerts_when_lower_bound_exceeds_tolerance():
    generator = np.random.default_rng(8)
    probabilities, bad = generator.choice([0.02, 0.06], 600), generator.random(600) < 0.11
    alerts = (
        windows.compute_paging_levels(windows.compute_running_sums(1 / probabilities, bad), 100)
        < 0.025
    )
    for end in range(100, 601):
        weighted_counts = [WeightedCount(), WeightedCount()]
        for probability, is_bad in zip(
            probabilities[end - 100 : end], bad[end - 100 : end], strict=True
        ):
            weighted_counts[int(is_bad)] += WeightedCount.from_probability(float(probability))
        assert alerts[end - 1] == (
            estimate_disagreement(*weighted_counts, WeightedCount()).low > 0.05
        )
    assert 0 < alerts.mean() < 1
