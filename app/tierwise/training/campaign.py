"""Fits gates on a campaign's training examples, and proposes a trial of their thresholds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress

import msgspec
import numpy as np

from tierwise.autopilot.learning.campaign_state import Hypothesis, Trial
from tierwise.autopilot.learning.examples import get_content_key, get_drafts, has_score, is_loss
from tierwise.autopilot.learning.fit_job import (
    TRAINING_STRIDE,
    FitJob,
    FitResult,
    compute_fit_schedule,
)
from tierwise.autopilot.learning.trial import encode_gates, record_example
from tierwise.core.audit_records import TrainingExample
from tierwise.features.weights import FeatureWeights
from tierwise.routing.certificate import FittedGate
from tierwise.routing.preflight import Preflight
from tierwise.routing.route import Route
from tierwise.signals.router import Router, RouterFit, get_feature_extractor
from tierwise.stats.ranking import compute_auroc
from tierwise.tiers.base import GateSettings
from tierwise.training.arrays import BoolArray
from tierwise.training.candidates import build_candidates
from tierwise.training.dataset import ScoredExamples, TierColumn, score_examples
from tierwise.training.gates import GateExample, GateTrainingSet, select_gate
from tierwise.training.preflight import fit_preflight

# Ranks drafts by mean logprob. Too few examples to fit a gate can still place its thresholds.
_LOGPROB_ROUTER = Router(fit=RouterFit(reply=FeatureWeights(values={"mean_doubt": -0.2}), bias=0))
# The examples that a campaign does not fit on forecast the gate, and later ones test it.
_FORECAST_STRIDE = 2
_MAX_TRAINING_EXAMPLES = 2500  # a trial stores their hashes


@dataclass(frozen=True)
class FittedCascade:
    """Gates fitted on the training rows, and all examples scored by them."""

    signals: dict[str, GateSettings]
    preflights: dict[str, Preflight]
    examples: ScoredExamples
    training_mask: BoolArray
    training_hashes: frozenset[int]

    def build_trial(self, delta: float, group: str | None = None) -> Trial:
        """Place thresholds on the training rows of `group`, or of all groups if it is None."""
        training = self.examples.select_rows(self.training_mask)
        candidates = build_candidates(training if group is None else training.select_group(group))
        tiers = {tier for candidate in candidates for tier in candidate.thresholds}
        return Trial(
            encode_gates(
                {tier: gate for tier, gate in self.build_gates().items() if tier in tiers}
            ),
            [Hypothesis(c.thresholds, delta * c.hypothesis.delta_share) for c in candidates],
            set(self.training_hashes),
        )

    def build_gates(self) -> dict[str, FittedGate]:
        # With no held-out rows, the scores were not fitted, so every row gives a fair AUROC.
        holdout_mask = self.training_mask if self.training_mask.all() else ~self.training_mask
        return {
            column.model: _build_fitted_gate(
                self.signals[column.model], self.preflights.get(column.model), column
            )
            for column in self.examples.select_rows(holdout_mask).columns
            if column.model in self.signals
        }


def fit_cascade(
    route: Route,
    examples: Sequence[TrainingExample],
    training_mask: BoolArray,
    audit_cost: float = 1.0,
    preflight_overrides: Mapping[str, Preflight] | None = None,
) -> FittedCascade:
    """Fit signals and preflights on the rows of `training_mask`, for autopilot and the lab."""
    training_examples = list(compress(examples, training_mask))
    signals = _fit_signals(route, training_examples)
    unfiltered = score_examples(route, training_examples, signals, audit_cost=audit_cost)
    preflights = _fit_preflights(unfiltered, training_examples, route.tolerance)
    preflights |= preflight_overrides or {}
    scored = score_examples(route, examples, signals, preflights, audit_cost)
    return FittedCascade(signals, preflights, scored, training_mask, _get_hashes(training_examples))


def _get_hashes(examples: Sequence[TrainingExample]) -> frozenset[int]:
    return frozenset(key for key in map(get_content_key, examples) if key is not None)


def run_fit_job(job: FitJob, examples: Sequence[TrainingExample]) -> FitResult:
    """`examples` are the campaign's first `job.labels` examples, in request order."""
    route, examples = _select_tiers(job, examples)
    if not examples:
        return FitResult(job.campaign, job.look, job.labels)
    if not job.is_backlog and job.labels < compute_fit_schedule(route.tolerance)[1]:
        cascade = _rank_by_given_scores(route, examples, job.audit_cost)
    else:
        stride = TRAINING_STRIDE if job.is_backlog else _FORECAST_STRIDE
        mask = select_training_rows(examples, stride)
        mask &= mask.cumsum() <= _MAX_TRAINING_EXAMPLES
        cascade = fit_cascade(route, examples, mask, job.audit_cost)
    trial = cascade.build_trial(1.0)
    if not trial.hypotheses:
        return FitResult(job.campaign, job.look, job.labels)
    # Whether this fit ran depended on the examples so far, so only a backlog can test its gates.
    # With no held-out rows, the scores were not fitted, so the training rows give a fair forecast.
    is_held_out = ~cascade.training_mask
    for example in compress(examples, is_held_out) if is_held_out.any() else examples:
        record_example(trial, route, example, is_tested=job.is_backlog)
    return FitResult(job.campaign, job.look, job.labels, trial)


