"""Fits the `classifier` signal of a cheap model tier on a closed-set workload."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
lazy from sklearn.linear_model import LogisticRegression

from tierwise.core.request import Request
from tierwise.core.response import ModelResponse
from tierwise.features.classification import ClassScores, TextClassifier, read_input
from tierwise.features.ngrams import hash_text
from tierwise.signals.classifier import Classifier, ClassifierFit, has_same_class
from tierwise.stats.ranking import compute_auroc
from tierwise.training.arrays import BoolArray, FloatArray
from tierwise.training.classifier import MIN_EXAMPLES, fit_classifier

_FOLD_COUNT = 4
_MAX_CALIBRATION_EXAMPLES = 3000  # the newest
_MIN_DRAFT_COUNT = 50
_REGULARIZATION = 1.0  # scikit-learn's alpha
_MARGIN_SCALE = 3.0  # larger than the indicators, so that it is regularized less
_MIN_PEER_GAIN = 0.01  # of the baseline cost


class StoredExample(NamedTuple):
    """A stored request with the reference's response."""

    request: Request
    reference: ModelResponse
    drafts: Mapping[str, ModelResponse] = {}  # by tier


class _Prediction(NamedTuple):
    example: StoredExample
    classifier: TextClassifier  # which was not trained on `example`
    scores: ClassScores


def fit_classifier_gate(
    classifier: TextClassifier,
    examples: Sequence[StoredExample],
    tier: str,
    peer_costs: Mapping[str, float],
    tolerance: float,
    min_auroc: float = 0.0,
) -> Classifier | None:
    """Return None if `examples`, which are oldest first, have too few drafts of `tier`.

    `peer_costs` holds the cost of each other cheap model, as a multiple of the baseline cost.
    A gate with no peer needs the classifier's margin alone to reach `min_auroc`.
    """
    examples = examples[-_MAX_CALIBRATION_EXAMPLES:]
    if sum(tier in example.drafts for example in examples) < _MIN_DRAFT_COUNT:
        return None
    predictions = _predict_out_of_fold(examples)
    best_fit, best_saving = None, -np.inf
    is_informative = _compute_margin_auroc(predictions, tier) >= min_auroc
    for peer in (None, *peer_costs) if is_informative else peer_costs:
        if result := _fit_gate(classifier, predictions, tier, peer, tolerance):
            fit, coverage = result
            saving = coverage - (peer_costs[peer] + _MIN_PEER_GAIN if peer else 0.0)
            if saving > best_saving:
                best_fit, best_saving = fit, saving
    return Classifier(fit=best_fit) if best_fit else None


def _predict_out_of_fold(examples: Sequence[StoredExample]) -> list[_Prediction]:
    """Margins on a classifier's own training set would overstate its weight."""
    folds = [hash_text(read_input(e.request, False)) % _FOLD_COUNT for e in examples]
    if len(set(folds)) < _FOLD_COUNT:  # the input is in the system prompt
        folds = [hash_text(read_input(e.request, True)) % _FOLD_COUNT for e in examples]
    rows, predictions = list(zip(examples, folds, strict=True)), []
    for test_fold in range(_FOLD_COUNT):
        pairs = [(e.request, e.reference) for e, fold in rows if fold != test_fold]
        if classifier := fit_classifier(pairs, MIN_EXAMPLES // 2):
            predictions += [
                _Prediction(example, classifier, scores)
                for example, fold in rows
                if fold == test_fold
                and example.drafts
                and isinstance(scores := classifier.score_classes(example.request), ClassScores)
            ]
    return predictions


def _compute_margin_auroc(predictions: Sequence[_Prediction], tier: str) -> float:
    margins, agrees = [], []
    for example, classifier, scores in predictions:
        if draft := example.drafts.get(tier):
            margins.append(scores.compute_margin(classifier.find_class(draft)))
            agrees.append(has_same_class(draft, example.reference))
    auroc = compute_auroc(margins, agrees)
    return auroc.value if auroc else 0.0


def _fit_gate(
    classifier: TextClassifier,
    predictions: Sequence[_Prediction],
    tier: str,
    peer: str | None,
    tolerance: float,
) -> tuple[ClassifierFit, float] | None:
    """Return the fit, and the share of `predictions` that it could serve within `tolerance`."""
    rows = [row for row in predictions if {tier, peer or tier} <= row.example.drafts.keys()]
    if len(rows) < _MIN_DRAFT_COUNT:
        return None
    features = np.zeros((len(rows), 2 + len(classifier.model.bias)))
    agrees = np.zeros(len(rows), bool)
    for index, (example, fold_classifier, scores) in enumerate(rows):
        draft = example.drafts[tier]
        margin = scores.compute_margin(fold_classifier.find_class(draft))
        peer_agrees = peer is not None and has_same_class(draft, example.drafts[peer])
        features[index, :2] = _MARGIN_SCALE * margin, peer_agrees
        features[index, 2 + classifier.find_class(draft)] = 1
        agrees[index] = has_same_class(draft, example.reference)
    if agrees.all() or not agrees.any():
        return None
    model = LogisticRegression(alpha=_REGULARIZATION, max_iter=1000).fit(features, agrees)
    margin_weight, peer_weight, *offsets = model.coef_[0].round(4).tolist()
    fit = ClassifierFit(
        classifier=classifier,
        margin_weight=_MARGIN_SCALE * margin_weight,
        class_offsets=tuple(round(offset + float(model.intercept_[0]), 4) for offset in offsets),
        peer=peer,
        peer_weight=peer_weight,
    )
    return fit, compute_coverage(model.decision_function(features), agrees, tolerance)


def compute_coverage(scores: FloatArray, agrees: BoolArray, tolerance: float) -> float:
    """Return the largest share of top-scoring rows whose disagreement is within `tolerance`."""
    counts = np.arange(1, len(scores) + 1)
    errors = np.cumsum(~agrees[np.argsort(-scores, kind="stable")])
    return float(counts[errors <= tolerance * counts].max(initial=0) / len(scores))
