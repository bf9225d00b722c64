"""The area under the ROC curve, with its confidence interval."""

from collections import Counter
from collections.abc import Iterable

from tierwise.stats.intervals import Estimate, compute_wilson_limits


def compute_auroc(scores: Iterable[float], labels: Iterable[bool]) -> Estimate | None:
    """Return the probability that a positive outscores a negative, with ties counting half.

    None unless both kinds are present. The 95% interval is Wilson's, at the sample size that
    matches the variance of DeLong, DeLong & Clarke-Pearson (1988).
    """
    positives: Counter[float] = Counter()
    negatives: Counter[float] = Counter()
    for score, is_positive in zip(scores, labels, strict=True):
        (positives if is_positive else negatives)[score] += 1
    if not (positives and negatives):
        return None
    value, positive_variance = _compute_placements(positives, negatives)
    variance = positive_variance + _compute_placements(negatives, positives)[1]
    # DeLong's variance is 0 when a small sample is perfectly separated, so the effective size
    # is capped at that of an uninformative score.
    size = 3 / (1 / positives.total() + 1 / negatives.total())
    if variance:
        size = min(size, value * (1 - value) / variance)
    return Estimate(
        value, *compute_wilson_limits(value, size), positives.total() + negatives.total()
    )


def _compute_placements(scores: Counter[float], others: Counter[float]) -> tuple[float, float]:
    """Return the mean share of `others` that one of `scores` exceeds, and its variance."""
    below = total = squares = 0  # in whole half-wins, so that nothing is rounded
    for score in sorted(scores.keys() | others.keys()):
        tied, count = others.get(score, 0), scores.get(score, 0)
        half_wins = 2 * below + tied
        total += count * half_wins
        squares += count * half_wins**2
        below += tied
    n, scale = scores.total(), 2 * others.total()
    return total / (n * scale), (n * squares - total**2) / (n * n * max(1, n - 1) * scale**2)
