"""What a workload takes from its route: the whole-route certificate, its pin, and availability."""

from msgspec.structs import replace

from tierwise.autopilot.compatibility import compute_policy_digest
from tierwise.autopilot.learning.campaign_state import Campaign, CampaignStage, ClassAudits
from tierwise.autopilot.learning.lifecycle import close_incident, start_campaign
from tierwise.autopilot.managed_route import WorkloadInfo
from tierwise.autopilot.state import RequestTotals, RouteState, SavingWindows
from tierwise.autopilot.transition import StateTransition


def create_workload_state(route_state: RouteState, workload_id: str, now: float) -> RouteState:
    return RouteState(
        route_state.binding,
        now,
        route_state.epoch,
        digests=route_state.digests,
        totals=RequestTotals(),
        workload=workload_id,
        campaign=Campaign(route_state.campaign.number),
        withdrawn_digests=route_state.withdrawn_digests,
    )


def copy_route_fields(route_state: RouteState, state: RouteState) -> RouteState:
    return replace(
        state,
        blind=route_state.blind,
        draft_failure_counts=route_state.draft_failure_counts,
        versions=route_state.versions,
    )


def get_offer(route_state: RouteState) -> tuple[int, bool] | None:
    """Return the version and pin of the whole-route certificate, or None if there is none."""
    certificate = route_state.certificate
    return (certificate.version, route_state.pinned) if certificate else None


def inherit_certificate(
    transition: StateTransition, route_state: RouteState, info: WorkloadInfo
) -> None:
    """Apply a change in `get_offer` since `info.inherited`."""
    state, offered, current = (
        transition.state,
        route_state.certificate,
        transition.state.certificate,
    )
    if offered and route_state.pinned:
        state.certificate, state.pinned = offered, True
        state.campaign.stage = CampaignStage.DONE
        return
    if current and state.pinned and info.inherited == (current.version, True):
        state.archive = [replace(entry, pinned=False) for entry in state.archive]
        start_campaign(transition, "the pin was removed")
        if not state.incident or transition.route.on_breach == "alert":
            state.certificate = current
        return
    has_own_certificate = current and current.workload and not state.incident
    if (
        offered is None
        or state.pinned
        or has_own_certificate
        or (current and current.version == offered.version)
        or offered.version <= info.withdrawn_version
        or compute_policy_digest(offered) in state.withdrawn_digests
    ):
        return
    state.certificate, state.saving_windows = offered, SavingWindows()
    state.campaign.class_audits, state.campaign.race.has_certified = ClassAudits(), False
    state.taught = state.taught or dict(route_state.taught)
    state.campaign.stage = (
        CampaignStage.DONE
        if route_state.campaign.stage == CampaignStage.DONE
        else CampaignStage.REFINING
    )
    close_incident(transition, f"version {offered.version} is certified for the whole route.")
