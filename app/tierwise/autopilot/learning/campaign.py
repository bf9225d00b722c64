"""Advances a campaign as its examples and fits complete."""

import math
from bisect import insort
from collections.abc import Iterator

from msgspec.structs import replace

from tierwise.autopilot.compatibility import compute_policy_digest
from tierwise.autopilot.learning import race as racing
from tierwise.autopilot.learning.campaign_state import (
    CampaignStage,
    ClassAudits,
    Hypothesis,
    QueuedExample,
    TierRecord,
    Trial,
)
from tierwise.autopilot.learning.class_audits import record_class_audit
from tierwise.autopilot.learning.economics import build_economics
from tierwise.autopilot.learning.explanation import explain_failure
from tierwise.autopilot.learning.fit_job import FitResult, compute_fit_schedule
from tierwise.autopilot.learning.gate_trials import (
    consider_gate_trial,
    get_due_fit_job,
    get_trial_value,
)
from tierwise.autopilot.learning.judge_check import (
    format_judge_failure,
    is_judge_failing,
    record_control,
)
from tierwise.autopilot.learning.lifecycle import (
    bypass_route,
    emit_bypass,
    issue_certificate,
    open_incident,
    record_withdrawal,
    start_campaign,
)
from tierwise.autopilot.learning.prospects import find_prospect
from tierwise.autopilot.learning.taught_fits import restore_taught_fits, strip_taught_fits
from tierwise.autopilot.learning.trial import (
    build_thresholds,
    compute_saving,
    compute_share,
    decode_gates,
    get_trial_tiers,
    iter_certified,
)
from tierwise.autopilot.pacing import needs_examples
from tierwise.autopilot.state import (
    EventKind,
    RouteState,
)
from tierwise.autopilot.transition import StateTransition
from tierwise.core.audit_records import AuditResult
from tierwise.routing.certificate import Certificate
from tierwise.routing.route import Route

_MAX_QUEUE_LENGTH = 256
_DECIDER_WAIT_EXAMPLES = 300
_REVIEW_INTERVAL = 5  # examples between reviews of whether learning repays


def count_example(
    transition: StateTransition, audit_result: AuditResult, seq: int | None = None
) -> None:
    """Apply a completed audit to the campaign. `seq` is its position in request order."""
    state, route, plan_version = transition.state, transition.route, audit_result.stamp
    _record_learning_cost(transition, audit_result)
    if not route.uses_autopilot:
        return
    campaign = state.campaign
    racing.synchronize_race(route, campaign)
    if audit_result.control is not None:
        record_control(campaign.race.judge, audit_result.control)
        _check_judge(transition)
    if plan_version.campaign != state.campaign.number:
        return
    if message := record_class_audit(route, state, audit_result):
        _report_class_breach(transition, message)
        return
    if audit_result.label:
        campaign.labels += 1
        queued = QueuedExample(seq or 0, audit_result.label, audit_result.used_judge)
        insort(campaign.race.queue, queued, key=lambda entry: entry.seq)
    for queued in _pop_ordered_examples(state, seq):
        if needs_examples(route, state):
            racing.add_example(route, campaign.race, queued.example, queued.used_judge)


def advance_race(transition: StateTransition) -> None:
    """Act on the examples of this step: issue a certificate, and start or stop learning."""
    race = transition.state.campaign.race
    if race.settled_count == race.example_count:
        return
    is_review_due = race.example_count // _REVIEW_INTERVAL > race.settled_count // _REVIEW_INTERVAL
    race.settled_count = race.example_count
    if needs_examples(transition.route, transition.state):
        racing.synchronize_race(transition.route, transition.state.campaign)
        if _certify_best_policy(transition) or is_review_due:
            _review_stage(transition)


def _pop_ordered_examples(state: RouteState, completed_seq: int | None) -> Iterator[QueuedExample]:
    """Yield the examples that no pending audit precedes.

    Only a disagreement needs the judge, so in order of completion the agreements would come first.
    """
    pending_seqs = (audit.seq for audit in state.buffer if audit.observation is None)
    first_pending_seq = min(
        (seq for seq in pending_seqs if seq is not None and seq != completed_seq), default=math.inf
    )
    queue = state.campaign.race.queue
    while queue and (queue[0].seq < first_pending_seq or len(queue) > _MAX_QUEUE_LENGTH):
        yield queue.pop(0)


def _check_judge(transition: StateTransition) -> None:
    """Withdraw a certificate whose evidence and audits come from a judge that now fails."""
    state = transition.state
    race = state.campaign.race
    if is_judge_failing(race.judge) and race.has_certified and not state.pinned:
        bypass_route(transition, format_judge_failure(race.judge))


def _report_class_breach(transition: StateTransition, message: str) -> None:
    record_withdrawal(transition)
    transition.state.campaign.class_audits = ClassAudits()
    if transition.route.mode == "serve":
        open_incident(transition, message, tolerance=transition.route.tolerance)
    else:
        transition.emit_event(EventKind.WOULD_BREACH, f"Serving would have paged: {message}")
        if not transition.state.pinned:
            start_campaign(transition, "the certified gates would have lost a rare class")


def _record_learning_cost(transition: StateTransition, audit_result: AuditResult) -> None:
    state, plan_version = transition.state, audit_result.stamp
    if plan_version.learning and audit_result.selection.label:
        # Subtract the expected cost of routine audits.
        served = audit_result.judgement and not audit_result.trial
        routine_rate = (
            transition.route.audit.get_base_rate(audit_result.score or 0) if served else 0.0
        )
        state.learning_usd += audit_result.cost_usd * max(
            1 - routine_rate / audit_result.selection.probability, 0
        )


