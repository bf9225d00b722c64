"""Renames, bypasses and resumes a route's workloads. Proxies apply a change at their next step."""

import time

from tierwise.autopilot.managed_route import ManagedRoute, RouteUpdate
from tierwise.autopilot.route_step import RouteTransition, set_bypassed
from tierwise.config.schema import Config
from tierwise.core.errors import UsageError
from tierwise.core.formatting import format_single_line
from tierwise.store.engine.database import Database
from tierwise.store.workloads import change_route

MAX_NAME_LENGTH = 80


def resolve_workload_id(managed: ManagedRoute, route: str, reference: str) -> str:
    """`reference` is a workload's id or name."""
    for workload_id, workload in managed.workloads.items():
        if reference and reference in (workload_id, workload.info.name):
            return workload_id
    raise UsageError(
        f"`{route}` has no workload `{format_single_line(reference, 60)}`; "
        "`tierwise status --json` lists its workloads"
    )


def require_current_state(managed: ManagedRoute, route: str, binding: str) -> None:
    if managed.state is None or managed.state.binding != binding:
        raise UsageError(
            f"`{route}` has not run with this configuration; start or reload the "
            "proxy with it first"
        )


def rename_workload(
    database: Database, config: Config, route: str, reference: str, name: str
) -> None:
    """An empty `name` removes the workload's name."""
    if len(name) > MAX_NAME_LENGTH or not name.isprintable() or name != name.strip():
        raise UsageError(
            f"a workload's name must be at most {MAX_NAME_LENGTH} printable characters, "
            "with no leading or trailing space"
        )

    def set_name(managed: ManagedRoute) -> RouteUpdate:
        workload_id = resolve_workload_id(managed, route, reference)
        for other_id, other in managed.workloads.items():
            if name and other_id != workload_id and name in (other_id, other.info.name):
                raise UsageError(f"the name `{name}` is in use by workload `{other_id}`")
        transition = RouteTransition(config.routes[route], managed, time.time())
        transition.update_info(workload_id, name=name)
        return transition.build_update()

    _require_route(config, route)
    change_route(database, route, set_name)


def bypass_workload(database: Database, config: Config, route: str, reference: str) -> str:
    """Send the workload to the last tier, with no audits or examples. Returns a message."""
    return _store_bypass(database, config, route, reference, is_bypassed=True)


def resume_workload(database: Database, config: Config, route: str, reference: str) -> str:
    """Undo `bypass_workload`. Returns a message."""
    return _store_bypass(database, config, route, reference, is_bypassed=False)


def _store_bypass(
    database: Database, config: Config, route: str, reference: str, is_bypassed: bool
) -> str:
    def change_bypass(managed: ManagedRoute) -> RouteUpdate:
        require_current_state(managed, route, config.compute_binding(config.routes[route]))
        workload_id = resolve_workload_id(managed, route, reference)
        if managed.workloads[workload_id].info.is_bypassed == is_bypassed:
            status = "is already bypassed" if is_bypassed else "was not bypassed by an operator"
            raise UsageError(f"workload `{workload_id}` {status}")
        return set_bypassed(config.routes[route], managed, workload_id, is_bypassed, time.time())

    _require_route(config, route)
    return " ".join(event.message for event in change_route(database, route, change_bypass))


def _require_route(config: Config, route: str) -> None:
    if route not in config.routes:
        names = ", ".join(config.routes)
        raise UsageError(f"there is no route `{format_single_line(route, 60)}`; use one of {names}")
