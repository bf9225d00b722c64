"""Tests policies on training examples, one at a time. Autopilot and the lab both certify here."""

import math
from collections.abc import Iterator, Mapping
from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple

import msgspec

from tierwise.autopilot.learning.campaign_state import Hypothesis, Trial
from tierwise.autopilot.learning.examples import (
    get_content_key,
    get_drafts,
    score_draft,
    truncate_hash,
)
from tierwise.core.audit_records import TrainingExample, get_loss
from tierwise.routing.certificate import CertifiedThresholds, FittedGate, Metric
from tierwise.routing.preflight import Preflight
from tierwise.routing.route import Route
from tierwise.signals.base import DECIDER
from tierwise.signals.ungated import Ungated
from tierwise.stats import rare_classes
from tierwise.stats.betting import Losses, compute_p_value, forecast_example_count
from tierwise.stats.certificates import compute_min_distinct_count, iter_certified_indices
from tierwise.tiers.base import GateSettings, read_gate_settings

_CLASS_RETRY_MULTIPLE = 4
_UNGATED = FittedGate(Ungated().model_dump(mode="json"))


class Blocker(StrEnum):
    """Why a policy cannot be certified, whatever its bets show."""

    RARE_CLASS = "rare_class"  # it loses too much of one class
    REPEATS = "repeats"  # the tested requests are too few once copies are removed
    CLASS_SAMPLE = "class_sample"  # a rare class may not have occurred yet


class _CompiledGate(NamedTuple):
    signal: GateSettings
    preflight: Preflight | None


class _ScoredDraft(NamedTuple):
    tier: str
    fixed_threshold: float | None
    score: float  # -inf if no threshold serves it
    loss: int
    cost_usd: float


def encode_gates(gates: Mapping[str, FittedGate]) -> str:
    return msgspec.json.encode(gates).decode()


def decode_gates(encoded_gates: str) -> dict[str, FittedGate]:
    return msgspec.json.decode(encoded_gates, type=dict[str, FittedGate])


@lru_cache(maxsize=512)
def _compile_gates(encoded_gates: str) -> dict[str, _CompiledGate]:
    return {
        tier: _CompiledGate(
            read_gate_settings(gate.signal),
            Preflight.model_validate(gate.preflight) if gate.preflight else None,
        )
        for tier, gate in decode_gates(encoded_gates).items()
    }


def build_ungated_trial(tier: str, delta: float) -> Trial:
    return Trial(encode_gates({tier: _UNGATED}), [Hypothesis({tier: 0.0}, delta)])


def is_ungated(gate: FittedGate) -> bool:
    return gate.signal == _UNGATED.signal


def get_trial_tiers(trial: Trial) -> set[str]:
    return set(_compile_gates(trial.gates))


def record_example(
    trial: Trial,
    route: Route,
    example: TrainingExample,
    *,
    is_judged: bool = False,
    is_tested: bool = True,
    cost_ratios: Mapping[str, float] | None = None,
) -> None:
    """Count `example` for each policy, unless it lacks a draft that `trial` needs.

    `cost_ratios`, relative to the baseline cost, price the drafts that have no recorded cost.
    """
    mean_baseline_usd = trial.baseline_usd / max(trial.example_count, 1)
    baseline_usd = mean_baseline_usd if example.last_usd is None else example.last_usd
    drafts = _score_drafts(trial, route, example, baseline_usd, cost_ratios or {})
    if drafts is None:
        return
    trial.example_count += 1
    trial.baseline_usd += baseline_usd
    key = get_content_key(example)
    is_copy = key in trial.training_hashes or _is_classifier_copy(trial, route, example)
    trial.copy_count += is_tested and is_copy
    is_tested = is_tested and not is_copy
    is_new = key not in trial.tested_hashes
    reference_class = _count_class(trial, route, example) if is_tested else None
    trial.tested_count += is_tested
    min_distinct_count = compute_min_distinct_count(route.tolerance)
    for hypothesis in trial.hypotheses:
        served = _simulate_cascade(hypothesis, drafts)
        if served is None:
            continue
        hypothesis.served_usd += baseline_usd
        (hypothesis.tested if is_tested else hypothesis.untested).add_loss(served.loss, is_judged)
        if is_tested and is_new and hypothesis.distinct_count < min_distinct_count:
            hypothesis.distinct_count += 1
            if key is not None:
                trial.tested_hashes.add(key)
        if reference_class is not None and served.loss > 0:
            lost_classes = hypothesis.lost_classes
            lost_classes[reference_class] = lost_classes.get(reference_class, 0) + 1


