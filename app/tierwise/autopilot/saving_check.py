"""Compares a certificate's measured acceptance and saving with its certified values."""

from msgspec.structs import replace

from tierwise.autopilot.compatibility import has_weaker_metric, satisfies_route
from tierwise.autopilot.learning.campaign import advance_race
from tierwise.autopilot.learning.campaign_state import CampaignStage
from tierwise.autopilot.learning.lifecycle import bypass_route, close_incident, start_campaign
from tierwise.autopilot.pacing import get_audit_pace
from tierwise.autopilot.state import EventKind, SavingWindows, TrafficSnapshot, TrafficWindow
from tierwise.autopilot.transition import StateTransition
from tierwise.core.formatting import format_percent, format_usd
from tierwise.routing.certificate import Certificate
from tierwise.stats.saving import compute_net_saving

_SHORT_WINDOW_REQUESTS, _LONG_WINDOW_REQUESTS = 500, 5000
_RECOVERED_RATIO = 0.75  # of the certified share


def check_certificate(transition: StateTransition, snapshot: TrafficSnapshot) -> None:
    """Issue, keep or withdraw the certificate, at the end of a step."""
    state = transition.state
    if (
        state.incident
        and state.incident.cause == "shift"
        and state.campaign.stage == CampaignStage.PROBING
    ):
        close_incident(
            transition, "a fall in acceptance affects only cost, and the route is bypassed."
        )
    _check_metric(transition)
    advance_race(transition)
    certificate, windows = state.certificate, state.saving_windows
    is_suspended = state.incident or state.blind or transition.route.mode != "serve"
    if not certificate or state.pinned or is_suspended:
        state.saving_windows = SavingWindows()
        return
    windows.short.add_snapshot(snapshot)
    windows.long.add_snapshot(snapshot)
    if windows.short.gated >= _SHORT_WINDOW_REQUESTS:
        window, windows.short = windows.short, TrafficWindow()
        _check_acceptance(transition, certificate, window, min_ratio=0.25)
    if state.saving_windows.long.gated >= _LONG_WINDOW_REQUESTS and state.certificate:
        window, state.saving_windows.long = state.saving_windows.long, TrafficWindow()
        _check_saving(transition, state.certificate, window)


def _check_metric(transition: StateTransition) -> None:
    """`audit.metric` is not part of the binding, so a stricter one is applied here."""
    route, certificate = transition.route, transition.state.certificate
    if (
        certificate
        and has_weaker_metric(certificate, route)
        and not satisfies_route(certificate, route)
    ):
        start_campaign(transition, "the certificate bounds regression, and not disagreement")


def _format_acceptance(certificate: Certificate, window: TrafficWindow) -> str:
    return (
        f"gates accepted {format_percent(window.cheap / window.gated)} of the last "
        f"{window.gated:.0f} requests, "
        f"and {format_percent(certificate.share)} when they were certified"
    )


def _check_acceptance(
    transition: StateTransition, certificate: Certificate, window: TrafficWindow, min_ratio: float
) -> None:
    """Start a campaign if gates accept under `min_ratio` of the certified share.

    Rejected drafts are not served, so this affects cost alone and opens no incident.
    """
    state, share = transition.state, window.cheap / window.gated
    if state.campaign.acceptance_dropped:
        if share < certificate.share * _RECOVERED_RATIO:
            return
        state.campaign.acceptance_dropped = False
    elif share < certificate.share * min_ratio:
        transition.emit_event(
            EventKind.ACCEPTANCE_DROPPED,
            f"The {_format_acceptance(certificate, window)}. A model or the traffic has changed, "
            "so the route saves less. Accepted responses are still audited.",
            share=share,
            certified_share=certificate.share,
        )
        start_campaign(transition, "acceptance dropped")
        state.campaign.acceptance_dropped = True
    else:
        return
    # The certificate stays in force, and a new one must exceed its measured saving.
    saving = (
        _compute_saving_usd(transition, window) / window.baseline_usd
        if window.baseline_usd
        else share
    )
    state.certificate = replace(certificate, saving=saving)


def _compute_saving_usd(transition: StateTransition, window: TrafficWindow) -> float:
    # A window stores no scores, so this is an upper bound on a route with strata.
    return compute_net_saving(
        baseline_cost=window.baseline_usd,
        serving_cost=window.serving_usd,
        audit_cost=window.cheap * transition.state.meter.audit_usd.value,
        audit_rate=transition.route.audit.min_rate
        * get_audit_pace(transition.route, transition.state),
    )


def _check_saving(
    transition: StateTransition, certificate: Certificate, window: TrafficWindow
) -> None:
    route, spent_usd = (
        transition.route,
        window.baseline_usd - _compute_saving_usd(transition, window),
    )
    if spent_usd > window.baseline_usd * 1.001:
        bypass_route(
            transition,
            f"the last {window.requests:.0f} requests cost {format_usd(spent_usd)} with their "
            f"audits, against {format_usd(window.baseline_usd)} for {route.last_model} alone",
        )
    else:
        _check_acceptance(transition, certificate, window, min_ratio=0.5)
