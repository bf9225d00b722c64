"""Applies verdicts to the detector, opens and closes incidents, and detects stopped audits."""

from tierwise.auditing.budget import has_budget
from tierwise.autopilot import availability, sequencing
from tierwise.autopilot.learning.lifecycle import (
    close_incident,
    open_incident,
    record_withdrawal,
    start_campaign,
)
from tierwise.autopilot.state import (
    BlindCause,
    DetectorInput,
    DisagreementCount,
    EventKind,
    TrafficSnapshot,
)
from tierwise.autopilot.transition import StateTransition
from tierwise.core.audit_records import AuditResult, Verdict
from tierwise.core.formatting import format_percent
from tierwise.routing.route import Route
from tierwise.stats.detector import ALERT_THRESHOLD, BreachDetector
from tierwise.stats.intervals import (
    Estimate,
    WeightedCount,
    compute_wilson_interval,
    estimate_regression,
)

_MAX_CONSECUTIVE_MISSING = 10
_MIN_MISSING_SAMPLE_SIZE = 100


def record_audit(transition: StateTransition, audit_result: AuditResult) -> DetectorInput | None:
    """Record a completed audit, and return its input to the detector if it has one."""
    state = transition.state
    if audit_result.stamp.epoch != state.epoch:
        return None
    if audit_result.noise and audit_result.noise != Verdict.MISSING:
        _record_noise(transition, audit_result.noise)
    trial = audit_result.trial
    if trial and transition.route.mode == "observe":
        state.shadow_totals.requests += 1
        state.shadow_totals.cheap += trial.verdict is not None
        state.shadow_totals.saving_usd += trial.saving_usd
        state.shadow_totals.baseline_usd += trial.last_usd
    verdict = audit_result.judgement.verdict if audit_result.judgement else trial and trial.verdict
    # Responses served under a withdrawn certificate are no evidence about the current gates.
    if not verdict or audit_result.stamp.campaign != state.campaign.number:
        return None
    selection = audit_result.selection
    return DetectorInput(verdict, selection.weight, selection.surge, selection.label)


def advance_detector(transition: StateTransition) -> None:
    state = transition.state
    while observations := sequencing.pop_committable(state, transition.route.tolerance):
        campaign_number = state.campaign.number
        for observation in observations:
            _update_detector(transition, observation)
        if state.campaign.number != campaign_number:
            state.buffer = []


def _update_detector(transition: StateTransition, observation: DetectorInput | None) -> None:
    state, tolerance = transition.state, transition.route.tolerance
    verdict = observation.verdict if observation else Verdict.MISSING
    before = state.detector
    after = sequencing.apply_observation(before, observation, tolerance)
    state.detector = after
    if not before.open and before.evidence < 1 / tolerance:
        state.suspect_counts = DisagreementCount()
    if verdict != Verdict.MISSING:
        state.suspect_counts.count += 1
        state.suspect_counts.disagreements += verdict == Verdict.DISAGREE
    counts = state.suspect_counts
    if after.open != before.open:
        state.suspect_counts = DisagreementCount()
    if after.open and not before.open:
        _report_breach(transition, counts)
    elif before.open and not after.open:
        close_incident(
            transition,
            f"{counts.disagreements} of the {counts.count} cheap responses audited since it opened "
            f"disagreed, and the latest show a rate under the tolerance of "
            f"{format_percent(tolerance)}.",
            audits=counts.count,
            disagreements=counts.disagreements,
        )


def _report_breach(transition: StateTransition, counts: DisagreementCount) -> None:
    state, route = transition.state, transition.route
    message = (
        f"{counts.disagreements} of the last {counts.count} audited responses disagreed with the "
        f"reference, against a tolerance of {format_percent(route.tolerance)}."
    )
    evidence = {
        "audits": counts.count,
        "disagreements": counts.disagreements,
        "tolerance": route.tolerance,
        "evidence": state.detector.evidence,
        "pages_at": ALERT_THRESHOLD,
    }
    record_withdrawal(transition)
    if route.mode == "serve":
        open_incident(transition, message, **evidence)
        return
    transition.emit_event(
        EventKind.WOULD_BREACH, f"Serving would have paged: {message}", **evidence
    )
    state.detector = BreachDetector(tokens=state.detector.tokens)
    if route.uses_autopilot and not state.pinned:
        state.epoch += 1
        start_campaign(transition, "the certified gates would have exceeded the tolerance")


