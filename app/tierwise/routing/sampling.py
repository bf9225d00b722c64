"""Samples the requests to audit, each with a known probability."""

import math

from pydantic import Field

from tierwise.core.audit_records import AuditSelection
from tierwise.core.settings import Proportion, Settings

# At the default rate, audits cost at most this share of the baseline cost.
MAX_AUDIT_COST_SHARE = 0.05


class ScoreStratum(Settings):
    """Scores under `below`, and in no lower stratum, are audited at `rate`."""

    below: Proportion
    rate: Proportion = Field(gt=0)


class SamplingRates(Settings):
    rate: Proportion = Field(0.05, gt=0)
    strata: tuple[ScoreStratum, ...] = ()

    @property
    def is_rate_given(self) -> bool:
        """Whether the configuration sets the rates. The default is lowered if audits are costly."""
        return "rate" in self.model_fields_set or bool(self.strata)

    def get_cost_factor(self, cost_share: float) -> float:
        """Return the factor on the rates, at which audits cost `cost_share` of the baseline."""
        if self.is_rate_given or cost_share <= MAX_AUDIT_COST_SHARE:
            return 1.0
        return MAX_AUDIT_COST_SHARE / cost_share

    # These run on every request, where plain loops are quicker than min and max.
    def get_base_rate(self, score: float) -> float:
        rate, ceiling = self.rate, math.inf
        for stratum in self.strata:
            if score < stratum.below < ceiling:
                rate, ceiling = stratum.rate, stratum.below
        return rate

    @property
    def min_rate(self) -> float:
        rate = self.rate
        for stratum in self.strata:
            if stratum.rate < rate:
                rate = stratum.rate
        return rate

    @property
    def max_rate(self) -> float:
        rate = self.rate
        for stratum in self.strata:
            if stratum.rate > rate:
                rate = stratum.rate
        return rate


class SamplingFactors(Settings):
    """A route's current sampling multipliers. They must be independent of the request."""

    pace: Proportion = 1.0  # scales the base rates down, to stay within the budget
    surge: float = Field(default=1.0, ge=1)  # scales them up, while the detector suspects a breach
    label_rate: Proportion = 0.0  # the probability that any request becomes a training example
    escalation_rate: Proportion = 0.0  # that a last-tier response is stored for a classifier


def compute_probability(
    rates: SamplingRates, factors: SamplingFactors, score: float | None
) -> float:
    """Return the selection probability. `score` is None unless a cheap tier served."""
    if score is None:
        return max(factors.label_rate, factors.escalation_rate)
    audit_probability = factors.pace * _clamp_surge(rates, factors) * rates.get_base_rate(score)
    return min(1.0, max(audit_probability, factors.label_rate))


def _clamp_surge(rates: SamplingRates, factors: SamplingFactors) -> float:
    if factors.pace * factors.surge * rates.max_rate > 1:
        return 1 / (factors.pace * rates.max_rate)
    return factors.surge


def draw_selection(
    rates: SamplingRates, factors: SamplingFactors, score: float | None, uniform: float
) -> AuditSelection | None:
    """Return the request's selection or None, given a fresh `uniform` in [0, 1).

    One draw decides both the audit and the training example, so every example is audited, and
    the selection probability is the larger of the two.
    """
    probability = compute_probability(rates, factors, score)
    if uniform >= probability:
        return None
    if score is None:
        return AuditSelection(probability, label=uniform < factors.label_rate)
    # The detector needs probability × weight and surge to be the same at every score, and
    # probability / surge to stay within the base rate, or examples would cause false alarms.
    surge, min_rate, label_rate = _clamp_surge(rates, factors), rates.min_rate, factors.label_rate
    min_probability = min(1.0, max(factors.pace * surge * min_rate, label_rate))
    return AuditSelection(
        probability,
        min_probability / probability,
        max(surge, label_rate / min_rate),
        uniform < label_rate,
    )
