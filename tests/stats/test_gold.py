import math
from collections import Counter
from random import Random

import pytest

from tierwise.stats.gold import HumanLabel, LabelCandidate, draw_label_sample, estimate_true_error
from tierwise.stats.intervals import compute_wilson_interval


def build_audits(count, disagreed, probability=0.05):
    return [
        LabelCandidate(f"{disagreed} {probability} {n}", disagreed, probability)
        for n in range(count)
    ]


def build_labels(disagreed, wrong, count):
    return [HumanLabel(disagreed, n < wrong) for n in range(count)]


@pytest.mark.parametrize(
    ("available", "sample_counts"),
    [
        ((100, 1900), (30, 170)),
        ((10, 1900), (10, 190)),
        ((500, 50), (150, 50)),
        ((500, 0), (200, 0)),
        ((3, 20), (3, 20)),
        ((0, 0), (0, 0)),
    ],
)
def test_sheet_is_split_between_groups_without_repeats(available, sample_counts):
    rows = draw_label_sample(
        build_audits(available[0], True) + build_audits(available[1], False), Random(4)
    )
    counts = Counter(row.disagreed for row in rows)
    assert (counts[True], counts[False]) == sample_counts
    assert len({row.id for row in rows}) == len(rows)
    assert sum(row.weight for row in rows) == pytest.approx(20 * sum(available))


def test_order_of_sheet_hides_verdicts():
    rows = draw_label_sample(build_audits(100, True) + build_audits(1900, False), Random(4))
    assert 8 <= sum(row.disagreed for row in rows[:100]) <= 22


def test_row_weights_represent_traffic_at_any_audit_rate():
    # The two rarest audits are too heavy for any proportional share of ten places.
    pool = (
        build_audits(2, False, 0.001)
        + build_audits(20, False, 0.05)
        + build_audits(160, False, 0.4)
    )
    probabilities, random, total_weight = {a.id: a.probability for a in pool}, Random(5), Counter()
    for _ in range(500):
        rows = draw_label_sample(pool, random, size=10)
        assert len({row.id for row in rows}) == 10
        for row in rows:
            total_weight[probabilities[row.id]] += row.weight / 500
    assert total_weight == pytest.approx({0.001: 2000, 0.05: 400, 0.4: 400}, rel=0.05)


@pytest.mark.parametrize(("a_wrong", "b_wrong"), [(24, 7), (1, 60)])
def test_estimate_combines_three_intervals(a_wrong, b_wrong):
    d, a, b = (
        compute_wilson_interval(120, 2000),
        compute_wilson_interval(a_wrong, 30),
        compute_wilson_interval(b_wrong, 170),
    )
    estimate = estimate_true_error(
        d, build_labels(True, a_wrong, 30) + build_labels(False, b_wrong, 170)
    )
    value = 0.06 * a.value + 0.94 * b.value
    moves = [(a.value - b.value) * (limit - 0.06) for limit in (d.low, d.high)]
    down = math.hypot(0.06 * (a.value - a.low), 0.94 * (b.value - b.low), min(moves))
    up = math.hypot(0.06 * (a.high - a.value), 0.94 * (b.high - b.value), max(moves))
    assert (estimate.value, estimate.low, estimate.high) == pytest.approx(
        (value, value - down, value + up)
    )
    assert estimate.n == 200


def test_labels_count_by_their_weight():
    estimate = estimate_true_error(
        compute_wilson_interval(0, 500), [HumanLabel(False, True, 30), HumanLabel(False, False, 10)]
    )
    assert estimate.value == 0.75
    assert (
        estimate.high - estimate.low
        > compute_wilson_interval(1, 2).high - compute_wilson_interval(1, 2).low - 0.01
    )


def test_unlabelled_group_leaves_error_unknown():
    assert estimate_true_error(compute_wilson_interval(5, 100), build_labels(False, 3, 50)) is None
    assert estimate_true_error(compute_wilson_interval(5, 100), build_labels(True, 3, 5)) is None
    assert estimate_true_error(compute_wilson_interval(0, 100), []) is None


def test_unobserved_disagreements_widen_error_interval():
    estimate = estimate_true_error(compute_wilson_interval(0, 100), build_labels(False, 0, 100))
    assert (estimate.value, estimate.low) == (0, 0)
    assert estimate.high == pytest.approx(math.sqrt(2) * compute_wilson_interval(0, 100).high)
