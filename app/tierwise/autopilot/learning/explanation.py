"""Explains each cheap tier's result in a workload's race."""

import math
from enum import StrEnum

from msgspec import Struct

from tierwise.autopilot.learning import race as racing
from tierwise.autopilot.learning.campaign_state import Hypothesis, TierRecord, Trial
from tierwise.autopilot.learning.economics import build_economics
from tierwise.autopilot.learning.judge_check import format_judge_failure, is_judge_failing
from tierwise.autopilot.learning.trial import (
    Blocker,
    compute_saving,
    forecast_examples,
    get_blocker,
)
from tierwise.autopilot.state import RouteState
from tierwise.core.formatting import format_percent
from tierwise.routing.route import Route, TierSettings
from tierwise.stats.betting import compute_upper_bound
from tierwise.stats.certificates import compute_min_distinct_count, compute_trial_delta


class CandidateStatus(StrEnum):
    CERTIFIED = "certified"  # the certificate in force uses it
    TESTING = "testing"
    WAITING = "waiting"  # a cheaper tier is tested first
    TESTING_GATE = "testing_gate"
    TOO_MANY_LOSSES = "too_many_losses"
    LOSES_RARE_CLASS = "loses_rare_class"
    TOO_COSTLY = "too_costly"  # it would save no more than the current policy


class CandidateReport(Struct, frozen=True):
    """One cheap tier. The counts and rates cover all of its drafts, with no gate."""

    tier: str
    status: CandidateStatus
    examples: int
    worse: int
    better: int
    regression: float | None  # under `audit.metric`; None before its first example
    passing_tolerance: float | None  # the lowest at which these examples would certify it
    saving: float | None  # net, if it served every request, as a share of the baseline cost
    examples_needed: int | None  # to certify it at its observed rate; None if none would
    requests_needed: int | None  # the same, at the current sampling rate


def build_candidate_reports(
    route: Route, state: RouteState, label_rate: float = 0.0
) -> tuple[CandidateReport, ...]:
    """Return a report for each autopilot tier, cheapest first."""
    records = state.campaign.race.tiers
    tiers = sorted(
        racing.get_autopilot_tiers(route),
        key=lambda tier: racing.get_cost_ratio(records.get(tier.model) or TierRecord()),
    )
    return tuple(_build_report(route, state, tier, label_rate) for tier in tiers)


def _build_report(
    route: Route, state: RouteState, tier: TierSettings, label_rate: float
) -> CandidateReport:
    record = state.campaign.race.tiers.get(tier.model) or TierRecord()
    counts = max(record.counts, record.previous_counts or record.counts, key=lambda c: c.total)
    losses, trial = counts.get_losses(route.audit.metric), record.trial
    level = trial.hypotheses[0].delta if trial else compute_trial_delta(racing.UNGATED_DELTA, 0)
    saving = None
    if trial and trial.example_count:
        audit_cost = build_economics(route, state).audit_cost
        saving = compute_saving(trial, trial.hypotheses[0], route, audit_cost)
    elif record.baseline_usd:
        saving = 1 - racing.get_cost_ratio(record) - route.audit.min_rate
    status = _get_status(route, state, tier, record)
    needed_count = _forecast_tier(route, state, tier.model, status)
    return CandidateReport(
        tier.model,
        status,
        counts.total,
        counts.worse,
        counts.better,
        losses.mean if counts.total else None,
        compute_upper_bound(losses, level),
        saving,
        needed_count,
        math.ceil(needed_count / label_rate) if needed_count is not None and label_rate else None,
    )


