"""Starts and ends campaigns, certificates and incidents."""

from collections.abc import Collection

from msgspec.structs import replace

from tierwise.autopilot.compatibility import compute_policy_digest
from tierwise.autopilot.learning.campaign_state import (
    Campaign,
    CampaignStage,
    ClassAudits,
    Race,
)
from tierwise.autopilot.learning.trial import (
    get_trial_tiers,
)
from tierwise.autopilot.pacing import PROBE_COST_CAP
from tierwise.autopilot.state import (
    DisagreementCount,
    EventKind,
    Incident,
    RouteState,
    SavingWindows,
)
from tierwise.autopilot.transition import StateTransition
from tierwise.core.formatting import format_percent
from tierwise.routing.certificate import Certificate
from tierwise.stats.detector import BreachDetector

_MAX_WITHDRAWN_COUNT = 64


def start_campaign(transition: StateTransition, reason: str) -> None:
    _reset_campaign(transition.state, CampaignStage.LEARNING)
    transition.emit_event(
        EventKind.LEARNING,
        f"Learning starts with fresh labels, because {reason}.",
        campaign=transition.state.campaign.number,
    )


def _reset_campaign(state: RouteState, stage: CampaignStage) -> None:
    old = state.campaign
    race = Race(judge=old.race.judge, request_count=old.race.request_count)
    state.campaign = Campaign(old.number + 1, stage, race=race, cost_cap=old.cost_cap)
    state.certificate, state.pinned, state.saving_windows = None, False, SavingWindows()
    state.meter.credit_usd = 0.0


def restart_gates(transition: StateTransition, tiers: Collection[str], reason: str) -> None:
    """Start a campaign for new signals of `tiers`, keeping all that does not depend on them."""
    state = transition.state
    old, race, certificate = state.campaign, state.campaign.race, state.certificate
    recent = state.saving_windows.short
    start_campaign(transition, reason)
    # The certificate has its own copy of the old signals.
    state.certificate, state.campaign.class_audits = certificate, old.class_audits
    state.campaign.acceptance_dropped = old.acceptance_dropped
    # The traffic may have changed, so the new signals must exceed its recent saving.
    state.saving_windows = SavingWindows(recent, replace(recent))
    for tier in transition.route.cheap_tiers:
        if tier.model in tiers and tier.is_local:
            race.tiers.pop(tier.model, None)
        elif tier.model in tiers and tier.model in race.tiers:
            race.tiers[tier.model].scored_count += 1
    race.gate_trials = [t for t in race.gate_trials if get_trial_tiers(t).isdisjoint(tiers)]
    race.queue, race.backlog_count, race.fitted_count, race.probe_start = [], 0, 0, 0
    race.has_certified = False
    # As after an edit, a new model's certificates have their own error budget.
    if not race.gate_trials:
        race.gate_trial_count = 0
        if all(tier.is_local for tier in transition.route.cheap_tiers):
            race.ungated_trial_count = 0
    race.has_new_signal = True
    state.campaign.race = race


def record_withdrawal(transition: StateTransition) -> None:
    """Prevent a configuration edit from restoring any certificate for the current models."""
    state = transition.state
    if state.certificate:
        digest = compute_policy_digest(state.certificate)
        state.withdrawn_digests = [*state.withdrawn_digests, digest][-_MAX_WITHDRAWN_COUNT:]
    state.archive = [
        entry
        for entry in state.archive
        if entry.digests and state.digests and not entry.digests.models & state.digests.models
    ]


def open_incident(transition: StateTransition, message: str, **evidence: float) -> None:
    state, route = transition.state, transition.route
    state.incident = Incident(transition.now, "disagreement", state.digests)
    state.detector = replace(state.detector, open=True)
    state.meter.credit_usd = 0.0
    retreat = route.on_breach == "retreat"
    action = (
        f"{route.last_model} now serves everything{' in this workload' * bool(state.workload)}"
        if retreat
        else "Cheap responses are still served"
    )
    transition.emit_event(
        EventKind.BREACH, f"{message} {action}.", cause="disagreement", **evidence
    )
    if route.uses_autopilot and not state.pinned:
        active_certificate = state.certificate
        start_campaign(transition, "an incident opened")
        state.certificate = None if retreat else active_certificate


def close_incident(transition: StateTransition, reason: str, **evidence: float) -> None:
    state = transition.state
    if state.incident:
        lasted_s = transition.now - state.incident.opened_at
        transition.emit_event(
            EventKind.RESOLVED, f"The incident is over: {reason}", lasted_s=lasted_s, **evidence
        )
        state.incident = None
        state.detector = BreachDetector(tokens=state.detector.tokens)
        state.epoch, state.buffer = state.epoch + 1, []


def issue_certificate(transition: StateTransition, certificate: Certificate) -> None:
    """Assign the next version to `certificate`, and put it in force."""
    state = transition.state
    state.versions += 1
    certificate = replace(certificate, version=state.versions)
    if state.certificate is None:
        state.noise, state.noise_reported = DisagreementCount(), False
    state.certificate = certificate
    state.saving_windows, state.campaign.acceptance_dropped = SavingWindows(), False
    state.campaign.class_audits, state.campaign.race.has_certified = ClassAudits(), False
    transition.issued.append(certificate)
    labels = sum(thresholds.labels for thresholds in certificate.groups.values())
    disagreements = sum(thresholds.disagreements for thresholds in certificate.groups.values())
    better = sum(thresholds.better for thresholds in certificate.groups.values())
    gates = ", ".join(
        f"{gate.signal['type']} on {tier}" for tier, gate in certificate.gates.items()
    )
    transition.emit_event(
        EventKind.CERTIFIED,
        f"Version {certificate.version} ({gates}) is certified for a tolerance of "
        f"{format_percent(transition.route.tolerance)}: {disagreements} of the {labels} held-out "
        f"responses that it accepts were worse, and {better} better. It should serve "
        f"{format_percent(certificate.share)} of requests cheaply "
        f"and save {format_percent(certificate.saving)} net.",
        version=certificate.version,
        labels=labels,
        disagreements=disagreements,
        better=better,
        share=certificate.share,
        saving=certificate.saving,
    )
    close_incident(transition, f"version {certificate.version} is certified on fresh labels.")


def bypass_route(transition: StateTransition, reason: str) -> None:
    """Withdraw the certificate, and probe with fresh examples."""
    state = transition.state
    labels, active_certificate = state.campaign.labels, state.certificate
    _reset_campaign(state, CampaignStage.PROBING)
    state.campaign.race.failure_reason = reason
    if state.incident:
        state.certificate = active_certificate
    emit_bypass(transition, reason, labels)


def emit_bypass(transition: StateTransition, reason: str, labels: int) -> None:
    transition.emit_event(
        EventKind.BYPASSED,
        f"Autopilot's tiers do not pay: {reason}. Probes will detect a change, for at most "
        f"{format_percent(PROBE_COST_CAP - 1)} of the bill.",
        labels=labels,
    )
