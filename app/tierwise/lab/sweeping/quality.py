"""Ranking and calibration metrics of a gate's scores."""

import numpy as np
from msgspec import Struct

from tierwise.stats.intervals import Estimate, compute_wilson_interval
from tierwise.stats.ranking import compute_auroc
from tierwise.training.arrays import BoolArray, FloatArray

BIN_COUNT = 10
_CURVE_POINTS = 100


class ReliabilityBin(Struct, frozen=True):
    score: float  # the mean in the bin
    good: Estimate


class RiskCoveragePoint(Struct, frozen=True):
    coverage: float
    risk: float  # the share that is not good, among those served


class GateQuality(Struct, frozen=True):
    """A draft with no score ranks lowest, and is left out of `ece`, `brier` and `reliability`."""

    auroc: Estimate | None
    ece: float | None
    brier: float | None
    aurc: float
    apgr: float | None  # None unless the last tier is the better
    unscored: int
    reliability: list[ReliabilityBin]
    risks: list[RiskCoveragePoint]


def measure_gate_quality(score: FloatArray, good: BoolArray, last_good: BoolArray) -> GateQuality:
    has_score = np.isfinite(score)
    bins = _compute_reliability_bins(score[has_score], good[has_score])
    gaps = [abs(score_bin.score - score_bin.good.value) * score_bin.good.n for score_bin in bins]
    served = np.arange(1, len(score) + 1)
    risk = _sort_by_score(score, (~good).astype(float)).cumsum() / served
    # A threshold can only cut at the end of a run of ties.
    cut_counts = np.unique(-score[has_score], return_counts=True)[1].cumsum()
    plotted_counts = (
        cut_counts[np.unique(np.linspace(0, len(cut_counts) - 1, _CURVE_POINTS).astype(int))]
        if bins
        else cut_counts
    )
    return GateQuality(
        compute_auroc(score.tolist(), good.tolist()),
        sum(gaps) / int(has_score.sum()) if bins else None,
        float(np.mean((score[has_score] - good[has_score]) ** 2)) if bins else None,
        float(risk.mean()),
        compute_apgr(score, good, last_good),
        int((~has_score).sum()),
        bins,
        [
            RiskCoveragePoint(int(count) / len(score), float(risk[int(count) - 1]))
            for count in plotted_counts
        ],
    )


def compute_apgr(score: FloatArray, good: BoolArray, last_good: BoolArray) -> float | None:
    """The share of the gap between the tiers that is recovered, averaged over every share of
    requests sent to the last (Ong et al., 2024). Random routing gets 0.5."""
    gains = _sort_by_score(score, last_good.astype(float) - good)[::-1]
    gap = int(last_good.sum()) - int(good.sum())
    return float((gains.cumsum() - gains / 2).mean() / gap) if gap > 0 else None


def _sort_by_score(score: FloatArray, values: FloatArray) -> FloatArray:
    """Sort `values` by descending score. Ties share their mean, so row order has no effect."""
    _, tie, sizes = np.unique(-score, return_inverse=True, return_counts=True)
    return np.repeat(np.bincount(tie, values) / sizes, sizes).astype(float)


def _compute_reliability_bins(score: FloatArray, good: BoolArray) -> list[ReliabilityBin]:
    bin_indexes = np.minimum(score * BIN_COUNT, BIN_COUNT - 1).astype(int)
    return [
        ReliabilityBin(
            float(score[rows].mean()),
            compute_wilson_interval(int(good[rows].sum()), int(rows.sum())),
        )
        for rows in (bin_indexes == index for index in range(BIN_COUNT))
        if rows.any()
    ]
