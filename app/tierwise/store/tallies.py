"""Running sums, which make the cost of a status query independent of the ledger's size."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from enum import StrEnum
from functools import cache

import sqlalchemy as sa
from msgspec import Struct
from msgspec.structs import astuple

from tierwise.core.units import DAY_S
from tierwise.store.engine.batches import insert_rows
from tierwise.store.engine.tables import daily_usage, tallies, workload_totals

# Each amount is added to a period of each of these lengths, in seconds.
FINE_SPAN_S, HOUR_SPAN_S, TOTAL_SPAN = 10, 3600, 0
SCOPE_SEPARATOR = "\x1f"

# By measure, then by label. A missing key reads as zero.
TallySums = defaultdict[str, defaultdict[str, float]]


class Measure(StrEnum):
    """The values of `tallies.measure`, apart from the verdict measures of `audit_results`."""

    SERVED = "served"  # by tier
    FAILED = "failed"  # by tier
    CANCELLED = "cancelled"  # by tier
    CHEAP = "cheap"
    REASON = "reason"  # served requests, by reason code
    ESTIMATED = "estimated"
    PRIVATE = "private"
    DROPPED = "dropped"
    SERVING_USD = "serving_usd"  # by model
    AUDIT_USD = "audit_usd"  # by model
    TOP_TIER_USD = "top_tier_usd"
    CACHE_SAVED_USD = "cache_saved_usd"
    BASELINE = "baseline"  # by term of the baseline estimator
    VERDICT = "verdict"  # by verdict
    FEEDBACK_CORRECT = "feedback_correct"  # by tier
    FEEDBACK_WRONG = "feedback_wrong"  # by tier
    KEY_REQUESTS = "key_requests"  # by client key
    KEY_TOKENS = "key_tokens"  # by client key
    KEY_USD = "key_usd"  # by client key


class DailyUsage(Struct, gc=False):
    """The sums of a row of `daily_usage`, in the table's order."""

    requests: int = 0
    cheap_requests: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    serving_usd: float = 0.0
    audit_usd: float = 0.0
    baseline_usd: float = 0.0
    cheap_baseline_usd: float = 0.0


