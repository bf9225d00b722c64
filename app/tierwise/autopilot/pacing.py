"""Sampling rates that satisfy `learning_cap` and spread `audit.daily_usd` over the day."""

import math
from collections.abc import Mapping

from tierwise.autopilot.learning.campaign_state import CampaignStage
from tierwise.autopilot.learning.economics import (
    estimate_audit_cost,
    estimate_example_cost,
    get_active_saving,
    get_mean_baseline_usd,
    is_serving_cheaply,
)
from tierwise.autopilot.learning.judge_check import get_control_rate
from tierwise.autopilot.learning.prospects import get_max_investment
from tierwise.autopilot.learning.race import select_candidates
from tierwise.autopilot.sequencing import get_surge
from tierwise.autopilot.state import (
    FAILING_DRAFT_COUNT,
    BlindCause,
    RouteState,
    TrafficSnapshot,
)
from tierwise.core.audit_records import AuditResult, PlanVersion
from tierwise.core.units import DAY_S
from tierwise.routing.plan import Plan
from tierwise.routing.route import Route
from tierwise.signals.base import DECIDER
from tierwise.stats.detector import TOKEN_REFILL_RATE

PROBE_COST_CAP = 1.02
_SLOW_COST_CAP = 1.05  # while a certificate is possible, but needs many costly examples

_BUDGET_SAFETY_FACTOR = 0.85  # of the margin under a cost cap, since costs are estimates
_ALLOCATED_SHARE = 0.95  # of the route's margin, since workloads' request rates are estimates
_REINVESTED_SHARE = 0.9  # of a certificate's saving, while examples for a better one repay
_CREDIT_WINDOW_REQUESTS = 100
_DECAY_REQUESTS = 1000
_DECAY_TIME_S = 3600
_MIN_PACE = 0.01  # a lower pace yields too few audits to monitor the route
_MIN_PROBE_RATE = 0.1
_BACKLOG_THRESHOLD = 1000
_DECIDER_WARMUP_SAMPLES = 2000
_MAX_FULL_RATE_SAMPLES = 10_000  # from then on, a falling share of escalations is stored
# While every cheap tier fails, samples serve only to detect a recovery.
_MAX_FAILING_LABEL_RATE, _FAILING_SAMPLE_INTERVAL_S = 0.02, 10
# The noise floor is measured quickly at first, and then kept up to date.
_NOISE_PAIRS, _INITIAL_NOISE_RATE, _NOISE_RATE = 200, 0.1, 0.02
_NOISELESS_PAIRS = 20  # if all of these agree, the quick measurement ends early


def update_cost_meter(
    route: Route, state: RouteState, audit_results: list[AuditResult], snapshot: TrafficSnapshot
) -> None:
    meter = state.meter
    state.campaign.cost_cap = snapshot.learning_share
    state.campaign.race.request_count += snapshot.requests
    meter.recent.add_snapshot(snapshot, decay=math.exp(-snapshot.requests / _DECAY_REQUESTS))
    meter.requests_per_second *= math.exp(-max(snapshot.now - state.stepped_at, 0) / _DECAY_TIME_S)
    meter.requests_per_second += snapshot.requests / _DECAY_TIME_S
    meter.credit_usd += (
        _get_cost_cap(route, state) * snapshot.top_tier_only_usd - snapshot.serving_usd
    )
    meter.audit_usd_today = snapshot.audit_usd_today
    meter.pending, meter.oldest_pending_s = snapshot.pending, snapshot.oldest_pending_s
    meter.sample_count += len(audit_results)
    for audit_result in audit_results:
        meter.credit_usd -= audit_result.cost_usd
        if audit_result.selection.label:
            meter.label_usd.add_value(audit_result.cost_usd, span=50)
        if audit_result.judgement and not audit_result.trial:
            meter.audit_usd.add_value(audit_result.cost_usd)