def _get_status(
    route: Route, state: RouteState, tier: TierSettings, record: TierRecord
) -> CandidateStatus:
    race, saving = state.campaign.race, build_economics(route, state).saving
    if state.certificate and not state.incident and tier.model in state.certificate.gates:
        return CandidateStatus.CERTIFIED
    if racing.get_max_saving(route, record) <= saving + racing.MIN_GAIN:
        return CandidateStatus.TOO_COSTLY
    if _list_gate_forecasts(route, race.gate_trials, tier.model):
        return CandidateStatus.TESTING_GATE
    counts = max(record.counts, record.previous_counts or record.counts, key=lambda c: c.total)
    if racing.exceeds_tolerance(route, counts):
        return CandidateStatus.TOO_MANY_LOSSES
    if record.trial and _get_ungated_blocker(route, record.trial) == Blocker.RARE_CLASS:
        return CandidateStatus.LOSES_RARE_CLASS
    candidates = racing.select_candidates(route, race, saving)
    is_drafted = candidates is None or tier.model in candidates
    return CandidateStatus.TESTING if is_drafted else CandidateStatus.WAITING


def _get_ungated_blocker(route: Route, trial: Trial) -> Blocker | None:
    return get_blocker(trial, trial.hypotheses[0], route.tolerance)


def _list_gate_forecasts(route: Route, trials: list[Trial], tier: str) -> list[float]:
    return [
        count
        for trial in trials
        for policy, count in zip(trial.hypotheses, forecast_examples(trial, route), strict=True)
        if tier in policy.thresholds and count <= racing.MAX_EXAMPLES_TO_PASS / route.tolerance
    ]


def _forecast_tier(
    route: Route, state: RouteState, tier: str, status: CandidateStatus
) -> int | None:
    race = state.campaign.race
    if status == CandidateStatus.TESTING_GATE:
        return math.ceil(min(_list_gate_forecasts(route, race.gate_trials, tier)))
    trial = race.tiers[tier].trial if tier in race.tiers else None
    if status not in (CandidateStatus.TESTING, CandidateStatus.WAITING) or trial is None:
        return None
    count = next(forecast_examples(trial, route))
    return math.ceil(count) if count < math.inf else None


def explain_repeats(route: Route, state: RouteState) -> str | None:
    """Describe the lack of distinct requests, if it prevents every trial from passing."""
    loosest = [trial.hypotheses[-1] for trial in racing.iter_trials(state.campaign.race)]
    if not loosest or not all(_is_repetitive(route, hypothesis) for hypothesis in loosest):
        return None
    return (
        f"only {loosest[0].distinct_count} of the {loosest[0].tested.total} tested requests were "
        f"distinct, and a certificate needs {compute_min_distinct_count(route.tolerance)}"
    )


def _is_repetitive(route: Route, hypothesis: Hypothesis) -> bool:
    losses = hypothesis.tested.get_losses(route.audit.metric)
    min_count = compute_min_distinct_count(route.tolerance)
    return (
        hypothesis.distinct_count < min(min_count, losses.total / 3)
        and losses.mean <= route.tolerance
    )


def explain_failure(route: Route, state: RouteState) -> str:
    """Return a clause that says why no policy is worth more examples."""
    race = state.campaign.race
    if is_judge_failing(race.judge):
        return format_judge_failure(race.judge)
    if repeats := explain_repeats(route, state):
        return repeats
    reports = [report for report in build_candidate_reports(route, state) if report.examples]
    if not reports:
        return "no cheap tier produced a draft"
    affordable = [report for report in reports if report.status != CandidateStatus.TOO_COSTLY]
    if not affordable:
        return "their drafts cost more than serving them would save"
    best = min(affordable, key=lambda report: report.passing_tolerance or 1.0)
    if best.status == CandidateStatus.LOSES_RARE_CLASS:
        return f"{best.tier} misses too much of a response that the reference seldom gives"
    outcome = (
        f"proving a policy would take about {best.examples_needed:,} more examples, "
        "which would cost more than it saves"
        if best.examples_needed
        else "no gate found a large enough share of reliable drafts"
    )
    return f"the best tier, {best.tier}, {format_losses(route, best)}, and {outcome}"


def format_losses(route: Route, report: CandidateReport) -> str:
    """Return a predicate that compares the tier's observed rate with the tolerance."""
    return (
        f"was worse on {report.worse} and better on {report.better} of {report.examples} "
        f"examples, a {route.audit.metric} of {format_percent(report.regression or 0.0)} "
        f"against a tolerance of {format_percent(route.tolerance)}"
    )
