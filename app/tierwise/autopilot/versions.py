"""Manual gate changes: pins, rollbacks, configured certificates and trained signals."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from tierwise.autopilot.compatibility import BoundRoute, compute_digest, compute_policy_digest
from tierwise.autopilot.learning.campaign_state import CampaignStage
from tierwise.autopilot.learning.lifecycle import issue_certificate, start_campaign
from tierwise.autopilot.state import EventKind, RouteState, StepResult
from tierwise.autopilot.transition import StateTransition
from tierwise.core.errors import UsageError
from tierwise.routing.certificate import Certificate
from tierwise.routing.route import Route

_BINDING_MISMATCH_MESSAGE = (
    "was certified for other models, signals, groups, tolerance or audit settings"
)


def pin_version(
    route: Route,
    state: RouteState,
    certificate: Certificate,
    now: float,
    identities: Mapping[str, str] | None = None,
) -> StepResult:
    """Serve `certificate` until it is unpinned. It is monitored like a fixed threshold."""
    if not BoundRoute(route, state.binding, identities).accepts_certificate(certificate):
        raise UsageError(
            f"Version {certificate.version} {_BINDING_MISMATCH_MESSAGE}. Pin a newer one."
        )
    transition = StateTransition(route, state, now)
    transition.state.certificate, transition.state.pinned = certificate, True
    transition.state.campaign.stage = CampaignStage.DONE
    message = f"Version {certificate.version} is pinned, and autopilot will not replace it."
    if state.incident:
        message += " The incident stays open until its drafts are within the tolerance."
    transition.emit_event(EventKind.PINNED, message, version=certificate.version)
    return transition.build_result()


def roll_back_version(
    route: Route,
    state: RouteState,
    versions: Sequence[Certificate],
    now: float,
    identities: Mapping[str, str] | None = None,
) -> StepResult:
    """Pin the version before the one in force, or the newest if none is."""
    current = state.certificate.version if state.certificate else state.versions + 1
    configuration = BoundRoute(route, state.binding, identities)
    earlier = [c for c in versions if c.version < current and configuration.accepts_certificate(c)]
    if not earlier:
        raise UsageError("No earlier version was certified for this configuration.")
    return pin_version(route, state, max(earlier, key=lambda c: c.version), now, identities)


def unpin_version(route: Route, state: RouteState, now: float) -> StepResult:
    """Resume autopilot. The unpinned version serves until a better one is certified."""
    if not state.pinned:
        raise UsageError("No version is pinned.")
    transition = StateTransition(route, state, now)
    transition.state.archive = [replace(entry, pinned=False) for entry in state.archive]
    start_campaign(transition, "the pin was removed")
    if not state.incident or route.on_breach == "alert":
        transition.state.certificate = state.certificate
    return transition.build_result()


def adopt_certificate(transition: StateTransition, configuration: BoundRoute) -> None:
    """Adopt the configured certificate once, so that it is not restored after a breach."""
    state, configured = transition.state, transition.route.certificate
    if configured is None:
        return
    digest = compute_digest(configured)
    if digest == state.adopted_digest:
        return
    state.adopted_digest = digest
    if not configuration.accepts_certificate(configured):
        message = f"The configured certificate {_BINDING_MISMATCH_MESSAGE}, so it is not used."
        transition.emit_event(EventKind.CERTIFICATE_REFUSED, message)
    elif compute_policy_digest(configured) in state.withdrawn_digests:
        message = "The configured certificate's gates exceeded the tolerance, so it is not used."
        transition.emit_event(EventKind.CERTIFICATE_REFUSED, message)
    elif not state.pinned:
        state.campaign.stage = CampaignStage.DONE
        issue_certificate(transition, configured)
