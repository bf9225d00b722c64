"""Reloads during database hangs, worker restarts and route removals."""

import gzip
import json
import sys

import psutil
import pytest

from tests.support.proxy import Proxy, wait_until
from tests.support.scripted import ScriptedFailure
from tierwise.core.errors import StoreUnavailableError
from tierwise.store.engine import postgres as connections
from tierwise.store.engine.database import Database

# The default thread pool is then smaller than the number of jobs that block on the database.
SINGLE_CPU_SCRIPT = """
import os
from tierwise.cli import main
os.cpu_count = os.process_cpu_count = lambda: 1
main()
"""


def fetch_routing_reason(proxy):
    return proxy.post().headers["x-tierwise-reason"]


def test_bypass_reload_works_while_database_hangs(configured, postgres, tmp_path):
    url, command = postgres.create_database(), (sys.executable, "-c", SINGLE_CPU_SCRIPT)
    body = json.dumps({"model": "auto", "messages": [{"role": "user", "content": "Hi"}]})
    with Proxy(tmp_path, configured(database=url), command=command) as proxy:
        with postgres.suspend_server():
            assert fetch_routing_reason(proxy) == "accepted"
            proxy.configure(configured({"mode": "bypass"}, database=url))
            wait_until(lambda: fetch_routing_reason(proxy) == "bypass", connections.TIMEOUT_S - 5)
            compressed, headers = gzip.compress(body.encode()), {"content-encoding": "gzip"}
            path = "/v1/chat/completions"
            assert proxy.http.post(path, content=compressed, headers=headers, timeout=10).is_success
        assert (
            proxy.wait_for_status(lambda status: status["reasons"].get("bypass") == 2)["dropped"]
            == 0
        )


def test_unresponsive_database_times_out(postgres, monkeypatch):
    def run_query():
        return connection.exec_driver_sql("SELECT 1").scalar()

    database = Database(postgres.create_database())
    with (
        pytest.raises(StoreUnavailableError),
        database.open_connection() as connection,
        postgres.suspend_server(),
    ):
        monkeypatch.setattr(connections, "TIMEOUT_S", 0.2)
        run_query()
    monkeypatch.undo()
    with database.open_connection() as connection:
        assert run_query() == 1
    database.close()


def test_respawned_worker_uses_last_valid_config(configured, tmp_path):
    with Proxy(tmp_path, configured(), "--workers", 2) as proxy:
        proxy.http.headers["connection"] = "close"
        proxy.configure(configured({"mode": "bypass", "tolerance": 0.1}))
        wait_until(lambda: "configuration_reloaded" in proxy.log)
        proxy.configure(configured({"tolerance": 7}))
        children = psutil.Process(proxy.process.pid).children()
        workers = [child for child in children if "--multiprocessing-fork" in child.cmdline()]
        assert len(workers) == 2
        for worker in workers:
            worker.kill()
        wait_until(lambda: not any(worker.is_running() for worker in workers))
        assert {fetch_routing_reason(proxy) for _ in range(10)} == {"bypass"}
        assert proxy.log.count('"reconfigured"') == 1


def test_removed_route_keeps_pending_audits_until_restored(configured, upstream, tmp_path):
    config = configured({"audit": {"rate": 1}})
    with Proxy(tmp_path, config, "--no-worker") as proxy:
        proxy.post()
        proxy.wait_for_status(lambda status: status["audits"]["pending"])
    renamed = config | {"routes": {"other": config["routes"]["auto"] | {"groups": ["billing"]}}}
    with Proxy(tmp_path, renamed) as proxy:
        proxy.post(model="other")
        assert proxy.wait_for_audits(1, "other")["audits"]["done"] == 1
        upstream.set_script("small", ScriptedFailure())
        wait_until(lambda: proxy.post(model="other") and proxy.get_metric("tierwise_circuit_open"))

        config["models"]["cheap"] = config["models"].pop("small")
        config["routes"]["auto"]["tiers"][0]["model"] = "cheap"
        proxy.configure(config)
        wait_until(lambda: "configuration_reloaded" in proxy.log)
        assert proxy.wait_for_audits(1)["audits"]["done"] == 1
        assert proxy.get_metric("tierwise_circuit_open") == 0
