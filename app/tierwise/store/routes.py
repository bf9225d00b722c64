"""Each route's state, plan, events and certified versions, shared by every process."""

import msgspec
import sqlalchemy as sa
from msgspec import Struct

from tierwise.autopilot.state import RouteEvent, RouteState, StepResult
from tierwise.routing.certificate import Certificate
from tierwise.routing.plan import FIRST_EPOCH, Plan
from tierwise.store.engine import tables
from tierwise.store.engine.database import build_upsert, encode_json
from tierwise.store.engine.tables import routes

_MAX_CLOCK_SKEW_S = 60  # a lease that ends later than this predates a backward clock jump


class TrafficCounters(Struct, frozen=True):
    """A route's or a workload's traffic since it began."""

    requests: int = 0
    cheap: int = 0
    serving_usd: float = 0.0
    top_tier_only_usd: float = 0.0
    rejected: int = 0
    row_count: int = 0  # ledger rows, however the requests ended


class StoredRoute(Struct, frozen=True):
    """Before the route's first step, it has no state and no plan."""

    state: RouteState | None = None
    plan: Plan | None = None
    counters: TrafficCounters | None = None


_decode_state = msgspec.json.Decoder(RouteState | None).decode
_decode_plan = msgspec.json.Decoder(Plan | None).decode
_decode_counters = msgspec.json.Decoder(TrafficCounters | None).decode


def _decode_route(row: sa.Row[str | None, str | None, str | None] | None) -> StoredRoute:
    texts = [text or "null" for text in row or [None] * 3]
    state, plan = _decode_state(texts[0]), _decode_plan(texts[1])
    if state and plan:
        state.certificate, state.taught = plan.certificate, plan.taught
    return StoredRoute(state, plan, _decode_counters(texts[2]))


def read_route(connection: sa.Connection, route: str) -> StoredRoute:
    return _decode_route(connection.execute(_SELECT_ROUTE, {"route": route}).first())


def read_epoch(connection: sa.Connection, route: str) -> int:
    """Return a number that grows whenever the route or one of its workloads begins an epoch."""
    state = read_route(connection, route).state
    return state.epoch + state.workload_epoch_count if state else FIRST_EPOCH


def lock_route(connection: sa.Connection, route: str) -> StoredRoute:
    """Read a route, and lock its row until the transaction ends."""
    row = connection.execute(_LOCK_ROUTE, {"route": route}).first()
    if row is None:
        insert = build_upsert(connection.dialect.name, routes).on_conflict_do_nothing()
        connection.execute(insert, {"name": route, "campaign": 0, "training_until": 0})
        row = connection.execute(_LOCK_ROUTE, {"route": route}).one()
    return _decode_route(row)


def list_route_names(connection: sa.Connection) -> list[str]:
    return sorted(connection.scalars(sa.select(routes.c.name)))


def save_state(connection: sa.Connection, route: str, state: RouteState) -> None:
    """Store a change, made under `lock_route`, that does not affect the plan."""
    connection.execute(_UPDATE_ROUTE, {"route": route, "state": encode_json(state.strip_gates())})


def copy_versions(connection: sa.Connection, source: str, target: str) -> None:
    table = tables.versions
    rows = connection.execute(table.select().where(table.c.route == source)).mappings().all()
    connection.execute(table.delete().where(table.c.route == target))
    if rows:
        connection.execute(table.insert(), [{**row, "route": target} for row in rows])


def save_step(
    connection: sa.Connection,
    route: str,
    step: StepResult,
    counters: TrafficCounters | None = None,
    stored_plan: Plan | None = None,
) -> None:
    """Store a step made under `lock_route`. A plan equal to `stored_plan` is not rewritten."""
    state = step.state
    values = {"state": encode_json(state.strip_gates()), "campaign": state.campaign.number}
    if step.plan != stored_plan:
        values["plan"] = encode_json(step.plan)
    if counters:
        values["counted"] = encode_json(counters)
    connection.execute(_UPDATE_ROUTE, {"route": route, **values})
    for event in step.events:
        row = msgspec.structs.asdict(event) | {
            "route": route,
            "evidence": encode_json(event.evidence),
        }
        connection.execute(tables.events.insert(), row)
    for issued in step.issued:
        row = {"route": route, "version": issued.version, "at": state.stepped_at}
        connection.execute(tables.versions.insert(), row | {"certificate": encode_json(issued)})


def claim_training(connection: sa.Connection, route: str, now: float, until: float) -> bool:
    """Try to acquire the route's training lease, and return whether it succeeded."""
    claim = _UPDATE_ROUTE.where(~routes.c.training_until.between(now, until + _MAX_CLOCK_SKEW_S))
    return connection.execute(claim, {"route": route, "training_until": until}).rowcount == 1


def set_training_lease(connection: sa.Connection, route: str, until: float) -> None:
    connection.execute(_UPDATE_ROUTE, {"route": route, "training_until": until})


def claim_discovery(connection: sa.Connection, route: str, now: float, until: float) -> bool:
    """Try to acquire the route's discovery lease, and return whether it succeeded."""
    claim = _UPDATE_ROUTE.where(~routes.c.discovery_until.between(now, until + _MAX_CLOCK_SKEW_S))
    return connection.execute(claim, {"route": route, "discovery_until": until}).rowcount == 1


def set_discovery_lease(connection: sa.Connection, route: str, until: float) -> None:
    connection.execute(_UPDATE_ROUTE, {"route": route, "discovery_until": until})


def read_latest_events(
    connection: sa.Connection, route: str, limit: int, workload: str | None = None
) -> list[RouteEvent]:
    """Newest first. By default they include the events of every workload."""
    events = tables.events
    query = events.select().where(events.c.route == route).order_by(events.c.id.desc()).limit(limit)
    if workload is not None:
        query = query.where(events.c.workload == workload)
    return [decode_event(row) for row in connection.execute(query)]


def decode_event(row: sa.Row[*tuple[object, ...]]) -> RouteEvent:
    return RouteEvent(
        row.at, row.kind, row.message, msgspec.json.decode(row.evidence), row.workload
    )


def read_versions(connection: sa.Connection, route: str) -> list[tuple[float, Certificate]]:
    """Oldest first, each with the time of its issue."""
    table = tables.versions
    query = table.select().where(table.c.route == route).order_by(table.c.version)
    return [
        (row.at, msgspec.json.decode(row.certificate, type=Certificate))
        for row in connection.execute(query)
    ]


_MATCHES_ROUTE = routes.c.name == sa.bindparam("route")
_SELECT_ROUTE = sa.select(routes.c.state, routes.c.plan, routes.c.counted).where(_MATCHES_ROUTE)
_LOCK_ROUTE = _SELECT_ROUTE.with_for_update()
_UPDATE_ROUTE = routes.update().where(_MATCHES_ROUTE)
