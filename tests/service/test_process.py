"""Several workers, reloads, drains, overload and database outages."""

import asyncio
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest

from tests.support.postgres import Postgres
from tests.support.proxy import Proxy, wait_until
from tests.support.scripted import ScriptedResponse, ScriptedStream, build_chunk

KEYS = {"TIERWISE_API_KEY": "client-key", "TIERWISE_ADMIN_KEY": "admin-key"}
CLOSE_HEADER = {"connection": "close"}


def test_counters_aggregate_workers_and_exclude_other_instances(configured, tmp_path):
    with Proxy(tmp_path, configured(), "--workers", 4) as proxy:
        proxy.http.headers.update(CLOSE_HEADER)
        proxy.admin.headers.update(CLOSE_HEADER)
        with ThreadPoolExecutor(8) as clients:
            assert {r.status_code for r in clients.map(proxy.post, ["Hi"] * 100)} == {200}
        wait_until(lambda: proxy.get_metric("tierwise_requests_total", route="auto") == 100)
        with Proxy(tmp_path, None) as second_proxy:
            second_proxy.post()
            assert {
                proxy.get_metric("tierwise_requests_total", route="auto") for _ in range(20)
            } == {100}
            assert (
                proxy.wait_for_audits(101)["requests"]
                == second_proxy.get_status()["requests"]
                == 101
            )
        proxy.process.send_signal(signal.SIGHUP)
        assert proxy.post().status_code == 200
    assert proxy.process.returncode == 0


def test_concurrent_replicas_migrate_once(configured, database_url, tmp_path):
    replicas = [Proxy(tmp_path, configured(database=database_url)) for _ in range(3)]
    with ThreadPoolExecutor(3) as pool, ExitStack() as stack:
        for replica in pool.map(stack.enter_context, replicas):
            replica.post()
        assert {replica.wait_for_audits(3)["requests"] for replica in replicas} == {3}


def test_reload_keeps_in_flight_requests_and_ignores_invalid_config(configured, upstream, tmp_path):
    with Proxy(tmp_path, configured()) as proxy, ThreadPoolExecutor() as clients:
        released = threading.Event()
        upstream.set_script("small", build_blocked_step(released), ScriptedResponse())
        in_flight = clients.submit(proxy.post)
        wait_until(lambda: upstream.received)

        proxy.configure(configured({"mode": "bypass"}))
        wait_until(lambda: proxy.post().headers["x-tierwise-reason"] == "bypass")
        released.set()
        assert in_flight.result().headers["x-tierwise-tier"] == "small"

        proxy.configure(configured({"tolerance": 7}))
        proxy.process.send_signal(signal.SIGHUP)
        wait_until(lambda: proxy.get_metric("tierwise_config_loaded") == 0)
        assert "routes.auto.tolerance" in proxy.log
        assert proxy.post().headers["x-tierwise-reason"] == "bypass"

        proxy.configure(configured())
        wait_until(lambda: proxy.post().headers["x-tierwise-tier"] == "small")
        wait_until(lambda: proxy.get_metric("tierwise_config_loaded") == 1)


def build_blocked_step(released):
    async def respond(received):
        await asyncio.to_thread(released.wait, 60)
        return ScriptedResponse()

    return respond


def test_sigterm_drains_and_records_in_flight_requests(configured, upstream, tmp_path):
    released = threading.Event()
    upstream.set_script("small", build_blocked_step(released))
    upstream.set_script("large", ScriptedStream(build_chunk({"content": "Once"}), 600))
    config = configured({"audit": {"rate": 1e-12}}, limits={"drain_s": 3})
    with Proxy(tmp_path, config) as proxy, ThreadPoolExecutor() as clients:
        finite_request, infinite_request = (
            clients.submit(proxy.post),
            clients.submit(proxy.post, "Hi", "large", stream=True),
        )
        wait_until(lambda: len(upstream.received) == 2)
        proxy.process.terminate()
        with pytest.raises(httpx.TransportError):
            wait_until(lambda: not proxy.http.get("/readyz"))
        released.set()
        assert proxy.process.wait(60) == 0
    assert proxy.wait_for_details(finite_request.result()).request.ending == "served"
    assert "shutting down" in infinite_request.result().text
    assert proxy.wait_for_details(infinite_request.result()).request.ending == "failed"


def test_requests_over_in_flight_limit_are_shed(configured, upstream, tmp_path):
    released = threading.Event()
    upstream.set_script("small", build_blocked_step(released))
    config = configured(limits={"in_flight": 2})
    with Proxy(tmp_path, config) as proxy, ThreadPoolExecutor() as clients:
        admitted = [clients.submit(proxy.post) for _ in range(2)]
        wait_until(lambda: len(upstream.received) == 2)
        rejected = proxy.post()
        assert (rejected.status_code, rejected.headers["retry-after"]) == (503, "1")
        released.set()
        assert [future.result().status_code for future in admitted] == [200, 200]
        assert proxy.post().status_code == 200


def test_serving_continues_through_three_database_outages(configured, tmp_path):
    route = {"audit": {"rate": 1, "blind_after_s": 600}}
    with Postgres() as postgres, ExitStack() as stack:
        url = postgres.create_database()
        proxy = stack.enter_context(Proxy(tmp_path, configured(route, database=url)))
        for _ in range(3):
            assert {proxy.post().status_code for _ in range(10)} == {200}
            postgres.stop()
            assert {proxy.post().status_code for _ in range(10)} == {200}
            wait_until(lambda: proxy.get_metric("tierwise_database_up") == 0)
            assert proxy.admin.get("/admin/status").status_code == 503
            postgres.start()
            wait_until(lambda: proxy.get_metric("tierwise_database_up") == 1)
        status = proxy.wait_for_audits(60)
        assert (status["requests"], status["audits"]["done"], status["dropped"]) == (60, 60, 0)

        proxy.configure(configured({"audit": {"blind_after_s": 1}}, database=url))
        wait_until(lambda: "configuration_reloaded" in proxy.log)
        postgres.stop()
        wait_until(lambda: proxy.post().headers["x-tierwise-reason"] == "blind")
        postgres.start()
        wait_until(lambda: proxy.post().headers["x-tierwise-tier"] == "small")


def test_client_and_admin_keys_are_separate(configured, tmp_path):
    with Proxy(tmp_path, configured(), **KEYS) as proxy:
        anonymous = proxy.create_client()
        assert proxy.post().status_code == 200
        assert anonymous.get("/v1/models", headers={"x-api-key": "client-key"}).status_code == 200
        for client in (anonymous, proxy.admin, proxy.create_client("client-ke")):
            assert client.post("/v1/chat/completions", json={}).status_code == 401
            assert client.get("/v1/models").status_code == 401
        for path in ("/metrics", "/admin/status"):
            assert [c.get(path).status_code for c in (anonymous, proxy.http)] == [401, 401]
            assert proxy.admin.get(path, headers={"host": "proxy.example"}).status_code == 200
        assert anonymous.get("/healthz").status_code == 200
