"""How often a chosen threshold keeps 98% of the last tier's accuracy on the held-out half."""

from statistics import fmean

from tierwise.lab.experiment import load_dataset
from tierwise.lab.scoring import score_tier
from tierwise.lab.splits import compute_split_positions
from tierwise.lab.sweeping.objective import SELECTION_SHARE, Objective, select_thresholds
from tierwise.lab.sweeping.outcomes import compute_policy_metrics
from tierwise.lab.sweeping.sweep import build_outcome_table

RELATIVE_ACCURACY = 0.98


def evaluate_splits(path, tiers, splits):
    """Return the number of splits that met the objective, and the mean saving."""
    dataset = load_dataset(path, tiers)
    table, _ = build_outcome_table(
        dataset, [score_tier(dataset, tier) for tier in dataset.route.tiers]
    )
    success_count, savings = 0, []
    for seed in range(splits):
        selection_mask = compute_split_positions(dataset.traces, seed=seed) < SELECTION_SHARE
        thresholds = select_thresholds(
            table.select_tasks(selection_mask), Objective("keep", RELATIVE_ACCURACY)
        )
        held_out = table.select_tasks(~selection_mask)
        metrics = compute_policy_metrics(held_out.apply_thresholds(thresholds), held_out.cost[-1])
        success_count += bool(metrics.accuracy >= RELATIVE_ACCURACY * held_out.good[-1].mean())
        savings.append(metrics.saving)
    return success_count, fmean(savings)