def allocate_learning(route: Route, states: Mapping[str, RouteState]) -> Mapping[str, float]:
    """Return each workload's `learning_share`, a cost cap like `route.learning_cap`.

    The route's total cost stays within `learning_cap`, so one workload's saving funds another's
    examples. Workloads are funded in order of the saving that one dollar of examples brings.
    """
    latest = max((state.stepped_at for state in states.values()), default=0.0)
    request_rates = {
        workload: state.meter.requests_per_second
        * math.exp((state.stepped_at - latest) / _DECAY_TIME_S)
        for workload, state in states.items()
    }
    spend_rates = {w: request_rates[w] * get_mean_baseline_usd(states[w].meter) for w in states}
    min_cap = min(PROBE_COST_CAP, route.learning_cap)
    caps = {w: min_cap if spend_rates[w] else route.learning_cap for w in states}
    learners = [w for w in states if spend_rates[w] and _is_funded(route, states[w])]
    budget = _ALLOCATED_SHARE * (route.learning_cap - min_cap) * sum(spend_rates.values())
    if route.mode == "serve":
        budget += sum(
            spend_rates[workload]
            * get_active_saving(route, state)
            * (1 - _REINVESTED_SHARE * (state.campaign.stage == CampaignStage.LEARNING))
            for workload, state in states.items()
            if not state.blind
        )
    learners.sort(key=lambda w: -request_rates[w] * _compute_return(route, states[w]))
    for workload in learners:
        demand = estimate_example_cost(states[workload].meter) / _BUDGET_SAFETY_FACTOR
        if _is_slow(route, states[workload]):
            demand = min(demand, max(_SLOW_COST_CAP - min_cap, 0.0))
        share = min(demand, max(budget, 0.0) / spend_rates[workload])
        budget -= share * spend_rates[workload]
        caps[workload] += share
    if budget > 0:  # a workload that starts to learn need not wait for the next allocation
        surplus = budget / (sum(spend_rates.values()) or 1)
        caps = {w: max(cap, min(cap + surplus, route.learning_cap)) for w, cap in caps.items()}
    return caps


def _is_funded(route: Route, state: RouteState) -> bool:
    """A workload with a certificate pays for its examples out of its own saving."""
    if state.incident or state.blind or route.mode == "observe":
        return state.campaign.stage != CampaignStage.PROBING
    return (
        needs_examples(route, state)
        and state.campaign.stage == CampaignStage.LEARNING
        and (not state.certificate or state.campaign.acceptance_dropped)
    )


def _compute_return(route: Route, state: RouteState) -> float:
    """Return the forecast gain for each unit of baseline cost that examples still need."""
    race = state.campaign.race
    if state.incident or race.needed_count is None:
        return math.inf
    # The first examples also pay for control pairs and for pricing every tier, so a cost above
    # that of one judge call would keep a new workload unfunded.
    cost = min(estimate_example_cost(state.meter), 1.0)
    # A test that has run long tends to run longer, whatever its forecast.
    expected_count = max(race.needed_count, 1) + race.example_count / 2
    return race.gain / (expected_count * cost or 1e-9)


def needs_examples(route: Route, state: RouteState) -> bool:
    return route.uses_autopilot and not state.pinned and state.campaign.stage != CampaignStage.DONE


def build_plan(route: Route, state: RouteState) -> Plan:
    pace, label_rate = _limit_sampling_rates(route, state, _compute_example_rate(route, state))
    race, is_learning = state.campaign.race, needs_examples(route, state)
    is_surge_disabled = state.incident is not None or route.mode != "serve"
    return Plan(
        binding=state.binding,
        stamp=PlanVersion(state.campaign.number, state.epoch, is_learning),
        certificate=state.certificate,
        alarm="breach" if state.incident else "blind" if _is_blind_by_audits(state) else None,
        bypassed=state.campaign.stage == CampaignStage.PROBING,
        pace=_round_rate(pace),
        surge=1.0 if is_surge_disabled else get_surge(state, route.tolerance),
        label_rate=_round_rate(label_rate),
        noise_rate=_get_noise_rate(route, state),
        escalation_rate=_round_rate(_get_escalation_rate(route, state)),
        taught=state.taught,
        candidates=select_candidates(route, race, get_active_saving(route, state))
        if is_learning
        else None,
        control_rate=get_control_rate(race.judge) if route.uses_autopilot else 0.0,
        allows_flex=not (is_serving_cheaply(route, state) or state.incident or state.blind),
    )