def _certify_best_policy(transition: StateTransition) -> bool:
    """Issue the certified policy that saves most, if it improves on the one in force."""
    state, route = transition.state, transition.route
    race = state.campaign.race
    if is_judge_failing(race.judge):
        return False
    economics = build_economics(route, state)
    certified = [
        (compute_saving(trial, hypothesis, route, economics.audit_cost), trial, hypothesis)
        for trial in racing.iter_trials(race)
        for hypothesis in iter_certified(trial, route)
        if not racing.lacks_protected_class(race, trial)
    ]
    if not certified:
        return False
    saving, trial, hypothesis = max(certified, key=lambda entry: entry[0])
    if saving < economics.saving + racing.MIN_GAIN:
        return False
    certificate = _build_certificate(transition, trial, hypothesis, saving)
    active = state.certificate if race.has_certified else None
    if active and compute_policy_digest(certificate) == compute_policy_digest(active):
        state.certificate = replace(active, saving=saving)
        return False
    issue_certificate(transition, certificate)
    race.has_certified = True
    state.campaign.stage, state.meter.credit_usd = CampaignStage.LEARNING, 0.0
    state.campaign.class_audits.frequencies = {
        key: count / trial.tested_count for key, count in trial.class_counts.items()
    }
    return True


def _build_certificate(
    transition: StateTransition, trial: Trial, hypothesis: Hypothesis, saving: float
) -> Certificate:
    gates = restore_taught_fits(decode_gates(trial.gates), transition.state.taught)
    return Certificate(
        transition.state.binding,
        {tier: gates[tier] for tier in hypothesis.thresholds},
        {transition.state.campaign.race.group: build_thresholds(hypothesis)},
        compute_share(trial, hypothesis),
        saving,
        metric=transition.route.audit.metric,
    )


def _review_stage(transition: StateTransition) -> None:
    """Collect examples at full rate only while a policy is likely to repay them."""
    state, route = transition.state, transition.route
    campaign, race = state.campaign, state.campaign.race
    is_probe = campaign.stage == CampaignStage.PROBING
    is_judge_usable = not is_judge_failing(race.judge)
    prospect = find_prospect(route, campaign, build_economics(route, state), is_probe)
    race.needed_count, race.gain = (prospect.needed_count, prospect.gain) if prospect else (None, 0)
    campaign.required_label_count = (
        campaign.labels + math.ceil(prospect.needed_count) if prospect else None
    )
    if is_judge_usable and prospect and prospect.value > 0:
        if is_probe:
            transition.emit_event(
                EventKind.LEARNING,
                "Learning resumes, because probes suggest that a cheap tier could now pay.",
                campaign=campaign.number,
            )
            state.meter.credit_usd = 0.0
        campaign.stage, race.failure_reason = CampaignStage.LEARNING, None
    elif get_due_fit_job(route, state) or _is_awaiting_decider(route, state):
        return
    elif state.certificate and not state.incident:
        campaign.stage = CampaignStage.REFINING if prospect else CampaignStage.DONE
    elif not is_probe:
        _start_probing(transition, explain_failure(route, state))
    elif campaign.labels >= race.probe_start + compute_fit_schedule(route.tolerance)[1]:
        _start_probe_round(transition)


def _is_awaiting_decider(route: Route, state: RouteState) -> bool:
    """An untrained decider has no drafts, and needs the stored requests of this campaign."""
    is_untrained = route.decider and route.decider.get_untrained_reason() and not state.taught
    return bool(is_untrained) and state.campaign.labels < _DECIDER_WAIT_EXAMPLES


def _start_probing(transition: StateTransition, reason: str) -> None:
    state = transition.state
    labels = state.campaign.labels
    state.campaign.stage, state.campaign.race.failure_reason = CampaignStage.PROBING, reason
    state.campaign.race.probe_start, state.meter.credit_usd = labels, 0.0
    emit_bypass(transition, reason, labels)


def _start_probe_round(transition: StateTransition) -> None:
    """Give dropped tiers and gates fresh examples, so that a tier that has improved can pass.

    New trials draw on the same error budget, and undecided ones continue.
    """
    state, route = transition.state, transition.route
    old, race = state.campaign, state.campaign.race
    for tier in racing.get_autopilot_tiers(route):
        if racing.is_dropped(route, tier, record := race.tiers[tier.model]):
            race.tiers[tier.model] = TierRecord(previous_counts=record.counts)
    economics = build_economics(route, state)
    race.gate_trials = [
        trial for trial in race.gate_trials if get_trial_value(route, trial, economics) > 0
    ]
    race.queue, race.probe_start, race.fitted_count = [], 0, 0
    state.campaign = replace(
        old, number=old.number + 1, labels=0, fit_count=0, failed_probes=old.failed_probes + 1
    )


def apply_fit_result(transition: StateTransition, result: FitResult) -> None:
    state, route, campaign = transition.state, transition.route, transition.state.campaign
    current = (result.campaign, result.look) == (campaign.number, campaign.fit_count)
    if not current or not needs_examples(route, state):
        return
    race = campaign.race
    racing.synchronize_race(route, campaign)
    campaign.fit_count += 1
    race.has_new_signal = False
    race.fitted_count, race.backlog_count = max(result.labels, race.fitted_count), 0
    if result.trial and get_trial_tiers(result.trial) <= race.tiers.keys():
        consider_gate_trial(transition, strip_taught_fits(result.trial, state.taught))
    _certify_best_policy(transition)
    _review_stage(transition)
