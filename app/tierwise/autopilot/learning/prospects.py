"""Forecasts which policy would repay the examples that it still needs."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from tierwise.autopilot.learning.campaign_state import Campaign, Race, Trial
from tierwise.autopilot.learning.fit_job import compute_fit_schedule
from tierwise.autopilot.learning.race import (
    MAX_CONSECUTIVE_FAILURES,
    MIN_GAIN,
    MIN_PILOT_EXAMPLES,
    OPTIMISM,
    PRICING_EXAMPLES,
    get_cost_ratio,
    get_gate_tiers,
    get_max_saving,
    get_next_fit_count,
    get_optimism,
    is_dropped,
    is_priced,
    sort_tiers_by_cost,
)
from tierwise.autopilot.learning.trial import (
    compute_saving,
    forecast_examples,
    get_trial_tiers,
)
from tierwise.routing.route import Route
from tierwise.signals.base import DECIDER
from tierwise.stats.certificates import compute_min_distinct_count

_MIN_HORIZON_REQUESTS = 6000
_MAX_INVESTMENT = 15  # in baseline requests, times 1 / tolerance
_MAX_INVESTMENT_SHARE = 0.1  # of the requests so far, if that is more
_ASSUMED_REFIT_GAIN = 0.05
_DECIDER_FACTOR = 4  # on horizon and investment: examples that test a decider train the next
# Before a fit shows otherwise, a gate is assumed to serve this share on this many more examples.
_ASSUMED_GATE_SHARE, _ASSUMED_GATE_EXAMPLES = 0.4, 15  # the latter times 1 / tolerance


class Prospect(NamedTuple):
    """A policy that more examples may certify."""

    needed_count: float
    gain: float  # over the certificate in force, as a share of the baseline cost
    value: float  # over the horizon and net of its examples, in baseline requests
    is_affordable: bool  # its examples may be collected at the full rate


class Economics(NamedTuple):
    """Costs are relative to a request's baseline cost."""

    saving: float  # of the certificate in force
    example_cost: float
    audit_cost: float
    horizon: float  # the requests over which examples must be repaid
    max_investment: float  # beyond this cost of examples, they are collected slowly

    def build_prospect(self, saving: float, needed_count: float) -> Prospect | None:
        gain = saving - self.saving
        if gain < MIN_GAIN or needed_count == math.inf:
            return None
        cost = needed_count * self.example_cost
        value = gain * self.horizon - cost
        return Prospect(needed_count, gain, value, value > 0 and cost <= self.max_investment)


def get_horizon(route: Route, race: Race) -> float:
    """A workload is expected to last as long again as it has so far."""
    # A stricter tolerance needs more examples, so whoever sets one expects to wait longer.
    min_horizon = _MIN_HORIZON_REQUESTS * max(0.05 / route.tolerance, 1)
    return max(race.request_count, min_horizon) * _get_decider_factor(race)


def _get_decider_factor(race: Race) -> float:
    is_tested = any(DECIDER in get_trial_tiers(trial) for trial in race.gate_trials)
    return _DECIDER_FACTOR if is_tested else 1


def get_max_investment(route: Route, race: Race) -> float:
    """Near the tolerance, forecasts are unreliable, so the cost that rests on one is limited."""
    limit = max(_MAX_INVESTMENT / route.tolerance, _MAX_INVESTMENT_SHARE * race.request_count)
    return limit * _get_decider_factor(race)


def find_trial_prospect(
    route: Route, trial: Trial, economics: Economics, is_probe: bool = False
) -> Prospect | None:
    """Return the trial's most valuable policy that more examples could certify."""
    optimism = -OPTIMISM if is_probe else get_optimism(route, trial)
    return _select_prospect(
        economics.build_prospect(
            compute_saving(trial, hypothesis, route, economics.audit_cost), needed_count
        )
        for hypothesis, needed_count in zip(
            trial.hypotheses, forecast_examples(trial, route, optimism), strict=True
        )
    )


def find_prospect(
    route: Route, campaign: Campaign, economics: Economics, is_probe: bool = False
) -> Prospect | None:
    """Return the most valuable policy that more examples could certify.

    With `is_probe`, only evidence counts, or sampling noise would restart learning repeatedly.
    """
    race = campaign.race
    prospects = []
    for tier in sort_tiers_by_cost(route, race):
        record = race.tiers[tier.model]
        if not is_priced(race, record) and not is_probe:
            is_reachable = record.failure_count < MAX_CONSECUTIVE_FAILURES
            prospects.append(economics.build_prospect(float(is_reachable), PRICING_EXAMPLES))
        elif is_dropped(route, tier, record):
            continue
        elif record.trial and record.trial.example_count >= MIN_PILOT_EXAMPLES:
            prospects.append(find_trial_prospect(route, record.trial, economics, is_probe))
        elif not is_probe:
            # The longer other tiers have failed to pass, the harder the task is for this one.
            needed_count = (1 if record.trial else 2) * compute_min_distinct_count(route.tolerance)
            needed_count += race.example_count - record.counts.total
            prospects.append(economics.build_prospect(get_max_saving(route, record), needed_count))
    prospects += [find_trial_prospect(route, t, economics, is_probe) for t in race.gate_trials]
    if not is_probe:
        prospects.append(_forecast_fit(route, campaign, economics))
    return _select_prospect(iter(prospects))


def _forecast_fit(route: Route, campaign: Campaign, economics: Economics) -> Prospect | None:
    """Value the gate that the next fit may find. Each fit that found none halves the hope."""
    race = campaign.race
    fit_count = get_next_fit_count(route, campaign, economics.saving)
    if fit_count is None:
        return None
    if race.has_new_signal:  # it outperformed the last on held-out requests
        remaining_count = max(fit_count - campaign.labels, 0)
        return economics.build_prospect(economics.saving + _ASSUMED_REFIT_GAIN, remaining_count)
    record = race.tiers[get_gate_tiers(route, race, economics.saving)[0]]
    # A new signal restarts the campaign, but the earlier campaigns' examples found no gate either.
    failed_count = 0 if economics.saving else race.example_count - campaign.labels
    tried_count = max(race.fitted_count, failed_count)
    earlier_count = sum(n <= tried_count for n in compute_fit_schedule(route.tolerance)[1:])
    good_share = 1 - record.counts.worse / max(record.counts.total, 1)
    share = max(good_share**4, _ASSUMED_GATE_SHARE * (not earlier_count))
    share = min(share, good_share, 2 * _ASSUMED_GATE_SHARE)
    gain = (share - get_cost_ratio(record) - economics.saving) / 2**earlier_count
    needed_count = max(fit_count - campaign.labels, 0) + _ASSUMED_GATE_EXAMPLES / route.tolerance
    return economics.build_prospect(economics.saving + gain, needed_count)


def _select_prospect(prospects: Iterator[Prospect | None]) -> Prospect | None:
    return max(filter(None, prospects), key=lambda p: (p.is_affordable, p.value), default=None)