def _get_escalation_rate(route: Route, state: RouteState) -> float:
    """A last-tier response is a free example for a classifier, and its audit makes no call."""
    has_classifier = "classifier" in state.taught.get(DECIDER, ())
    if not has_classifier or state.pinned or state.blind or route.mode == "bypass":
        return 0.0
    if state.meter.pending > _BACKLOG_THRESHOLD:
        return 0.0
    return min(1.0, _MAX_FULL_RATE_SAMPLES / (state.meter.sample_count or 1))


def _is_blind_by_audits(state: RouteState) -> bool:
    """In an outage of the last tier, a retreat to that tier would fail every request."""
    return state.blind not in (None, BlindCause.OUTAGE)


def _get_cost_cap(route: Route, state: RouteState) -> float:
    probing = state.campaign.stage == CampaignStage.PROBING
    if probing:
        return min(PROBE_COST_CAP, route.learning_cap)
    cap = route.learning_cap if state.campaign.cost_cap is None else state.campaign.cost_cap
    return min(cap, _SLOW_COST_CAP) if _is_slow(route, state) else cap


def _is_slow(route: Route, state: RouteState) -> bool:
    """Return whether the next certificate costs more than may be spent at the full rate."""
    race, cost = state.campaign.race, estimate_example_cost(state.meter)
    max_investment = get_max_investment(route, race)
    remaining_cost, spent_cost = (race.needed_count or 0) * cost, race.example_count * cost
    if state.certificate:
        return remaining_cost > max_investment
    # An early forecast is too noisy to act on, and a nearly finished test is finished.
    return (
        min(spent_cost, remaining_cost) > max_investment / 3
        and spent_cost + remaining_cost > 2 * max_investment
    )


def get_audit_pace(route: Route, state: RouteState) -> float:
    """Return the factor on the default audit rate that holds audits to their share of the cost."""
    recent = state.meter.recent
    cheap_share = recent.cheap / recent.requests if recent.requests else 0.0
    if state.certificate:
        cheap_share = max(cheap_share, state.certificate.share)
    cost_share = route.audit.max_rate * cheap_share * estimate_audit_cost(state)
    return route.audit.get_cost_factor(cost_share)


def _compute_example_rate(route: Route, state: RouteState) -> float:
    """Return the share of requests to sample regardless of score, for examples and trials."""
    if route.mode == "bypass":
        return 0.0
    meter, stage = state.meter, state.campaign.stage
    base_rate = route.audit.min_rate * get_audit_pace(route, state)
    label_budget_ratio = (
        _BUDGET_SAFETY_FACTOR
        * (_get_cost_cap(route, state) - 1)
        * (1 if meter.credit_usd >= 0 else 0.25)
    )
    if stage == CampaignStage.LEARNING and not state.certificate and meter.credit_usd > 0:
        # The first examples overstate the cost of later ones, which leaves credit unspent.
        window_usd = get_mean_baseline_usd(meter) * _CREDIT_WINDOW_REQUESTS
        label_budget_ratio += meter.credit_usd / window_usd if window_usd else 0.0
    retreating = route.on_breach == "retreat" and route.mode == "serve"
    if needs_examples(route, state):
        # Probes back off, or a free tier that never certifies would be fitted indefinitely.
        backoff = max(0.5**state.campaign.failed_probes, _MIN_PROBE_RATE)
        # A decider with no usable examples must not cause every request to be stored.
        idle = route.decider and not (state.taught or state.campaign.labels)
        slow = stage == CampaignStage.REFINING or (
            idle and meter.label_usd.count > _DECIDER_WARMUP_SAMPLES
        )
        target_rate = base_rate if slow else backoff
        saves = state.certificate is not None and not state.campaign.acceptance_dropped
        if (
            stage == CampaignStage.LEARNING
            and state.certificate
            and saves
            and not _is_slow(route, state)
            and route.mode == "serve"
        ):
            # Examples cost the same at any rate, and sooner ones bring their gain sooner.
            label_budget_ratio = max(
                _REINVESTED_SHARE * state.certificate.saving,
                base_rate * estimate_example_cost(meter),
            )
    elif state.incident and retreating:
        target_rate = 1.0
    else:
        # A decider learns new tools and phrasings only from last-tier responses.
        target_rate = route.audit.rate if route.mode == "observe" or route.decider else 0.0
    if _is_blind_by_audits(state) and retreating:
        # One sample at a time is enough to notice that verdicts are back.
        target_rate = (
            0.0 if state.blind == BlindCause.STALLED and meter.pending else max(target_rate, 1.0)
        )
        target_rate = min(
            target_rate, max(base_rate, 1 / (1 + meter.pending + meter.requests_per_second))
        )
    failure_counts = (state.draft_failure_counts.get(tier.model, 0) for tier in route.cheap_tiers)
    if min(failure_counts, default=0) >= FAILING_DRAFT_COUNT:
        interval_rate = 1 / (1 + meter.requests_per_second * _FAILING_SAMPLE_INTERVAL_S)
        target_rate = min(target_rate, _MAX_FAILING_LABEL_RATE, interval_rate)
    cost = estimate_example_cost(meter)
    return min(target_rate, label_budget_ratio / cost) if cost else target_rate


