import math
from random import Random

import pytest

from tierwise.stats import rare_classes
from tierwise.stats.betting import (
    Losses,
    compute_excess_evidence,
    compute_p_value,
    compute_upper_bound,
    forecast_example_count,
)


def test_wealth_is_the_mean_of_the_products():
    losses = [0] * 90 + [1] * 3 + [-1] * 7
    wealths = [
        math.prod(1 + stake * (0.05 - loss) / 0.95 for loss in losses)
        for stake in (0.1, 0.3, 0.6, 0.95)
    ]
    assert compute_p_value(Losses(100, 3, 7), 0.05) == pytest.approx(4 / sum(wealths))


@pytest.mark.parametrize(("worse_rate", "better_rate"), [(0.05, 0), (0.2, 0.15)])
def test_continuous_testing_at_the_tolerance_keeps_the_level(worse_rate, better_rate):
    random, pass_count = Random(0), 0
    for _ in range(300):
        worse = better = 0
        for total in range(1, 400):
            draw = random.random()
            worse, better = worse + (draw < worse_rate), better + (draw > 1 - better_rate)
            if compute_p_value(Losses(total, worse, better), 0.05) <= 0.1:
                pass_count += 1
                break
    assert 0 < pass_count <= 30


def test_large_counts_do_not_overflow():
    assert compute_p_value(Losses(10**7, 0, 10**6), 0.05) < 1e-100
    assert compute_excess_evidence(Losses(10**7, 10**6), 0.05) > 1e100


def test_opposite_bet_grows_only_above_the_tolerance():
    assert compute_excess_evidence(Losses(100, 20), 0.05) > 5
    assert compute_excess_evidence(Losses(100, 20, 18), 0.05) < 1


def test_upper_bound_is_the_lowest_passing_tolerance():
    losses = Losses(400, 40, 8)
    bound = compute_upper_bound(losses, 0.03)
    assert compute_p_value(losses, bound) <= 0.03 < compute_p_value(losses, bound - 0.001)
    assert compute_upper_bound(Losses(0), 0.03) is None


def test_forecast_count_suffices_at_the_assumed_rates():
    count = forecast_example_count(Losses(0), Losses(100, 2), 0.05, 0.03)
    assert compute_p_value(Losses(count, count * 0.02), 0.05) <= 0.03
    assert compute_p_value(Losses(count / 2, count * 0.01), 0.05) > 0.03
    assert forecast_example_count(Losses(0), Losses(100, 6), 0.05, 0.03) == math.inf


@pytest.mark.parametrize(
    ("lost_count", "count", "is_lost"), [(20, 60, True), (12, 60, False), (5, 5, False)]
)
def test_class_is_lost_above_four_times_the_tolerance(lost_count, count, is_lost):
    assert rare_classes.is_class_lost(lost_count, count, 600, 0.05) == is_lost


def test_class_stays_protected_until_it_is_shown_to_be_rare():
    assert rare_classes.is_class_protected(1, 350)
    assert not rare_classes.is_class_protected(1, 600)
