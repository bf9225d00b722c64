import math
from random import Random

import pytest
from scipy import special, stats

from tierwise.stats.beta import compute_beta_cdf, compute_beta_quantile, compute_binomial_cdf


def generate_shapes(count):
    random = Random(1)
    return [(10 ** random.uniform(-2, 7), 10 ** random.uniform(-2, 7)) for _ in range(count)]


def test_cdf_matches_scipy_from_tails_to_middle():
    for a, b in [*generate_shapes(300), (1, 1), (5e6, 5e6), (1, 1e7), (1e7, 1)]:
        for level in (1e-12, 0.025, 0.5, 0.975):
            x = float(special.betaincinv(a, b, level))
            expected = special.betainc(a, b, x)
            assert compute_beta_cdf(x, a, b) == pytest.approx(expected, rel=1e-7, abs=1e-10), (
                x,
                a,
                b,
            )


@pytest.mark.parametrize("level", [1e-9, 0.005, 0.025, 0.5, 0.975])
def test_quantile_matches_scipy(level):
    for a, b in [*generate_shapes(400), (1, 1), (5e6, 5e6), (1, 1e7), (1e7, 1)]:
        expected = special.betaincinv(a, b, level)
        assert compute_beta_quantile(level, a, b) == pytest.approx(expected, rel=1e-7, abs=1e-14), (
            a,
            b,
        )


def test_quantile_too_small_for_float_is_zero():
    assert compute_beta_quantile(0.025, 1e-9, 40) == 0


@pytest.mark.parametrize(("x", "expected"), [(-1, 0), (0, 0), (math.ulp(0), 0), (1, 1), (2, 1)])
def test_cdf_at_and_beyond_ends(x, expected):
    assert compute_beta_cdf(x, 3, 4) == expected


@pytest.mark.parametrize(
    ("successes", "trials"),
    [(0, 0), (0, 1), (0, 98), (5, 5), (12, 500), (400, 8000), (498_000, 10**7), (10, 8000)],
)
def test_binomial_cdf_matches_scipy(successes, trials):
    expected = stats.binom.cdf(successes, trials, 0.05)
    assert compute_binomial_cdf(successes, trials, 0.05) == pytest.approx(expected, rel=1e-9, abs=0)
