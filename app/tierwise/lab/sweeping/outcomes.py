"""A policy's metrics, confidence intervals and error rates on a set of tasks."""

import math

import numpy as np
from msgspec import Struct

from tierwise.lab.sweeping.table import OutcomeTable, PolicyOutcomes, Thresholds
from tierwise.stats.intervals import Estimate, compute_wilson_interval
from tierwise.training.arrays import BoolArray, FloatArray

_Z95 = 1.96


class PolicyMetrics(Struct, frozen=True, kw_only=True):
    """Means over tasks. Without gold answers, `accuracy` is agreement with the last tier."""

    served_share: float
    accuracy: float
    saving: float  # a share of the baseline cost, net of rejected drafts, before audits
    cost: float
    latency_s: float | None


class PolicyErrorRates(Struct, frozen=True):
    """A rate is None if its denominator is 0."""

    false_stops: Estimate | None  # not good, of those served cheaply
    stops_below_sufficient: Estimate | None  # of those that some tier gets right
    needless_escalations: Estimate | None  # past a tier that was good, of all tasks
    rescue_rate: Estimate | None  # ends good, of the first tier's escalated errors
    shared_errors: Estimate | None  # the last tier errs too, of the first tier's errors


def compute_policy_metrics(outcomes: PolicyOutcomes, baseline_cost: FloatArray) -> PolicyMetrics:
    good, cost, latency_s, served, _ = (float(np.mean(values)) for values in outcomes)
    return PolicyMetrics(
        served_share=served,
        accuracy=good,
        saving=1 - cost / float(baseline_cost.mean()),
        cost=cost,
        latency_s=None if math.isnan(latency_s) else latency_s,
    )


def find_sufficient_tiers(table: OutcomeTable) -> FloatArray:
    """Return the index of each task's first good tier, or infinity if there is none."""
    return np.where(table.good.any(axis=0), table.good.argmax(axis=0), np.inf)


def compute_error_rates(table: OutcomeTable, thresholds: Thresholds) -> PolicyErrorRates:
    serving_tiers, sufficient = table.find_serving_tiers(thresholds), find_sufficient_tiers(table)
    good, cheap = table.apply_thresholds(thresholds).good > 0, serving_tiers < len(thresholds)
    first_tier_errors = ~table.good[0]
    return PolicyErrorRates(
        estimate_rate(~good[cheap]),
        estimate_rate((serving_tiers < sufficient)[np.isfinite(sufficient)]),
        estimate_rate(serving_tiers > sufficient),
        estimate_rate(good[first_tier_errors & (serving_tiers > 0)]),
        estimate_rate(~table.good[-1][first_tier_errors]),
    )


def estimate_rate(events: BoolArray) -> Estimate | None:
    return compute_wilson_interval(int(events.sum()), len(events)) if len(events) else None


def estimate_ratio(numerator: FloatArray, denominator: FloatArray) -> Estimate | None:
    """Estimate a ratio of sums over the same tasks, with a delta-method interval."""
    if not denominator.any():
        return None
    value = float(numerator.sum() / denominator.sum())
    margin = (
        _Z95
        * math.sqrt(float(((numerator - value * denominator) ** 2).sum()))
        / float(denominator.sum())
    )
    return Estimate(value, value - margin, value + margin, len(denominator))
