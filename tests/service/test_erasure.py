"""Erasure through real proxies, databases and Redis."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import sqlalchemy as sa

from tests.support.proxy import Proxy, build_gated_route, run_tierwise, wait_until, write_config
from tests.support.redis_server import RedisServer
from tests.support.scripted import ScriptedFailure, ScriptedResponse, ScriptedUpstream
from tierwise.core.client import ApiClient
from tierwise.store import keys
from tierwise.store.engine.migrate import open_database
from tierwise.store.engine.tables import excerpts, metadata

VARIABLES = {"TIERWISE_API_KEY": "client-key", "TIERWISE_ADMIN_KEY": "admin-key"}


class Deployment:
    """Two replicas. The models echo each question, and block on it while it is in `blocked`."""

    def __init__(self, stack, directory, database_url):
        self.blocked, self.started = set(), threading.Event()
        self.redis = stack.enter_context(RedisServer())
        upstream = stack.enter_context(ScriptedUpstream())
        for name in ("small", "large"):
            upstream.set_script(name, self._echo_question)
        self.database = open_database(database_url)
        self.team_key = keys.create_key(self.database, ApiClient("team"), 0)
        route = build_gated_route(audit={"rate": 1})
        config = {
            "database": database_url,
            "redis": self.redis.url,
            "models": {name: upstream.build_model(name) for name in ("small", "large")},
            "routes": {"auto": route, "templated": route},
            "cache": {"routes": ["auto"]},
        }
        self.proxies = [stack.enter_context(Proxy(directory, config, **VARIABLES)) for _ in "ab"]
        self.proxy = self.proxies[0]

    async def _echo_question(self, received):
        while (received.model, received.question) in self.blocked:
            self.started.set()
            await asyncio.sleep(0.01)
        if "invalid" in received.question:
            # Reversed, since the proxy redacts a literal quotation before storing the message.
            return ScriptedFailure(400, f"cannot parse {received.question[::-1]}")
        return ScriptedResponse(f"Echo: {received.question}")

    def erase(self, **body):
        return self.proxies[1].admin.post("/admin/erase", json=body)

    def wait_for_request(self, response):
        return self.proxy.wait_for_details(response)

    def find_locations(self, text):
        with self.database.open_connection() as connection:
            locations = {
                table.name
                for table in metadata.sorted_tables
                if text in repr(connection.execute(table.select()).all())
            }
        client = self.redis.client
        if any(text.encode() in (client.get(k) or b"") for k in client.keys("tierwise:cache:*")):
            locations.add("redis")
        if file := self.database.file:
            # Closing a file releases the process's SQLite locks on it.
            self.database.close()
            if any(text.encode() in p.read_bytes() for p in file.parent.glob(f"{file.name}*")):
                locations.add("file")
        return locations


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def deployment(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("erasure")
    url = f"sqlite:///{directory}/tierwise.db"
    if request.param == "postgresql":
        url = request.getfixturevalue("postgres").create_database()
    with ExitStack() as stack:
        yield Deployment(stack, directory, url)


def get_totals(proxy):
    status = proxy.get_status()
    return [status[name] for name in ("requests", "cost_usd", "net_saving", "audits")]


def test_user_is_erased_from_tables_caches_files_and_exports(deployment, tmp_path):
    proxy, user = deployment.proxy, "zoë@example.com"
    cases = [
        ("zebra-1", {"user": user}),
        ("zebra-2", {"user": "session-7", "safety_identifier": user}),
        ("zebra-3", {"metadata": {"user_id": user, "plan": "pro"}}),
        ("retained", {"user": "other"}),
    ]
    for question, fields in cases:
        deployment.wait_for_request(proxy.post(question, **fields))
        assert deployment.proxies[1].post(question, **fields).headers["x-tierwise-cache"] == "hit"
    body = {"model": "auto", "metadata": {"user_id": user}}
    for path, fields in (
        ("messages", {"max_tokens": 9, "messages": [{"role": "user", "content": "zebra-4"}]}),
        ("responses", {"input": "zebra-5"}),
    ):
        deployment.wait_for_request(proxy.http.post(f"/v1/{path}", json=body | fields))
    deployment.wait_for_request(proxy.post("zebra-6 is invalid", user=user))
    assert deployment.find_locations("zebra") >= {"texts", "redis"}
    assert "facts" in deployment.find_locations("arbez")
    assert deployment.find_locations(user) <= {"redis"}  # a response may echo its metadata
    totals = get_totals(proxy)

    result = proxy.run("erase", "--user", user, "--json")

    assert json.loads(result.stdout)["texts"] == 5, result.stderr
    assert deployment.find_locations("zebra") == deployment.find_locations("arbez") == set()
    assert deployment.find_locations("retained") >= {"texts", "redis"}
    assert get_totals(proxy) == totals
    proxy.run("export", "--with-text", tmp_path / "ledger.jsonl")
    exported = (tmp_path / "ledger.jsonl").read_text()
    assert "retained" in exported
    assert "zebra" not in exported
    # Without Redis's entries, a hit can only come from a replica's memory.
    for replica in deployment.proxies:
        for question, fields in cases:
            deployment.redis.client.flushdb()
            response = replica.post(question, **fields)
            expected = "hit" if question == "retained" else "miss"
            assert response.headers["x-tierwise-cache"] == expected
            deployment.wait_for_request(response)
    assert "texts" in deployment.find_locations("zebra")  # later requests are stored again


def test_key_is_erased(deployment):
    body = {"model": "auto", "messages": [{"role": "user", "content": "walrus"}]}
    client = deployment.proxy.create_client(deployment.team_key)
    deployment.wait_for_request(client.post("/v1/chat/completions", json=body))
    assert deployment.erase(key="team").json()["texts"] == 1
    assert deployment.find_locations("walrus") == set()


def test_cache_hit_id_erases_the_request_that_it_repeats(deployment):
    deployment.wait_for_request(deployment.proxy.post("narwhal"))
    hit = deployment.proxy.post("narwhal")
    assert hit.headers["x-tierwise-cache"] == "hit"
    assert deployment.erase(id=hit.headers["x-tierwise-id"]).json()["texts"] == 1
    assert deployment.find_locations("narwhal") == set()


@pytest.mark.parametrize("question", ["ocelot", "ocelot is invalid"])
def test_request_in_flight_stores_no_text(deployment, question):
    deployment.started.clear()
    deployment.blocked.add(("small", question))
    with ThreadPoolExecutor() as executor:
        response = executor.submit(deployment.proxy.post, question, user=42)
        assert deployment.started.wait(60)
        assert deployment.erase(user="42").is_success
        deployment.blocked.clear()
        deployment.wait_for_request(response.result())
    assert deployment.find_locations("ocelot") == deployment.find_locations("toleco") == set()


def test_audit_in_flight_keeps_its_verdict_and_stores_no_text(deployment):
    before = deployment.proxy.wait_for_audits(0)["audits"]
    deployment.started.clear()
    deployment.blocked.add(("large", "ibex"))
    response = deployment.proxy.post("ibex", user="audited")
    assert deployment.started.wait(60)
    assert deployment.erase(user="audited").json()["pending_audits"] == 1
    deployment.blocked.clear()
    deployment.wait_for_request(response)
    after = deployment.proxy.get_status()["audits"]
    assert (after["done"], after["missing"]) == (before["done"] + 1, before["missing"])
    assert deployment.find_locations("ibex") == set()


def test_workload_excerpt_and_fingerprints_are_erased(deployment):
    system = {"role": "system", "content": "You answer the questions of the okapi keeper. " * 8}
    questions = (f"Question {number}?" for number in range(10_000))

    def has_excerpt():
        messages = [system, {"role": "user", "content": next(questions)}]
        deployment.proxy.post(model="templated", messages=messages, user="keeper")
        with deployment.database.open_connection() as connection:
            return "okapi" in repr(connection.scalars(sa.select(excerpts.c.excerpt)).all())

    wait_until(has_excerpt)
    request_id = deployment.proxy.post("A new prompt", "templated", user="keeper").headers[
        "x-tierwise-id"
    ]
    wait_until(lambda: "fingerprints" in deployment.find_locations(request_id))
    assert deployment.erase(user="keeper").json()["workload_samples"] >= 2
    assert deployment.find_locations("okapi") == set()
    assert "fingerprints" not in deployment.find_locations(request_id)


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ({}, 400, "exactly one"),
        ({"user": " "}, 400, "non-empty"),
        ({"user": "a", "key": "team"}, 400, "exactly one"),
        ({"email": "a"}, 400, "unknown field"),
        ({"id": "chatcmpl-1"}, 400, "not a request id"),
        ({"id": "tw_" + "0" * 27}, 404, "no request"),
        ({"key": "taem"}, 404, "no key"),
        ({"key": "a\0"}, 404, "no key"),
    ],
)
def test_invalid_request_names_its_cause(deployment, body, status, message):
    response = deployment.erase(**body)
    assert response.status_code == status
    assert message in response.json()["error"]["message"]


def test_client_key_cannot_erase(deployment):
    assert deployment.proxy.http.post("/admin/erase", json={"user": "a"}).status_code == 401


def test_unresponsive_redis_fails_the_command(upstream, tmp_path):
    open_database(f"sqlite:///{tmp_path}/tierwise.db")
    with RedisServer() as server, server.suspend_server():
        write_config(tmp_path, {"redis": server.url, "models": {"m": upstream.build_model("m")}})
        result = run_tierwise("erase", "--user", "a", cwd=tmp_path)
    assert result.returncode
    assert "Redis cannot be reached" in result.stderr


def test_repeated_option_is_rejected(tmp_path):
    assert "exactly one" in run_tierwise("erase", "--user", "a", "--user", "b", cwd=tmp_path).stderr
