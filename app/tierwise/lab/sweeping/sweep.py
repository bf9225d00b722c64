"""Computes the frontier on all tasks, selects a policy on half, and tests it on the rest."""

from collections import Counter
from collections.abc import Sequence
from enum import StrEnum
from statistics import mean

import numpy as np
from msgspec import Struct
from msgspec.structs import asdict

from tierwise.core.errors import UsageError
from tierwise.lab.experiment import TraceDataset
from tierwise.lab.grading import Grader, GradingSource
from tierwise.lab.scoring import TierScores, parse_stated_confidence, score_tier
from tierwise.lab.splits import SplitUnit, compute_split_positions
from tierwise.lab.sweeping import outcomes
from tierwise.lab.sweeping.objective import (
    SELECTION_SHARE,
    Objective,
    find_nearest_thresholds,
    select_thresholds,
)
from tierwise.lab.sweeping.outcomes import (
    PolicyErrorRates,
    PolicyMetrics,
    compute_policy_metrics,
    estimate_rate,
    estimate_ratio,
)
from tierwise.lab.sweeping.quality import GateQuality, measure_gate_quality
from tierwise.lab.sweeping.route_config import render_route_config
from tierwise.lab.sweeping.table import (
    OutcomeTable,
    PolicyOutcomes,
    ThresholdGrid,
    Thresholds,
    find_pareto_front,
)
from tierwise.lab.sweeping.voting import VotingRuleResult, evaluate_voting_rules
from tierwise.stats.intervals import Estimate, WeightedCount, estimate_disagreement
from tierwise.training.arrays import BoolArray

CHOSEN_POLICY_NAME = "the chosen policy"
STATED_CONFIDENCE_THRESHOLD = 0.95
_MAX_COMPARISONS = 2000


class CostUnit(StrEnum):
    USD = "usd"
    TOKENS = "tokens"


class FrontierPoint(PolicyMetrics, frozen=True, kw_only=True):
    threshold: float | None  # of the first tier that is called
    thresholds: dict[str, float]  # a tier that is absent is not called


class SelectedPolicy(FrontierPoint, frozen=True, kw_only=True):
    """All metrics are measured on the holdout."""

    objective: str
    feasible: bool  # False if this is only the nearest policy to an infeasible objective
    held: bool  # whether the holdout also meets the objective
    rows: int
    saving_after_audits: float
    # 95% intervals, by metric. `kept` is the share of the last tier's accuracy.
    intervals: dict[str, Estimate | None]
    disagreement: Estimate | None  # of cheaply served responses with the last tier
    mistakes: PolicyErrorRates


class GateEvaluation(GateQuality, frozen=True):
    tier: str
    signal: str
    cross_validated: bool


class TierPair(Struct, frozen=True):
    tiers: tuple[str, ...]
    held_out: PolicyMetrics


class Sweep(Struct, frozen=True, kw_only=True):
    name: str
    tiers: tuple[str, ...]
    rows: int
    labels: GradingSource
    cost_unit: CostUnit
    auroc: float | None  # of the first gate
    chosen: SelectedPolicy
    frontier: list[FrontierPoint]
    gates: list[GateEvaluation]
    baselines: dict[str, PolicyMetrics]
    minimum_sufficient: list[float]  # the share for each tier, and then for none
    voting: list[VotingRuleResult]
    route: str | None  # the selected policy, as a configuration's `routes`
    audit_rate: float
    simulated: bool
    notes: list[str]
    pairs: list[TierPair] = []


def get_metric_names(labels: GradingSource) -> tuple[str, str]:
    """Return the names of the quality metric and of its complement."""
    return ("accuracy", "error") if labels == "gold" else ("agreement", "disagreement")


def get_default_objective(dataset: TraceDataset) -> Objective:
    gold = dataset.grader.source == "gold"
    return Objective("keep", 0.98) if gold else Objective("tolerance", dataset.route.tolerance)


