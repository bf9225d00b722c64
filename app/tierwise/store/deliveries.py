"""The cursor of each webhook in each route's events.

A route's events are written under its lock, so they commit in the order of their ids.
"""

from collections.abc import Collection

import sqlalchemy as sa
from msgspec import Struct

from tierwise.autopilot.state import RouteEvent
from tierwise.store.engine.database import build_upsert
from tierwise.store.engine.tables import deliveries, events
from tierwise.store.routes import decode_event


class DeliveryLease(Struct, frozen=True):
    """The next event of one route for one webhook, leased until `expires_at`."""

    webhook: str
    route: str
    id: int
    event: RouteEvent
    attempt_count: int
    expires_at: float


class WebhookBacklog(Struct):
    oldest_pending_s: float = 0.0
    dropped: int = 0


def register_webhook(connection: sa.Connection, webhook: str, route: str, since: float) -> None:
    """Create a cursor, if none exists, that skips the events before `since`."""
    past = (events.c.route == route) & (events.c.at < since)
    after = connection.scalar(sa.select(sa.func.max(events.c.id)).where(past)) or 0
    row = {"webhook": webhook, "route": route, "after_id": after}
    insert = build_upsert(connection.dialect.name, deliveries).on_conflict_do_nothing()
    connection.execute(insert, row | {"tries": 0, "available_at": 0, "dropped": 0})


def find_due_deliveries(connection: sa.Connection, now: float) -> set[tuple[str, str]]:
    """Return each (webhook, route) with an event due at `now`, without taking a lock."""
    return {(row.webhook, row.route) for row in connection.execute(_SELECT_DUE, {"now": now})}


def claim_delivery(
    connection: sa.Connection, webhook: str, route: str, now: float, until: float
) -> DeliveryLease | None:
    is_available = _build_key_filter(webhook, route) & (deliveries.c.available_at <= now)
    cursor = connection.execute(deliveries.select().where(is_available).with_for_update()).first()
    if cursor is None:
        return None
    later = (events.c.route == route) & (events.c.id > cursor.after_id)
    row = connection.execute(events.select().where(later).order_by(events.c.id).limit(1)).first()
    if row is None:
        return None
    connection.execute(
        deliveries.update().where(_build_key_filter(webhook, route)).values(available_at=until)
    )
    return DeliveryLease(webhook, route, row.id, decode_event(row), cursor.tries, until)


def advance_cursor(connection: sa.Connection, lease: DeliveryLease, dropped: bool) -> None:
    count = deliveries.c.dropped + int(dropped)
    connection.execute(
        _build_leased_update(lease).values(
            after_id=lease.id, tries=0, available_at=0, dropped=count
        )
    )


def postpone_delivery(connection: sa.Connection, lease: DeliveryLease, until: float) -> None:
    connection.execute(
        _build_leased_update(lease).values(tries=lease.attempt_count + 1, available_at=until)
    )


def read_backlog(
    connection: sa.Connection, webhook: str, routes: Collection[str], now: float
) -> WebhookBacklog:
    oldest = sa.select(sa.func.min(events.c.at)).where(_IS_UNSENT).scalar_subquery()
    query = sa.select(oldest.label("at"), deliveries.c.dropped).where(
        deliveries.c.webhook == webhook, deliveries.c.route.in_(routes)
    )
    rows = connection.execute(query).all()
    ages_s = [now - row.at for row in rows if row.at is not None]
    return WebhookBacklog(max([0.0, *ages_s]), sum(row.dropped for row in rows))


def _build_key_filter(webhook: str, route: str) -> sa.ColumnElement[bool]:
    return (deliveries.c.webhook == webhook) & (deliveries.c.route == route)


def _build_leased_update(lease: DeliveryLease) -> sa.Update:
    """The update matches no row if the lease expired and another process acquired it."""
    holds_lease = deliveries.c.available_at == lease.expires_at
    return deliveries.update().where(_build_key_filter(lease.webhook, lease.route), holds_lease)


_IS_UNSENT = (events.c.route == deliveries.c.route) & (events.c.id > deliveries.c.after_id)
_SELECT_DUE = sa.select(deliveries.c.webhook, deliveries.c.route).where(
    deliveries.c.available_at <= sa.bindparam("now"), sa.exists().where(_IS_UNSENT)
)
