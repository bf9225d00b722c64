"""Failover, multi-host URLs and PgBouncer, against the real servers."""

from contextlib import closing

import psycopg
import pytest
import sqlalchemy as sa

from tests.support.postgres import Postgres, run_pgbouncer
from tests.support.proxy import Proxy, build_gated_route
from tierwise.core.errors import StoreUnavailableError
from tierwise.store.engine.database import Database

TIMEOUT_SETTINGS = ("statement_timeout", "idle_in_transaction_session_timeout")


@pytest.fixture(scope="module")
def standby():
    with Postgres() as server:
        server.restart_as_standby()
        yield server


def write_temporary_table(database):
    """Returns the port of the server that accepted the write."""
    with database.begin_transaction() as connection:
        connection.exec_driver_sql("CREATE TEMPORARY TABLE example (id int) ON COMMIT DROP")
        return connection.scalar(sa.text("SELECT inet_server_port()"))


def test_pooled_connections_that_became_read_only_are_discarded(postgres):
    with closing(Database(postgres.create_database())) as database:
        with database.begin_transaction() as first, database.begin_transaction() as second:
            for connection in (first, second):
                connection.exec_driver_sql("SET default_transaction_read_only = on")
        assert [write_temporary_table(database) for _ in range(3)] == [postgres.port] * 3


@pytest.mark.parametrize(
    "template",
    [
        "postgresql://tierwise@127.0.0.1:{0},127.0.0.1:{1}/postgres",
        "postgres://tierwise:a,b@127.0.0.1:{0},127.0.0.1:{1}/postgres?sslmode=disable",
        "postgresql://tierwise@/postgres?host=127.0.0.1:{0}&host=127.0.0.1:{1}",
    ],
)
def test_multi_host_url_selects_writable_host(postgres, standby, template):
    with closing(Database(template.format(standby.port, postgres.port))) as database:
        assert write_temporary_table(database) == postgres.port


def test_standby_alone_still_serves_reads(standby):
    with closing(Database(f"postgresql://tierwise@127.0.0.1:{standby.port}/postgres")) as database:
        for _ in range(3):
            with database.open_connection() as connection:
                assert connection.scalar(sa.text("SELECT pg_is_in_recovery()"))
        with pytest.raises(StoreUnavailableError, match="read-only"):
            write_temporary_table(database)


def test_pgbouncer_in_transaction_mode_has_no_errors_or_leaks(postgres, upstream, tmp_path):
    with run_pgbouncer(postgres, pool_size=1) as port:
        url = postgres.create_database().replace(f":{postgres.port}/", f":{port}/")
        models = {
            "small": upstream.build_model("small", 0.1),
            "large": upstream.build_model("large", 2),
        }
        config = {
            "database": url,
            "models": models,
            "routes": {"auto": build_gated_route(audit={"rate": 1})},
        }
        with Proxy(tmp_path, config) as proxy:
            for request_count in range(1, 9):
                assert proxy.post().status_code == 200
                status = proxy.wait_for_audits(request_count)
        assert (status["audits"]["done"], proxy.process.returncode) == (8, 0)
        assert "database_unavailable" not in proxy.log
        with closing(Database(url)) as database, database.open_connection() as connection:
            connection.execution_options(isolation_level="REPEATABLE READ")
            own = [connection.scalar(sa.text(f"SHOW {name}")) for name in TIMEOUT_SETTINGS]
        with psycopg.connect(url) as other_client:
            leaked = [other_client.execute(f"SHOW {n}").fetchone()[0] for n in TIMEOUT_SETTINGS]
            prepared = other_client.execute("SELECT name FROM pg_prepared_statements").fetchall()
        assert (own, leaked, prepared) == (["30s", "30s"], ["0", "0"], [])
