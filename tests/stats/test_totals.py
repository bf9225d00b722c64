from random import Random

import pytest
from msgspec.structs import astuple

from tierwise.stats.totals import Moments, estimate_total


def estimate_from_sample(units, probabilities, random):
    sampled = [
        astuple(Moments.from_unit(x, y, probability))
        for (x, y), probability in zip(units, probabilities, strict=True)
        if random.random() < probability
    ]
    covariate_total = sum(x for x, _ in units)
    moments = Moments(*map(sum, zip(*sampled, strict=True)))
    line = estimate_total(moments, len(units), covariate_total)
    return line.intercept * len(units) + line.slope * covariate_total, line.margin


@pytest.mark.parametrize("exponent", [0, 0.5, 1])
def test_interval_covers_total_under_unequal_probabilities(exponent):
    random = Random(0)
    covariates = [random.lognormvariate(0, 0.8) for _ in range(2000)]
    units = [(x, x**exponent * random.lognormvariate(0, 0.5)) for x in covariates]
    probabilities = [random.choice([0.03, 0.1]) for _ in units]
    total = sum(y for _, y in units)
    estimates = [estimate_from_sample(units, probabilities, random) for _ in range(200)]
    assert sum(abs(value - total) <= margin for value, margin in estimates) >= 176
    assert sum(value for value, _ in estimates) / 200 == pytest.approx(total, rel=0.02)


def test_complete_sample_gives_exact_total():
    units = [(1, 5), (2, 3), (9, 4)]
    assert estimate_from_sample(units, [1] * 3, Random(0)) == (pytest.approx(12), 0)