def _select_tiers(
    job: FitJob, examples: Sequence[TrainingExample]
) -> tuple[Route, list[TrainingExample]]:
    """Return the route with the tiers to fit, and the examples that have a draft from each."""
    route = Route.model_validate(job.route)
    rows = [(e, get_drafts(route, e)) for e in examples if e.group == job.group]
    counts = {
        tier.model: sum(tier.model in drafts for _, drafts in rows)
        for tier in route.cheap_tiers
        if tier.threshold is None and (not job.tiers or tier.model in job.tiers)
    }
    # A tier that was drafted less often would leave the others too few examples.
    fitted = {tier for tier, count in counts.items() if count >= max(counts.values()) / 2}
    cheap_tiers = [t for t in route.cheap_tiers if t.threshold is not None or t.model in fitted]
    names = tuple(tier.model for tier in cheap_tiers)
    return route.model_copy(update={"tiers": (*cheap_tiers, route.tiers[-1])}), [
        msgspec.structs.replace(example, tiers=names, drafts=tuple(map(drafts.__getitem__, names)))
        for example, drafts in rows
        if all(name in drafts for name in names)
    ]


def _rank_by_given_scores(
    route: Route, examples: Sequence[TrainingExample], audit_cost: float
) -> FittedCascade:
    signals: dict[str, GateSettings] = {}
    for index, tier in enumerate(route.cheap_tiers):
        if tier.threshold is None and any(has_score(e.drafts[index]) for e in examples):
            if tier.signal is None:
                signals[tier.model] = _LOGPROB_ROUTER
            elif not tier.signal.get_untrained_reason():
                signals[tier.model] = tier.signal
    scored = score_examples(route, examples, signals, audit_cost=audit_cost)
    return FittedCascade(signals, {}, scored, np.ones(len(examples), bool), _get_hashes(examples))


def select_training_rows(examples: Sequence[TrainingExample], stride: int) -> BoolArray:
    """Select about one example in `stride`. Copies of a request are on the same side.

    Examples with no hash are assigned at random, since a fixed offset could alias with traffic.
    """
    fallback_keys = np.random.default_rng(0).integers(stride, size=len(examples)).tolist()
    keys = map(get_content_key, examples)
    return np.array(
        [
            (fallback_key if key is None else key) % stride == 0
            for key, fallback_key in zip(keys, fallback_keys, strict=True)
        ],
        dtype=bool,
    )


def _fit_signals(route: Route, examples: Sequence[TrainingExample]) -> dict[str, GateSettings]:
    """Return each autopilot tier's signal: fitted on `examples`, or else as configured."""
    signals: dict[str, GateSettings] = {}
    for index, tier in enumerate(route.cheap_tiers):
        if tier.threshold is not None:
            continue
        if feature_extractor := get_feature_extractor(tier.signal):
            gate_examples = [
                GateExample(example.prompt, choice, not is_loss(example.drafts[index]))
                for example in examples
                for choice in example.drafts[index].choices
            ]
            if gate_examples:
                kind = tier.signal.type if tier.signal else None
                signals[tier.model] = select_gate(
                    GateTrainingSet(gate_examples, feature_extractor), kind
                ).signal
        elif tier.signal and not tier.signal.get_untrained_reason():
            signals[tier.model] = tier.signal
    return signals


def _fit_preflights(
    training: ScoredExamples, examples: Sequence[TrainingExample], tolerance: float
) -> dict[str, Preflight]:
    """Fit preflights for the loosest candidate within `tolerance` on the training rows."""
    loosest_thresholds: dict[str, float] = {}
    for candidate in build_candidates(training):
        result = training.apply_thresholds(candidate.thresholds)
        if result.disagreements <= tolerance * result.served:
            loosest_thresholds = candidate.thresholds
    preflights = {}
    for column, drafted, served in training.simulate_cascade(loosest_thresholds):
        max_saving = training.compute_tier_saving(column, drafted, np.zeros(len(training)))
        if column.fixed_threshold is None and max_saving > 0:
            prompts = [examples[row].prompt for row in np.flatnonzero(drafted).tolist()]
            draft_cost_ratio = float(column.cost[drafted].sum() / max_saving)
            if preflight := fit_preflight(prompts, served[drafted].tolist(), draft_cost_ratio):
                preflights[column.model] = preflight
    return preflights


def _build_fitted_gate(
    signal: GateSettings, preflight: Preflight | None, holdout: TierColumn
) -> FittedGate:
    has_score = np.isfinite(holdout.score)
    auroc = compute_auroc(holdout.score[has_score].tolist(), (~holdout.bad[has_score]).tolist())
    return FittedGate(
        signal.model_dump(mode="json"),
        preflight.model_dump(mode="json") if preflight else None,
        auroc.value if auroc else None,
    )
