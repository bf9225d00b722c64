"""Training examples with each tier's score, for vectorized threshold evaluation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from tierwise.autopilot.learning.examples import is_loss, score_draft
from tierwise.core.audit_records import TrainingExample
from tierwise.routing.preflight import Preflight
from tierwise.routing.route import Route
from tierwise.routing.sampling import SamplingRates
from tierwise.stats.saving import compute_net_saving
from tierwise.tiers.base import GateSettings
from tierwise.training.arrays import BoolArray, FloatArray


@dataclass(frozen=True)
class TierColumn:
    """One cheap tier's drafts, as arrays with one element per example."""

    model: str
    fixed_threshold: float | None  # None if autopilot selects the threshold
    score: FloatArray  # -inf where no threshold may serve
    bad: BoolArray
    cost: FloatArray
    drafted: BoolArray  # False where a preflight skips it
    audit_rate: FloatArray  # the probability of an audit, if the draft is served


class ThresholdResult(NamedTuple):
    served: int
    disagreements: int
    saving: float  # net of drafts and audits, in the unit of `ScoredExamples.baseline_cost`


@dataclass(frozen=True)
class ScoredExamples:
    columns: tuple[TierColumn, ...]
    baseline_cost: FloatArray
    groups: tuple[str, ...]
    audit_cost: float  # of one audit, as a multiple of the request's baseline cost

    def __len__(self) -> int:
        return len(self.groups)

    def select_rows(self, rows: BoolArray) -> Self:
        columns = tuple(
            TierColumn(
                column.model,
                column.fixed_threshold,
                column.score[rows],
                column.bad[rows],
                column.cost[rows],
                column.drafted[rows],
                column.audit_rate[rows],
            )
            for column in self.columns
        )
        groups = tuple(group for group, selected in zip(self.groups, rows, strict=True) if selected)
        return replace(self, columns=columns, baseline_cost=self.baseline_cost[rows], groups=groups)

    def select_group(self, group: str) -> Self:
        return self.select_rows(
            np.array([row_group == group for row_group in self.groups], dtype=bool)
        )

    def simulate_cascade(
        self, thresholds: Mapping[str, float]
    ) -> list[tuple[TierColumn, BoolArray, BoolArray]]:
        """Return each called tier with the masks of the rows that it drafts and serves."""
        pending, stages = np.ones(len(self), dtype=bool), []
        for column in self.columns:
            threshold = thresholds.get(column.model, column.fixed_threshold)
            if threshold is not None:
                drafted = pending & column.drafted
                served = drafted & (column.score >= threshold)
                pending &= ~served
                stages.append((column, drafted, served))
        return stages

    def apply_thresholds(self, thresholds: Mapping[str, float]) -> ThresholdResult:
        """Evaluate `thresholds` plus the fixed ones. A tier with neither is not called."""
        served_count = disagreements = 0
        saving = 0.0
        for column, drafted, served in self.simulate_cascade(thresholds):
            served_count += int(served.sum())
            disagreements += int(column.bad[served].sum())
            saving += self.compute_tier_saving(column, served, column.cost * drafted)
        return ThresholdResult(served_count, disagreements, saving)

    def compute_tier_saving(
        self, column: TierColumn, served: BoolArray, draft_cost: FloatArray
    ) -> float:
        """Return the net saving of serving the `served` rows from `column`."""
        baseline_cost = self.baseline_cost * served
        savings = compute_net_saving(
            baseline_cost=baseline_cost,
            serving_cost=draft_cost,
            audit_cost=baseline_cost * self.audit_cost,
            audit_rate=column.audit_rate,
        )
        return float(savings.sum())


def compute_audit_rates(rates: SamplingRates, scores: FloatArray) -> FloatArray:
    """Return the probability that a response served with each of `scores` is audited."""
    return np.array([rates.get_base_rate(score) for score in scores.tolist()], dtype=float)


def score_examples(
    route: Route,
    examples: Sequence[TrainingExample],
    signals: Mapping[str, GateSettings],
    preflights: Mapping[str, Preflight] | None = None,
    audit_cost: float = 1.0,
) -> ScoredExamples:
    """Score `examples`. Tiers absent from `signals` keep their stored scores.

    `audit_cost` is the cost of one audit, as a multiple of the baseline cost.
    """
    columns = []
    for index, tier in enumerate(route.cheap_tiers):
        drafts = [example.drafts[index] for example in examples]
        signal, preflight = signals.get(tier.model), (preflights or {}).get(tier.model)
        scores = [score_draft(signal, example, example.drafts[index]) for example in examples]
        score_array = np.array([-np.inf if score is None else score for score in scores])
        skipped = [
            bool(preflight and preflight.rejects_prompt(example.prompt)) for example in examples
        ]
        columns.append(
            TierColumn(
                tier.model,
                tier.threshold,
                score_array,
                np.array([is_loss(draft) for draft in drafts], dtype=bool),
                _impute_costs([draft.cost_usd for draft in drafts]),
                ~np.array(skipped, dtype=bool),
                compute_audit_rates(route.audit, score_array),
            )
        )
    baseline_cost = _impute_costs([example.last_usd for example in examples])
    if not baseline_cost.any() and not any(column.cost.any() for column in columns):
        baseline_cost = np.ones(len(examples))  # with free models, count avoided last-tier calls
    groups = tuple(example.group for example in examples)
    return ScoredExamples(tuple(columns), baseline_cost, groups, audit_cost)


def _impute_costs(costs: Sequence[float | None]) -> FloatArray:
    """Replace unknown costs with the mean of the known ones."""
    known = [cost for cost in costs if cost is not None]
    mean_cost = sum(known) / len(known) if known else 0.0
    return np.array([mean_cost if cost is None else cost for cost in costs], dtype=float)
