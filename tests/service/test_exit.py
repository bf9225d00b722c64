"""Exit statuses, orphaned workers, and a restart under a clock that has jumped."""

import asyncio
import sys
import threading
from contextlib import suppress

import psutil
import pytest
import sqlalchemy as sa

from tests.support.postgres import Postgres
from tests.support.proxy import Process, Proxy, wait_until
from tests.support.scripted import ScriptedResponse
from tierwise.store.engine import tables

CLOCK_91_DAYS_AHEAD = """
import time
real_time = time.time
time.time = lambda: real_time() + 91 * 86400
from tierwise.cli import main
main()
"""


@pytest.fixture(scope="module")
def stoppable_postgres():
    with Postgres() as server:
        yield server


def count_rows(proxy, table):
    with proxy.database.open_connection() as connection:
        return connection.scalar(sa.select(sa.func.count()).select_from(table))


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.parametrize("worker_count", [1, 2])
def test_serve_exits_with_1_if_it_lost_rows(configured, stoppable_postgres, tmp_path, worker_count):
    config = configured(database=stoppable_postgres.create_database())
    with Proxy(tmp_path, config, "--workers", worker_count) as proxy:
        stoppable_postgres.stop()
        try:
            assert proxy.post().status_code == 200
            assert proxy.stop() == 1
        finally:
            stoppable_postgres.start()
    assert "tierwise: rows were not stored" in proxy.log


def test_worker_exits_with_1_if_it_lost_audits(configured, upstream, stoppable_postgres, tmp_path):
    async def respond_after_outage(received):
        await asyncio.to_thread(outage_started.wait, 60)
        return ScriptedResponse()

    outage_started = threading.Event()
    upstream.set_script("large", respond_after_outage)
    config = configured({"audit": {"rate": 1}}, database=stoppable_postgres.create_database())
    with Proxy(tmp_path, config, "--no-worker") as proxy, Process(tmp_path, "worker") as worker:
        proxy.post()
        wait_until(lambda: upstream.get_requests("large"))
        stoppable_postgres.stop()
        try:
            outage_started.set()
            assert (worker.stop(), proxy.stop()) == (1, 0)
        finally:
            stoppable_postgres.start()


def test_workers_store_rows_and_stop_when_parent_is_killed(configured, tmp_path):
    with Proxy(tmp_path, configured(), "--workers", 2, TMPDIR=str(tmp_path)) as proxy:
        children = psutil.Process(proxy.process.pid).children()
        assert len(children) >= 2
        try:
            assert proxy.post().status_code == 200
            proxy.process.kill()
            wait_until(lambda: not any(map(is_running, children)))
        finally:
            for child in filter(is_running, children):
                child.kill()
    assert count_rows(proxy, tables.requests) == 1


def test_restart_after_clock_jump_keeps_ledger(configured, tmp_path):
    with Proxy(tmp_path, configured({"audit": {"rate": 1}})) as proxy:
        proxy.post()
        proxy.wait_for_audits(1)
    assert count_rows(proxy, tables.texts) == 1
    with Proxy(tmp_path, None, command=(sys.executable, "-c", CLOCK_91_DAYS_AHEAD)):
        wait_until(lambda: count_rows(proxy, tables.texts) == 0)
    assert (count_rows(proxy, tables.requests), count_rows(proxy, tables.audits)) == (1, 1)
