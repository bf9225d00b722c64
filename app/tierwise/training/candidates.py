"""Builds the threshold candidates for a certificate, strictest first."""

from typing import NamedTuple

import numpy as np

from tierwise.core.audit_records import FeatureVector
from tierwise.stats.certificates import ThresholdHypothesis, build_threshold_grid
from tierwise.training.arrays import FloatArray
from tierwise.training.dataset import ScoredExamples, TierColumn
from tierwise.training.logistic import FeatureBlock, RegressionConfig, RegressionTrainer

# In percent of traffic. Fixed-sequence testing has no penalty for a finer grid.
_GRID_STEP_PERCENT = 2


class ThresholdCandidate(NamedTuple):
    thresholds: dict[str, float]  # by autopilot tier
    hypothesis: ThresholdHypothesis


def build_candidates(training: ScoredExamples) -> list[ThresholdCandidate]:
    """Return candidates in which all tiers accept drafts above the same calibrated log-odds.

    `training` determines the candidates, so it must not be used to test them.
    """
    columns = [
        column
        for column in training.columns
        if column.fixed_threshold is None and np.isfinite(column.score).any()
    ]
    if not columns:
        return []
    log_odds = [
        _calibrate_log_odds(column) if len(columns) > 1 else column.score for column in columns
    ]
    max_log_odds = np.max(
        [
            np.where(column.drafted, values, -np.inf)
            for column, values in zip(columns, log_odds, strict=True)
        ],
        axis=0,
    )
    candidates = []
    for hypothesis in build_threshold_grid(
        max_log_odds[np.isfinite(max_log_odds)].tolist(), _GRID_STEP_PERCENT
    ):
        thresholds = {
            column.model: float(column.score[passing].min())
            for column, tier_log_odds in zip(columns, log_odds, strict=True)
            if (passing := tier_log_odds >= hypothesis.threshold).any()
        }
        candidates.append(
            ThresholdCandidate(_drop_unprofitable_tiers(training, thresholds), hypothesis)
        )
    return candidates


def _calibrate_log_odds(column: TierColumn) -> FloatArray:
    """Map scores monotonically to log-odds of agreement, which are comparable across tiers."""
    has_score = np.isfinite(column.score)
    scores = column.score[has_score]
    ranks = np.searchsorted(np.sort(scores), scores) / len(scores)
    block = FeatureBlock(["rank"], [FeatureVector((rank,)) for rank in ranks.tolist()])
    (weights,), bias = RegressionTrainer(
        [block], (~column.bad[has_score]).tolist(), RegressionConfig(("rank",))
    ).fit_model()
    slope = weights.values.get("rank", 0.0)
    # An uninformative score keeps its order, centered on the tier's overall rate.
    mean_log_odds = bias + slope * ranks.mean()
    log_odds = np.full(len(has_score), -np.inf)
    log_odds[has_score] = mean_log_odds + max(slope, 1e-3) * (ranks - ranks.mean())
    return log_odds


def _drop_unprofitable_tiers(
    training: ScoredExamples, thresholds: dict[str, float]
) -> dict[str, float]:
    """Return `thresholds` without the tiers that lower the net saving."""
    for model in list(thresholds):
        remaining = {tier: threshold for tier, threshold in thresholds.items() if tier != model}
        if (
            remaining
            and training.apply_thresholds(remaining).saving
            > training.apply_thresholds(thresholds).saving
        ):
            thresholds = remaining
    return thresholds
