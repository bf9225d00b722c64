"""Deletes the stored text of an end user, a key or a request. Ledger rows and tallies remain."""

import time
from collections.abc import Iterator, Sequence
from itertools import batched
from typing import Literal

import msgspec
import sqlalchemy as sa
from msgspec import Struct

from tierwise.core.end_user import read_user_ids
from tierwise.core.errors import StoreUnavailableError
from tierwise.core.request import RawFields
from tierwise.store import audit_queue, failures, tallies
from tierwise.store.engine.database import Database
from tierwise.store.engine.tables import (
    audits,
    excerpts,
    facts,
    fingerprints,
    keys,
    requests,
    texts,
)
from tierwise.store.ledger import KEY_TALLY_SCOPE

_BATCH_SIZE = 500
_SCAN_BATCH_SIZE = 100  # stored requests, of up to 8 MB each
_CHECKPOINT_TIMEOUT_S = 30


class ErasureTarget(Struct, frozen=True):
    kind: Literal["user", "key", "id"]
    values: tuple[str, ...]  # an end user's hash, a key's name, or request ids
    user_id: str | None = None  # for stored requests that have no hash


class DeletedCounts(Struct):
    texts: int = 0  # sampled requests, each with its responses and review
    pending_audits: int = 0
    workload_samples: int = 0  # fingerprints and excerpts


class _StoredFields(Struct):
    fields: RawFields


def has_key(connection: sa.Connection, name: str) -> bool:
    """An imported ledger has the requests of keys that it does not hold."""
    if connection.scalar(sa.select(keys.c.name).where(keys.c.name == name)):
        return True
    return name in tallies.read_totals(connection, KEY_TALLY_SCOPE)[tallies.Measure.KEY_REQUESTS]


def delete_text(database: Database, target: ErasureTarget) -> DeletedCounts:
    """Idempotent. Insert the target's tombstones first, so that no text is stored meanwhile."""
    counts = DeletedCounts()
    for batch in batched(_find_text_ids(database, target), _BATCH_SIZE, strict=False):
        with database.begin_transaction() as connection:
            counts.pending_audits += audit_queue.cancel_audits(connection, batch, time.time())
            deletion = texts.delete().where(texts.c.request_id.in_(batch))
            counts.texts += connection.execute(deletion).rowcount
    for table in (fingerprints, excerpts):
        # A sample can be stored before its ledger row, and its owner is then unknown.
        is_retained = sa.exists().where(
            requests.c.id == table.c.request_id, ~_match_target(target, requests, requests.c.id)
        )
        with database.begin_transaction() as connection:
            deletion = table.delete().where(~is_retained)
            counts.workload_samples += connection.execute(deletion).rowcount
    failures.delete_error_messages(database)
    return counts


def _match_target(
    target: ErasureTarget, table: sa.Table, id_column: sa.ColumnElement[str]
) -> sa.ColumnElement[bool]:
    match target.kind:
        case "user":
            return table.c.end_user.is_not(None) & table.c.end_user.contains(target.values[0])
        case "key":
            return table.c.client.in_(target.values)
        case "id":
            return id_column.in_(target.values)


def _find_text_ids(database: Database, target: ErasureTarget) -> list[str]:
    query = sa.select(texts.c.request_id).join(audits, audits.c.request_id == texts.c.request_id)
    condition = _match_target(target, audits, audits.c.request_id)
    # An audit that was stored under schema 0001 has neither `client` nor `end_user`.
    has_no_owner = audits.c.client.is_(None)
    if target.kind == "key":
        condition |= has_no_owner & sa.exists().where(
            requests.c.id == audits.c.request_id, _match_target(target, requests, requests.c.id)
        )
    with database.open_connection() as connection:
        request_ids = list(connection.scalars(query.where(condition)))
        if target.user_id is None:
            return request_ids
        unowned_ids = connection.scalars(query.where(has_no_owner)).all()
    return [*request_ids, *_scan_stored_requests(database, unowned_ids, target.user_id)]


def _scan_stored_requests(
    database: Database, request_ids: Sequence[str], user_id: str
) -> Iterator[str]:
    for batch in batched(request_ids, _SCAN_BATCH_SIZE, strict=False):
        query = sa.select(texts.c.request_id, texts.c.exchange).where(texts.c.request_id.in_(batch))
        with database.open_connection() as connection:
            for request_id, encoded_request in connection.execute(query):
                fields = msgspec.json.decode(encoded_request, type=_StoredFields).fields
                if user_id in read_user_ids(fields).values():
                    yield request_id


def purge_sqlite_file(database: Database) -> None:
    """Remove deleted text from the database file and its write-ahead log.

    `secure_delete` zeroes a deleted row, but not the copies that page splits left in the unused
    space of other pages. Rewriting a table frees, and therefore zeroes, all of its pages.
    """
    for table in (texts, fingerprints, excerpts, facts):
        with database.begin_transaction() as connection:
            for statement in (
                f"CREATE TEMP TABLE retained AS SELECT * FROM {table.name}",
                f"DELETE FROM {table.name}",
                f"INSERT INTO {table.name} SELECT * FROM retained",
                "DROP TABLE retained",
            ):
                connection.exec_driver_sql(statement)
    deadline = time.monotonic() + _CHECKPOINT_TIMEOUT_S
    with database.open_connection() as connection:
        while connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").one().busy:
            if time.monotonic() > deadline:
                raise StoreUnavailableError(
                    f"the text is deleted from the tables, but {database}-wal still holds it "
                    "because another connection has an open transaction; close that one "
                    "and erase again"
                )
            time.sleep(0.05)
