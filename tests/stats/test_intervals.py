import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from tierwise.stats.intervals import (
    WeightedCount,
    compute_clopper_pearson,
    compute_wilson_interval,
    estimate_disagreement,
)

COUNTS = [(0, 1), (1, 1), (0, 41), (5, 41), (41, 41), (3, 10**7), (500_000, 10**7)]


def build_weighted_counts():
    parts = st.builds(WeightedCount.from_probability, st.floats(1e-9, 1), st.integers(0, 10**6))
    return st.builds(WeightedCount.__add__, parts, parts)


@pytest.mark.parametrize(
    ("compute_interval", "method"),
    [(compute_wilson_interval, "wilson"), (compute_clopper_pearson, "exact")],
)
@pytest.mark.parametrize("confidence", [0.8, 0.95])
@pytest.mark.parametrize(("successes", "n"), COUNTS)
def test_intervals_match_scipy(compute_interval, method, confidence, successes, n):
    expected = stats.binomtest(successes, n).proportion_ci(confidence, method)
    estimate = compute_interval(successes, n, confidence)
    assert (estimate.low, estimate.high) == pytest.approx(tuple(expected), abs=1e-10)
    assert (estimate.value, estimate.n) == (successes / n, n)


@pytest.mark.parametrize("interval", [compute_wilson_interval, compute_clopper_pearson])
@pytest.mark.parametrize(("successes", "n"), [(0, 0), (3, 2), (-1, 2)])
def test_invalid_counts_are_rejected(interval, successes, n):
    with pytest.raises(ValueError, match=f"{successes} out of {n}"):
        interval(successes, n)


def test_estimate_is_none_before_first_verdict():
    assert estimate_disagreement(WeightedCount(), WeightedCount(), WeightedCount()) is None
    assert (
        estimate_disagreement(
            WeightedCount(), WeightedCount(), WeightedCount.from_probability(0.05, 9)
        )
        is None
    )


@pytest.mark.parametrize(("bad", "n"), COUNTS)
def test_uniform_audits_give_clopper_pearson(bad, n):
    estimate = estimate_disagreement(
        WeightedCount.from_probability(0.05, n - bad),
        WeightedCount.from_probability(0.05, bad),
        WeightedCount(),
    )
    exact = compute_clopper_pearson(bad, n)
    assert (estimate.value, estimate.low, estimate.high, estimate.n) == pytest.approx(
        (exact.value, exact.low, exact.high, n)
    )


@pytest.mark.parametrize(("rare_bad", "common_bad"), [(6, 1), (0, 20)])
def test_weighted_audits_follow_korn_and_graubard(rare_bad, common_bad):
    v = np.repeat([100.0, 10.0], [30, 200])
    y = np.concatenate([np.arange(30) < rare_bad, np.arange(200) < common_bad])
    p = v @ y / v.sum()
    n = v.sum() ** 2 * min(1 / (v @ v), p * (1 - p) / (v**2 @ (y - p) ** 2))
    agree = WeightedCount.from_probability(0.01, 30 - rare_bad) + WeightedCount.from_probability(
        0.1, 200 - common_bad
    )
    estimate = estimate_disagreement(
        agree,
        WeightedCount.from_probability(0.01, rare_bad)
        + WeightedCount.from_probability(0.1, common_bad),
        WeightedCount(),
    )
    assert estimate.value == pytest.approx(p)
    assert estimate.low == pytest.approx(stats.beta.ppf(0.025, n * p, n - n * p + 1))
    assert estimate.high == pytest.approx(stats.beta.ppf(0.975, n * p + 1, n - n * p))


def test_missing_verdicts_widen_limits_and_leave_value():
    estimate = estimate_disagreement(
        WeightedCount.from_probability(0.05, 90),
        WeightedCount.from_probability(0.05, 10),
        WeightedCount.from_probability(0.05, 20),
    )
    assert (estimate.value, estimate.n) == (pytest.approx(0.1), 100)
    assert estimate.low == pytest.approx(compute_clopper_pearson(10, 120).low)
    assert estimate.high == pytest.approx(compute_clopper_pearson(30, 120).high)


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(build_weighted_counts(), build_weighted_counts(), build_weighted_counts())
def test_limits_always_enclose_value(agree, disagree, missing):
    if estimate := estimate_disagreement(agree, disagree, missing):
        assert 0 <= estimate.low <= estimate.value <= estimate.high <= 1


def test_formulas_load_no_heavy_library():
    code = (
        "import sys; from tierwise.stats import certificates, detector, gold, ranking;"
        "print(*{'numpy', 'scipy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
