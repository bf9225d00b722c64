"""Sums of usage over a period of UTC days. `start` and `end` are midnights; `end` is exclusive."""

from collections import defaultdict
from typing import NamedTuple

import sqlalchemy as sa
from msgspec import Struct

from tierwise.core.ids import get_first_id_at
from tierwise.core.units import DAY_S
from tierwise.store.engine.tables import daily_usage, requests, tallies
from tierwise.store.tallies import HOUR_SPAN_S, SCOPE_SEPARATOR, TOTAL_SPAN, Measure

_FIELDS_BY_MEASURE = {
    Measure.SERVED: "requests",
    Measure.FAILED: "requests",
    Measure.CANCELLED: "requests",
    Measure.SERVING_USD: "serving_usd",
    Measure.AUDIT_USD: "audit_usd",
    Measure.TOP_TIER_USD: "baseline_usd",
}
_ROUNDING_ERROR_USD = 1e-9


class UsageKey(NamedTuple):
    route: str
    workload: str | None  # None for usage that was stored under schema 0001
    client: str


class UsageSums(Struct):
    requests: float = 0.0
    serving_usd: float = 0.0
    audit_usd: float = 0.0
    baseline_usd: float = 0.0
    cheap_baseline_usd: float = 0.0

    def add_sums(self, other: UsageSums, factor: float = 1.0) -> None:
        for name in self.__struct_fields__:
            setattr(self, name, getattr(self, name) + factor * getattr(other, name))


_SUM_COLUMNS = [sa.func.sum(daily_usage.c[name]) for name in UsageSums.__struct_fields__]


def read_usage(connection: sa.Connection, start: int, end: int) -> dict[UsageKey, UsageSums]:
    rows = _sum_daily_usage(connection, start, end, "route", "workload", "client")
    return {UsageKey._make(key): sums for key, sums in rows.items()}


def read_lifetime_usage(connection: sa.Connection) -> dict[tuple[str, ...], UsageSums]:
    """Return the sums of every day, by route and workload."""
    return _sum_daily_usage(connection, 0, 2**62, "route", "workload")


def _sum_daily_usage(
    connection: sa.Connection, start: int, end: int, *column_names: str
) -> dict[tuple[str, ...], UsageSums]:
    columns, count = daily_usage.c[column_names], len(column_names)
    query = sa.select(*columns, *_SUM_COLUMNS).group_by(*columns)
    rows = connection.execute(query.where(daily_usage.c.day >= start, daily_usage.c.day < end))
    return {tuple(row[:count]): UsageSums(*map(float, row[count:])) for row in rows}


def read_legacy_usage(
    connection: sa.Connection, start: int, end: int, by_client: bool
) -> dict[UsageKey, UsageSums]:
    """Return the usage stored under schema 0001: the excess of hourly tallies over `daily_usage`.

    Those tallies do not divide a route by key, so `by_client` reads the ledger rows of their days.
    """
    usage: defaultdict[UsageKey, UsageSums] = defaultdict(UsageSums)
    for day, by_route in _read_legacy_days(connection, start, end).items():
        for route, sums in by_route.items():
            usage[UsageKey(route, None, "")].add_sums(sums)
        for (route, client), sums in _sum_legacy_rows(connection, day).items() if by_client else ():
            if route in by_route and sums.requests > 0:
                usage[UsageKey(route, None, "")].add_sums(sums, -1)
                usage[UsageKey(route, None, client)].add_sums(sums)
    return dict(usage)


def _read_legacy_days(
    connection: sa.Connection, start: int, end: int
) -> dict[int, dict[str, UsageSums]]:
    day = (tallies.c.start - tallies.c.start % sa.literal_column(str(int(DAY_S)))).label("day")
    query = (
        sa.select(day, tallies.c.route, tallies.c.measure, sa.func.sum(tallies.c.value))
        .where(
            tallies.c.span == HOUR_SPAN_S,
            # The routes complete the prefix of the primary key.
            tallies.c.route.in_(connection.scalars(_SELECT_SCOPES).all()),
            tallies.c.measure.in_(_FIELDS_BY_MEASURE),
            tallies.c.start >= start,
            tallies.c.start < end,
        )
        .group_by(day, tallies.c.route, tallies.c.measure)
    )
    totals: defaultdict[tuple[int, str], UsageSums] = defaultdict(UsageSums)
    for midnight, route, measure, value in connection.execute(query):
        totals[midnight, route].add_sums(UsageSums(**{_FIELDS_BY_MEASURE[measure]: value}))
    for (midnight, route), sums in _sum_daily_usage(connection, start, end, "day", "route").items():
        totals[int(midnight), route].add_sums(sums, -1)
    days: defaultdict[int, dict[str, UsageSums]] = defaultdict(dict)
    for (midnight, route), sums in totals.items():
        # The excess is negative once a day's hourly tallies expire.
        if sums.requests > 0 or (sums.requests == 0 and sums.audit_usd > _ROUNDING_ERROR_USD):
            sums.cheap_baseline_usd = 0.0
            days[midnight][route] = sums
    return days


def _sum_legacy_rows(connection: sa.Connection, day: int) -> dict[tuple[str, ...], UsageSums]:
    """Return the day's ledger rows that `daily_usage` omits, by route and named key."""
    end = day + int(DAY_S)
    columns = requests.c["route", "client"]
    query = (
        sa.select(*columns, sa.func.count())
        .add_columns(sa.func.sum(requests.c.cost_usd), sa.func.sum(requests.c.top_tier_usd))
        .where(requests.c.id >= get_first_id_at(day), requests.c.id < get_first_id_at(end))
        .where(requests.c.client != "")
        .group_by(*columns)
    )
    counted = _sum_daily_usage(connection, day, end, "route", "client")
    usage: dict[tuple[str, ...], UsageSums] = {}
    for route, client, count, cost_usd, baseline_usd in connection.execute(query):
        sums = counted.get((route, client), UsageSums())
        usage[route, client] = UsageSums(
            requests=count - sums.requests,
            serving_usd=cost_usd - sums.serving_usd,
            baseline_usd=baseline_usd - sums.baseline_usd,
        )
    return usage


def count_undated_requests(connection: sa.Connection, start: int) -> int:
    """Count the requests whose dates have expired, if a period from `start` may include them."""
    first_hour = connection.scalar(_SELECT_FIRST_HOUR)
    if first_hour is not None and first_hour <= start:
        return 0
    dated = [
        *read_lifetime_usage(connection).values(),
        *read_legacy_usage(connection, 0, 2**62, by_client=False).values(),
    ]
    total_count = connection.scalar(_SELECT_REQUEST_COUNT) or 0
    return max(round(total_count - sum(sums.requests for sums in dated)), 0)


_IS_ROUTE_TOTAL = (tallies.c.span == TOTAL_SPAN) & ~tallies.c.route.contains(SCOPE_SEPARATOR)
_IS_REQUEST_COUNT = tallies.c.measure.in_([Measure.SERVED, Measure.FAILED, Measure.CANCELLED])
_SELECT_SCOPES = sa.select(tallies.c.route).where(_IS_ROUTE_TOTAL).distinct()
_SELECT_REQUEST_COUNT = sa.select(sa.func.sum(tallies.c.value)).where(
    _IS_ROUTE_TOTAL, _IS_REQUEST_COUNT
)
_SELECT_FIRST_HOUR = sa.select(sa.func.min(tallies.c.start)).where(
    tallies.c.span == HOUR_SPAN_S, _IS_REQUEST_COUNT
)
