"""Shares each key's limits between processes, by what each process claims of them.

A claim is a process's whole total for the period, not an increase, so repeating one is harmless.
What a killed process had claimed stays taken, since its calls may have been billed.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import sqlalchemy as sa
from msgspec import Struct

from tierwise.store.engine.database import Database, build_upsert
from tierwise.store.engine.tables import claims, keys

_BATCH_SIZE = 5000  # both databases limit the parameters of a statement


class QuotaUsage(Struct, frozen=True):
    claimed: int = 0  # used, reserved for requests in flight, or set aside for the next ones
    used: int = 0


class QuotaClaim(Struct, frozen=True):
    key: str
    meter: str
    limit: int
    used: int
    min_amount: int  # already held by the process, so it is granted regardless of `limit`
    max_amount: int
    ends_at: float

    def compute_grant(self, others: QuotaUsage) -> int:
        return max(self.min_amount, min(self.max_amount, self.limit - others.claimed))


def sync_reservations(
    database: Database, holder: str, requested: Sequence[QuotaClaim]
) -> list[QuotaUsage]:
    """Grant each claim up to its limit, and return the usage of the other processes."""
    others: list[QuotaUsage] = []
    for start in range(0, len(requested), _BATCH_SIZE):
        with database.begin_transaction() as connection:
            others += _sync_batch(connection, holder, requested[start : start + _BATCH_SIZE])
    return others


def _sync_batch(
    connection: sa.Connection, holder: str, requested: Sequence[QuotaClaim]
) -> list[QuotaUsage]:
    connection.execute(_LOCK_KEYS, {"names": list({claim.key for claim in requested})})
    usage_by_meter = _to_usage_by_meter(
        connection.execute(
            _SELECT_BY_METER, {"own_holder": holder, "meters": [claim.meter for claim in requested]}
        )
    )
    others = [usage_by_meter.get(claim.meter, QuotaUsage()) for claim in requested]
    rows = [
        {"meter": claim.meter, "holder": holder, "used": claim.used, "ends_at": claim.ends_at}
        | {"claimed": claim.compute_grant(usage)}
        for claim, usage in zip(requested, others, strict=True)
    ]
    connection.execute(_build_claim_upsert(connection.dialect.name), rows)
    return others


def read_quota_usage(
    connection: sa.Connection, now: float, excluded_holder: str = ""
) -> dict[str, QuotaUsage]:
    """Return the usage of each meter whose period has not ended."""
    return _to_usage_by_meter(
        connection.execute(_SELECT_ACTIVE, {"own_holder": excluded_holder, "now": now})
    )


def _to_usage_by_meter(rows: sa.CursorResult[str, int, int]) -> dict[str, QuotaUsage]:
    return {meter: QuotaUsage(int(claimed), int(used)) for meter, claimed, used in rows}


@cache
def _build_claim_upsert(dialect: str) -> Any:
    insert = build_upsert(dialect, claims)
    changes = {name: insert.excluded[name] for name in ("claimed", "used")}
    return insert.on_conflict_do_update(index_elements=["meter", "holder"], set_=changes)


# Writers that lock rows in one order cannot deadlock.
_LOCK_KEYS = (
    sa.select(keys.c.name)
    .where(keys.c.name.in_(sa.bindparam("names", expanding=True)))
    .order_by(keys.c.name)
    .with_for_update()
)
_SELECT_OTHER_HOLDERS = (
    sa.select(claims.c.meter, sa.func.sum(claims.c.claimed), sa.func.sum(claims.c.used))
    .where(claims.c.holder != sa.bindparam("own_holder"))
    .group_by(claims.c.meter)
)
_SELECT_BY_METER = _SELECT_OTHER_HOLDERS.where(
    claims.c.meter.in_(sa.bindparam("meters", expanding=True))
)
_SELECT_ACTIVE = _SELECT_OTHER_HOLDERS.where(claims.c.ends_at > sa.bindparam("now"))
