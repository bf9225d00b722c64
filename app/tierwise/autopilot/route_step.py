"""Advances a route and its workloads. The runtime calls these under the route's row lock."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import replace

from tierwise.autopilot import inheritance, monitor, step
from tierwise.autopilot.compatibility import BoundRoute
from tierwise.autopilot.learning.campaign import advance_race
from tierwise.autopilot.learning.campaign_state import CampaignStage
from tierwise.autopilot.learning.lifecycle import close_incident
from tierwise.autopilot.managed_route import ManagedRoute, RouteUpdate, Workload, WorkloadInfo
from tierwise.autopilot.pacing import allocate_learning
from tierwise.autopilot.state import (
    FAILING_DRAFT_COUNT,
    WHOLE_ROUTE,
    AuditRow,
    EventKind,
    RequestTotals,
    RouteEvent,
    RouteState,
    StepResult,
    TrafficSnapshot,
)
from tierwise.autopilot.transition import StateTransition
from tierwise.core.units import DAY_S, HOUR_S
from tierwise.routing.certificate import UNGROUPED, Certificate
from tierwise.routing.plan import Plan
from tierwise.routing.route import Route
from tierwise.workloads.matcher import NO_TEMPLATE, UNMATCHED, format_catch_all_id
from tierwise.workloads.template import Template

IDLE_TIMEOUT_S = 30 * DAY_S
DORMANCY_TIMEOUT_S = 6 * HOUR_S


class RouteTransition:
    """One change to a route and its workloads. It leaves `managed` unmodified."""

    def __init__(self, route: Route, managed: ManagedRoute, now: float) -> None:
        assert managed.state
        self.route = route
        self.now = now
        self.state = replace(managed.state)
        self.plan = managed.plan
        self.workloads = dict(managed.workloads)
        self.events: list[RouteEvent] = []
        self.issued: list[Certificate] = []

    def add_workload(self, workload_id: str, template: Template | None = None) -> None:
        state = inheritance.create_workload_state(self.state, workload_id, self.now)
        info = WorkloadInfo(
            self.now, self.state.uptime_s, may_learn=not workload_id.startswith(UNMATCHED)
        )
        self.workloads[workload_id] = Workload(state, Plan(state.binding), info, template)

    def update_info(self, workload_id: str, **changes: object) -> None:
        """The plan reflects `changes` after the next `commit_result`."""
        workload = self.workloads[workload_id]
        self.workloads[workload_id] = replace(workload, info=replace(workload.info, **changes))

    def get_workload_state(self, workload_id: str) -> RouteState:
        return inheritance.copy_route_fields(self.state, self.workloads[workload_id].state)

    def begin_transition(self, workload_id: str) -> StateTransition:
        return StateTransition(self.route, self.get_workload_state(workload_id), self.now)

    def commit_result(self, workload_id: str, result: StepResult) -> None:
        """Store `result`, a change to the state from `get_workload_state`."""
        previous, state, plan = self.workloads[workload_id], result.state, result.plan
        info = previous.info
        if state.withdrawn_digests != previous.state.withdrawn_digests:
            info = replace(info, withdrawn_version=self.state.versions)
        if state.certificate and state.certificate.version > self.state.versions:
            state.certificate = replace(state.certificate, workload=workload_id)
            plan = replace(plan, certificate=state.certificate)
        self.issued += [replace(issued, workload=workload_id) for issued in result.issued]
        # The route reports a configuration edit once.
        self.events += [event for event in result.events if event.kind != EventKind.RECONFIGURED]
        self.state.versions = state.versions
        if state.binding == previous.state.binding:
            self.state.workload_epoch_count += state.epoch - previous.state.epoch
        if info.is_bypassed:
            plan = replace(plan, is_suspended=True, label_rate=0.0, escalation_rate=0.0)
        elif not info.may_learn and plan.stamp.learning and plan.alarm != "blind":
            plan = replace(plan, label_rate=0.0)
        self.workloads[workload_id] = Workload(state, plan, info, previous.template)

    def refresh_plan(self, workload_id: str) -> None:
        """Apply the whole-route certificate if it has changed, and rebuild the plan."""
        transition, info = self.begin_transition(workload_id), self.workloads[workload_id].info
        if (offer := inheritance.get_offer(self.state)) != info.inherited:
            inheritance.inherit_certificate(transition, self.state, info)
            self.update_info(workload_id, inherited=offer)
        self.commit_result(workload_id, transition.build_result())

    def refresh_inheritors(self) -> None:
        offer = inheritance.get_offer(self.state)
        for workload_id, workload in list(self.workloads.items()):
            if workload.info.inherited != offer:
                self.refresh_plan(workload_id)

    def build_update(self) -> RouteUpdate:
        managed = ManagedRoute(self.state, self.plan, self.workloads)
        return RouteUpdate(managed, tuple(self.events), tuple(self.issued))


def advance_route(
    configuration: BoundRoute,
    managed: ManagedRoute,
    audits: Sequence[AuditRow],
    snapshot: TrafficSnapshot,
    traffic: Mapping[str, TrafficSnapshot],
    issued: Sequence[Certificate] = (),
    *,
    is_reloaded: bool = False,
) -> RouteUpdate:
    """Step the route, and each workload that has new requests or completed audits.

    Start from `ManagedRoute()`. `audits` and `issued` are as for `advance_state`, and an audit's
    `workload` is `ManagedRoute.get_owner` at the time of its request. `snapshot` covers the whole
    route. `traffic` has the requests, costs and `totals` of each workload with new requests.
    `is_reloaded` says that settings outside the binding may have changed.
    """
    route, now = configuration.route, snapshot.now
    result = _advance_route_state(configuration, managed, audits, snapshot, issued)
    transition = _begin_from_result(route, managed, result, now)
    completed_ids = {audit.workload for audit in audits if audit.result}
    due_ids = transition.workloads.keys() & (completed_ids | traffic.keys())
    if is_reloaded or _get_shared_inputs(managed.state) != _get_shared_inputs(result.state):
        due_ids = set(transition.workloads)
    for workload_id in _list_catch_all_ids(route):
        if workload_id not in transition.workloads:
            transition.add_workload(workload_id)
            due_ids.add(workload_id)
    if due_ids:
        snapshots = _build_snapshots(transition, due_ids, snapshot, traffic)
        audits_by_workload = defaultdict(list)
        for audit in audits:
            audits_by_workload[audit.workload].append(audit)
        for workload_id in sorted(due_ids):
            rows = audits_by_workload[workload_id]
            _advance_workload(
                transition, configuration, workload_id, rows, snapshots[workload_id], issued
            )
    transition.refresh_inheritors()
    if traffic:
        _update_dormancy(transition)
    _expire_idle_workloads(transition)
    return transition.build_update()


def change_state(
    route: Route,
    managed: ManagedRoute,
    owner: str,
    change: Callable[[RouteState], StepResult],
    now: float,
) -> RouteUpdate:
    """Apply `change`, such as `finish_fit` or `pin_version`, to a workload or to WHOLE_ROUTE."""
    assert managed.state
    if owner == WHOLE_ROUTE:
        transition = _begin_from_result(route, managed, change(managed.state), now)
        transition.refresh_inheritors()
    else:
        transition = RouteTransition(route, managed, now)
        transition.commit_result(owner, change(transition.get_workload_state(owner)))
    return transition.build_update()


def set_bypassed(
    route: Route, managed: ManagedRoute, workload_id: str, is_bypassed: bool, now: float
) -> RouteUpdate:
    """Send a workload to the last tier, or resume it. It keeps its certificate and incident."""
    transition = RouteTransition(route, managed, now)
    transition.update_info(workload_id, is_bypassed=is_bypassed)
    change = transition.begin_transition(workload_id)
    if is_bypassed:
        message = f"The workload is bypassed: {route.last_model} serves it until it is resumed."
        change.emit_event(EventKind.BYPASSED, message)
    else:
        change.emit_event(EventKind.RESUMED, "The workload is no longer bypassed.")
    if (incident := change.state.incident) and is_bypassed:
        change.emit_event(EventKind.RESOLVED, "The incident is suspended by the bypass.")
    elif incident:
        change.emit_event(EventKind.BREACH, "The incident is still open.", cause=incident.cause)
    transition.commit_result(workload_id, change.build_result())
    return transition.build_update()


def _begin_from_result(
    route: Route, managed: ManagedRoute, result: StepResult, now: float
) -> RouteTransition:
    transition = RouteTransition(route, replace(managed, state=result.state, plan=result.plan), now)
    transition.events += result.events
    transition.issued += result.issued
    return transition


def _advance_route_state(
    configuration: BoundRoute,
    managed: ManagedRoute,
    audits: Sequence[AuditRow],
    snapshot: TrafficSnapshot,
    issued: Sequence[Certificate],
) -> StepResult:
    transition = step.begin_step(configuration, managed.state, snapshot.now, issued)
    if managed.state and managed.state.binding != configuration.binding:
        _extend_incident(transition, managed)
    results = [audit.result for audit in audits if audit.result]
    snapshot = step.record_traffic(transition, results, snapshot)
    own_rows = [(audit.seq, audit.result) for audit in audits if audit.workload == WHOLE_ROUTE]
    step.apply_evidence(transition, own_rows)
    monitor.check_audit_health(transition, snapshot)
    state, route = transition.state, configuration.route
    if state.incident or not state.is_split:
        advance_race(transition)
    has_failed = state.campaign.stage == CampaignStage.PROBING and not state.certificate
    if has_failed and not route.has_fixed_gate:
        close_incident(transition, "each workload now needs a certificate of its own.")
    is_campaign_running = (
        route.uses_autopilot
        and state.campaign.stage == CampaignStage.LEARNING
        and state.campaign.labels > 0
        and not state.certificate
    )
    state.is_split |= not is_campaign_running
    state.groups = sorted(route.groups)
    state.uptime_s += min(max(snapshot.now - state.stepped_at, 0), HOUR_S)
    state.stepped_at = snapshot.now
    return transition.build_result()


def _extend_incident(transition: StateTransition, managed: ManagedRoute) -> None:
    """Hold back the whole route if an edit to `groups` may move requests out of an incident."""
    state, route = transition.state, transition.route
    if (
        state.incident
        or not route.has_fixed_gate
        or managed.state is None
        or managed.state.groups == sorted(route.groups)
    ):
        return
    for workload in managed.workloads.values():
        incident = workload.state.incident
        if (
            incident
            and incident.digests
            and state.digests
            and incident.digests.models & state.digests.models
        ):
            state.incident, state.detector = replace(incident), replace(state.detector, open=True)
            message = "A workload's incident now covers the whole route, because `groups` changed."
            transition.emit_event(EventKind.BREACH, message, cause=incident.cause)
            return


def _get_shared_inputs(state: RouteState | None) -> object:
    """Return the parts of a route's state that every workload's plan depends on."""
    if state is None:
        return None
    counts = state.draft_failure_counts
    return state.binding, state.blind, {t for t in counts if counts[t] >= FAILING_DRAFT_COUNT}


def _list_catch_all_ids(route: Route) -> list[str]:
    groups = (UNGROUPED, *route.groups) if route.cheap_tiers else ()
    return [format_catch_all_id(name, g) for g in groups for name in (NO_TEMPLATE, UNMATCHED)]


def _build_snapshots(
    transition: RouteTransition,
    due_ids: set[str],
    snapshot: TrafficSnapshot,
    traffic: Mapping[str, TrafficSnapshot],
) -> dict[str, TrafficSnapshot]:
    """Give each workload its traffic, and its parts of the learning cap and the daily budget."""
    route, now, workloads = transition.route, transition.now, transition.workloads
    for workload_id in due_ids & traffic.keys():
        rate = workloads[workload_id].info.get_request_rate(now)
        rate += traffic[workload_id].requests / HOUR_S
        transition.update_info(
            workload_id, active_at=now, active_uptime_s=transition.state.uptime_s, request_rate=rate
        )
    rates = {key: workload.info.get_request_rate(now) for key, workload in workloads.items()}
    learning_states = {
        key: replace(w.state, meter=replace(w.state.meter, requests_per_second=rates[key]))
        for key, w in workloads.items()
        if w.info.may_learn and not w.info.is_bypassed and rates[key] * DAY_S >= 1
    }
    shares = allocate_learning(route, learning_states) if route.uses_autopilot else {}
    total_rate, budget_usd = sum(rates.values()), route.audit.daily_usd
    snapshots = {}
    for workload_id in due_ids:
        totals = workloads[workload_id].state.totals or RequestTotals()
        spent_usd = snapshot.audit_usd_today
        if budget_usd is not None and rates[workload_id]:
            # Pacing spreads the unspent budget over the workload's own requests.
            spent_usd = budget_usd - (budget_usd - spent_usd) * rates[workload_id] / total_rate
        snapshots[workload_id] = replace(
            traffic.get(workload_id) or TrafficSnapshot(now, totals=totals),
            now=now,
            audit_usd_today=spent_usd,
            pending=snapshot.pending,
            oldest_pending_s=snapshot.oldest_pending_s,
            typical_audit_usd=snapshot.typical_audit_usd,
            learning_share=shares.get(workload_id),
        )
    return snapshots


def _advance_workload(
    transition: RouteTransition,
    configuration: BoundRoute,
    workload_id: str,
    audits: Sequence[AuditRow],
    snapshot: TrafficSnapshot,
    issued: Sequence[Certificate],
) -> None:
    state = transition.get_workload_state(workload_id)
    result = step.advance_state(
        configuration.route,
        configuration.binding,
        state,
        audits,
        snapshot,
        issued=issued,
        configuration=configuration,
    )
    transition.commit_result(workload_id, result)
    if state.binding != configuration.binding and not result.state.certificate:
        transition.update_info(workload_id, inherited=None)


def _update_dormancy(transition: RouteTransition) -> None:
    """Stop the alert of a retired prompt, which has no requests that could resolve it."""
    cutoff_s = transition.state.uptime_s - DORMANCY_TIMEOUT_S
    for workload_id, workload in list(transition.workloads.items()):
        incident, info = workload.state.incident, workload.info
        is_dormant = incident is not None and info.active_uptime_s < cutoff_s
        if is_dormant == info.is_dormant:
            continue
        transition.update_info(workload_id, is_dormant=is_dormant)
        if incident and not info.is_bypassed:
            kind, message = (
                (EventKind.RESOLVED, "The incident is suspended until the workload has requests.")
                if is_dormant
                else (EventKind.BREACH, "The workload has requests, and its incident is open.")
            )
            evidence: dict[str, float | str | None] = {"cause": incident.cause}
            transition.events.append(
                RouteEvent(transition.now, kind, message, evidence, workload_id)
            )


def is_removable(workload: Workload, workloads: Mapping[str, Workload]) -> bool:
    """Return False if rediscovery would lose an incident, a withdrawal or an operator's choice."""
    state, info = workload.state, workload.info
    if workload.template is None or state.incident or state.suspended_incidents:
        return False
    if any(
        w.template and w.template.partition.parent == state.workload for w in workloads.values()
    ):
        return False
    has_own_pin = state.pinned and not (info.inherited and info.inherited[1])
    is_withdrawn = info.inherited and info.inherited[0] <= info.withdrawn_version
    return not (info.is_bypassed or has_own_pin or is_withdrawn)


def _expire_idle_workloads(transition: RouteTransition) -> None:
    workloads, cutoff_s = transition.workloads, transition.state.uptime_s - IDLE_TIMEOUT_S
    for workload_id, workload in list(workloads.items()):
        if workload.info.active_uptime_s < cutoff_s and is_removable(workload, workloads):
            del workloads[workload_id]
