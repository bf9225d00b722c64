"""Fingerprints for discovery, and excerpts for display. Both expire with users' text."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import batched

import msgspec
import sqlalchemy as sa
from msgspec import Struct

from tierwise.core.ids import get_first_id_at
from tierwise.store.engine.database import build_upsert, encode_json
from tierwise.store.engine.tables import excerpts, fingerprints
from tierwise.store.text import tombstones
from tierwise.workloads.fingerprint import Fingerprint

_BATCH_SIZE = 5000  # both databases limit the parameters of a statement

_decode_fingerprint = msgspec.json.Decoder(Fingerprint).decode


class WorkloadSample(Struct, frozen=True):
    route: str
    workload: str
    request_id: str
    value: Fingerprint | str  # a catch-all's fingerprint, or a template's excerpt
    subjects: tuple[str, ...] = ()  # see `store.tombstones`


def insert_samples(connection: sa.Connection, samples: Sequence[WorkloadSample]) -> None:
    """Idempotent. An excerpt replaces its workload's previous one."""
    erased_ids = tombstones.find_erased_ids(connection, {s.request_id: s.subjects for s in samples})
    fingerprint_rows, excerpt_rows = [], {}
    for sample in samples:
        if sample.request_id in erased_ids:
            continue
        row = {"route": sample.route, "workload": sample.workload, "request_id": sample.request_id}
        if isinstance(sample.value, str):
            excerpt_rows[sample.route, sample.workload] = row | {
                "excerpt": encode_json(sample.value)
            }
        else:
            fingerprint_rows.append(
                row | {"is_new": True, "fingerprint": encode_json(sample.value)}
            )
    dialect = connection.dialect.name
    if fingerprint_rows:
        insert = build_upsert(dialect, fingerprints).on_conflict_do_nothing()
        connection.execute(insert, fingerprint_rows)
    if excerpt_rows:
        insert = build_upsert(dialect, excerpts)
        changes = {name: insert.excluded[name] for name in ("request_id", "excerpt")}
        upsert = insert.on_conflict_do_update(index_elements=["route", "workload"], set_=changes)
        # Writers that lock rows in one order cannot deadlock.
        connection.execute(upsert, [excerpt_rows[key] for key in sorted(excerpt_rows)])


def count_fingerprints(connection: sa.Connection, route: str) -> dict[str, tuple[int, int]]:
    """Return each catch-all's count of fingerprints, and of those that discovery has not read."""
    query = (
        sa.select(
            fingerprints.c.workload, sa.func.count(), sa.func.count().filter(fingerprints.c.is_new)
        )
        .where(fingerprints.c.route == route)
        .group_by(fingerprints.c.workload)
    )
    return {workload: (size, new_count) for workload, size, new_count in connection.execute(query)}


def trim_fingerprints(connection: sa.Connection, route: str, workload: str, limit: int) -> None:
    """Keep the newest `limit` fingerprints of a catch-all."""
    excess = (
        sa.select(fingerprints.c.request_id)
        .where(fingerprints.c.route == route, fingerprints.c.workload == workload)
        .order_by(fingerprints.c.request_id.desc())
        .offset(limit)
    )
    delete_fingerprints(connection, connection.scalars(excess).all())


def read_fingerprints(
    connection: sa.Connection, route: str, catch_all_ids: Collection[str]
) -> dict[str, dict[str, Fingerprint]]:
    """Return fingerprints by catch-all, then by request id."""
    query = fingerprints.select().where(
        fingerprints.c.route == route, fingerprints.c.workload.in_(catch_all_ids)
    )
    samples: defaultdict[str, dict[str, Fingerprint]] = defaultdict(dict)
    for row in connection.execute(query):
        samples[row.workload][row.request_id] = _decode_fingerprint(row.fingerprint)
    return dict(samples)


def delete_fingerprints(connection: sa.Connection, request_ids: Sequence[str]) -> None:
    for batch in batched(request_ids, _BATCH_SIZE, strict=False):
        connection.execute(fingerprints.delete().where(fingerprints.c.request_id.in_(batch)))


def mark_fingerprints_read(connection: sa.Connection, request_ids: Sequence[str]) -> None:
    for batch in batched(request_ids, _BATCH_SIZE, strict=False):
        is_selected = fingerprints.c.request_id.in_(batch) & fingerprints.c.is_new
        connection.execute(fingerprints.update().where(is_selected).values(is_new=False))


def read_excerpts(connection: sa.Connection, route: str, since: float) -> dict[str, str]:
    """Return each workload's excerpt, unless its request came before `since`."""
    query = sa.select(excerpts.c.workload, excerpts.c.excerpt).where(
        excerpts.c.route == route, excerpts.c.request_id >= get_first_id_at(since)
    )
    return {key: msgspec.json.decode(text, type=str) for key, text in connection.execute(query)}
