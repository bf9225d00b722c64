"""Carries a route's state across a configuration edit."""

from collections.abc import Sequence

from msgspec.structs import replace

from tierwise.autopilot.compatibility import BoundRoute
from tierwise.autopilot.learning.campaign_state import Campaign, CampaignStage
from tierwise.autopilot.learning.lifecycle import close_incident
from tierwise.autopilot.state import (
    ArchivedVersion,
    BlindCause,
    CostMeter,
    EventKind,
    GateDigests,
    RouteState,
    SavingWindows,
)
from tierwise.autopilot.transition import StateTransition
from tierwise.core.formatting import format_percent
from tierwise.routing.certificate import Certificate
from tierwise.signals.base import DECIDER
from tierwise.stats.detector import BreachDetector

_MAX_ARCHIVE_LENGTH = 32


def rebind_state(
    transition: StateTransition, configuration: BoundRoute, issued: Sequence[Certificate]
) -> None:
    """Keep the evidence that still applies. `issued` holds the route's certified versions."""
    old, binding = transition.state, configuration.binding
    _archive_certificate(old)
    old_tolerance = configuration.find_tolerance(old.binding)
    added_tiers = configuration.find_added_tiers(old.binding) if old_tolerance else ()
    if old_tolerance is None:
        message = (
            "Audit statistics are reset, because the route's models, signals or "
            "audit settings changed."
        )
        transition.state = _reset_state(old, binding)
    elif old_tolerance == transition.route.tolerance:
        message = f"Tiers were added: {', '.join(added_tiers)}."
        transition.state = replace(old, binding=binding, campaign=_resume_campaign(old))
    else:
        message = (
            f"`tolerance` changed from {format_percent(old_tolerance)} "
            f"to {format_percent(transition.route.tolerance)}."
        )
        transition.state = _change_tolerance(
            old, binding, transition.route.tolerance < old_tolerance
        )
    state = transition.state
    state.previous_binding = old.binding
    _restore_certificate(state, configuration, old.certificate, issued)
    if state.certificate:
        message += f" Version {state.certificate.version} satisfies the new settings."
        if state.pinned or not (state.incident or added_tiers):
            state.campaign.stage = (
                CampaignStage.DONE
                if state.pinned or transition.route.certificate
                else CampaignStage.REFINING
            )
        if not state.taught and (decider := state.certificate.gates.get(DECIDER)):
            state.taught = {DECIDER: decider.signal}
    if old_tolerance is not None and state.certificate is not old.certificate:
        state.epoch, state.buffer, state.saving_windows = old.epoch + 1, [], SavingWindows()
        state.detector = BreachDetector(tokens=old.detector.tokens, open=old.detector.open)
    if not state.certificate and not state.incident:
        state.adopted_digest = None
    transition.emit_event(EventKind.RECONFIGURED, message, binding=binding)
    _review_incident(transition, configuration.gate_digests)


def resume_incident(transition: StateTransition, digests: GateDigests) -> None:
    """Reopen an incident that an edit closed, if one of its gates is configured again."""
    state = transition.state
    for incident in state.suspended_incidents:
        if incident.digests and incident.digests.gates & digests.gates:
            state.suspended_incidents.remove(incident)
            if state.incident is None:
                state.incident = replace(incident, opened_at=transition.now)
                state.detector = BreachDetector(tokens=state.detector.tokens, open=True)
                state.certificate, state.pinned, state.buffer = None, False, []
                state.campaign = Campaign(state.campaign.number + 1)
                message = "The incident is open again, because its gates are configured again."
                transition.emit_event(EventKind.BREACH, message, cause=incident.cause)
            return


def _archive_certificate(state: RouteState) -> None:
    if state.certificate and not state.incident:
        version = state.certificate.version
        others = [entry for entry in state.archive if entry.version != version]
        entry = ArchivedVersion(version, state.pinned, state.digests)
        state.archive = [*others, entry][-_MAX_ARCHIVE_LENGTH:]


def _reset_state(old: RouteState, binding: str) -> RouteState:
    return RouteState(
        binding,
        old.stepped_at,
        old.epoch + 1,
        workload=old.workload,
        is_split=old.is_split,
        uptime_s=old.uptime_s,
        workload_epoch_count=old.workload_epoch_count,
        detector=BreachDetector(open=old.incident is not None),
        incident=old.incident,
        suspended_incidents=old.suspended_incidents,
        blind=old.blind,
        verdict_at=old.verdict_at,
        consecutive_missing_count=old.consecutive_missing_count
        if old.blind == BlindCause.OUTAGE
        else 0,
        health=old.health,
        totals=old.totals,
        campaign=Campaign(old.campaign.number + 1),
        versions=old.versions,
        archive=old.archive,
        withdrawn_digests=old.withdrawn_digests,
        adopted_digest=old.adopted_digest,
        meter=CostMeter(requests_per_second=old.meter.requests_per_second),
    )


def _change_tolerance(old: RouteState, binding: str, tightened: bool) -> RouteState:
    # Evidence of a rate above one tolerance holds for any lower one, and the converse.
    if tightened:
        detector = replace(old.detector, recovery=(0.0, 0.0))
    else:
        detector = replace(old.detector, breach=(0.0, 0.0))
    campaign = _resume_campaign(old)
    return replace(old, binding=binding, detector=detector, campaign=campaign, noise_reported=False)


def _resume_campaign(old: RouteState) -> Campaign:
    # Examples do not depend on the tolerance or on other tiers, but the fit schedule does.
    if old.pinned or old.campaign.stage == CampaignStage.PROBING:
        return Campaign(old.campaign.number + 1)
    return replace(
        old.campaign, stage=CampaignStage.LEARNING, fit_count=0, required_label_count=None
    )


def _restore_certificate(
    state: RouteState,
    configuration: BoundRoute,
    current: Certificate | None,
    issued: Sequence[Certificate],
) -> None:
    """Select a pinned certificate, or else the one that saves most, among those that apply."""
    candidates = [(state.pinned, current)] if current else []
    if not state.incident:
        archived = {entry.version: entry.pinned for entry in state.archive}
        candidates += [(archived[c.version], c) for c in issued if c.version in archived]
    valid = [pair for pair in candidates if configuration.accepts_certificate(pair[1])]
    state.pinned, state.certificate = max(
        valid, key=lambda pair: (pair[0], pair[1].saving), default=(False, None)
    )


def _review_incident(transition: StateTransition, digests: GateDigests) -> None:
    """An edit closes an incident only if it removes every model that was serving cheaply."""
    incident = transition.state.incident
    if incident is None:
        return
    # An incident stored without `digests` may concern any cheap tier.
    remaining = digests.models & incident.digests.models if incident.digests else digests.models
    if incident.cause == "shift":
        close_incident(transition, "the route's settings changed.")
    elif not remaining:
        transition.state.suspended_incidents.append(incident)
        del transition.state.suspended_incidents[:-_MAX_ARCHIVE_LENGTH]
        close_incident(transition, "none of the cheap models that it concerned is in the route.")
