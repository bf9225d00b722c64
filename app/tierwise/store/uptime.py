"""Measures age in uptime: the intervals of wall-clock time in which some process was running.

A forward clock jump and an outage both leave a gap between two intervals, and neither adds age.
"""

from dataclasses import dataclass

import msgspec
import sqlalchemy as sa

from tierwise.core.ids import get_first_id_at
from tierwise.core.units import DAY_S
from tierwise.store.engine.database import Database, build_upsert, encode_json
from tierwise.store.engine.tables import facts, requests

Interval = tuple[float, float]

_FACT_NAME = "uptime"
_MIN_GAP_S = 300  # several periods of the retention job
_STARTUP_S = 60


@dataclass(frozen=True)
class Uptime:
    now: float
    intervals: tuple[Interval, ...] = ()  # sorted and disjoint

    def compute_cutoff(self, age_s: float) -> float:
        """The timestamp that precedes `now` by `age_s`, skipping the gaps between intervals."""
        cutoff = self.now
        for start, end in reversed(self.intervals):
            if start > self.now:
                continue
            cutoff = min(end, self.now)
            if cutoff - start >= age_s:
                break
            age_s, cutoff = age_s - (cutoff - start), start
        return cutoff - age_s


def merge_intervals(intervals: list[Interval], max_gap_s: float) -> tuple[Interval, ...]:
    merged: list[Interval] = []
    for start, end in sorted(intervals):
        if merged and start - merged[-1][1] <= max_gap_s:
            merged[-1] = merged[-1][0], max(merged[-1][1], end)
        else:
            merged.append((start, end))
    return tuple(merged)


def record_uptime(database: Database, now: float, retention_s: float) -> Uptime:
    """Adds `now` to the stored intervals, and drops those older than `retention_s`."""
    max_gap_s = max(_MIN_GAP_S, min(DAY_S, retention_s / 20))
    is_uptime = facts.c.name == _FACT_NAME
    with database.begin_transaction() as connection:
        insert = build_upsert(connection.dialect.name, facts).values(name=_FACT_NAME, value="[]")
        connection.execute(insert.on_conflict_do_nothing())
        stored = connection.execute(sa.select(facts.c.value).where(is_uptime).with_for_update())
        intervals = msgspec.json.decode(stored.scalar_one(), type=list[Interval])
        if not database.is_sqlite:
            # A replica whose clock is ahead would otherwise count the same period a second time.
            server_now = connection.execute(sa.select(sa.extract("epoch", sa.func.now())))
            now = min(now, float(server_now.scalar_one()))
        intervals = intervals or _read_ledger_interval(connection, now)
        uptime = Uptime(now, merge_intervals([*intervals, (now, now)], max_gap_s))
        cutoff = uptime.compute_cutoff(retention_s)
        retained = [(start, end) for start, end in uptime.intervals if end >= cutoff]
        connection.execute(facts.update().where(is_uptime).values(value=encode_json(retained)))
    return uptime


def _read_ledger_interval(connection: sa.Connection, now: float) -> list[Interval]:
    """The initial uptime of an existing database, ignoring rows written since this startup."""
    query = (
        sa.select(requests.c.at).where(requests.c.id < get_first_id_at(now - _STARTUP_S)).limit(1)
    )
    oldest = connection.scalar(query.order_by(requests.c.id))
    newest = connection.scalar(query.order_by(requests.c.id.desc()))
    return [] if oldest is None or newest is None else [(oldest, newest)]
