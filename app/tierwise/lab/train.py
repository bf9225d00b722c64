"""Fits the first tier's gate on most of the traces, and measures it on the rest."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from tierwise.core.errors import TierwiseError, UsageError
from tierwise.features.extraction import extract_prompt_features
from tierwise.lab.experiment import TraceDataset
from tierwise.lab.fitting import build_graded_example, fit_calibration, fit_gate
from tierwise.lab.origin import GateProvenance, join_fingerprints
from tierwise.lab.replay import replay_draft, replay_ungated
from tierwise.lab.routes import get_tier_signal
from tierwise.lab.scoring import select_signal
from tierwise.lab.splits import SplitUnit, compute_split_positions
from tierwise.lab.sweeping.quality import GateQuality, measure_gate_quality
from tierwise.lab.traces import Trace
from tierwise.routing.preflight import Preflight
from tierwise.signals.base import Signal
from tierwise.signals.router import Router
from tierwise.training.preflight import fit_preflight

GateKind = Literal["router", "free_gate", "tree", "hybrid", "calibrated", "preflight"]

TRAINING_SHARE = 0.7


class TrainedGate(NamedTuple):
    content: dict[str, dict[str, Any]]  # of the gate file
    provenance: GateProvenance
    training_row_count: int
    holdout_row_count: int
    quality: GateQuality | None = None  # of a signal, on the held-out rows
    skipped_share: float = 0.0  # of the held-out rows, by a preflight


def train_gate(
    dataset: TraceDataset, kind: GateKind, by: SplitUnit = "document", seed: int = 0
) -> TrainedGate:
    if len(dataset.tiers) != 2 or not dataset.ordered:
        raise UsageError("a gate is fitted for one tier and the last: --tiers CHEAP,STRONG")
    positioned = zip(dataset.traces, compute_split_positions(dataset.traces, by, seed), strict=True)
    shuffled = sorted(positioned, key=lambda pair: pair[1])
    training_traces = [trace for trace, position in shuffled if position < TRAINING_SHARE]
    holdout_traces = [trace for trace, position in shuffled if position >= TRAINING_SHARE]
    provenance = GateProvenance(
        dataset.domain, dataset.grader.source, dataset.tiers, join_fingerprints(training_traces)
    )
    if kind == "preflight":
        preflight = _train_preflight(dataset, training_traces)
        skipped_share = sum(
            preflight.skips_request(trace.to_request()) for trace in holdout_traces
        ) / len(holdout_traces)
        content = {"preflight": preflight.model_dump(mode="json")}
        return TrainedGate(
            content,
            provenance,
            len(training_traces),
            len(holdout_traces),
            skipped_share=skipped_share,
        )
    signal = _fit_signal(dataset, kind, training_traces)
    scores, good = zip(*_score_traces(dataset, signal, holdout_traces), strict=True)
    last_good = [
        bool(dataset.grader.grade_response(trace, trace.answers[dataset.route.last_model]))
        for trace in holdout_traces
    ]
    score = np.array([-np.inf if score is None else score for score in scores])
    content = {"signal": signal.model_dump(mode="json", exclude_none=True)}
    quality = measure_gate_quality(score, np.array(good), np.array(last_good))
    return TrainedGate(content, provenance, len(training_traces), len(holdout_traces), quality)


def _fit_signal(dataset: TraceDataset, kind: GateKind, traces: Sequence[Trace]) -> Signal:
    tier = dataset.route.tiers[0]
    if kind == "calibrated":
        raw_signal = _require_trained(select_signal(tier, traces))
        scored = [
            (score, good)
            for score, good in _score_traces(dataset, raw_signal, traces)
            if score is not None
        ]
        return fit_calibration(raw_signal, scored)
    feature_extractor = Router()
    if isinstance(tier.signal, Router) and kind != "free_gate":
        feature_extractor = Router(signals=tier.signal.signals)
    elif kind == "hybrid" and (member := get_tier_signal(tier)):
        feature_extractor = Router(signals=(_require_trained(member),))
    if kind == "hybrid" and not feature_extractor.signals:
        raise UsageError("a hybrid router needs a check that can veto, such as --signal evidence")
    graded_examples = [
        build_graded_example(trace, tier.model, feature_extractor, dataset.grader)
        for trace in traces
    ]
    return fit_gate(
        "router" if kind == "hybrid" else kind, graded_examples, feature_extractor, search=True
    )


def _require_trained(signal: Signal) -> Signal:
    if signal.get_untrained_reason():
        raise UsageError(f"train `{signal.type}` first, and give its file as --signal")
    return signal


def _score_traces(
    dataset: TraceDataset, signal: Signal, traces: Sequence[Trace]
) -> list[tuple[float | None, bool]]:
    drafts = ((trace, replay_draft(trace, dataset.tiers[0], signal)) for trace in traces)
    return [
        (draft.score, bool(dataset.grader.grade_response(trace, draft.response)))
        for trace, draft in drafts
    ]


def _train_preflight(dataset: TraceDataset, traces: Sequence[Trace]) -> Preflight:
    """Predict that a draft passes the tier's threshold or, without one, that it is good."""
    tier = dataset.route.tiers[0]
    costs = [[replay_ungated(trace, model).cost.usd for trace in traces] for model in dataset.tiers]
    cheap_cost, baseline_cost = np.array(costs, dtype=float).sum(axis=1)
    if not (np.isfinite(cheap_cost) and baseline_cost > 0):
        raise UsageError("a preflight weighs a draft's cost: add --price for both tiers")
    if (signal := get_tier_signal(tier)) and tier.threshold is not None:
        scores = (score for score, _ in _score_traces(dataset, signal, traces))
        passed = [score is not None and score >= tier.threshold for score in scores]
    else:
        passed = [
            bool(dataset.grader.grade_response(trace, trace.answers[tier.model]))
            for trace in traces
        ]
    prompts = [extract_prompt_features(trace.to_request()) for trace in traces]
    if preflight := fit_preflight(prompts, passed, float(cheap_cost / baseline_cost)):
        return preflight
    raise TierwiseError("no preflight would save money: prompts do not show which drafts fail")