def run_sweep(
    dataset: TraceDataset,
    objective: Objective | None = None,
    by: SplitUnit = "document",
    seed: int = 0,
) -> Sweep:
    if not dataset.route.cheap_tiers:
        raise UsageError("a sweep needs two tiers or more: --tiers CHEAP,STRONG")
    selection_mask = compute_split_positions(dataset.traces, by, seed) < SELECTION_SHARE
    all_tier_scores = [score_tier(dataset, tier, by, seed) for tier in dataset.route.tiers]
    table, unit = build_outcome_table(dataset, all_tier_scores)
    selected = _select_policy(
        dataset, all_tier_scores, table, selection_mask, objective or get_default_objective(dataset)
    )
    gates = [
        GateEvaluation(
            **asdict(measure_gate_quality(table.score[index], table.good[index], table.good[-1])),
            tier=table.tiers[index],
            signal=tier_scores.signal.type,
            cross_validated=tier_scores.cross_validated,
        )
        for index, tier_scores in enumerate(all_tier_scores)
        if tier_scores.signal
    ]
    sufficient = outcomes.find_sufficient_tiers(table)
    return Sweep(
        name=dataset.path.name,
        tiers=table.tiers,
        rows=len(table),
        labels=dataset.grader.source,
        cost_unit=unit,
        auroc=gates[0].auroc.value if gates[0].auroc else None,
        chosen=selected,
        frontier=_compute_frontier(table),
        gates=gates,
        baselines=_compute_baselines(dataset, table, selected),
        minimum_sufficient=[
            float(np.mean(sufficient == n)) for n in (*range(len(all_tier_scores)), np.inf)
        ],
        voting=evaluate_voting_rules(dataset),
        route=render_route_config(
            dataset, all_tier_scores, selected.thresholds, selected.disagreement
        ),
        audit_rate=_compute_mean_audit_rate(table, selected.thresholds),
        simulated=bool(dataset.config and dataset.config.simulated),
        notes=[*dataset.notes, *_collect_notes(dataset, all_tier_scores)],
    )


def build_outcome_table(
    dataset: TraceDataset, all_tier_scores: Sequence[TierScores]
) -> tuple[OutcomeTable, CostUnit]:
    """Costs are in tokens unless every call has a price, and the last tier is not free."""
    drafts = [tier_scores.drafts for tier_scores in all_tier_scores]
    score = np.array([[draft.score for draft in tier] for tier in drafts], dtype=float)
    graded = (zip(dataset.traces, tier, strict=True) for tier in drafts)
    good = np.array(
        [
            [bool(dataset.grader.grade_response(trace, draft.response)) for trace, draft in tier]
            for tier in graded
        ]
    )
    cost = np.array([[draft.cost.usd for draft in tier] for tier in drafts], dtype=float)
    unit = CostUnit.USD if np.isfinite(cost).all() and cost[-1].any() else CostUnit.TOKENS
    if unit == CostUnit.TOKENS:
        cost = np.array([[max(draft.cost.tokens, 1) for draft in tier] for tier in drafts], float)
    latency_s = np.array([[draft.cost.latency_s for draft in tier] for tier in drafts], dtype=float)
    score = np.where(np.isnan(score), -np.inf, score)
    return OutcomeTable(dataset.tiers, score, good, cost, latency_s, dataset.route.audit), unit


def _compute_mean_audit_rate(table: OutcomeTable, thresholds: dict[str, float]) -> float:
    """Return the mean audit probability of the responses that cheap tiers serve."""
    rates = [
        rate
        for column, _, served in table.examples.simulate_cascade(thresholds)
        for rate in column.audit_rate[served].tolist()
    ]
    return mean(rates) if rates else table.audit_rates.rate


def _build_frontier_point(
    table: OutcomeTable, thresholds: Thresholds, policy_outcomes: PolicyOutcomes
) -> FrontierPoint:
    thresholds_by_model = table.map_thresholds(thresholds)
    first = next(iter(thresholds_by_model.values()), None)
    return FrontierPoint(
        **asdict(compute_policy_metrics(policy_outcomes, table.cost[-1])),
        threshold=first,
        thresholds=thresholds_by_model,
    )


def _compute_frontier(table: OutcomeTable) -> list[FrontierPoint]:
    grid = ThresholdGrid(table)
    # The last policy calls no cheap tier. It is a baseline, and would hide a costlier cascade.
    cascades = PolicyOutcomes(*(means[:-1] for means in grid.means))
    return [
        _build_frontier_point(
            table,
            grid.get_thresholds(policy),
            PolicyOutcomes(*(means[policy] for means in cascades)),
        )
        for policy in find_pareto_front(cascades)
    ]


def _select_policy(
    dataset: TraceDataset,
    all_tier_scores: Sequence[TierScores],
    table: OutcomeTable,
    selection_mask: BoolArray,
    objective: Objective,
) -> SelectedPolicy:
    selection, holdout = table.select_tasks(selection_mask), table.select_tasks(~selection_mask)
    result = select_thresholds(selection, objective)
    thresholds = result or find_nearest_thresholds(selection, objective)
    policy_outcomes, baseline_cost = holdout.apply_thresholds(thresholds), holdout.cost[-1]
    point = _build_frontier_point(holdout, thresholds, policy_outcomes)
    net_saving = holdout.examples.apply_thresholds(point.thresholds).saving
    served_by = np.where(
        selection_mask, len(thresholds), table.find_serving_tiers(thresholds)
    ).tolist()
    return SelectedPolicy(
        **asdict(point),
        objective=objective.format_description(*get_metric_names(dataset.grader.source)),
        feasible=result is not None,
        held=bool(
            objective.compute_task_slacks(
                holdout, thresholds, objective.find_comparison_tier(selection)
            ).mean()
            > -1e-12
        ),
        rows=len(holdout),
        saving_after_audits=net_saving / float(baseline_cost.sum()),
        intervals={
            "served_share": estimate_rate(policy_outcomes.served > 0),
            "accuracy": estimate_rate(policy_outcomes.good > 0),
            "kept": estimate_ratio(policy_outcomes.good, holdout.good[-1].astype(float)),
            "saving": estimate_ratio(baseline_cost - policy_outcomes.cost, baseline_cost),
        },
        disagreement=_estimate_disagreement(dataset, all_tier_scores, served_by),
        mistakes=outcomes.compute_error_rates(holdout, thresholds),
    )


