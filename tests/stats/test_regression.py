from collections import Counter
from random import Random

import pytest
from scipy.stats import binomtest

from tierwise.stats.intervals import WeightedCount, estimate_disagreement, estimate_regression

VERDICTS = ("agree", "disagree", "missing", "better")


def build_counts(*counts):
    return [WeightedCount.from_probability(0.1, count) for count in counts]


def test_regression_is_worse_minus_better():
    estimate = estimate_regression(*build_counts(81, 7, 0, 12))
    assert (estimate.worse, estimate.better) == pytest.approx((0.07, 0.12))
    assert estimate.estimate == pytest.approx(-0.05)
    assert -0.16 < estimate.low < -0.13
    assert 0.03 < estimate.high < 0.06


@pytest.mark.parametrize("missing_count", [0, 10])
def test_worse_and_better_have_clopper_pearson_intervals(missing_count):
    estimate = estimate_regression(*build_counts(81, 7, missing_count, 12))
    for count, actual in (
        (7, (estimate.worse_low, estimate.worse_high)),
        (12, (estimate.better_low, estimate.better_high)),
    ):
        low = binomtest(count, 100 + missing_count).proportion_ci().low
        high = binomtest(count + missing_count, 100 + missing_count).proportion_ci().high
        assert actual == pytest.approx((low, high))


def test_no_verdict_gives_no_estimate():
    assert estimate_regression(*build_counts(0, 0, 5, 0)) is None


def test_unsigned_interval_is_that_of_disagreement():
    counts = build_counts(90, 4, 6, 0)
    actual = estimate_regression(*counts, is_signed=False)
    expected = estimate_disagreement(*counts[:3])
    assert (actual.estimate, actual.low, actual.high) == (
        expected.value,
        expected.low,
        expected.high,
    )
    assert (actual.worse_low, actual.worse_high) == (expected.low, expected.high)
    assert (actual.better_low, actual.better_high) == (0, 0)


@pytest.mark.parametrize("counts", [(0, 5, 0, 0), (0, 0, 0, 5), (5, 0, 0, 0), (0, 1, 9, 1)])
def test_extreme_counts_give_ordered_interval(counts):
    estimate = estimate_regression(*build_counts(*counts))
    assert -1 <= estimate.low <= estimate.estimate <= estimate.high <= 1


# Each stratum is (share of traffic, inclusion probability, worse rate, better rate).
@pytest.mark.parametrize(
    ("strata", "missing_rates"),
    [
        ([(1, 0.05, 0.07, 0.12)], {}),
        ([(1, 0.02, 0.45, 0.45)], {}),
        ([(0.7, 0.02, 0.03, 0.1), (0.3, 0.2, 0.2, 0.02)], {}),
        ([(0.7, 0.02, 0.2, 0.0), (0.3, 0.2, 0.01, 0.3)], {}),
        ([(0.7, 0.05, 0.1, 0.1), (0.3, 0.2, 0.2, 0.1)], {"disagree": 0.5}),
        ([(0.7, 0.05, 0.1, 0.1), (0.3, 0.2, 0.2, 0.1)], {"better": 0.5}),
    ],
)
def test_interval_covers_regression(strata, missing_rates):
    random, run_count, covered_count = Random(3), 500, 0
    regression = sum(share * (worse - better) for share, _, worse, better in strata)
    for _ in range(run_count):
        counts = dict.fromkeys(VERDICTS, WeightedCount())
        for share, probability, worse, better in strata:
            verdicts = random.choices(
                ("disagree", "better", "agree"),
                (worse, better, 1 - worse - better),
                k=random.binomialvariate(round(3000 * share), probability),
            )
            observed = Counter(
                "missing" if random.random() < missing_rates.get(v, 0) else v for v in verdicts
            )
            for verdict, count in observed.items():
                counts[verdict] += WeightedCount.from_probability(probability, count)
        estimate = estimate_regression(**counts)
        covered_count += estimate.low <= regression <= estimate.high
    assert covered_count / run_count >= 0.94
