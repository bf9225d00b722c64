"""Ranks every pair of a file's models, and sweeps the best."""

from dataclasses import replace
from itertools import permutations

import msgspec

from tierwise.core.errors import UsageError
from tierwise.lab.experiment import TraceDataset
from tierwise.lab.grading import Grader
from tierwise.lab.scoring import TierScores, score_tier
from tierwise.lab.splits import SplitUnit, compute_split_positions
from tierwise.lab.sweeping.objective import (
    SELECTION_SHARE,
    Objective,
    find_nearest_thresholds,
    select_thresholds,
)
from tierwise.lab.sweeping.outcomes import compute_policy_metrics
from tierwise.lab.sweeping.sweep import (
    CostUnit,
    Sweep,
    TierPair,
    build_outcome_table,
    get_default_objective,
    run_sweep,
)
from tierwise.routing.route import Route, TierSettings

# Pairs are ranked by cost if they reach this share of the best model's accuracy.
_MIN_RELATIVE_ACCURACY = 0.98
_MAX_RANKING_TASKS = 10_000


def run_sweep_or_ranking(
    dataset: TraceDataset,
    objective: Objective | None = None,
    by: SplitUnit = "document",
    seed: int = 0,
) -> Sweep:
    if dataset.ordered or not dataset.route.cheap_tiers:
        return run_sweep(dataset, objective, by, seed)
    objective = objective or get_default_objective(dataset)
    pairs = _rank_pairs(dataset, objective, by, seed)
    if not pairs:
        raise UsageError(f"{dataset.path} has no cheaper and dearer model to pair; use --tiers")
    best = run_sweep(_select_tiers(dataset, *pairs[0].tiers), objective, by, seed)
    return msgspec.structs.replace(best, pairs=pairs)


def _rank_pairs(
    dataset: TraceDataset, objective: Objective, by: SplitUnit, seed: int
) -> list[TierPair]:
    """Rank on the selection half only, so that the held-out metrics stay unbiased."""
    step = 1 + len(dataset.traces) // _MAX_RANKING_TASKS
    selection_mask = compute_split_positions(dataset.traces, by, seed)[::step] < SELECTION_SHARE
    dataset = replace(dataset, traces=dataset.traces[::step])
    ungated_scores = {
        model: score_tier(_select_tiers(dataset, model), TierSettings(model=model))
        for model in dataset.tiers
    }
    ungated_table, unit = build_outcome_table(dataset, list(ungated_scores.values()))
    good = dict(zip(dataset.tiers, ungated_table.good[:, selection_mask].mean(axis=1), strict=True))
    cost = dict(zip(dataset.tiers, ungated_table.cost.mean(axis=1), strict=True))
    scored: dict[str, TierScores] = {}
    ranked = []
    for cheap, last in permutations(dataset.tiers, 2):
        is_ascending = (
            cost[cheap] < cost[last] if unit == CostUnit.USD else good[cheap] < good[last]
        )
        if not (
            is_ascending if dataset.grader.source == "gold" else last == dataset.route.last_model
        ):
            continue
        pair_dataset = _select_tiers(dataset, cheap, last)
        if cheap not in scored or scored[cheap].cross_validated:
            scored[cheap] = score_tier(pair_dataset, pair_dataset.route.tiers[0], by, seed)
        table, pair_unit = build_outcome_table(pair_dataset, [scored[cheap], ungated_scores[last]])
        if pair_unit != unit:
            raise UsageError("only some models have a price: add --price, or choose with --tiers")
        selection, holdout = table.select_tasks(selection_mask), table.select_tasks(~selection_mask)
        thresholds = select_thresholds(selection, objective) or find_nearest_thresholds(
            selection, objective
        )
        metrics = compute_policy_metrics(selection.apply_thresholds(thresholds), selection.cost[-1])
        is_near_best = (
            dataset.grader.source != "gold"
            or metrics.accuracy >= _MIN_RELATIVE_ACCURACY * max(good.values())
        )
        rank = (0, metrics.cost) if is_near_best else (1, -metrics.accuracy)
        ranked.append(
            (
                rank,
                TierPair(
                    (cheap, last),
                    compute_policy_metrics(holdout.apply_thresholds(thresholds), holdout.cost[-1]),
                ),
            )
        )
    return [pair for _, pair in sorted(ranked, key=lambda entry: entry[0])]


def _select_tiers(dataset: TraceDataset, *models: str) -> TraceDataset:
    signal = dataset.route.tiers[0].signal
    cheap = (TierSettings(model=model, signal=signal) for model in models[:-1])
    route = Route(tiers=(*cheap, TierSettings(model=models[-1])))
    return replace(dataset, route=route, grader=Grader(dataset.grader.source, route))
