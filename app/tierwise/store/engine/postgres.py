"""All that is specific to psycopg: timeouts, failover and compatibility with PgBouncer.

No state outlives a transaction, since a pooler may give the session to another client.
"""

from contextlib import suppress
from typing import Any, cast

import psycopg
import sqlalchemy as sa
from sqlalchemy import exc

TIMEOUT_S = 35.0  # just over the server's own limit on a statement

# The idle timeout stops a frozen replica from holding a lock indefinitely.
_SET_TIMEOUTS = (
    "SET LOCAL statement_timeout = '30s'; SET LOCAL idle_in_transaction_session_timeout = '30s'"
)


class PostgresConnection(psycopg.Connection):
    """Has a client-side timeout: a frozen server still acknowledges packets, but runs no timers."""

    has_timeout = True
    is_reused = False

    def wait(self, gen: Any, interval: float = 0.1, timeout: float | None = None) -> Any:
        if timeout is not None or not self.has_timeout:
            return super().wait(gen, interval, timeout)
        try:
            return super().wait(gen, interval, TIMEOUT_S)
        except psycopg.OperationalError:
            # A late result would be read as that of the next statement.
            if self.info.transaction_status == psycopg.pq.TransactionStatus.ACTIVE:
                self.close()
            raise

    def query_read_only(self) -> bool:
        self.autocommit = True  # saves the round trips of BEGIN and ROLLBACK
        (value,) = self.execute("SHOW transaction_read_only").fetchall()[0]
        self.autocommit = False
        return bool(value == "on")


def configure_engine(engine: sa.Engine) -> None:
    sa.event.listen(engine, "do_connect", _open_connection)
    sa.event.listen(engine, "checkout", _check_out_connection)
    sa.event.listen(engine, "begin", lambda connection: connection.exec_driver_sql(_SET_TIMEOUTS))


def disable_timeouts(connection: sa.Connection) -> None:
    """For a migration. The caller must dispose of the pool afterwards."""
    connection.exec_driver_sql("SET LOCAL statement_timeout = 0")
    cast(PostgresConnection, connection.connection.driver_connection).has_timeout = False


def _open_connection(
    _dialect: object, _record: object, arguments: Any, options: Any
) -> PostgresConnection:
    """Prefers a writable host. If there is none, a read-only one still serves queries."""
    options = {**options, "prepare_threshold": None}
    connection = PostgresConnection.connect(*arguments, **options)
    try:
        is_read_only = connection.query_read_only()
    except psycopg.Error:
        connection.close()
        raise
    if is_read_only and "target_session_attrs" not in options:
        with suppress(psycopg.OperationalError):
            writable = PostgresConnection.connect(
                *arguments, **options, target_session_attrs="read-write"
            )
            connection.close()
            return writable
    return connection


def _check_out_connection(connection: PostgresConnection, _record: object, _proxy: object) -> None:
    """Also the pool's liveness check: on DisconnectionError, the pool opens a new connection."""
    if not connection.is_reused:
        connection.is_reused = True
        return
    try:
        is_read_only = connection.query_read_only()
    except psycopg.Error as error:
        raise exc.InvalidatePoolError(str(error)) from error
    if is_read_only:
        raise exc.DisconnectionError("the pooled connection is read-only")
