"""Estimates true error from a small sheet of audits that people label blind.

Disagreement misses the errors that both models share. Double sampling (Tenenbein, 1970) finds
them by labelling some agreements and some disagreements, and weighting each by its share.

A `better` verdict is a disagreement here: the strata must match the rate that weights them,
which is worse plus better.
"""

import math
from collections.abc import Sequence
from itertools import accumulate
from random import Random

from msgspec import Struct

from tierwise.stats.intervals import Estimate, compute_wilson_limits

LABEL_SAMPLE_SIZE = 200
DISAGREEMENT_SHARE = 0.15


class LabelCandidate(Struct, frozen=True):
    id: str
    disagreed: bool
    probability: float  # its audit inclusion probability


class LabelSampleRow(Struct, frozen=True):
    id: str
    disagreed: bool
    weight: float  # the number of served responses that it represents


class HumanLabel(Struct, frozen=True):
    disagreed: bool
    wrong: bool  # whether the served response was incorrect
    weight: float = 1.0  # its row's


def draw_label_sample(
    audits: Sequence[LabelCandidate], random: Random, size: int = LABEL_SAMPLE_SIZE
) -> list[LabelSampleRow]:
    """Return distinct audits to label, shuffled so that their order reveals no verdict."""
    disagreed = [audit for audit in audits if audit.disagreed]
    agreed = [audit for audit in audits if not audit.disagreed]
    # If one stratum is too small, the other fills the sample.
    sample_size = min(
        len(disagreed), size, max(1, round(size * DISAGREEMENT_SHARE), size - len(agreed))
    )
    rows = _draw_rows(disagreed, sample_size, random) + _draw_rows(
        agreed, size - sample_size, random
    )
    random.shuffle(rows)
    return rows


def estimate_true_error(disagreement: Estimate, labels: Sequence[HumanLabel]) -> Estimate | None:
    """Return the error rate of served responses, or None while a stratum has no labels.

    The three intervals are combined by MOVER (Zou & Donner, 2008).
    """
    d = disagreement
    a = _estimate_error_rate([label for label in labels if label.disagreed])
    b = _estimate_error_rate([label for label in labels if not label.disagreed])
    # An empty stratum cannot be labelled, so its error interval is [0, 1].
    if a is None and d.value == 0:
        a = Estimate(1.0, 0.0, 1.0, 0)
    if b is None and d.value == 1:
        b = Estimate(0.0, 0.0, 1.0, 0)
    if a is None or b is None:
        return None
    value = d.value * a.value + (1 - d.value) * b.value

    def compute_margin(a_limit: float, b_limit: float, d_limit: float) -> float:
        return math.hypot(
            d.value * (a.value - a_limit),
            (1 - d.value) * (b.value - b_limit),
            (a.value - b.value) * (d.value - d_limit),
        )

    lowering, raising = (d.low, d.high) if a.value >= b.value else (d.high, d.low)
    low, high = (
        value - compute_margin(a.low, b.low, lowering),
        value + compute_margin(a.high, b.high, raising),
    )
    return Estimate(value, max(0.0, low), min(1.0, high), len(labels))


def _draw_rows(
    group: Sequence[LabelCandidate], sample_size: int, random: Random
) -> list[LabelSampleRow]:
    """Systematic sampling in proportion to 1/π, which gives exact inclusion probabilities."""
    pool = sorted(group, key=lambda audit: -audit.probability)
    totals = list(accumulate(1 / audit.probability for audit in pool))
    rows = []
    # An audit whose inclusion probability would exceed 1 is included with its own weight.
    while pool and (
        sample_size >= len(pool) or sample_size / pool[-1].probability >= totals[len(pool) - 1]
    ):
        audit = pool.pop()
        rows.append(LabelSampleRow(audit.id, audit.disagreed, 1 / audit.probability))
        sample_size -= 1
    if not (pool and sample_size):
        return rows
    stride = totals[len(pool) - 1] / sample_size
    random.shuffle(pool)
    offset = random.random() * stride
    for audit in pool:
        offset -= 1 / audit.probability
        if offset < 0:
            rows.append(LabelSampleRow(audit.id, audit.disagreed, stride))
            offset += stride
    return rows


def _estimate_error_rate(labels: Sequence[HumanLabel]) -> Estimate | None:
    if not labels:
        return None
    total = sum(label.weight for label in labels)
    rate = sum(label.weight for label in labels if label.wrong) / total
    size = total**2 / sum(label.weight**2 for label in labels)
    return Estimate(rate, *compute_wilson_limits(rate, size), len(labels))
