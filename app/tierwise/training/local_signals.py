"""Fits all that a workload learns from stored text: its decider, and a tier's classifier gate."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from tierwise.autopilot.learning.examples import get_drafts
from tierwise.autopilot.learning.local_training import LocalFitJob
from tierwise.core.audit_records import AuditResult, DraftExample
from tierwise.core.decision import Decision
from tierwise.core.request import Request
from tierwise.core.response import ModelResponse
from tierwise.features.classification import OTHER_CLASS, TextClassifier
from tierwise.features.extraction import RESPONSE_FEATURE_NAMES
from tierwise.routing.route import Route
from tierwise.signals.base import DECIDER, GateOptions
from tierwise.signals.router import Router
from tierwise.tiers.base import find_classifier
from tierwise.training.classifier import fit_classifier
from tierwise.training.classifier_gate import StoredExample, fit_classifier_gate
lazy from tierwise.training.decider import fit_improved_decider

_HOLDOUT_SHARE, _MIN_HOLDOUT_SIZE = 0.2, 30
# A new classifier needs a new certificate, which costs reference calls. It must gain this much
# accuracy, unless it has more examples and the current one has errors that they should reduce.
_MIN_ACCURACY_GAIN = 0.02
_MIN_GROWTH, _MIN_ERROR_RATE = 1.1, 0.05
_RECENT_SHARE = 0.25  # of the examples, used alone if the reference may have changed
# A new signal ends the trial of a tier's logprobs, so it must add to them. Exam answers, for
# example, form a closed set that the question's words do not predict.
_MIN_AUROC_WITH_LOGPROBS = 0.7
_MAX_TOOL_CALL_EXAMPLES = 5000
_LOGPROB_INDEX = RESPONSE_FEATURE_NAMES.index("mean_logprob")


type _Pairs = Sequence[tuple[Request, ModelResponse]]


class AuditedRequest(NamedTuple):
    """A stored request, with the responses that its audit obtained, by model."""

    at: float
    request: Request
    decision: Decision
    result: AuditResult
    drafts: Mapping[str, ModelResponse]
    references: Mapping[str, ModelResponse]


def fit_local_signals(
    job: LocalFitJob, audited: Sequence[AuditedRequest]
) -> dict[str, dict[str, Any]]:
    """Return, by tier, the signals that should replace `job.taught`. `audited` is oldest first."""
    route = Route.model_validate(job.route).replace_signals(job.taught)
    rows = [(row.at, example) for row in audited if (example := _build_example(route, row))]
    examples = [example for _, example in rows]
    pairs = [(example.request, example.reference) for example in examples]
    previous = next(filter(None, (find_classifier(tier.signal) for tier in route.tiers)), None)
    start_index = _select_start(previous, pairs, sum(at < job.changed_at for at, _ in rows))
    classifier = None if start_index is None else fit_classifier(pairs[start_index:])
    valid_index = sum(at < job.incident_at for at, _ in rows)
    signals: dict[str, GateOptions] = {}
    if decider := route.decider:
        recent_pairs = pairs[valid_index:][-_MAX_TOOL_CALL_EXAMPLES:]
        if classifier:
            signals[DECIDER] = decider.model_copy(update={"classifier": classifier})
        elif improved := fit_improved_decider(decider, _exclude_classified(previous, recent_pairs)):
            signals[DECIDER] = improved
    tier = job.gate_tier
    if tier and (gate_classifier := classifier or (None if tier in job.taught else previous)):
        peer_costs = _estimate_peer_costs(route, audited, tier)
        has_logprobs = _has_logprobs(route, audited, tier)
        min_auroc = _MIN_AUROC_WITH_LOGPROBS if has_logprobs else 0.0
        if gate := fit_classifier_gate(
            gate_classifier, examples[valid_index:], tier, peer_costs, route.tolerance, min_auroc
        ):
            signals[tier] = Router(signals=(gate,)) if has_logprobs else gate
    return {name: signal.model_dump(mode="json") for name, signal in signals.items()}


def _build_example(route: Route, row: AuditedRequest) -> StoredExample | None:
    """Use the reference's or the last tier's response, never a cheap tier's."""
    served = None if row.decision.cheap else row.decision.served.response
    if (reference := row.references.get(route.reference_models[0], served)) is None:
        return None
    # Drafts of requests that were sampled by their outcome would bias a gate's calibration.
    return StoredExample(row.request, reference, row.drafts if row.result.label else {})


