"""Stores a log's templates and certificates in the database, where `serve` reads them."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from tierwise.autopilot.compatibility import BoundRoute
from tierwise.autopilot.learning.lifecycle import issue_certificate
from tierwise.autopilot.managed_route import ManagedRoute, RouteUpdate, Workload
from tierwise.autopilot.route_step import RouteTransition, advance_route
from tierwise.autopilot.state import TrafficSnapshot
from tierwise.autopilot.workload_discovery import MAX_WORKLOADS
from tierwise.core.errors import UsageError
from tierwise.lab.estimate.campaign import LogCampaign
from tierwise.lab.estimate.spool import CallSpool
from tierwise.lab.estimate.workloads import assign_logged_request
from tierwise.store import workloads
from tierwise.store.engine.database import Database
from tierwise.workloads.matcher import UNMATCHED, Matcher
from tierwise.workloads.template import Template

_OVERLAP_SAMPLE_SIZE = 100  # logged requests for each workload
_UNMATCHED_REASON = "any new prompt would be served under it"


@dataclass
class DeploymentResult:
    certified_ids: list[str] = field(default_factory=list)
    skip_reasons: dict[str, str] = field(default_factory=dict)  # by certified workload


def store_campaigns(
    database: Database,
    route_name: str,
    configuration: BoundRoute,
    templates: Sequence[Template],
    campaigns: Sequence[LogCampaign],
    spool: CallSpool,
) -> DeploymentResult:
    """Store uncertified templates too, or their requests would get a catch-all's certificate."""
    result = DeploymentResult()

    def change_route(managed: ManagedRoute) -> RouteUpdate:
        transition = _begin_transition(route_name, configuration, managed)
        conflicts = _find_conflicts(transition, templates, campaigns, spool)
        _add_templates(transition, route_name, [t for t in templates if t.id not in conflicts])
        for campaign in campaigns:
            workload_id, certificate = campaign.workload.id, campaign.state.certificate
            if workload_id in conflicts:
                if certificate:
                    result.skip_reasons[workload_id] = conflicts[workload_id]
                continue
            live = transition.workloads[workload_id]
            is_unmatched = workload_id.startswith(UNMATCHED)
            if reason := _UNMATCHED_REASON if is_unmatched else _get_skip_reason(live):
                if certificate:
                    result.skip_reasons[workload_id] = reason
            elif certificate:
                _adopt_campaign(transition, campaign)
                result.certified_ids.append(workload_id)
            elif campaign.sampled_count and not live.state.campaign.race.example_count:
                _adopt_campaign(transition, campaign)
        return transition.build_update()

    workloads.change_route(database, route_name, change_route)
    return result


def _begin_transition(
    route_name: str, configuration: BoundRoute, managed: ManagedRoute
) -> RouteTransition:
    now = time.time()
    if managed.state is None:
        update = advance_route(configuration, managed, [], TrafficSnapshot(now), {})
        transition = RouteTransition(configuration.route, update.managed, now)
        transition.events += update.events
        transition.issued += update.issued
        return transition
    if managed.state.binding != configuration.binding:
        raise UsageError(
            f"--apply: the database has the route {route_name} with other models or settings; "
            "start `tierwise serve` with this configuration first"
        )
    has_catch_all_breach = any(w.is_in_breach for w in managed.workloads.values() if not w.template)
    if not managed.is_split or has_catch_all_breach:
        raise UsageError(
            f"--apply: the route {route_name} has an open incident or a campaign that covers "
            "these requests; apply once `tierwise status` shows that it has ended"
        )
    return RouteTransition(configuration.route, managed, now)


def _find_conflicts(
    transition: RouteTransition,
    templates: Sequence[Template],
    campaigns: Sequence[LogCampaign],
    spool: CallSpool,
) -> dict[str, str]:
    """Return, by id, why a new template must not take requests from a live workload.

    The log and live traffic are different samples, so one prompt can have two template ids.
    """
    stored = transition.workloads
    live_reasons = {
        workload_id: f"its requests belong to {workload_id}, which is left as it is: {reason}"
        for workload_id, live in stored.items()
        if (live.template or live.state.incident) and (reason := _get_skip_reason(live))
    }
    matcher = Matcher(live.template for live in stored.values() if live.template)
    conflicts: dict[str, str] = {}
    for logged in (campaign.workload for campaign in campaigns) if live_reasons else ():
        if logged.template is None or logged.id in stored:
            continue
        for index in logged.sample_indexes[:_OVERLAP_SAMPLE_SIZE]:
            request = spool.read_call(index).request
            if reason := live_reasons.get(
                assign_logged_request(matcher, transition.route, request)
            ):
                conflicts[logged.id] = reason
                # A new parent would match the same requests.
                if (parent := logged.template.partition.parent) and parent not in stored:
                    conflicts[parent] = reason
                break
    orphans = (t for t in templates if t.partition.parent in conflicts)
    return {t.id: conflicts[t.partition.parent] for t in orphans} | conflicts


def _add_templates(
    transition: RouteTransition, route_name: str, templates: Sequence[Template]
) -> None:
    for template in templates:
        if template.id not in transition.workloads:
            transition.add_workload(template.id, template)
            transition.refresh_plan(template.id)
    count = sum(workload.template is not None for workload in transition.workloads.values())
    if count > MAX_WORKLOADS:
        raise UsageError(
            f"--apply: the route {route_name} would have {count} workloads, "
            f"and the limit is {MAX_WORKLOADS}"
        )


def _get_skip_reason(live: Workload) -> str | None:
    """Evidence from live traffic, and an operator's choice, take precedence over a log."""
    state = live.state
    if state.incident or state.suspended_incidents or state.withdrawn_digests:
        return "live traffic has exceeded the tolerance"
    if state.pinned or live.info.is_bypassed:
        return "it is pinned or bypassed"
    if state.certificate and state.certificate.workload:
        return "it has a certificate of its own"
    return None


def _adopt_campaign(transition: RouteTransition, campaign: LogCampaign) -> None:
    """Autopilot continues from the log's evidence. The examples themselves are not stored."""
    workload_id, logged = campaign.workload.id, campaign.state
    change = transition.begin_transition(workload_id)
    state = change.state
    if logged.certificate:
        issue_certificate(change, logged.certificate)
    elif state.certificate:  # the route's
        return
    state.campaign = replace(
        logged.campaign,
        number=state.campaign.number + 1,
        labels=0,
        fit_count=0,
        required_label_count=None,
        race=replace(logged.campaign.race, probe_start=0),
    )
    state.buffer, state.taught = [], dict(logged.taught)
    transition.commit_result(workload_id, change.build_result())