def _is_classifier_copy(trial: Trial, route: Route, example: TrainingExample) -> bool:
    drafts, gates = get_drafts(route, example), _compile_gates(trial.gates)
    return any(
        drafts[tier].is_training_copy and not isinstance(gate.signal, Ungated)
        for tier, gate in gates.items()
    )


def _score_drafts(
    trial: Trial,
    route: Route,
    example: TrainingExample,
    baseline_usd: float,
    cost_ratios: Mapping[str, float],
) -> list[_ScoredDraft] | None:
    gates, drafts, scored = _compile_gates(trial.gates), get_drafts(route, example), []
    for tier in route.cheap_tiers:
        gate, draft = gates.get(tier.model), drafts.get(tier.model)
        if gate is None and tier.threshold is None:
            continue
        if draft is None:
            return None
        if gate and gate.preflight and gate.preflight.rejects_prompt(example.prompt):
            continue
        # An ungated stream is relayed before it can be validated, so an invalid draft is served.
        signal = gate.signal if gate else None
        score = 1.0 if isinstance(signal, Ungated) else score_draft(signal, example, draft)
        estimated_usd = cost_ratios.get(tier.model, 0.0) * baseline_usd
        scored.append(
            _ScoredDraft(
                tier.model,
                tier.threshold,
                -math.inf if score is None else score,
                get_loss(draft.verdict) if draft.verdict else 1,
                estimated_usd if draft.cost_usd is None else draft.cost_usd,
            )
        )
    return scored


def _simulate_cascade(hypothesis: Hypothesis, drafts: list[_ScoredDraft]) -> _ScoredDraft | None:
    """Return the draft that the policy serves, and add the cost of its drafts to `hypothesis`."""
    for draft in drafts:
        threshold = hypothesis.thresholds.get(draft.tier, draft.fixed_threshold)
        if threshold is not None:
            hypothesis.draft_usd += draft.cost_usd
            if draft.score >= threshold:
                return draft
    return None


def _count_class(trial: Trial, route: Route, example: TrainingExample) -> int | None:
    """Count the example's reference class, and return its key if the trial tracks it."""
    key, counts = truncate_hash(example.reference_class), trial.class_counts
    if key is None or (key not in counts and len(counts) >= rare_classes.MAX_CLASS_COUNT):
        return None
    counts[key] = counts.get(key, 0) + 1
    drafts = get_drafts(route, example)
    for tier in get_trial_tiers(trial):
        if verdict := drafts[tier].verdict:
            matched = trial.matched_classes.setdefault(tier, {})
            matched[key] = matched.get(key, False) or get_loss(verdict) <= 0
    return key


def update_p_values(trial: Trial, route: Route, trusts_judge: bool = True) -> None:
    """The examples so far must be a random sample, such as a prefix of the requests."""
    for hypothesis in trial.hypotheses:
        losses = hypothesis.tested.get_losses(route.audit.metric, trusts_judge)
        hypothesis.p_value = min(hypothesis.p_value, compute_p_value(losses, route.tolerance))


def iter_certified(trial: Trial, route: Route) -> Iterator[Hypothesis]:
    p_values = [hypothesis.p_value for hypothesis in trial.hypotheses]
    deltas = [hypothesis.delta for hypothesis in trial.hypotheses]
    for index in iter_certified_indices(p_values, deltas):
        hypothesis = trial.hypotheses[index]
        # A frequent request may be a training example, which `tested` does not represent.
        is_within_tolerance = get_all_losses(hypothesis, route.audit.metric).mean <= route.tolerance
        if is_within_tolerance and not get_blocker(trial, hypothesis, route.tolerance):
            yield hypothesis


def has_classes(trial: Trial) -> bool:
    counts = trial.class_counts
    return rare_classes.is_classification(trial.tested_count, sum(counts.values()), len(counts))


def get_blocker(trial: Trial, hypothesis: Hypothesis, tolerance: float) -> Blocker | None:
    if has_classes(trial):
        if trial.tested_count < rare_classes.MIN_CLASS_EXAMPLES:
            return Blocker.CLASS_SAMPLE
        if _loses_class(trial, hypothesis, tolerance):
            return Blocker.RARE_CLASS
    is_repetitive = hypothesis.distinct_count < compute_min_distinct_count(tolerance)
    return Blocker.REPEATS if is_repetitive else None