def _exclude_classified(classifier: TextClassifier | None, pairs: _Pairs) -> _Pairs:
    if classifier is None:
        return pairs
    return [pair for pair in pairs if isinstance(classifier.score_classes(pair[0]), str)]


def _select_start(current: TextClassifier | None, pairs: _Pairs, change_index: int) -> int | None:
    """Return the index from which a fit beats `current` on the newest `pairs`, or None.

    The traffic last changed at `change_index`, which is 0 if no change is known.
    """
    if current is None:
        return 0
    split_index = len(pairs) - int(_HOLDOUT_SHARE * (len(pairs) - change_index))
    recent_index = change_index or int((1 - _RECENT_SHARE) * len(pairs))
    candidates = {
        index: candidate
        for index in (0, recent_index)
        if (candidate := fit_classifier(pairs[index:split_index]))
    }
    holdout = [
        pair
        for pair in pairs[split_index:]
        if not any(model.is_training_input(pair[0]) for model in (current, *candidates.values()))
    ]
    if not candidates or len(holdout) < _MIN_HOLDOUT_SIZE:
        return None
    error_count = _count_errors(current, holdout)
    gains = {i: error_count - _count_errors(model, holdout) for i, model in candidates.items()}
    best_index = max(gains, key=gains.__getitem__)
    is_learning = candidates[
        best_index
    ].example_count >= _MIN_GROWTH * current.example_count and error_count >= _MIN_ERROR_RATE * len(
        holdout
    )
    # The holdout is too small to confirm a gain from more examples, so it need only not refute it.
    min_gain = (-1 if is_learning else 1) * _MIN_ACCURACY_GAIN * len(holdout)
    return best_index if gains[best_index] >= min_gain else None


def _count_errors(classifier: TextClassifier, pairs: _Pairs) -> int:
    error_count = 0
    for request, response in pairs:
        result, class_index = classifier.score_classes(request), classifier.find_class(response)
        error_count += (
            isinstance(result, str)
            or class_index == OTHER_CLASS
            or not (result.is_familiar and result.compute_margin(class_index) > 0)
        )
    return error_count


def _iter_drafts(
    route: Route, audited: Sequence[AuditedRequest], tier: str
) -> Iterator[tuple[DraftExample, float | None]]:
    """Yield each draft of `tier` with its request's baseline cost."""
    for row in audited:
        if (example := row.result.label) and (draft := get_drafts(route, example).get(tier)):
            yield draft, example.last_usd


def _estimate_peer_costs(
    route: Route, audited: Sequence[AuditedRequest], gate_tier: str
) -> dict[str, float]:
    """Return the cost of each other cheap model, as a multiple of the baseline cost."""
    costs = {}
    for tier in route.model_tiers[:-1]:
        ratios = [
            draft.cost_usd / baseline_usd
            for draft, baseline_usd in _iter_drafts(route, audited, tier.model)
            if baseline_usd and draft.cost_usd is not None
        ]
        # A peer is asked the client's own request, so drafts from a template do not represent it.
        if ratios and tier.model != gate_tier and not tier.template:
            costs[tier.model] = fmean(ratios)
    return costs


def _has_logprobs(route: Route, audited: Sequence[AuditedRequest], tier: str) -> bool:
    """A router's members precede its response features, so these are indexed from the end."""
    return any(
        choice.values[_LOGPROB_INDEX - len(RESPONSE_FEATURE_NAMES)] is not None
        for draft, _ in _iter_drafts(route, audited, tier)
        for choice in draft.choices
    )
