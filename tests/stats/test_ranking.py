import numpy as np
import pytest
from scipy import stats

from tierwise.stats.ranking import compute_auroc


@pytest.mark.parametrize("digits", [0, 1, 9])
def test_value_matches_mann_and_whitney_with_ties(digits):
    generator = np.random.default_rng(6)
    labels = generator.random(5000) < 0.8
    scores = (generator.normal(size=5000) + labels).round(digits)
    wins = stats.mannwhitneyu(scores[labels], scores[~labels]).statistic
    estimate = compute_auroc(scores.tolist(), labels.tolist())
    assert (estimate.value, estimate.n) == (
        pytest.approx(wins / labels.sum() / (~labels).sum()),
        5000,
    )


@pytest.mark.parametrize("labels", [[], [True, True], [False]])
def test_auroc_is_none_for_single_class(labels):
    assert compute_auroc([0.5] * len(labels), labels) is None


def test_unequal_lengths_are_rejected():
    with pytest.raises(ValueError, match="shorter"):
        compute_auroc([0.1, 0.2], [True])


def test_small_separated_sample_has_wide_interval():
    estimate = compute_auroc([0.9, 0.8, 0.1], [True, True, False])
    assert estimate.value == estimate.high == 1
    assert estimate.low < 0.5


def test_constant_score_has_auroc_of_one_half():
    estimate = compute_auroc([1.0] * 100, [True, False] * 50)
    assert estimate.low < estimate.value == 0.5 < estimate.high


@pytest.mark.parametrize(
    ("true_auroc", "positives", "negatives"), [(0.6, 60, 60), (0.85, 150, 15), (0.97, 50, 8)]
)
def test_interval_covers_true_auroc(true_auroc, positives, negatives):
    generator, labels = np.random.default_rng(7), [True] * positives + [False] * negatives
    scores = generator.normal(size=(500, len(labels))) + 2**0.5 * stats.norm.ppf(
        true_auroc
    ) * np.array(labels)
    estimate = [compute_auroc(row, labels) for row in scores.tolist()]
    assert np.mean([f.low <= true_auroc <= f.high for f in estimate]) >= 0.92
    assert np.mean([f.high - f.low for f in estimate]) < 0.3