def _loses_class(trial: Trial, hypothesis: Hypothesis, tolerance: float) -> bool:
    counts, total = trial.class_counts, trial.tested_count
    return any(
        rare_classes.is_class_lost(lost_count, counts[key], total, tolerance)
        for key, lost_count in hypothesis.lost_classes.items()
    ) or any(
        not is_matched and rare_classes.is_class_protected(counts[key], total)
        for tier in hypothesis.thresholds
        for key, is_matched in trial.matched_classes.get(tier, {}).items()
        # A decider guesses at a class that it lacks, but with a score that escalates.
        if tier != DECIDER or key in hypothesis.lost_classes
    )


def get_all_losses(hypothesis: Hypothesis, metric: Metric) -> Losses:
    tested, untested = hypothesis.tested.get_losses(metric), hypothesis.untested.get_losses(metric)
    return Losses(*map(sum, zip(tested, untested, strict=True)))


def compute_share(trial: Trial, hypothesis: Hypothesis) -> float:
    """Return the share of requests that the policy serves cheaply."""
    return (hypothesis.tested.total + hypothesis.untested.total) / max(trial.example_count, 1)


def compute_saving(trial: Trial, hypothesis: Hypothesis, route: Route, audit_cost: float) -> float:
    """Return the net saving. It and `audit_cost`, of one audit, are relative to the baseline."""
    if trial.baseline_usd:
        served_share = hypothesis.served_usd / trial.baseline_usd
        draft_share = hypothesis.draft_usd / trial.baseline_usd
    else:  # with free models, count the avoided calls to the last tier
        served_share, draft_share = (
            compute_share(trial, hypothesis),
            float(hypothesis.draft_usd > 0),
        )
    audit_share = route.audit.min_rate * served_share * audit_cost
    return served_share - draft_share - audit_share * route.audit.get_cost_factor(audit_share)


def build_thresholds(hypothesis: Hypothesis) -> CertifiedThresholds:
    tested = hypothesis.tested
    return CertifiedThresholds(hypothesis.thresholds, tested.total, tested.worse, tested.better)


def forecast_examples(trial: Trial, route: Route, optimism: float = 0.0) -> Iterator[float]:
    """Yield, for each policy, the further examples that would certify it, or infinity.

    Each is assumed to have its observed loss, less `optimism` standard errors.
    """
    tolerance, metric = route.tolerance, route.audit.metric
    # Copies of training examples are never tested.
    tested_share = (trial.tested_count + 1) / (trial.tested_count + trial.copy_count + 1)
    class_count = rare_classes.MIN_CLASS_EXAMPLES - trial.tested_count if has_classes(trial) else 0
    # A sequence that starts at each restart so far: its level, and the examples that it needs.
    sequences: list[tuple[float, float]] = []
    for hypothesis in trial.hypotheses:
        if hypothesis.delta:
            sequences = [(level + hypothesis.delta, count) for level, count in sequences]
            sequences.append((hypothesis.delta, 0.0))
        tested = hypothesis.tested.get_losses(metric)
        rates = _shift_losses(get_all_losses(hypothesis, metric), tolerance, optimism)
        share = (hypothesis.tested.total + hypothesis.untested.total + 1) / (
            trial.example_count + 1
        )
        sequences = [
            (level, max(count, forecast_example_count(tested, rates, tolerance, level) / share))
            if hypothesis.p_value > level
            else (level, count)
            for level, count in sequences
        ]
        bet_count = min((count for _, count in sequences), default=math.inf)
        if bet_count < math.inf and get_blocker(trial, hypothesis, tolerance) == Blocker.RARE_CLASS:
            # A verdict on a rare class changes only as the examples multiply.
            bet_count = max(bet_count, trial.tested_count * _CLASS_RETRY_MULTIPLE)
        distinct_count = _forecast_distinct_examples(hypothesis, tolerance) / share
        yield max(bet_count, distinct_count, class_count) / tested_share


def _shift_losses(losses: Losses, tolerance: float, optimism: float) -> Losses:
    """Return `losses` with a prior of one example at `tolerance`, less `optimism` deviations."""
    worse = losses.worse + tolerance
    deviation = math.sqrt(worse + losses.better)
    if optimism < 0:
        deviation = math.sqrt(worse + losses.better + 1)
    shifted = min(max(worse - optimism * deviation, 0.0), losses.total + 1 - losses.better)
    return Losses(losses.total + 1, shifted, losses.better)


def _forecast_distinct_examples(hypothesis: Hypothesis, tolerance: float) -> float:
    missing_count = compute_min_distinct_count(tolerance) - hypothesis.distinct_count
    repeat_factor = (hypothesis.tested.total + 1) / (hypothesis.distinct_count + 1)
    return max(missing_count, 0) * repeat_factor**2
