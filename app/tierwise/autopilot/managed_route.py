"""A route's state together with its workloads, and the result of changing them."""

import math

from msgspec import Struct

from tierwise.autopilot.learning.economics import get_mean_baseline_usd
from tierwise.autopilot.state import WHOLE_ROUTE, RouteEvent, RouteState
from tierwise.core.units import HOUR_S
from tierwise.routing.certificate import Certificate
from tierwise.routing.plan import Plan
from tierwise.workloads.template import Template


class WorkloadInfo(Struct, frozen=True, omit_defaults=True):
    """What a workload stores besides its `RouteState`."""

    active_at: float  # the time of its latest request, or of its discovery
    active_uptime_s: float  # the route's `uptime_s` at that time
    name: str = ""  # set by an operator
    is_bypassed: bool = False  # by an operator
    is_dormant: bool = False  # its incident does not alert, since its requests have stopped
    # False for `unmatched` until it has had a lasting stream of one-off prompts.
    may_learn: bool = True
    # The version and pin of the whole-route certificate that it last considered.
    inherited: tuple[int, bool] | None = None
    # The route's version count at its last alert. No version up to this one is inherited.
    withdrawn_version: int = 0
    # A moving average of its requests per second at `active_at`, with a time constant of an hour.
    request_rate: float = 0.0

    def get_request_rate(self, now: float) -> float:
        return self.request_rate * math.exp(-max(now - self.active_at, 0) / HOUR_S)


class Workload(Struct, frozen=True):
    state: RouteState
    plan: Plan
    info: WorkloadInfo
    template: Template | None = None  # None for a catch-all

    @property
    def is_in_breach(self) -> bool:
        return self.state.incident is not None and not (
            self.info.is_bypassed or self.info.is_dormant
        )

    def get_spend_rate(self, now: float) -> float:
        """Return the recent baseline cost in USD per second. A free request counts as 1e-9."""
        mean_usd = get_mean_baseline_usd(self.state.meter)
        return self.info.get_request_rate(now) * max(mean_usd, 1e-9)


class ManagedRoute(Struct, frozen=True):
    """Before the route's first step, it has no state and no plan.

    `state` holds availability, blindness, version numbers and any whole-route certificate.
    """

    state: RouteState | None = None
    plan: Plan | None = None
    workloads: dict[str, Workload] = {}

    @property
    def is_split(self) -> bool:
        """Whether each workload follows its own plan, instead of the route's."""
        return bool(self.state and self.state.is_split and not self.state.incident)

    @property
    def is_in_breach(self) -> bool:
        has_incident = bool(self.state and self.state.incident)
        return has_incident or any(workload.is_in_breach for workload in self.workloads.values())

    @property
    def templates(self) -> list[Template]:
        return [workload.template for workload in self.workloads.values() if workload.template]

    def get_owner(self, workload_id: str) -> str:
        """Return the id of the state that controls `workload_id`: itself, or WHOLE_ROUTE."""
        return workload_id if self.is_split and workload_id in self.workloads else WHOLE_ROUTE

    def get_plan(self, workload_id: str) -> Plan | None:
        owner = self.get_owner(workload_id)
        return self.workloads[owner].plan if owner else self.plan

    def get_state(self, owner: str) -> RouteState | None:
        if owner == WHOLE_ROUTE:
            return self.state
        return self.workloads[owner].state if owner in self.workloads else None

    def get_learning_states(self) -> dict[str, RouteState]:
        """Return the states for which gates may be fitted, by owner."""
        if not self.is_split:
            return {WHOLE_ROUTE: self.state} if self.state else {}
        return {
            workload_id: workload.state
            for workload_id, workload in self.workloads.items()
            if workload.info.may_learn and not workload.info.is_bypassed
        }


class RouteUpdate(Struct, frozen=True):
    """To be stored in one transaction. An unchanged workload is the same object as before."""

    managed: ManagedRoute
    events: tuple[RouteEvent, ...] = ()
    issued: tuple[Certificate, ...] = ()
