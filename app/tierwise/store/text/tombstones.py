"""Records of erasures, which stop text that is still in a process's memory from being stored.

A subject is an end user's hash, a key's name or a request's id, with its kind as a prefix. Its
tombstone is a row of `facts` that holds a cutoff: requests with a lower id are erased.
"""

import secrets
from collections.abc import Collection, Iterable, Mapping
from itertools import batched

import sqlalchemy as sa

from tierwise.core.ids import get_first_id_at
from tierwise.store.engine.database import Database, build_upsert
from tierwise.store.engine.tables import facts

type Tombstones = Mapping[str, str]  # cutoffs, by subject

_TOMBSTONE_PREFIX, _ACKNOWLEDGEMENT_PREFIX = "erased:", "erasure_acknowledgement:"
_REVISION_NAME, _SECRET_NAME = "erasure_revision", "end_user_secret"
_ADVISORY_LOCK_ID = 0x7477657261736521
_BATCH_SIZE = 5000  # both databases limit the parameters of a statement


def format_subject(kind: str, value: str) -> str:
    return f"{kind}:{value}"


def list_subjects(request_id: str, client: str | None, end_user: str | None) -> tuple[str, ...]:
    """`end_user` is the column's value: hashes separated by spaces."""
    users = (format_subject("user", value) for value in (end_user or "").split())
    return format_subject("id", request_id), format_subject("key", client or ""), *users


def is_erased(tombstones: Tombstones, request_id: str, subjects: Iterable[str]) -> bool:
    return any(request_id < tombstones.get(subject, "") for subject in subjects)


def load_secret(database: Database) -> bytes:
    """Return the key of end users' hashes. The first call for a database generates it."""
    with database.open_connection() as connection:
        secret = _read_fact(connection, _SECRET_NAME)
    if secret is None:
        with database.begin_transaction() as connection:
            insert = build_upsert(connection.dialect.name, facts).on_conflict_do_nothing()
            connection.execute(insert, {"name": _SECRET_NAME, "value": secrets.token_hex(32)})
            secret = _read_fact(connection, _SECRET_NAME)
    assert secret
    return bytes.fromhex(secret)


def insert_tombstones(database: Database, tombstones: Tombstones) -> int:
    """Return the new revision. Earlier writers have committed, and later ones see `tombstones`."""
    with database.begin_transaction() as connection:
        if not database.is_sqlite:
            connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_ADVISORY_LOCK_ID)))
        for subject, cutoff in tombstones.items():
            _write_fact(connection, _TOMBSTONE_PREFIX + subject, cutoff)
        revision = read_revision(connection) + 1
        _write_fact(connection, _REVISION_NAME, str(revision))
    return revision


def find_erased_ids(
    connection: sa.Connection, subjects_by_id: Mapping[str, Collection[str]]
) -> set[str]:
    """Call it first in a transaction that stores text: it blocks erasures until the commit."""
    if not subjects_by_id:
        return set()
    if connection.dialect.name != "sqlite":
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock_shared(_ADVISORY_LOCK_ID)))
    names = {_TOMBSTONE_PREFIX + s for subjects in subjects_by_id.values() for s in subjects}
    tombstones = {
        name.removeprefix(_TOMBSTONE_PREFIX): cutoff
        for batch in batched(names, _BATCH_SIZE, strict=False)
        for name, cutoff in connection.execute(_SELECT_BY_NAME, {"names": batch})
    }
    return {key for key, subjects in subjects_by_id.items() if is_erased(tombstones, key, subjects)}


def read_revision(connection: sa.Connection) -> int:
    """Return a counter that increases with every erasure."""
    return int(_read_fact(connection, _REVISION_NAME) or 0)


def read_tombstones(connection: sa.Connection) -> Tombstones:
    rows = connection.execute(facts.select().where(_has_prefix(_TOMBSTONE_PREFIX)))
    return {name.removeprefix(_TOMBSTONE_PREFIX): cutoff for name, cutoff in rows}


def acknowledge_revision(database: Database, process_id: str, revision: int, now: float) -> None:
    """Record that a process's response cache has applied the erasures up to `revision`."""
    with database.begin_transaction() as connection:
        value = f"{get_first_id_at(now)} {revision}"
        _write_fact(connection, _ACKNOWLEDGEMENT_PREFIX + process_id, value)


def delete_acknowledgement(database: Database, process_id: str) -> None:
    with database.begin_transaction() as connection:
        name = _ACKNOWLEDGEMENT_PREFIX + process_id
        connection.execute(facts.delete().where(facts.c.name == name))


def count_lagging_processes(database: Database, revision: int, since: float) -> int:
    """Count the processes with an acknowledgement after `since`, but none of `revision`."""
    query = sa.select(facts.c.value).where(_has_prefix(_ACKNOWLEDGEMENT_PREFIX))
    with database.open_connection() as connection:
        rows = [value.split() for value in connection.scalars(query)]
    return sum(at >= get_first_id_at(since) and int(applied) < revision for at, applied in rows)


def build_expiry_condition(before: float) -> sa.ColumnElement[bool]:
    """Match the tombstones and acknowledgements that were written earlier than `before`."""
    cutoff = get_first_id_at(before)
    is_older = sa.func.substr(facts.c.value, 1, len(cutoff)) < cutoff
    return (_has_prefix(_TOMBSTONE_PREFIX) | _has_prefix(_ACKNOWLEDGEMENT_PREFIX)) & is_older


def build_export_condition(with_text: bool) -> sa.ColumnElement[bool]:
    """Match the rows of `facts` to export. Only an export with text needs the secret, to erase."""
    condition = ~_has_prefix(_ACKNOWLEDGEMENT_PREFIX)
    return condition if with_text else condition & (facts.c.name != _SECRET_NAME)


def _has_prefix(prefix: str) -> sa.ColumnElement[bool]:
    return facts.c.name.startswith(prefix, autoescape=True)


def _read_fact(connection: sa.Connection, name: str) -> str | None:
    row = connection.execute(_SELECT_BY_NAME, {"names": [name]}).first()
    return None if row is None else str(row.value)


def _write_fact(connection: sa.Connection, name: str, value: str) -> None:
    insert = build_upsert(connection.dialect.name, facts).values(name=name, value=value)
    connection.execute(insert.on_conflict_do_update(index_elements=["name"], set_={"value": value}))


_SELECT_BY_NAME = facts.select().where(facts.c.name.in_(sa.bindparam("names", expanding=True)))
