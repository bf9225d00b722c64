"""Detects a policy that meets the tolerance overall by losing most of a rare class."""

from tierwise.stats.beta import compute_binomial_cdf
from tierwise.stats.intervals import compute_wilson_limits

# A class that is 2% of the responses is absent from this many with a probability under 0.1%.
MIN_CLASS_EXAMPLES = 350
MAX_CLASS_COUNT = 200

_MIN_CLASS_SHARE, _PROTECTED_CLASS_SHARE, _PROTECTED_LEVEL = 0.01, 0.02, 0.001
_LOSS_MULTIPLE = 4  # of the tolerance, the share of one class that a policy may lose
_CONFIDENCE = 0.8  # two-sided, which gives a one-sided 90% bound
_AUDIT_LEVEL = 1e-5  # audits repeat the test indefinitely, and a failure pages


def is_classification(example_count: int, classified_count: int, class_count: int) -> bool:
    """Return whether most responses come from a small set."""
    return (
        classified_count >= example_count / 2
        and class_count < MAX_CLASS_COUNT
        and class_count <= classified_count / 2
    )


def is_class_protected(count: int, example_count: int) -> bool:
    """Return whether a class is at least 1% of the examples, or may still prove to be 2%."""
    return (
        count >= _MIN_CLASS_SHARE * example_count
        or compute_binomial_cdf(count, example_count, _PROTECTED_CLASS_SHARE) > _PROTECTED_LEVEL
    )


def is_class_lost(lost_count: int, count: int, example_count: int, tolerance: float) -> bool:
    """Test one class before certification. `count` includes its escalated requests."""
    return (
        count >= _MIN_CLASS_SHARE * example_count
        and compute_wilson_limits(lost_count / count, count, _CONFIDENCE)[0]
        > _LOSS_MULTIPLE * tolerance
    )


def is_class_in_breach(lost_count: int, count: int, example_count: int, tolerance: float) -> bool:
    """As `is_class_lost`, at the level that an incident requires."""
    limit = _LOSS_MULTIPLE * tolerance
    return (
        limit < 1
        and count >= _MIN_CLASS_SHARE * example_count
        and compute_binomial_cdf(count - lost_count, count, 1 - limit) <= _AUDIT_LEVEL
    )
