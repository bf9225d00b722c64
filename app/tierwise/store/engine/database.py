"""Connections. Everything in `store` blocks, so the runtime calls it from threads."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import sqlalchemy as sa
from sqlalchemy import exc
lazy from sqlalchemy.dialects import postgresql, sqlite

from tierwise.core.errors import StoreUnavailableError, UsageError
lazy from tierwise.store.engine import postgres

_DRIVERS = {
    "sqlite": "sqlite",
    "postgres": "postgresql+psycopg",
    "postgresql": "postgresql+psycopg",
}
_SQLITE_PRAGMAS = (
    "PRAGMA busy_timeout = 10000",
    "PRAGMA journal_mode = WAL",
    "PRAGMA synchronous = NORMAL",
    "PRAGMA cache_size = -512",  # in KiB for each connection; the system caches the file anyway
    "PRAGMA secure_delete = ON",  # erases expired text from free pages
)
# libpq's syntax for several hosts, which SQLAlchemy accepts only as query parameters.
_MULTI_HOST_URL = re.compile(r"(postgres[^:]*://(?:[^@]*@)?)([^/?@]*,[^/?@]*)([/?][^@]*)?")
_HOST_AND_PORT = re.compile(r"\[?(.*?)\]?(?::(\d+))?(?:,|$)")
_POSTGRES_TIMEOUTS = {"connect_timeout": "3", "tcp_user_timeout": "10000", "keepalives_idle": "10"}


class Database:
    def __init__(self, url: str) -> None:
        self.url = _parse_url(url)
        self.is_sqlite = self.url.drivername == "sqlite"
        # An error's message would otherwise quote the row, with users' text in it.
        self.engine = sa.create_engine(self.url, hide_parameters=True, pool_timeout=10)
        if self.is_sqlite:
            sa.event.listen(self.engine, "connect", _configure_sqlite)
        else:
            postgres.configure_engine(self.engine)

    def __str__(self) -> str:
        return str(self.file or self.url.set(query={}).render_as_string(hide_password=True))

    @property
    def file(self) -> Path | None:
        return Path(self.url.database or "") if self.is_sqlite else None

    @contextmanager
    def open_connection(self) -> Iterator[sa.Connection]:
        try:
            with self.engine.connect() as connection:
                yield connection
        except exc.IntegrityError, exc.DataError:
            raise
        except (exc.DBAPIError, exc.TimeoutError) as error:
            cause = str(getattr(error, "orig", error)).partition("\n")[0]
            raise StoreUnavailableError(f"the database {self} cannot be used: {cause}") from error

    @contextmanager
    def begin_transaction(self) -> Iterator[sa.Connection]:
        """A transaction. SQLite has no row locks, so it takes the one write lock at once."""
        with self.open_connection() as connection:
            if self.is_sqlite:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection
            connection.commit()

    def check_connection(self) -> None:
        """Raise `StoreUnavailableError` unless the database accepts a query."""
        with self.open_connection() as connection:
            connection.execute(sa.select(1))

    def list_tables(self) -> list[str]:
        """Read the catalog, which also detects a file that is not a database."""
        with self.open_connection() as connection:
            return sa.inspect(connection).get_table_names()

    def close(self) -> None:
        self.engine.dispose()


def _configure_sqlite(connection: Any, _: object) -> None:
    for statement in _SQLITE_PRAGMAS:
        connection.execute(statement)
    connection.commit()


def build_upsert(dialect: str, table: sa.Table) -> Any:
    """An INSERT with the ON CONFLICT clauses that both databases share."""
    if dialect == "sqlite":
        return sqlite.insert(table)
    return postgresql.insert(table)


def _parse_url(text: str) -> sa.URL:
    try:
        url = _parse_hosts(text)
        url = url.set(drivername=_DRIVERS[url.get_backend_name()])
    except exc.ArgumentError, KeyError, ValueError:
        raise UsageError(
            "database: write sqlite:///PATH or postgresql://USER:PASSWORD@HOST/NAME"
        ) from None
    if url.drivername != "sqlite":
        return url.set(query={**_POSTGRES_TIMEOUTS, **url.query})
    if not url.database or url.database.endswith(":memory:"):
        raise UsageError("database: SQLite needs a file, as in sqlite:///tierwise.db")
    return url


def _parse_hosts(text: str) -> sa.URL:
    match = _MULTI_HOST_URL.fullmatch(text)
    if match is None:
        return sa.make_url(text)
    prefix, hosts, suffix = match.groups("")
    addresses = [(host, port or "5432") for host, port in _HOST_AND_PORT.findall(hosts) if host]
    names, ports = map(",".join, zip(*addresses, strict=True))
    return sa.make_url(prefix + suffix).update_query_dict({"host": names, "port": ports})


def encode_json(value: object) -> str:
    """JSON escapes NUL, which PostgreSQL's text cannot hold."""
    return msgspec.json.encode(value).decode()
