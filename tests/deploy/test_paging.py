"""Two replicas on PostgreSQL and Redis, watched by Prometheus and Alertmanager."""

import json
import math
import re
import time
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import yaml

from tests.deploy.monitoring import DEPLOY, ROOT, MonitoringStack
from tests.support.postgres import Postgres
from tests.support.proxy import Proxy, wait_until
from tests.support.redis_server import RedisServer
from tests.support.scripted import ScriptedResponse

BREACH = 'ALERTS{alertname="TierwiseBreach", alertstate="firing"}'


@pytest.fixture
def stack(configured, receiver, tmp_path):
    with Postgres() as postgres, RedisServer() as redis, ExitStack() as running:
        audit = {"rate": 1, "noise_rate": 0.5, "daily_usd": 100}
        route = {"audit": audit, "tolerance": 0.3, "learning_cap": 3}
        config = configured(route, webhooks={"chat": {"url_env": "HOOK_URL"}})
        config["models"]["backup"] = dict(config["models"]["large"])
        config["models"]["large"] = config["models"]["large"] | {"fallbacks": ["backup"]}
        config["routes"]["learner"] = {"tiers": ["small", "large"]}
        variables = {
            "TIERWISE_API_KEY": "client-key",
            "TIERWISE_ADMIN_KEY": "admin-key",
            "TIERWISE_DATABASE": postgres.create_database(),
            "TIERWISE_REDIS": redis.url,
            "HOOK_URL": f"{receiver.url}/hook",
        }
        replicas = [Proxy(tmp_path, config, w, **variables) for w in ("--worker", "--no-worker")]
        monitoring = MonitoringStack(
            tmp_path / "watch", replicas, "admin-key", f"{receiver.url}/page"
        )
        running.enter_context(monitoring).start()
        for replica in replicas:
            running.enter_context(replica)
        assert replicas[0].run("keys", "create", "team", "--budget", 5).returncode == 0
        yield SimpleNamespace(postgres=postgres, replicas=replicas, monitoring=monitoring)


def get_pages(receiver, alert):
    sent = [post.json["attachments"][0] for post in receiver.posts if post.path == "/page"]
    return [page for page in sent if page["title"].endswith(f"] {alert}")]


def send_requests_until(replicas, state):
    def has_reached_state(status):
        for replica in replicas:
            for stream in (False, True, False, False):
                assert replica.post(stream=stream).status_code == 200
        return status["state"] == state

    replicas[0].wait_for_status(has_reached_state, seconds=120)


def generate_dashboard_queries():
    for file in DEPLOY.glob("grafana/dashboards/*.json"):
        dashboard = json.loads(file.read_text())
        targets = [target for panel in dashboard["panels"] for target in panel["targets"]]
        for query in (item["expr"] for item in (*targets, *dashboard["annotations"]["list"])):
            yield query.replace("$__rate_interval", "1m").replace("$__range", "6h")
        [variable] = [v["query"] for v in dashboard["templating"]["list"] if v["type"] == "query"]
        yield re.fullmatch(r"label_values\((\w+), route\)", variable)[1]


def find_empty_queries(monitoring, queries, start):
    def has_data(query, route):
        history = monitoring.query_range(query.replace("$route", route), start, time.time())
        return any(map(math.isfinite, history))

    return [q for q in queries if not any(has_data(q, route) for route in ("auto", "learner"))]


def generate_rule_metrics():
    for name in ("recording.yml", "alerts.yml"):
        for group in yaml.safe_load((DEPLOY / "prometheus" / name).read_text())["groups"]:
            for rule in group["rules"]:
                yield from re.findall(r"[\w:]*tierwise_[\w:]+", rule["expr"])


@pytest.mark.timeout(600)
def test_drift_pages_once_and_resolves_only_on_recovery(stack, upstream, receiver):
    monitoring, (first, second), start = stack.monitoring, stack.replicas, time.time()
    assert first.create_client().get("/metrics").status_code == 401
    first.post(model="learner")
    send_requests_until([first, second], "ok")
    wait_until(lambda: monitoring.query_instant("tierwise_breach{route='auto'}") == [0, 0])
    assert not get_pages(receiver, "TierwiseBreach")

    upstream.set_script("small", ScriptedResponse("5"))
    send_requests_until([first, second], "breach")
    [page] = wait_until(lambda: get_pages(receiver, "TierwiseBreach"))
    assert page["title"] == "[FIRING] TierwiseBreach"
    [event] = wait_until(
        lambda: [post.json["event"] for post in receiver.posts if post.path == "/hook"]
    )
    workload_id = event["workload"]
    assert page["text"].startswith(
        f"Route auto has an open quality incident in workload {workload_id}."
    )
    paged_at = time.time()
    wait_until(lambda: first.get_metric("tierwise_webhook_oldest_pending_seconds") == 0)

    stack.postgres.stop()
    wait_until(lambda: get_pages(receiver, "TierwiseDatabaseDown"))
    assert first.get_metric("tierwise_breach", route="auto") == 1
    assert first.get_metric("tierwise_workload_breach", route="auto", workload=workload_id) == 1
    assert first.get_metric("tierwise_breach", route="learner") is None
    first.stop()
    second.stop()
    wait_until(lambda: monitoring.query_instant("up") == [0, 0])
    wait_until(
        lambda: monitoring.query_instant("ALERTS{alertname='TierwiseDown', alertstate='firing'}")
    )
    assert not monitoring.query_instant("tierwise_breach")
    stack.postgres.start()
    with first:
        wait_until(lambda: monitoring.query_instant("tierwise_breach{route='auto'}") == [1])
        assert set(
            monitoring.query_range(f"{BREACH} or on () vector(0)", paged_at, time.time())
        ) == {1}
        assert len(get_pages(receiver, "TierwiseBreach")) == 1

        upstream.set_script("small", ScriptedResponse("4"))
        send_requests_until([first], "ok")
        resolved = wait_until(lambda: get_pages(receiver, "TierwiseBreach")[1:])
        assert [page["title"] for page in resolved] == ["[RESOLVED] TierwiseBreach"]

        def get_webhook_kinds():
            return [post.json["event"]["kind"] for post in receiver.posts if post.path == "/hook"]

        wait_until(lambda: "resolved" in get_webhook_kinds())
        assert get_webhook_kinds() == ["breach", "resolved"]

        queries = {*generate_dashboard_queries(), *generate_rule_metrics()} - {
            "tierwise_observed_cheap_ratio"
        }
        assert len(queries) > 60
        assert find_empty_queries(monitoring, queries, start) == []

        manual = (ROOT / "docs/paging.md").read_text()
        exposed = re.findall(r"^# TYPE tierwise_(\w+)", first.admin.get("/metrics").text, re.M)
        assert [name for name in exposed if not re.search(rf"`{name}[`{{]", manual)] == []
