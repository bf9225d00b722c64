"""Moves stored state to routes that a configuration has renamed."""

import time
from collections.abc import Mapping
from contextlib import suppress

import msgspec
import sqlalchemy as sa
from msgspec.structs import replace

from tierwise.autopilot.compatibility import BoundRoute
from tierwise.autopilot.learning.campaign_state import Campaign
from tierwise.autopilot.managed_route import ManagedRoute, RouteUpdate
from tierwise.autopilot.renaming import find_moved_incidents, find_previous_name
from tierwise.autopilot.state import WHOLE_ROUTE, EventKind, Incident, RouteEvent, RouteState
from tierwise.store import audit_results, routes, tallies, workloads
from tierwise.workers.traffic import compute_counters


def migrate_renamed_routes(
    connection: sa.Connection, configurations: Mapping[str, BoundRoute]
) -> dict[str, tuple[RouteEvent, ...]]:
    """Run before a configuration's first step. Returns the events stored, by route."""
    stored: dict[str, ManagedRoute] = {}
    for name in routes.list_route_names(connection):
        with suppress(msgspec.DecodeError):
            stored[name] = workloads.lock_record(connection, name).managed
    states = {name: managed.state for name, managed in stored.items() if managed.state}
    # A workload's incident follows its route's settings, like one of the whole route.
    summaries = {
        name: replace(state, incident=state.incident or _find_incident(stored[name]))
        for name, state in states.items()
    }
    events: dict[str, tuple[RouteEvent, ...]] = {}
    inherited: set[str] = set()
    for name in configurations:
        previous = find_previous_name(name, configurations, summaries)
        if previous is not None and stored[previous].plan:
            events[name] = _create_events(previous, stored[previous])
            _copy_route(
                connection, previous, name, stored[previous], events[name], previous in inherited
            )
            inherited.add(previous)
            # The source rows remain, for replicas that still use the previous name.
            routes.save_state(connection, previous, replace(states[previous], renamed_to=name))
        elif own_state := states.get(name):
            moved = find_moved_incidents(name, configurations, summaries)
            if moved or own_state.renamed_to:
                suspended = [*own_state.suspended_incidents, *moved]
                state = replace(own_state, renamed_to=None, suspended_incidents=suspended)
                routes.save_state(connection, name, state)
    return events


def _find_incident(managed: ManagedRoute) -> Incident | None:
    return next((w.state.incident for w in managed.workloads.values() if w.state.incident), None)


def _copy_route(
    connection: sa.Connection,
    source: str,
    target: str,
    managed: ManagedRoute,
    events: tuple[RouteEvent, ...],
    has_lost_audits: bool,
) -> None:
    """`has_lost_audits` says that the audits of `source` have moved to another route."""

    def copy_state(state: RouteState) -> RouteState:
        state = replace(state, renamed_to=None, totals=None)
        if not has_lost_audits:
            return state
        campaign = Campaign(state.campaign.number + 1)
        return replace(state, campaign=campaign, buffer=[], expired_seqs=[])

    assert managed.state
    copies = {key: replace(w, state=copy_state(w.state)) for key, w in managed.workloads.items()}
    update = RouteUpdate(ManagedRoute(copy_state(managed.state), managed.plan, copies), events)
    routes.lock_route(connection, target)
    workloads.delete_rows(connection, target)
    # If a rename is undone, `target` has tallies that its new state must not count again.
    totals = tallies.read_workload_totals(connection, target, copies)
    counters = {key: compute_counters(sums) for key, sums in totals.items()}
    workloads.save_update(connection, target, workloads.RouteRecord(), update, None, counters)
    routes.copy_versions(connection, source, target)
    campaigns = {key: w.state.campaign.number for key, w in managed.workloads.items()}
    campaigns[WHOLE_ROUTE] = managed.state.campaign.number
    audit_results.move_audits(connection, source, target, campaigns)


def _create_events(previous: str, managed: ManagedRoute) -> tuple[RouteEvent, ...]:
    now = time.time()
    message = f"The route was renamed from `{previous}`, and keeps its state."
    events = [RouteEvent(now, EventKind.RECONFIGURED, message, {"renamed_from": previous})]
    message = f"The incident that opened under the name `{previous}` is still open."
    for state in (managed.state, *(w.state for w in managed.workloads.values() if w.is_in_breach)):
        if state and state.incident:
            cause = state.incident.cause
            events.append(
                RouteEvent(now, EventKind.BREACH, message, {"cause": cause}, state.workload)
            )
    return tuple(events)
