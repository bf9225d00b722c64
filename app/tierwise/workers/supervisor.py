"""Steps each route under its row lock, and applies the resulting plan in this process."""

import asyncio
import math
import time
from collections.abc import Callable

from tierwise.autopilot.compatibility import BoundRoute
from tierwise.autopilot.managed_route import ManagedRoute, RouteUpdate
from tierwise.autopilot.route_step import advance_route, change_state
from tierwise.autopilot.state import (
    EventKind,
    RouteEvent,
    RouteState,
    StepResult,
)
from tierwise.autopilot.step import is_superseded
from tierwise.core import log
from tierwise.core.errors import StoreUnavailableError
from tierwise.runtime.jobs import BackgroundJob
from tierwise.runtime.runtime_config import CompiledRoute, RuntimeConfig
from tierwise.store import audit_results, routes, tallies, workloads
from tierwise.store.engine.database import Database
from tierwise.store.workloads import RouteRecord
from tierwise.workers.route_renames import migrate_renamed_routes
from tierwise.workers.traffic import (
    add_queue_figures,
    build_snapshot,
    compute_counters,
    read_workload_traffic,
)

_WARNING_KINDS = (
    EventKind.BREACH,
    EventKind.BLIND,
    EventKind.ACCEPTANCE_DROPPED,
    EventKind.TIER_FAILING,
)
_LOG_INTERVAL_S = 30


class RouteSupervisor:
    """Runs in every process, so that a route goes blind even when no worker is left."""

    def __init__(self, database: Database, runtime_config: Callable[[], RuntimeConfig]) -> None:
        self.job = BackgroundJob(
            "supervisor", lambda: self.update_routes(runtime_config()), period_s=1.0, rest_s=0.25
        )
        self.records: dict[str, RouteRecord] = {}
        self.is_database_up = True
        self._database = database
        self._updated_at: dict[str, float] = {}
        self._logged_at: dict[str, float] = {}

    @property
    def states(self) -> dict[str, ManagedRoute]:
        """The last known state of each route."""
        return {name: record.managed for name, record in self.records.items()}

    async def update_routes(self, runtime_config: RuntimeConfig) -> None:
        """Step every route, isolating failures. Raises only `StoreUnavailableError`."""
        store_error, stepped_count, started_at = None, 0, time.monotonic()
        try:
            if not runtime_config.renames_migrated:
                await asyncio.to_thread(self._migrate_renames, runtime_config)
            for compiled_route in runtime_config.managed_routes:
                try:
                    await self._update_route(compiled_route)
                    stepped_count += 1
                except StoreUnavailableError as error:
                    # A lock timeout affects one route; a failed ping affects all of them.
                    store_error = error
                    await asyncio.to_thread(self._database.check_connection)
                except Exception:
                    self._log_failure(compiled_route.name)
        except StoreUnavailableError as error:
            store_error, stepped_count = error, 0
        finally:
            self._mark_stale_routes(runtime_config, started_at)
        self.is_database_up = store_error is None or stepped_count > 0
        if store_error:
            raise store_error

    async def _update_route(self, compiled_route: CompiledRoute) -> None:
        record = await asyncio.to_thread(self._step_route, compiled_route)
        compiled_route.apply_state(record.managed)
        self.records[compiled_route.name] = record
        self._updated_at[compiled_route.name] = time.monotonic()

    def _log_failure(self, route: str) -> None:
        if time.monotonic() - self._logged_at.get(route, -math.inf) > _LOG_INTERVAL_S:
            self._logged_at[route] = time.monotonic()
            log.exception("job_failed", job="supervisor", route=route)

    def _mark_stale_routes(self, runtime_config: RuntimeConfig, since: float) -> None:
        """Retreat routes with no step for `blind_after_s`, and none in the round from `since`."""
        for compiled_route in runtime_config.managed_routes:
            # Until a route's plan has been read, an incident may be open.
            updated_at = self._updated_at.get(compiled_route.name, -math.inf)
            if updated_at < min(since, time.monotonic() - compiled_route.route.audit.blind_after_s):
                compiled_route.mark_stale()

    def _migrate_renames(self, runtime_config: RuntimeConfig) -> None:
        configurations = {
            compiled_route.name: BoundRoute(
                compiled_route.route, compiled_route.binding, compiled_route.identities
            )
            for compiled_route in runtime_config.managed_routes
        }
        try:
            with self._database.begin_transaction() as connection:
                events = migrate_renamed_routes(connection, configurations)
        except StoreUnavailableError:
            raise
        except Exception:  # must not prevent the routes' steps
            log.exception("job_failed", job="renames")
            events = {}
        runtime_config.renames_migrated = True
        for route, route_events in events.items():
            log_events(route, route_events)

    def _step_route(self, compiled_route: CompiledRoute) -> RouteRecord:
        name, binding = compiled_route.name, compiled_route.binding
        with self._database.begin_transaction() as connection:
            record = workloads.lock_record(connection, name, self.records.get(name))
            state, now = record.managed.state, time.time()
            if is_superseded(state, binding, now):
                return record
            sums = tallies.read_totals(connection, name)
            counters = compute_counters(sums)
            snapshot = build_snapshot(sums, counters, record.counters or counters, now)
            snapshot = add_queue_figures(connection, compiled_route, snapshot)
            traffic, workload_counters = read_workload_traffic(connection, name, record, now)
            is_rebinding = state is not None and state.binding != binding
            update = advance_route(
                BoundRoute(compiled_route.route, binding, compiled_route.identities),
                record.managed,
                audit_results.take_completed(connection, name),
                snapshot,
                traffic,
                [c for _, c in routes.read_versions(connection, name)] if is_rebinding else [],
                is_reloaded=not compiled_route.has_stepped,
            )
            record = workloads.save_update(
                connection, name, record, update, counters, workload_counters
            )
        compiled_route.has_stepped = True
        log_events(name, update.events)
        return record


def change_current_state(
    database: Database,
    compiled_route: CompiledRoute,
    owner: str,
    change: Callable[[RouteState], StepResult],
    is_applicable: Callable[[RouteState], bool] = lambda _: True,
) -> None:
    """Store `change` for `owner`, a `RouteState.workload`, unless it has expired or was rebound."""

    def apply_change(managed: ManagedRoute) -> RouteUpdate | None:
        state = managed.get_state(owner)
        if state is None or state.binding != compiled_route.binding or not is_applicable(state):
            return None
        return change_state(compiled_route.route, managed, owner, change, time.time())

    name = compiled_route.name
    log_events(name, workloads.change_route(database, name, apply_change))


def log_events(route: str, events: tuple[RouteEvent, ...]) -> None:
    for event in events:
        write = log.warning if event.kind in _WARNING_KINDS else log.info
        workload = {"workload": event.workload} if event.workload else {}
        write(event.kind, route=route, **workload, message=event.message)
