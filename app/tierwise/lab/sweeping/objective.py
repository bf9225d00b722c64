"""Selects thresholds that meet an objective, with a margin for sampling error."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tierwise.core.errors import UsageError
from tierwise.lab.sweeping.table import OutcomeTable, PolicyOutcomes, ThresholdGrid, Thresholds
from tierwise.training.arrays import FloatArray

ObjectiveKind = Literal["keep", "within", "accuracy", "budget", "tolerance"]

# An even split minimizes the combined standard error of selection and holdout.
SELECTION_SHARE = 0.5
# A one-sided 90% bound on what a new sample, as large as the held-out part, would show.
_Z_SCORE = 1.2816 / math.sqrt(1 - SELECTION_SHARE)

_DESCRIPTION_TEMPLATES = {
    "keep": "the cheapest that keeps {} of the last tier's {measure}",
    "within": "the cheapest within {} of the best tier's {measure}",
    "accuracy": "the cheapest with {measure} of at least {}",
    "budget": "the best {measure} for at most {} of the last tier's cost",
    "tolerance": "the cheapest with at most {} {fault} among cheaply served answers",
}


@dataclass(frozen=True)
class Objective:
    kind: ObjectiveKind
    value: float

    def __post_init__(self) -> None:
        if self.kind not in _DESCRIPTION_TEMPLATES:
            raise UsageError(
                f"the objective {self.kind!r} is none of {', '.join(_DESCRIPTION_TEMPLATES)}"
            )
        if not 0 <= self.value <= 1:
            raise UsageError(f"{self.kind}: write a share from 0 to 1, not {self.value:g}")

    def format_description(self, metric_name: str, error_name: str) -> str:
        return _DESCRIPTION_TEMPLATES[self.kind].format(
            f"{self.value * 100:g}%", measure=metric_name, fault=error_name
        )

    def compute_slack(
        self, policy: PolicyOutcomes, good: FloatArray, baseline_cost: FloatArray
    ) -> FloatArray:
        """Return the slack; the objective requires a mean of at least 0.

        `good` belongs to the comparison tier.
        """
        match self.kind:
            case "keep":
                return policy.good - self.value * good
            case "within":
                return policy.good - good + self.value
            case "accuracy":
                return policy.good - self.value
            case "budget":
                return self.value * baseline_cost - policy.cost
            case "tolerance":
                return self.value * policy.served - policy.false_stops

    def find_comparison_tier(self, table: OutcomeTable) -> int:
        """Return the index of the tier that the objective is measured against."""
        from_last = int(table.good.mean(axis=1)[::-1].argmax()) if self.kind == "within" else 0
        return len(table.tiers) - 1 - from_last

    def compute_task_slacks(
        self, table: OutcomeTable, thresholds: Thresholds, comparison_tier: int
    ) -> FloatArray:
        return self.compute_slack(
            table.apply_thresholds(thresholds), table.good[comparison_tier] * 1.0, table.cost[-1]
        )


def select_thresholds(table: OutcomeTable, objective: Objective) -> Thresholds | None:
    """Return the best thresholds, or None if no policy provably meets `objective`."""
    grid, comparison_tier = ThresholdGrid(table), objective.find_comparison_tier(table)
    means = grid.means
    slack = objective.compute_slack(
        means, table.good[comparison_tier].mean(), table.cost[-1].mean()
    )
    keys = (means.cost, -means.good) if objective.kind == "budget" else (-means.good, means.cost)
    order = np.lexsort(keys)
    for policy in order[slack[order] > -1e-12].tolist():
        thresholds = grid.get_thresholds(policy)
        slacks = objective.compute_task_slacks(table, thresholds, comparison_tier)
        # A sample with no loss has zero variance, so one unobserved loss is added.
        allows_unseen_loss = objective.kind != "budget" and bool(means.served[policy])
        variance = (slacks.var() + allows_unseen_loss / len(slacks)) / len(slacks)
        if slacks.mean() >= _Z_SCORE * math.sqrt(variance) - 1e-12:
            return thresholds
    return None


def find_nearest_thresholds(table: OutcomeTable, objective: Objective) -> Thresholds:
    """For an infeasible objective, return the cheapest or the most accurate policy."""
    grid = ThresholdGrid(table)
    keys = (-grid.means.good, grid.means.cost)
    return grid.get_thresholds(
        int(np.lexsort(keys if objective.kind == "budget" else keys[::-1])[0])
    )
