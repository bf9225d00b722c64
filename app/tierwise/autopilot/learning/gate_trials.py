"""Decides when gates are fitted, and which of the proposed trials start."""

import math
from functools import partial

import msgspec

from tierwise.autopilot.learning import race as racing
from tierwise.autopilot.learning.campaign_state import (
    Trial,
)
from tierwise.autopilot.learning.economics import build_economics, get_active_saving
from tierwise.autopilot.learning.fit_job import FitJob, compute_fit_schedule
from tierwise.autopilot.learning.judge_check import (
    is_judge_failing,
    is_judge_verified,
)
from tierwise.autopilot.learning.prospects import Economics, find_trial_prospect
from tierwise.autopilot.learning.trial import (
    update_p_values,
)
from tierwise.autopilot.pacing import needs_examples
from tierwise.autopilot.state import (
    RouteState,
)
from tierwise.autopilot.transition import StateTransition
from tierwise.routing.route import Route

_MAX_GATE_TRIALS = 2


def get_due_fit_job(route: Route, state: RouteState) -> FitJob | None:
    """Returns the same job until `apply_fit_result` runs, so a worker crash loses no fit."""
    campaign, race = state.campaign, state.campaign.race
    if not needs_examples(route, state) or is_judge_failing(race.judge):
        return None
    saving = get_active_saving(route, state)
    is_backlog = race.backlog_count >= compute_fit_schedule(route.tolerance)[0]
    if is_backlog:
        labels, tiers = race.backlog_count, []
    else:
        due_count = racing.get_next_fit_count(route, campaign, saving)
        if due_count is None or campaign.labels < due_count:
            return None
        # A fit that is late uses the examples that have arrived since, in coarse steps.
        labels = due_count * 2 ** int(math.log2(campaign.labels / due_count))
        tiers = racing.get_gate_tiers(route, race, saving)
    return FitJob(
        route.replace_signals(state.taught).model_dump(mode="json"),
        state.binding,
        campaign.number,
        campaign.fit_count,
        labels,
        tuple(tiers),
        race.group,
        build_economics(route, state).audit_cost,
        is_backlog,
    )


def consider_gate_trial(transition: StateTransition, proposed: Trial) -> None:
    """Start `proposed` if it promises more than the current trials. Only then is budget spent."""
    route, race = transition.route, transition.state.campaign.race
    delta = racing.get_gate_delta(race)
    proposed = msgspec.convert(msgspec.to_builtins(proposed), Trial)  # the result stays unchanged
    for hypothesis in proposed.hypotheses:
        hypothesis.delta *= delta
    update_p_values(proposed, route, is_judge_verified(race.judge))
    economics = build_economics(route, transition.state)
    get_value = partial(get_trial_value, route, economics=economics)
    is_started = get_value(proposed) > max(map(get_value, race.gate_trials), default=-math.inf)
    if is_started:
        # A forecast from few examples is optimistic, so the best current trial continues too.
        race.gate_trials.sort(key=get_value, reverse=True)
        race.gate_trials[_MAX_GATE_TRIALS - 1 :] = [proposed]
    # A trial that has placed bets has used its part of the budget, even if it is discarded.
    if is_started or proposed.tested_count:
        racing.spend_gate_delta(race)


def get_trial_value(route: Route, trial: Trial, economics: Economics) -> float:
    prospect = find_trial_prospect(route, trial, economics)
    return prospect.value if prospect else -math.inf