def record_verdicts(transition: StateTransition, verdicts: list[Verdict]) -> None:
    state = transition.state
    if not verdicts:
        return
    if set(verdicts) == {Verdict.MISSING}:
        state.consecutive_missing_count += 1
    else:
        state.consecutive_missing_count, state.verdict_at = 0, transition.now
    state.missing.add_value(Verdict.MISSING in verdicts)
    share, limit = state.missing.value, transition.route.tolerance / 2
    if share < limit / 2:
        state.missing_reported = False
    elif (
        share > limit
        and state.missing.count >= _MIN_MISSING_SAMPLE_SIZE
        and not state.missing_reported
    ):
        state.missing_reported = True
        transition.emit_event(
            EventKind.VERDICTS_MISSING,
            f"{format_percent(share)} of recent audits ended without a verdict, which widens the "
            "interval and would delay an alert. Check the reference and the judge.",
            missing_share=share,
        )


def estimate_noise(route: Route, noise: DisagreementCount) -> Estimate:
    """Estimate the `audit.metric` of the reference against itself. `noise.count` is positive."""
    if route.audit.metric == "disagreement" or not noise.better:
        return compute_wilson_interval(noise.disagreements + noise.better, noise.count)
    agree_count = noise.count - noise.disagreements - noise.better
    counts = (agree_count, noise.disagreements, 0, noise.better)
    regression = estimate_regression(
        *(WeightedCount.from_probability(1, count) for count in counts)
    )
    assert regression
    return Estimate(regression.estimate, regression.low, regression.high, noise.count)


def _record_noise(transition: StateTransition, verdict: Verdict) -> None:
    state, tolerance = transition.state, transition.route.tolerance
    state.noise.count += 1
    state.noise.disagreements += verdict == Verdict.DISAGREE
    state.noise.better += verdict == Verdict.BETTER
    floor = estimate_noise(transition.route, state.noise)
    if floor.low > tolerance and floor.n >= 20 and not state.noise_reported:
        state.noise_reported = True
        transition.emit_event(
            EventKind.NOISE_FLOOR,
            f"The reference disagreed with its own second response in "
            f"{state.noise.disagreements + state.noise.better} of {floor.n} pairs "
            f"(a {transition.route.audit.metric} of {format_percent(floor.value)}), "
            f"so the tolerance of {format_percent(tolerance)} "
            "asks more of a cheap tier than the reference can do. Raise `tolerance`, or lower "
            "the requests' temperature.",
            noise_floor=floor.value,
            low=floor.low,
            pairs=floor.n,
        )


def check_audit_health(transition: StateTransition, snapshot: TrafficSnapshot) -> None:
    """Set `state.blind` when audits stop, and clear it when verdicts resume."""
    state, route, previous_cause = transition.state, transition.route, transition.state.blind
    wait_s = min(snapshot.oldest_pending_s, transition.now - state.verdict_at)
    # Time spent waiting for the budget does not count toward the stall timeout.
    if previous_cause == BlindCause.BUDGET:
        wait_s, state.verdict_at = 0.0, transition.now
    failing = state.consecutive_missing_count >= _MAX_CONSECUTIVE_MISSING
    stalled = wait_s > route.audit.blind_after_s or (
        previous_cause in (BlindCause.STALLED, BlindCause.OUTAGE)
        and state.verdict_at < transition.now
    )
    has_worker = availability.has_worker(transition) or wait_s <= route.audit.blind_after_s
    cause = ""
    if route.mode == "bypass" or not route.cheap_tiers:
        state.blind = None
    elif not has_budget(
        route.audit.daily_usd, snapshot.audit_usd_today, snapshot.typical_audit_usd
    ):
        state.blind = BlindCause.BUDGET
        cause = f"today's audit budget of ${route.audit.daily_usd:g} is spent until midnight UTC"
    elif (failing or stalled) and has_worker and availability.detect_outage(transition):
        state.blind = BlindCause.OUTAGE
        cause = f"the last tier, {route.last_model}, is not responding"
    elif failing:
        state.blind = BlindCause.FAILING
        cause = (
            f"the last {state.consecutive_missing_count} got no verdict; "
            "check the reference and the judge"
        )
    elif stalled:
        state.blind = BlindCause.STALLED
        suspect = "the reference and the judge" if snapshot.leased else "that a worker is running"
        cause = f"none has finished for {wait_s:.0f} s; check {suspect}"
    else:
        state.blind = None
    if state.blind and (
        not previous_cause
        or (previous_cause == BlindCause.OUTAGE) != (state.blind == BlindCause.OUTAGE)
    ):
        retreat = route.on_breach == "retreat" and (
            state.blind != BlindCause.OUTAGE or state.incident
        )
        action = (
            f"{route.last_model} serves everything"
            if retreat
            else "Cheap responses are not audited"
        )
        transition.emit_event(
            EventKind.BLIND,
            f"Audits have stopped: {cause}. {action} until verdicts return.",
            cause=state.blind,
            pending=snapshot.pending,
            audit_usd_today=snapshot.audit_usd_today,
        )
    elif previous_cause and not state.blind:
        transition.emit_event(
            EventKind.SIGHTED, "The route is no longer blind.", cause=previous_cause
        )
