"""Lists, pins and rolls back a route's certified versions."""

import time
from collections.abc import Callable
from enum import StrEnum

from msgspec import Struct

from tierwise.autopilot import versions
from tierwise.autopilot.compatibility import BoundRoute
from tierwise.autopilot.managed_route import ManagedRoute
from tierwise.autopilot.route_step import change_state
from tierwise.autopilot.state import WHOLE_ROUTE, RouteState, StepResult
from tierwise.config.schema import Config
from tierwise.core.errors import UsageError
from tierwise.core.formatting import format_single_line
from tierwise.routing.certificate import Certificate, CertifiedThresholds
from tierwise.store import routes, workloads
from tierwise.store.engine.database import Database
from tierwise.workers.workload_control import require_current_state, resolve_workload_id


class VersionStatus(StrEnum):
    PINNED = "pinned"
    CURRENT = "current"
    EARLIER = "earlier"
    STALE = "stale"  # certified for another configuration, so it cannot be pinned


class GateSummary(Struct):
    type: str
    auroc: float | None
    preflight: bool


class VersionSummary(Struct):
    version: int
    certified_at: float
    standing: VersionStatus
    share: float
    saving: float
    gates: dict[str, GateSummary]
    groups: dict[str, CertifiedThresholds]
    workload: str | None  # None if it was certified for the whole route


class GateVersionManager:
    """`name` may be None if exactly one route uses autopilot.

    `workload` is an id or a name. It may be None if a command can apply to only one workload, or
    to the whole route.
    """

    def __init__(
        self, database: Database, config: Config, name: str | None, workload: str | None = None
    ) -> None:
        autopilot_routes = [key for key, route in config.routes.items() if route.uses_autopilot]
        if not autopilot_routes:
            raise UsageError("no route has a tier without a `threshold`, so none has versions")
        if name is None and len(autopilot_routes) == 1:
            name = autopilot_routes[0]
        if name not in autopilot_routes:
            prefix = (
                "" if name is None else f"autopilot has no route `{format_single_line(name, 60)}`; "
            )
            raise UsageError(f"{prefix}set --route to one of {', '.join(autopilot_routes)}")
        self._database, self.route_name, self._route = database, name, config.routes[name]
        self._identities = config.get_identities()
        self._workload = workload
        self._binding = config.compute_binding(self._route)

    def list_versions(self) -> list[VersionSummary]:
        with self._database.open_connection() as connection:
            managed = workloads.read_record(connection, self.route_name).managed
            issued = routes.read_versions(connection, self.route_name)
        if managed.state is None:
            return []
        if owner := self._resolve_workload(managed):
            issued = [(at, c) for at, c in issued if c.workload in (owner, None)]
            states = [managed.workloads[owner].state]
        else:
            states = [workload.state for workload in managed.workloads.values()]
            states = states if states and managed.is_split else [managed.state]
        configuration = BoundRoute(self._route, managed.state.binding, self._identities)
        return [
            _summarize_version(states, at, c, configuration.accepts_certificate(c))
            for at, c in issued
        ]

    def pin_version(self, number: int) -> str:
        """Pin a version in its workload, or a whole-route version in every workload."""

        def select_owners(_: ManagedRoute, issued: list[Certificate]) -> set[str]:
            return {c.workload or WHOLE_ROUTE for c in issued if c.version == number}

        def pin_matching_version(state: RouteState, issued: list[Certificate]) -> StepResult:
            for certificate in issued:
                if certificate.version == number:
                    return versions.pin_version(
                        self._route, state, certificate, time.time(), self._identities
                    )
            scope = f" for workload `{state.workload}`" if state.workload else ""
            raise UsageError(
                f"`{self.route_name}` has no version {number}{scope}; see `tierwise gates list`"
            )

        return self._apply_change(select_owners, pin_matching_version)

    def unpin_version(self) -> str:
        def select_owners(managed: ManagedRoute, _: list[Certificate]) -> set[str]:
            if managed.state and managed.state.pinned:
                return {WHOLE_ROUTE}
            return {key for key, workload in managed.workloads.items() if workload.state.pinned}

        return self._apply_change(
            select_owners, lambda state, _: versions.unpin_version(self._route, state, time.time())
        )

    def roll_back_version(self) -> str:
        return self._apply_change(
            lambda managed, issued: (
                {c.workload for c in issued if c.workload} & managed.workloads.keys()
            ),
            lambda state, issued: versions.roll_back_version(
                self._route, state, issued, time.time(), self._identities
            ),
        )

    def _resolve_workload(self, managed: ManagedRoute) -> str | None:
        if self._workload is None:
            return None
        return resolve_workload_id(managed, self.route_name, self._workload)

    def _apply_change(
        self,
        select_owners: Callable[[ManagedRoute, list[Certificate]], set[str]],
        change: Callable[[RouteState, list[Certificate]], StepResult],
    ) -> str:
        """Store `change` and return its event messages. Proxies apply it at their next step.

        Without `workload`, it applies to the one result of `select_owners`, or to the whole route.
        """
        name = self.route_name
        with self._database.begin_transaction() as connection:
            record = workloads.lock_record(connection, name)
            managed = record.managed
            require_current_state(managed, name, self._binding)
            issued = [certificate for _, certificate in routes.read_versions(connection, name)]
            owner = self._resolve_workload(managed)
            if owner is None:
                owner, *others = sorted(select_owners(managed, issued)) or [WHOLE_ROUTE]
                if others:
                    raise UsageError(f"set --workload to one of {', '.join([owner, *others])}")
            if managed.get_state(owner) is None:
                raise UsageError(f"that version belongs to workload `{owner}`, which has expired")
            own = [c for c in issued if c.workload in (owner, None)]
            update = change_state(
                self._route, managed, owner, lambda state: change(state, own), time.time()
            )
            workloads.save_update(connection, name, record, update)
        return " ".join(event.message for event in update.events if event.workload == owner)


def _summarize_version(
    states: list[RouteState], at: float, certificate: Certificate, applies: bool
) -> VersionSummary:
    serving = [s for s in states if s.certificate and s.certificate.version == certificate.version]
    if not applies:
        status = VersionStatus.STALE
    elif serving:
        status = VersionStatus.PINNED if any(s.pinned for s in serving) else VersionStatus.CURRENT
    else:
        status = VersionStatus.EARLIER
    gates = {
        tier: GateSummary(gate.signal["type"], gate.auroc, gate.preflight is not None)
        for tier, gate in certificate.gates.items()
    }
    share, saving = certificate.share, certificate.saving
    return VersionSummary(
        certificate.version,
        at,
        status,
        share,
        saving,
        gates,
        certificate.groups,
        certificate.workload,
    )
