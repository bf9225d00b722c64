"""Reads and stores a route together with its workloads."""

import secrets
from collections.abc import Callable, Mapping

import msgspec
import sqlalchemy as sa
from msgspec import Struct

from tierwise.autopilot.managed_route import ManagedRoute, RouteUpdate, Workload, WorkloadInfo
from tierwise.autopilot.state import WHOLE_ROUTE, RouteEvent, RouteState, StepResult
from tierwise.routing.plan import FIRST_EPOCH, Plan
from tierwise.store import routes, tallies
from tierwise.store.engine.database import Database, encode_json
from tierwise.store.engine.tables import audits, excerpts, workloads
from tierwise.store.routes import StoredRoute, TrafficCounters
from tierwise.workloads.template import Template


class RouteRecord(Struct, frozen=True):
    managed: ManagedRoute = ManagedRoute()
    counters: TrafficCounters | None = None
    # By workload. A revision identifies the row that a workload was decoded from.
    workload_counters: dict[str, TrafficCounters] = {}
    revisions: dict[str, int] = {}


_decode_state = msgspec.json.Decoder(RouteState).decode
_decode_plan = msgspec.json.Decoder(Plan).decode
_decode_info = msgspec.json.Decoder(WorkloadInfo).decode
_decode_template = msgspec.json.Decoder(Template | None).decode
_decode_counters = msgspec.json.Decoder(TrafficCounters).decode


def read_record(
    connection: sa.Connection, route: str, cached: RouteRecord | None = None
) -> RouteRecord:
    """Decodes only the workloads that have changed since `cached`."""
    return _add_workloads(connection, route, routes.read_route(connection, route), cached)


def lock_record(
    connection: sa.Connection, route: str, cached: RouteRecord | None = None
) -> RouteRecord:
    """Like `read_record`, and lock the route until the transaction ends."""
    return _add_workloads(connection, route, routes.lock_route(connection, route), cached)


def _add_workloads(
    connection: sa.Connection, route: str, stored: StoredRoute, cached: RouteRecord | None
) -> RouteRecord:
    cached = cached or RouteRecord()
    decoded, counters, revisions, changed_ids = {}, {}, {}, []
    for workload_id, revision in connection.execute(_SELECT_REVISIONS, {"name": route}).all():
        if cached.revisions.get(workload_id) == revision:
            decoded[workload_id] = cached.managed.workloads[workload_id]
            counters[workload_id] = cached.workload_counters[workload_id]
            revisions[workload_id] = revision
        else:
            changed_ids.append(workload_id)
    if changed_ids:
        for row in connection.execute(_SELECT_ROWS, {"name": route, "ids": changed_ids}).all():
            state, plan = _decode_state(row.state), _decode_plan(row.plan)
            state.certificate, state.taught = plan.certificate, plan.taught
            info, template = _decode_info(row.info), _decode_template(row.template)
            decoded[row.id] = Workload(state, plan, info, template)
            counters[row.id], revisions[row.id] = _decode_counters(row.counted), row.revision
    managed = ManagedRoute(stored.state, stored.plan, decoded)
    return RouteRecord(managed, stored.counters, counters, revisions)


def save_update(
    connection: sa.Connection,
    route: str,
    before: RouteRecord,
    update: RouteUpdate,
    counters: TrafficCounters | None = None,
    workload_counters: Mapping[str, TrafficCounters] | None = None,
) -> RouteRecord:
    """Store `update`, made from the result of `lock_record`, and return the new record."""
    managed, previous_workloads = update.managed, before.managed.workloads
    assert managed.state and managed.plan
    step = StepResult(managed.state, managed.plan, update.events, update.issued)
    routes.save_step(connection, route, step, counters, before.managed.plan)
    for workload_id in previous_workloads.keys() - managed.workloads.keys():
        _delete_workload(connection, route, workload_id)
    known_counters = {**before.workload_counters, **(workload_counters or {})}
    new_counters, revisions = {}, {}
    for workload_id, workload in managed.workloads.items():
        previous = previous_workloads.get(workload_id)
        new_counters[workload_id] = known_counters.get(workload_id) or TrafficCounters()
        if workload is previous:
            revisions[workload_id] = before.revisions[workload_id]
            continue
        revisions[workload_id] = secrets.randbits(53)
        values = {
            "revision": revisions[workload_id],
            "campaign": workload.state.campaign.number,
            "counted": encode_json(new_counters[workload_id]),
            "info": encode_json(workload.info),
            "state": encode_json(workload.state.strip_gates()),
        }
        if previous is None or previous.plan != workload.plan:
            values["plan"] = encode_json(workload.plan)
        if previous is None:
            values |= {
                "route": route,
                "id": workload_id,
                "template": encode_json(workload.template),
            }
            connection.execute(workloads.insert(), values)
        else:
            connection.execute(_UPDATE_ROW, values | {"name": route, "workload_id": workload_id})
    return RouteRecord(managed, counters or before.counters, new_counters, revisions)


def change_route(
    database: Database, route: str, change: Callable[[ManagedRoute], RouteUpdate | None]
) -> tuple[RouteEvent, ...]:
    """Apply `change` under the route's lock, and return its events. None changes nothing."""
    with database.begin_transaction() as connection:
        record = lock_record(connection, route)
        if (update := change(record.managed)) is None:
            return ()
        save_update(connection, route, record, update)
    return update.events


def read_epochs(connection: sa.Connection, route: str) -> dict[str, int]:
    return get_epochs(read_record(connection, route).managed)


def get_epochs(managed: ManagedRoute) -> dict[str, int]:
    """Return the current epoch of each workload, and of WHOLE_ROUTE."""
    epochs = {key: workload.state.epoch for key, workload in managed.workloads.items()}
    return epochs | {WHOLE_ROUTE: managed.state.epoch if managed.state else FIRST_EPOCH}


def delete_rows(connection: sa.Connection, route: str) -> None:
    """Delete the route's workloads, but not their tallies or audits."""
    connection.execute(workloads.delete().where(workloads.c.route == route))


def _delete_workload(connection: sa.Connection, route: str, workload_id: str) -> None:
    """The same id may be discovered again, and must then start without examples."""
    connection.execute(
        workloads.delete().where(workloads.c.route == route, workloads.c.id == workload_id)
    )
    connection.execute(
        excerpts.delete().where(excerpts.c.route == route, excerpts.c.workload == workload_id)
    )
    is_example = audits.c.label_campaign.is_not(None)
    connection.execute(
        audits.update()
        .where(audits.c.route == route, audits.c.workload == workload_id, is_example)
        .values(label_campaign=None)
    )
    tallies.delete_workload_totals(connection, route, workload_id)


_MATCHES_ROUTE = workloads.c.route == sa.bindparam("name")
_SELECT_REVISIONS = sa.select(workloads.c.id, workloads.c.revision).where(_MATCHES_ROUTE)
_SELECT_ROWS = workloads.select().where(
    _MATCHES_ROUTE, workloads.c.id.in_(sa.bindparam("ids", expanding=True))
)
_UPDATE_ROW = workloads.update().where(
    _MATCHES_ROUTE, workloads.c.id == sa.bindparam("workload_id")
)
