"""Time series queries over a route's tallies and events."""

from collections import defaultdict
from collections.abc import Collection

import sqlalchemy as sa

from tierwise.store.engine.tables import events, tallies
from tierwise.store.tallies import Measure, TallySums


def read_time_range(connection: sa.Connection, route: str, span: int) -> tuple[int, int] | None:
    """Return the time range of the retained periods in which the route served requests."""
    served = (
        (tallies.c.span == span)
        & (tallies.c.route == route)
        & (tallies.c.measure == Measure.SERVED)
    )
    first, last = (
        connection.scalar(sa.select(aggregate(tallies.c.start)).where(served))
        for aggregate in (sa.func.min, sa.func.max)
    )
    return None if first is None or last is None else (first, last + span)


def read_series(
    connection: sa.Connection,
    route: str,
    measures: Collection[str],
    *,
    span: int,
    step: int,
    since: int,
) -> dict[int, TallySums]:
    """Sums by the start of each `step` seconds, a multiple of `span`. Oldest first."""
    start = (tallies.c.start - tallies.c.start % step).label("period")
    query = (
        sa.select(start, tallies.c.measure, tallies.c.label, sa.func.sum(tallies.c.value))
        .where(tallies.c.span == span, tallies.c.route == route)
        .where(tallies.c.measure.in_(measures), tallies.c.start >= since)
        .group_by(start, tallies.c.measure, tallies.c.label)
    )
    series: dict[int, TallySums] = defaultdict(lambda: defaultdict(lambda: defaultdict(float)))
    for period, measure, label, value in connection.execute(query).all():
        series[period][measure][label] = value
    return dict(sorted(series.items()))


def read_event_times(
    connection: sa.Connection, route: str, kinds: Collection[str], limit: int
) -> list[tuple[float, str, str]]:
    """Return the time, kind and workload of the latest `limit` events of `kinds`, oldest first."""
    query = (
        sa.select(events.c.at, events.c.kind, events.c.workload)
        .where(events.c.route == route, events.c.kind.in_(kinds))
        .order_by(events.c.id.desc())
        .limit(limit)
    )
    return [(row.at, row.kind, row.workload) for row in reversed(connection.execute(query).all())]