class TallyIncrements:
    """Accumulates increments, so that a batch updates each row once."""

    def __init__(self) -> None:
        self._periods: dict[tuple[str, int, str], defaultdict[tuple[str, str], float]] = {}
        self._days: defaultdict[tuple[int, str, str, str], DailyUsage] = defaultdict(DailyUsage)

    def get_amounts(
        self, route: str, seconds: float, workload: str = ""
    ) -> defaultdict[tuple[str, str], float]:
        """The amounts at one time, by measure and label. A workload's also count for its route."""
        period = route, int(seconds // FINE_SPAN_S), workload
        if period not in self._periods:
            self._periods[period] = defaultdict(float)
        return self._periods[period]

    def get_daily_usage(self, route: str, seconds: float, workload: str, client: str) -> DailyUsage:
        return self._days[int(seconds - seconds % DAY_S), route, workload, client]

    def write_tallies(self, connection: sa.Connection) -> None:
        sums: defaultdict[tuple[int, str, str, int, str], float] = defaultdict(float)
        totals: defaultdict[tuple[str, str], list[float]] = defaultdict(_EMPTY_TOTALS.copy)
        for (route, period, workload), amounts in list(self._periods.items()):
            if workload:
                scope, row = _format_scope(route, workload), totals[route, workload]
                route_amounts = self.get_amounts(route, period * FINE_SPAN_S)
                for key, amount in amounts.items():
                    route_amounts[key] += amount
                    if index := _COLUMN_INDEXES.get(key):
                        row[index] += amount
                    elif amount:
                        sums[TOTAL_SPAN, scope, key[0], 0, key[1]] += amount
        for (route, period, workload), amounts in self._periods.items():
            start = period * FINE_SPAN_S
            for (measure, label), amount in () if workload else amounts.items():
                if amount:
                    sums[FINE_SPAN_S, route, measure, start, label] += amount
                    sums[HOUR_SPAN_S, route, measure, start - start % HOUR_SPAN_S, label] += amount
                    sums[TOTAL_SPAN, route, measure, 0, label] += amount
        for (_, route, workload, _), usage in self._days.items():
            if workload:
                totals[route, workload][0] += usage.requests
        # Writers that lock rows in one order cannot deadlock.
        _add_rows(connection, tallies, [(*key, sums[key]) for key in sorted(sums)])
        _add_rows(connection, workload_totals, [(*key, *totals[key]) for key in sorted(totals)])
        days = [(*key, *astuple(self._days[key])) for key in sorted(self._days)]
        _add_rows(connection, daily_usage, days)


def _add_rows(connection: sa.Connection, table: sa.Table, rows: Sequence[Sequence[object]]) -> None:
    columns, on_conflict = _build_addition(table)
    insert_rows(connection, table, columns, rows, on_conflict)


@cache
def _build_addition(table: sa.Table) -> tuple[tuple[str, ...], str]:
    """Return the columns of `table`, and a clause that adds a row to the one with its key."""
    columns, keys = tuple(table.c.keys()), table.primary_key.columns.keys()
    additions = (f"{c} = {table.name}.{c} + excluded.{c}" for c in columns if c not in keys)
    return columns, f"ON CONFLICT ({', '.join(keys)}) DO UPDATE SET {', '.join(additions)}"


def _format_scope(route: str, workload: str) -> str:
    """Return the value of `tallies.route` for the totals of a workload, or of the whole route."""
    return f"{route}{SCOPE_SEPARATOR}{workload}" if workload else route


def read_totals(connection: sa.Connection, route: str) -> TallySums:
    return _collect_sums(connection.execute(_SELECT_TOTALS, {"route": route}))


def list_routes(connection: sa.Connection, prefix: str) -> list[str]:
    """Return the sorted names that start with `prefix` and have totals, configured or not."""
    # LIKE ignores case in SQLite, and route names do not.
    has_prefix = sa.func.substr(tallies.c.route, 1, len(prefix)) == prefix
    query = sa.select(tallies.c.route).where(tallies.c.span == TOTAL_SPAN, has_prefix).distinct()
    return sorted(scope for scope in connection.scalars(query) if SCOPE_SEPARATOR not in scope)


def read_request_counts(connection: sa.Connection, route: str) -> dict[str, int]:
    """Return the number of ledger rows of each workload that has totals."""
    rows = connection.execute(_SELECT_REQUEST_COUNTS, {"route": route}).all()
    return {workload: round(count) for workload, count in rows}


def read_workload_totals(
    connection: sa.Connection, route: str, workloads: Collection[str]
) -> dict[str, TallySums]:
    """Read at one instant. The empty id in `workloads` selects the route's own totals."""
    by_workload = {workload: create_sums() for workload in workloads}
    if not by_workload:
        return {}
    by_scope = {_format_scope(route, workload): sums for workload, sums in by_workload.items()}
    values = {"route": route, "workloads": list(by_workload), "scopes": list(by_scope)}
    for scope, measure, label, value, *row in connection.execute(_SELECT_WORKLOADS, values).all():
        if measure is not None:
            by_scope[scope][measure][label] = value
            continue
        for (measure, label), index in _COLUMN_INDEXES.items():
            by_workload[scope][measure][label] = row[index]
    return by_workload


def delete_workload_totals(connection: sa.Connection, route: str, workload: str) -> None:
    """The route's totals still include the workload."""
    scope, totals = _format_scope(route, workload), workload_totals
    connection.execute(
        tallies.delete().where(tallies.c.span == TOTAL_SPAN, tallies.c.route == scope)
    )
    connection.execute(
        totals.delete().where(totals.c.route == route, totals.c.workload == workload)
    )


def create_sums() -> TallySums:
    return defaultdict(lambda: defaultdict(float))


def read_sums_since(
    connection: sa.Connection, route: str, measures: Collection[str], seconds: float
) -> TallySums:
    """Sums from the start of the hour that holds `seconds`."""
    values = {
        "route": route,
        "measures": list(measures),
        "start": int(seconds - seconds % HOUR_SPAN_S),
    }
    return _collect_sums(connection.execute(_SELECT_SINCE, values))


def _collect_sums(rows: sa.CursorResult[str, str, float]) -> TallySums:
    sums = create_sums()
    for measure, label, value in rows:
        sums[measure][label] = value
    return sums


def _get_tally_key(column: str) -> tuple[str, str]:
    """Return the measure and label that a column of `workload_totals` holds."""
    measure, _, term = column.partition("_")
    return (measure, term.replace("_", ".")) if measure == Measure.BASELINE else (column, "")


# The first is `requests`, which is no measure.
_TOTAL_COLUMNS = [column for column in workload_totals.c if not column.primary_key]
_COLUMN_INDEXES = {_get_tally_key(c.name): i for i, c in enumerate(_TOTAL_COLUMNS) if i}
_EMPTY_TOTALS = [0.0] * len(_TOTAL_COLUMNS)
_MATCHES_ROUTE = workload_totals.c.route == sa.bindparam("route")
_SELECT_REQUEST_COUNTS = sa.select(*workload_totals.c["workload", "requests"]).where(_MATCHES_ROUTE)
# One statement, so that both tables are read at one instant.
_SELECT_WORKLOADS = sa.union_all(
    sa.select(*tallies.c["route", "measure", "label", "value"])
    .add_columns(*(sa.null().label(column.name) for column in _TOTAL_COLUMNS))
    .where(
        tallies.c.span == TOTAL_SPAN, tallies.c.route.in_(sa.bindparam("scopes", expanding=True))
    ),
    sa.select(workload_totals.c.workload)
    .add_columns(
        *(sa.null().label(name) for name in ("measure", "label", "value")), *_TOTAL_COLUMNS
    )
    .where(
        _MATCHES_ROUTE, workload_totals.c.workload.in_(sa.bindparam("workloads", expanding=True))
    ),
)
_SELECT_TOTALS = sa.select(tallies.c.measure, tallies.c.label, tallies.c.value).where(
    tallies.c.span == TOTAL_SPAN, tallies.c.route == sa.bindparam("route")
)
_SELECT_SINCE = (
    sa.select(tallies.c.measure, tallies.c.label, sa.func.sum(tallies.c.value))
    .where(
        tallies.c.span == HOUR_SPAN_S,
        tallies.c.route == sa.bindparam("route"),
        tallies.c.measure.in_(sa.bindparam("measures", expanding=True)),
        tallies.c.start >= sa.bindparam("start"),
    )
    .group_by(tallies.c.measure, tallies.c.label)
)
