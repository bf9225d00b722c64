"""The latest verdicts on cheap responses, read by bounded ranges of an index."""

from collections.abc import Iterable
from typing import NamedTuple

import sqlalchemy as sa

from tierwise.core.audit_records import Verdict
from tierwise.stats.intervals import Estimate, WeightedCount
from tierwise.stats.verdict_counts import VerdictCounts
from tierwise.store.engine.tables import audits


class VerdictRow(NamedTuple):
    seq: int
    request_id: str
    at: float
    epoch: int
    tier: str
    score: float | None  # None for a fallback response, which no gate scored
    probability: float
    verdict: Verdict
    workload: str = ""


def read_page(
    connection: sa.Connection,
    route: str,
    verdict: str,
    limit: int,
    *,
    before: int | None = None,
    after: int = 0,
    workload: str | None = None,
) -> list[VerdictRow]:
    """Newest first, between two values of `seq`."""
    query = (
        sa.select(*audits.c[VerdictRow._fields])
        .where(audits.c.route == route, audits.c.verdict == verdict, audits.c.seq > after)
        .order_by(audits.c.seq.desc())
        .limit(limit)
    )
    if before is not None:
        query = query.where(audits.c.seq < before)
    if workload is not None:
        query = query.where(audits.c.workload == workload)
    return list(map(VerdictRow._make, connection.execute(query).all()))


def read_latest(
    connection: sa.Connection, route: str, since: float, limit: int
) -> list[VerdictRow]:
    """Return those of the last `limit` verdicts whose time is at least `since`, newest first."""
    rows: list[VerdictRow] = []
    for verdict in Verdict:
        after = rows[-1].seq if len(rows) == limit else 0
        rows += read_page(connection, route, verdict, limit, after=after)
        rows = sorted(rows, reverse=True)[:limit]
    return [row for row in rows if row.at >= since]


def estimate_from_verdicts(rows: Iterable[VerdictRow]) -> Estimate | None:
    weighted_counts = dict.fromkeys(VerdictCounts.__struct_fields__, WeightedCount())
    for row in rows:
        weighted_counts[row.verdict] += WeightedCount.from_probability(row.probability)
    return VerdictCounts(**weighted_counts).estimate_disagreement()


def get_score(row: VerdictRow) -> float:
    """Return `row.score`, which must not be None."""
    assert row.score is not None
    return row.score
