"""Client keys. Only a digest of each is kept."""

import hashlib
import secrets
from collections.abc import Mapping

import msgspec
import sqlalchemy as sa
from msgspec import Struct
from msgspec.structs import replace

from tierwise.core.client import ApiClient
from tierwise.core.errors import UsageError
from tierwise.store.engine.database import Database, encode_json
from tierwise.store.engine.tables import keys


class StoredKey(Struct, frozen=True):
    client: ApiClient
    hint: str  # the secret's last characters, for identification
    created_at: float
    revoked_at: float | None


def hash_secret(secret: bytes) -> str:
    # A key is 256 random bits, so a slow or salted hash would add nothing.
    return hashlib.sha256(secret).hexdigest()


def create_key(database: Database, client: ApiClient, now: float) -> str:
    """Return the secret. Only its digest is stored."""
    secret = f"tw-{secrets.token_hex(32)}"
    row = keys.insert().values(
        name=client.name,
        digest=hash_secret(secret.encode()),
        hint=secret[-4:],
        terms=encode_json(client),
        created_at=now,
        revision=1,
    )
    try:
        with database.begin_transaction() as connection:
            connection.execute(row)
    except sa.exc.IntegrityError:
        raise UsageError(
            f"the name {client.name!r} is taken; a revoked key keeps its name, so choose another"
        ) from None
    return secret


def update_key(database: Database, name: str, changes: Mapping[str, object]) -> None:
    with database.begin_transaction() as connection:
        key = _lock_key(connection, name)
        if key.revoked_at:
            raise UsageError(f"the key {name!r} is revoked; create another")
        _update_row(connection, name, terms=encode_json(replace(key.client, id="", **changes)))


def revoke_key(database: Database, name: str, now: float) -> None:
    with database.begin_transaction() as connection:
        _update_row(connection, name, revoked_at=_lock_key(connection, name).revoked_at or now)


def _lock_key(connection: sa.Connection, name: str) -> StoredKey:
    row = connection.execute(keys.select().where(keys.c.name == name).with_for_update()).first()
    if row is None:
        raise UsageError(f"there is no key named {name!r}; `tierwise keys list` shows them")
    return _decode_key(row._mapping)


def _update_row(connection: sa.Connection, name: str, **values: object) -> None:
    change = keys.update().where(keys.c.name == name)
    connection.execute(change.values(revision=keys.c.revision + 1, **values))


def read_revision(connection: sa.Connection) -> int:
    """Return a counter that increases with every change to any key."""
    return connection.scalar(_SELECT_REVISION) or 0


def list_keys(connection: sa.Connection) -> list[StoredKey]:
    return [
        _decode_key(row._mapping) for row in connection.execute(keys.select().order_by(keys.c.name))
    ]


def _decode_key(row: sa.RowMapping) -> StoredKey:
    client = replace(msgspec.json.decode(row["terms"], type=ApiClient), id=row["digest"])
    return StoredKey(client, row["hint"], row["created_at"], row["revoked_at"])


_SELECT_REVISION = sa.select(sa.func.sum(keys.c.revision))