def _estimate_disagreement(
    dataset: TraceDataset, all_tier_scores: Sequence[TierScores], served_by: Sequence[int]
) -> Estimate | None:
    reference_grader = Grader("reference", dataset.route)
    cheap = [(row, tier) for row, tier in enumerate(served_by) if tier < len(all_tier_scores) - 1]
    verdicts = Counter(
        reference_grader.grade_response(
            dataset.traces[row], all_tier_scores[tier].drafts[row].response
        )
        for row, tier in cheap[:: 1 + len(cheap) // _MAX_COMPARISONS]
    )
    return estimate_disagreement(
        *(WeightedCount.from_probability(1, verdicts[verdict]) for verdict in (True, False, None))
    )


def _compute_baselines(
    dataset: TraceDataset, table: OutcomeTable, selected: SelectedPolicy
) -> dict[str, PolicyMetrics]:
    """Compute the baselines on all tasks, like the frontier."""
    tiers, last = np.arange(len(table.tiers)), len(table.tiers) - 1
    single_tier_outcomes = [
        table.compute_outcomes(np.full(len(table), n), (tiers == n).tolist()) for n in tiers
    ]
    result = {
        f"{model} alone": single_tier_outcomes[index] for index, model in enumerate(table.tiers)
    }
    selected_outcomes = table.apply_thresholds(
        tuple(selected.thresholds.get(model) for model in table.tiers[:-1])
    )
    result[CHOSEN_POLICY_NAME] = selected_outcomes
    if (
        cost_range := single_tier_outcomes[last].cost.mean() - single_tier_outcomes[0].cost.mean()
    ) > 0:
        share = np.clip(
            (single_tier_outcomes[last].cost.mean() - selected_outcomes.cost.mean()) / cost_range,
            0,
            1,
        )
        mixed = (
            share * a + (1 - share) * b
            for a, b in zip(single_tier_outcomes[0], single_tier_outcomes[last], strict=True)
        )
        result["random mixing at its cost"] = PolicyOutcomes(*mixed)
    responses = ([trace.answers[model] for trace in dataset.traces] for model in table.tiers[:-1])
    stated = np.array(
        [
            [parse_stated_confidence(a) or a.self_check_prob or 0 for a in tier_responses]
            for tier_responses in responses
        ]
    )
    if stated.any():
        confident_tiers = np.vstack(
            [stated >= STATED_CONFIDENCE_THRESHOLD, np.ones(len(table), bool)]
        ).argmax(axis=0)
        result[f"stated confidence ≥ {STATED_CONFIDENCE_THRESHOLD}"] = table.compute_outcomes(
            confident_tiers, [True] * len(tiers)
        )
    # The oracle stops at the first good response, or at the first tier if there is none.
    result["oracle"] = table.compute_outcomes(table.good.argmax(axis=0), [True] * len(tiers))
    return {
        name: compute_policy_metrics(policy_outcomes, table.cost[-1])
        for name, policy_outcomes in result.items()
    }


def _collect_notes(dataset: TraceDataset, all_tier_scores: Sequence[TierScores]) -> list[str]:
    notes = []
    for tier, tier_scores in zip(dataset.route.cheap_tiers, all_tier_scores, strict=False):
        assert tier_scores.signal
        if all(draft.score is None for draft in tier_scores.drafts):
            raise UsageError(
                f"`{tier_scores.signal.type}` could score no draft of {tier.model}; "
                "the traces lack what it reads, so try --signal router"
            )
        if tier_scores.signal.type == "monitor" and not any(
            draft.response.checks for draft in tier_scores.drafts
        ):
            notes.append(f"{tier.model} checked itself under another prompt than `monitor` sends.")
        pairs = zip(dataset.traces, tier_scores.drafts, strict=True)
        if missing := sum(
            dataset.grader.grade_response(trace, draft.response) is None for trace, draft in pairs
        ):
            notes.append(f"{missing:,} answers of {tier.model} have no verdict, and count as bad.")
    if any(tier.contextual for tier in dataset.route.tiers):
        notes.append("Contextual tiers answered alone here, without a rejected draft to see.")
    if dataset.parse_errors:
        notes.append(f"{len(dataset.parse_errors):,} rows could not be read, and are left out.")
    return notes
