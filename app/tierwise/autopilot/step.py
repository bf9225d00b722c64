"""Advances a route's state. The runtime calls these under the route's row lock."""

from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from tierwise.autopilot import availability, monitor, pacing, saving_check, sequencing, versions
from tierwise.autopilot.compatibility import BoundRoute
from tierwise.autopilot.learning import campaign
from tierwise.autopilot.learning.fit_job import FitResult
from tierwise.autopilot.reconfiguration import rebind_state, resume_incident
from tierwise.autopilot.state import (
    WHOLE_ROUTE,
    AuditRow,
    EventKind,
    RequestTotals,
    RouteState,
    StepResult,
    TrafficSnapshot,
)
from tierwise.autopilot.transition import StateTransition
from tierwise.core.audit_records import AuditResult
from tierwise.routing.certificate import Certificate
from tierwise.routing.route import Route

_HANDOVER_TIMEOUT_S = 10


def is_superseded(state: RouteState | None, binding: str, now: float) -> bool:
    """Return whether replicas with a newer configuration are updating the route."""
    return bool(
        state
        and binding == state.previous_binding
        and abs(now - state.stepped_at) < _HANDOVER_TIMEOUT_S
    )


def advance_state(
    route: Route,
    binding: str,
    state: RouteState | None,
    audits: Iterable[AuditResult | AuditRow],
    snapshot: TrafficSnapshot,
    identities: Mapping[str, str] | None = None,
    issued: Sequence[Certificate] = (),
    configuration: BoundRoute | None = None,
) -> StepResult:
    """Apply the audits completed since the last step, to a workload or to a whole route.

    `audits` is in request order, and includes the pending ones that precede a completed one.
    `identities` is as for `BoundRoute`. `issued`, the route's versions, is read only when
    `binding` differs from the state's. `configuration` lets workloads share one `BoundRoute`.
    """
    configuration = configuration or BoundRoute(route, binding, identities)
    transition = begin_step(configuration, state, snapshot.now, issued)
    rows = [(a.seq, a.result) if isinstance(a, AuditRow) else (None, a) for a in audits]
    snapshot = record_traffic(transition, [result for _, result in rows if result], snapshot)
    apply_evidence(transition, rows)
    if transition.state.workload == WHOLE_ROUTE:
        monitor.check_audit_health(transition, snapshot)
    saving_check.check_certificate(transition, snapshot)
    transition.state.stepped_at = snapshot.now
    return transition.build_result()


def begin_step(
    configuration: BoundRoute, state: RouteState | None, now: float, issued: Sequence[Certificate]
) -> StateTransition:
    """Create the state, or carry it across a configuration edit."""
    route, binding = configuration.route, configuration.binding
    transition = StateTransition(route, state or RouteState(binding, now, verdict_at=now), now)
    if transition.state.binding != binding:
        rebind_state(transition, configuration, issued)
        transition.state.digests = None
    elif state is None and route.uses_autopilot and not route.certificate:
        message = f"Learning starts. {route.last_model} serves while drafts are compared with it."
        transition.emit_event(
            EventKind.LEARNING, message, campaign=transition.state.campaign.number
        )
    if transition.state.digests is None:
        _record_digests(transition, configuration)
    if transition.state.workload == WHOLE_ROUTE:
        versions.adopt_certificate(transition, configuration)
    return transition


def record_traffic(
    transition: StateTransition, audit_results: list[AuditResult], snapshot: TrafficSnapshot
) -> TrafficSnapshot:
    """Update the costs and a route's availability. Returns `snapshot` with its abstentions."""
    added = _advance_totals(transition.state, snapshot.totals)
    snapshot = replace(snapshot, rejected=snapshot.rejected + added.abstained)
    pacing.update_cost_meter(transition.route, transition.state, audit_results, snapshot)
    if transition.state.workload == WHOLE_ROUTE:
        availability.record_last_tier(transition, audit_results, snapshot, added)
        for audit_result in audit_results:
            availability.record_drafts(transition, audit_result)
            monitor.record_verdicts(transition, audit_result.verdicts)
    return snapshot


def apply_evidence(
    transition: StateTransition, rows: Iterable[tuple[int | None, AuditResult | None]]
) -> None:
    """Pass each sequence number and result to the campaign and the detector."""
    for seq, audit_result in rows:
        if audit_result:
            campaign.count_example(transition, audit_result, seq)
            sequencing.add_completed(
                transition.state, seq, monitor.record_audit(transition, audit_result)
            )
        elif seq is not None:
            sequencing.add_pending(transition.state, seq)
    monitor.advance_detector(transition)


def finish_fit(route: Route, state: RouteState, result: FitResult, now: float) -> StepResult:
    """Apply `result`, unless it belongs to an earlier fit or campaign."""
    transition = StateTransition(route, state, now)
    campaign.apply_fit_result(transition, result)
    return transition.build_result()


def _record_digests(transition: StateTransition, configuration: BoundRoute) -> None:
    state = transition.state
    state.digests = configuration.gate_digests
    if state.incident and state.incident.digests is None:
        state.incident.digests = state.digests
    resume_incident(transition, state.digests)


def _advance_totals(state: RouteState, totals: RequestTotals) -> RequestTotals:
    """Store `totals`, and return their increase since the last step."""
    before, state.totals = state.totals or totals, totals
    return RequestTotals(
        max(totals.abstained - before.abstained, 0), max(totals.failed - before.failed, 0)
    )
