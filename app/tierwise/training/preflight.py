"""Fits a preflight, which predicts from the prompt that a draft will be rejected."""

from collections.abc import Sequence

import numpy as np

from tierwise.core.audit_records import FeatureVector
from tierwise.features.extraction import PROMPT_FEATURE_NAMES
from tierwise.routing.preflight import Preflight
from tierwise.stats.logistic import compute_logit
from tierwise.training.logistic import FeatureBlock, RegressionConfig, RegressionTrainer

# A share of the baseline cost. A smaller gain is likely noise, and not worth the extra CPU.
_MIN_GAIN = 0.005


def fit_preflight(
    prompts: Sequence[FeatureVector], passed: Sequence[bool], draft_cost: float
) -> Preflight | None:
    """Return a preflight, or None unless skipping drafts saves money out of fold.

    `draft_cost` is a share of an accepted draft's saving, and so the break-even probability.
    """
    if not _MIN_GAIN < draft_cost < 1 or all(passed) or not any(passed):
        return None
    block = FeatureBlock(PROMPT_FEATURE_NAMES, prompts)
    best, best_gain = None, _MIN_GAIN
    for words in (0.0, 0.5):
        regression = RegressionTrainer(
            [block], passed, RegressionConfig(block.get_available_features(), words)
        )
        skipped = regression.predict_out_of_fold() < compute_logit(draft_cost)
        gains = skipped * (draft_cost - np.array(passed))
        gain = float(gains.mean() - gains.std() / np.sqrt(len(gains)))
        if gain > best_gain:
            best, best_gain = regression, gain + _MIN_GAIN
    if best is None:
        return None
    (weights,), bias = best.fit_model()
    return Preflight(prompt=weights, bias=bias, floor=draft_cost)
