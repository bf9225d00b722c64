"""Each tier's score, grade and cost per task, and the outcomes of thresholds on them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from tierwise.routing.certificate import UNGROUPED
from tierwise.routing.sampling import SamplingRates
from tierwise.training.arrays import BoolArray, FloatArray
from tierwise.training.dataset import ScoredExamples, TierColumn, compute_audit_rates

# One for each cheap tier; None means that the tier is not called.
Thresholds = tuple[float | None, ...]

_MAX_POLICIES = 20_000
_MAX_THRESHOLDS = 101


class PolicyOutcomes(NamedTuple):
    """One value for each task under a policy, or one mean for each policy of a grid."""

    good: FloatArray
    cost: FloatArray
    latency_s: FloatArray
    served: FloatArray  # cheaply
    false_stops: FloatArray  # served cheaply, and not good


@dataclass(frozen=True)
class OutcomeTable:
    """Each array has a row for each tier, and a column for each task."""

    tiers: tuple[str, ...]
    score: FloatArray  # -inf where no threshold may serve
    good: BoolArray
    cost: FloatArray
    latency_s: FloatArray  # NaN where unknown
    audit_rates: SamplingRates = field(default_factory=SamplingRates)

    def __len__(self) -> int:
        return int(self.good.shape[1])

    def select_tasks(self, tasks: BoolArray) -> Self:
        arrays = self.score[:, tasks], self.good[:, tasks], self.cost[:, tasks]
        return type(self)(self.tiers, *arrays, self.latency_s[:, tasks], self.audit_rates)

    @cached_property
    def examples(self) -> ScoredExamples:
        """The tasks as the certifier's dataset, which evaluates thresholds and net saving."""
        drafted = np.ones(len(self), dtype=bool)
        columns = tuple(
            TierColumn(
                model,
                None,
                score,
                ~good,
                cost,
                drafted,
                compute_audit_rates(self.audit_rates, score),
            )
            for model, score, good, cost in zip(
                self.tiers[:-1], self.score, self.good, self.cost, strict=False
            )
        )
        return ScoredExamples(columns, self.cost[-1], (UNGROUPED,) * len(self), audit_cost=1.0)

    def map_thresholds(self, thresholds: Thresholds) -> dict[str, float]:
        """Return the threshold of each called tier, by model name."""
        pairs = zip(self.tiers, thresholds, strict=False)
        return {model: threshold for model, threshold in pairs if threshold is not None}

    def find_serving_tiers(self, thresholds: Thresholds) -> NDArray[np.intp]:
        tier = np.full(len(self), len(thresholds))
        for column, _, served in self.examples.simulate_cascade(self.map_thresholds(thresholds)):
            tier[served] = self.tiers.index(column.model)
        return tier

    def apply_thresholds(self, thresholds: Thresholds) -> PolicyOutcomes:
        called = [threshold is not None for threshold in thresholds]
        return self.compute_outcomes(self.find_serving_tiers(thresholds), [*called, True])

    def compute_outcomes(self, tier: NDArray[np.intp], called: Sequence[bool]) -> PolicyOutcomes:
        """Charge each called tier up to and including the serving `tier`."""
        paid = np.array(called)[:, None] & (np.arange(len(self.tiers))[:, None] <= tier)
        good = self.good[tier, np.arange(len(self))]
        served = tier < len(self.tiers) - 1
        cost, latency_s = (values.sum(axis=0, where=paid) for values in (self.cost, self.latency_s))
        columns = good, cost, latency_s, served, served & ~good
        return PolicyOutcomes(*(column.astype(float) for column in columns))


class ThresholdGrid:
    """Every combination of score quantiles, in time linear in the tasks."""

    def __init__(self, table: OutcomeTable) -> None:
        gate_count = len(table.tiers) - 1
        size = min(_MAX_THRESHOLDS, int(_MAX_POLICIES ** (1 / gate_count)) - 1)
        self._table = table
        self._cutoffs = [_compute_quantiles(score, size) for score in table.score[:-1]]
        # Along a gate's axis, option i serves a task whose level is above i. The last option,
        # which serves none, means that the tier is not called.
        self._shape = tuple(len(cutoffs) + 1 for cutoffs in self._cutoffs)
        self._levels = [
            np.searchsorted(cutoffs, score, side="right")
            for cutoffs, score in zip(self._cutoffs, table.score, strict=False)
        ]
        self.means = self._compute_means()

    def get_thresholds(self, policy: int) -> Thresholds:
        options = np.unravel_index(policy, self._shape)
        return tuple(
            float(cutoffs[option]) if option < len(cutoffs) else None
            for cutoffs, option in zip(self._cutoffs, options, strict=True)
        )

    def _compute_means(self) -> PolicyOutcomes:
        table, last = self._table, len(self._cutoffs)
        good, cost, latency_s, served, false_stops = (np.zeros(self._shape) for _ in range(5))
        for tier in range(last):
            good += self._sum_by_policy(table.good[tier], tier, accepted=True)
            served += self._sum_by_policy(np.ones(len(table)), tier, accepted=True)
            false_stops += self._sum_by_policy(~table.good[tier], tier, accepted=True)
            called = np.indices(self._shape)[tier] < len(self._cutoffs[tier])
            cost += called * self._sum_by_policy(table.cost[tier], tier)
            latency_s += called * self._sum_by_policy(table.latency_s[tier], tier)
        good += self._sum_by_policy(table.good[last], last)
        cost += self._sum_by_policy(table.cost[last], last)
        latency_s += self._sum_by_policy(table.latency_s[last], last)
        sums = good, cost, latency_s, served, false_stops
        return PolicyOutcomes(*(total.ravel() / len(table) for total in sums))

    def _sum_by_policy(
        self, values: FloatArray | BoolArray, tier: int, accepted: bool = False
    ) -> FloatArray:
        """Sum `values` per policy, over the tasks that reach `tier` (and are `accepted`)."""
        axes = tier + accepted
        sums = np.zeros(self._shape[:axes])
        if axes:
            np.add.at(sums, tuple(self._levels[:axes]), values * 1.0)
        else:
            sums += values.sum()
        for axis in range(axes):
            sums = sums.cumsum(axis)
        if accepted:
            sums = sums[..., -1:] - sums
        return sums.reshape(sums.shape + (1,) * (len(self._shape) - axes))


def _compute_quantiles(scores: FloatArray, count: int) -> FloatArray:
    """Return quantiles that are observed scores, so that a threshold keeps ties together."""
    finite_scores = scores[np.isfinite(scores)]
    if not len(finite_scores):
        return finite_scores
    return np.unique(np.quantile(finite_scores, np.linspace(0, 1, count), method="lower"))


def find_pareto_front(means: PolicyOutcomes) -> list[int]:
    """Return the policies not dominated on cost, quality and latency, cheapest first."""
    # Rounded, so that summation order does not break ties.
    good, latency_s = means.good.round(12), np.nan_to_num(means.latency_s).round(12)
    front: list[int] = []
    for policy in np.lexsort((latency_s, -good, means.cost)).tolist():
        if not ((good[front] >= good[policy]) & (latency_s[front] <= latency_s[policy])).any():
            front.append(policy)
    return front