def _limit_sampling_rates(
    route: Route, state: RouteState, label_rate: float
) -> tuple[float, float]:
    """Return the pace and label rate that the backlog and budget allow. Audits have priority."""
    meter, budget = state.meter, route.audit.daily_usd
    if state.blind == BlindCause.BUDGET:
        return 0.0, 0.0
    backlog_factor = min(1.0, _BACKLOG_THRESHOLD / (meter.pending or 1)) ** 2
    pace, label_rate = backlog_factor * get_audit_pace(route, state), label_rate * backlog_factor
    recent = meter.recent
    if budget is not None and recent.requests:
        baseline_usd = get_mean_baseline_usd(meter)
        audit_usd = meter.audit_usd.value if meter.audit_usd.count else baseline_usd
        label_usd = (
            estimate_example_cost(meter) * baseline_usd if baseline_usd else meter.label_usd.value
        )
        remaining_usd = budget - meter.audit_usd_today - meter.pending * audit_usd
        remaining_requests = 1 + meter.requests_per_second * (DAY_S - state.stepped_at % DAY_S)
        budget_per_request_usd = max(remaining_usd, 0.0) / remaining_requests
        audit_per_request_usd = (
            TOKEN_REFILL_RATE * route.audit.max_rate * recent.cheap / recent.requests * audit_usd
        )
        if audit_per_request_usd:
            pace = min(pace, budget_per_request_usd / audit_per_request_usd)
        if label_usd:
            min_label_rate = _MIN_PACE * route.audit.min_rate
            label_rate = min(
                label_rate,
                max(
                    (budget_per_request_usd - pace * audit_per_request_usd) / label_usd,
                    min_label_rate,
                ),
            )
    return max(pace, _MIN_PACE), label_rate


def _get_noise_rate(route: Route, state: RouteState) -> float:
    if route.audit.noise_rate is not None:
        return route.audit.noise_rate
    if not route.uses_autopilot or state.campaign.stage == CampaignStage.PROBING:
        return 0.0
    race = state.campaign.race
    if route.audit.metric == "regression" and race.judged_count > race.example_count / 2:
        return 0.0  # judged against itself, a reference has no regression
    initial_count = _NOISE_PAIRS if state.noise.disagreements else _NOISELESS_PAIRS
    return _INITIAL_NOISE_RATE if state.noise.count < initial_count else _NOISE_RATE


def _round_rate(rate: float) -> float:
    """Round to two significant digits, so that the plan seldom changes."""
    return float(f"{rate:.2g}")
