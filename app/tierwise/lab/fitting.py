"""Fits a tier's gate on traces: the free gate, a logistic router, a tree, or a calibration."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from sklearn.isotonic import IsotonicRegression
from sklearn.tree import DecisionTreeClassifier
from threadpoolctl import threadpool_limits

from tierwise.core.commands import Call, Flow
from tierwise.core.errors import UsageError
from tierwise.core.request import Request
from tierwise.features.extraction import extract_prompt_features
from tierwise.features.tree import DecisionTree
from tierwise.features.validity import get_invalid_reason
from tierwise.lab.grading import Grader
from tierwise.lab.replay import TraceReplayer
from tierwise.lab.traces import Trace
from tierwise.signals.base import Signal
from tierwise.signals.calibrated import Calibrated
from tierwise.signals.router import DraftFeatures, Router, RouterFit
from tierwise.stats.logistic import compute_logit
from tierwise.training.gates import (
    TUNING_FEATURE_COVERAGE,
    WORD_FEATURE_SCALE,
    GateExample,
    GateTrainingSet,
    fit_free_gate,
    fit_router,
    tune_router_config,
)
from tierwise.training.logistic import RegressionConfig

_MIN_EXAMPLES = 10
_MAX_TREE_DEPTH = 3


class GradedExample(NamedTuple):
    example: GateExample  # `good` is the grader's verdict
    sufficient: bool  # good, or the last tier is not good either
    group: str


def build_graded_example(
    trace: Trace, model: str, feature_extractor: Router, grader: Grader
) -> GradedExample | None:
    """Return None for a draft that is invalid or vetoed."""
    request = trace.to_request()
    draft_features = TraceReplayer(trace).replay_flow(
        _extract_draft_features(model, feature_extractor, request)
    )
    if draft_features is None or draft_features.veto:
        return None
    good = bool(
        grader.grade_response(
            trace, trace.answers[model].find_served_sample(draft_features.response)
        )
    )
    sufficient = good or not grader.grade_response(trace, trace.answers[grader.route.last_model])
    example = GateExample(extract_prompt_features(request), draft_features.features, good)
    return GradedExample(example, sufficient, trace.group or "")


def _extract_draft_features(
    model: str, feature_extractor: Router, request: Request
) -> Flow[DraftFeatures | None]:
    call = feature_extractor.prepare_call(Call(model, request), None)
    response = (yield from feature_extractor.generate_draft(call)).response
    if response is None or get_invalid_reason(response, call):
        return None
    return (yield from feature_extractor.extract_features(call, request, response))


def fit_gate(
    kind: str,
    optional_examples: Sequence[GradedExample | None],
    feature_extractor: Router,
    search: bool = False,
) -> Signal:
    """`kind` is `free_gate`, `tree` or `router`.

    `search` tunes a router's hyperparameters, and requires examples shuffled by document.
    """
    graded_examples = [graded_example for graded_example in optional_examples if graded_example]
    if len(graded_examples) < _MIN_EXAMPLES:
        raise UsageError(
            f"a gate needs {_MIN_EXAMPLES} valid drafts to train on, not {len(graded_examples)}"
        )
    if kind == "free_gate":
        return fit_free_gate(
            GateTrainingSet(
                [graded_example.example for graded_example in graded_examples], feature_extractor
            )
        )
    examples = [
        graded_example.example._replace(good=graded_example.sufficient, group=graded_example.group)
        for graded_example in graded_examples
    ]
    training_set = GateTrainingSet(examples, feature_extractor)
    if kind == "tree":
        return Router(signals=feature_extractor.signals, fit=_fit_tree(training_set))
    # On fits this small, thread overhead is ten times the gain.
    with threadpool_limits(1):
        if search:
            return fit_router(training_set, tune_router_config(examples, feature_extractor))
        features = training_set.get_available_features(TUNING_FEATURE_COVERAGE)
        return fit_router(training_set, RegressionConfig(features, WORD_FEATURE_SCALE, c=0.1))


def _fit_tree(examples: GateTrainingSet) -> RouterFit:
    all_names = [*examples.prompt.names, *examples.response.names]
    names = examples.get_available_features(TUNING_FEATURE_COVERAGE)
    values = np.hstack([examples.prompt.values, examples.response.values])
    values = values[:, [all_names.index(name) for name in names]]
    rows = np.isfinite(values).all(axis=1)
    values, good = values[rows], np.array(examples.good)[rows]
    min_leaf_size = max(5, len(good) // 50)
    model = DecisionTreeClassifier(
        max_depth=_MAX_TREE_DEPTH, min_samples_leaf=min_leaf_size, random_state=0
    )
    nodes: Any = model.fit(values, good).tree_
    leaves = model.apply(values)

    def build_node(node: int) -> DecisionTree | float:
        if nodes.children_left[node] < 0:
            leaf_targets = good[leaves == node]
            return compute_logit((int(leaf_targets.sum()) + 0.5) / (len(leaf_targets) + 1))
        return DecisionTree(
            feature=names[nodes.feature[node]],
            up_to=float(nodes.threshold[node]),
            then=build_node(nodes.children_left[node]),
            otherwise=build_node(nodes.children_right[node]),
        )

    root = build_node(0)
    return RouterFit(bias=0, tree=root) if isinstance(root, DecisionTree) else RouterFit(bias=root)


def fit_calibration(signal: Signal, scored: Sequence[tuple[float, bool]]) -> Calibrated:
    if len(scored) < _MIN_EXAMPLES:
        raise UsageError(f"`{signal.type}` scored only {len(scored)} drafts; name another --signal")
    scores, good = np.array(scored, dtype=float).T
    model = IsotonicRegression(y_min=0, y_max=1).fit(scores, good)
    # Rounding can lower a probability by one bit, and `Calibrated` requires monotonic knots.
    probabilities = np.maximum.accumulate(model.y_thresholds_)
    knots = zip(model.X_thresholds_.tolist(), probabilities.tolist(), strict=True)
    return Calibrated(signal=signal, knots=tuple(knots))
