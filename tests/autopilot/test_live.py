"""Autopilot through the real proxy, workers and database, over scripted models."""

import json
from contextlib import ExitStack
from itertools import count

import pytest

from tests.support.proxy import Process, Proxy, wait_until
from tests.support.scripted import HIGH_LOGPROB, LOW_LOGPROB, ScriptedResponse
from tierwise.stats.certificates import compute_min_distinct_count

TOLERANCE = 0.2
MIN_EXAMPLE_COUNT = compute_min_distinct_count(TOLERANCE)
TICKET_NUMBERS = count()
SCORED = [{"model": "small", "signal": "logprob"}, "large"]  # quick to certify


def respond_by_ticket(received):
    """Confident and correct for two tickets in three, and otherwise unconfident and incorrect."""
    is_correct = int(received.question.split()[-1]) % 3
    return (
        ScriptedResponse("Answer: 4", HIGH_LOGPROB)
        if is_correct
        else ScriptedResponse("Answer: 5", LOW_LOGPROB)
    )


def build_config(upstream, **routes):
    upstream.reset()
    upstream.set_script("small", respond_by_ticket)
    upstream.set_script("large", ScriptedResponse("Answer: 4"))
    models = {
        "small": upstream.build_model("small", 0.1),
        "large": upstream.build_model("large", 2),
    }
    shared = {"tiers": ["small", "large"], "tolerance": TOLERANCE, "learning_cap": 5}
    return {
        "models": models,
        "routes": {name: shared | overrides for name, overrides in routes.items()},
    }


def send_requests(proxy, request_count, route="auto"):
    """Return the reason code of each response."""
    responses = (
        proxy.post(f"What is 2 + 2? Ticket {next(TICKET_NUMBERS)}", route)
        for _ in range(request_count)
    )
    return [response.raise_for_status().headers["x-tierwise-reason"] for response in responses]


def send_until(proxy, predicate, route="auto", batch_size=10):
    def poll_status():
        send_requests(proxy, batch_size, route)
        status = proxy.wait_for_status(lambda status: not status["audits"]["pending"], route)
        return predicate(status) and status

    return wait_until(poll_status, 150)


def get_event_kinds(status):
    return [event["kind"] for event in reversed(status["events"])]


@pytest.fixture(scope="module")
def proxy(upstream, tmp_path_factory):
    config = build_config(
        upstream,
        auto={"audit": {"rate": 0.5, "noise_rate": 0}},
        watching={"tiers": SCORED, "mode": "observe", "audit": {"rate": 0.5}},
        capped={"audit": {"daily_usd": 0.00003}},
    )
    with Proxy(tmp_path_factory.mktemp("pilot"), config) as proxy:
        yield proxy


def test_autopilot_learns_saves_alerts_retreats_recovers_and_rolls_back(proxy, upstream):
    assert set(send_requests(proxy, MIN_EXAMPLE_COUNT - 1)) == {"learning"}
    send_until(proxy, lambda status: status["state"] == "ok", batch_size=50)
    wait_until(lambda: "accepted" in send_requests(proxy, 3))

    upstream.set_script("small", ScriptedResponse("Answer: 5", HIGH_LOGPROB))
    # The rest of a larger batch would give the new campaign wrong drafts, and it would probe.
    breached = send_until(proxy, lambda status: status["state"] == "breach", batch_size=1)
    upstream.set_script("small", respond_by_ticket)
    assert breached["disagreement"]["estimate"] > TOLERANCE
    wait_until(lambda: send_requests(proxy, 1) == ["breach"])
    assert proxy.get_metric("tierwise_breach", route="auto") == 1

    recovered = send_until(proxy, lambda status: status["state"] == "ok")
    assert get_event_kinds(recovered)[-4:] == ["breach", "learning", "certified", "resolved"]
    wait_until(lambda: "accepted" in send_requests(proxy, 3))

    rollback = proxy.run("gates", "rollback", "--route", "auto")
    assert (rollback.returncode, "is pinned" in rollback.stdout) == (0, True), rollback.stderr
    listed = json.loads(proxy.run("gates", "list", "--route", "auto", "--json").stdout)
    assert [version["standing"] for version in listed[-2:]] == ["pinned", "earlier"]
    pinned = listed[-2]["version"]
    wait_until(
        lambda: proxy.wait_for_details(proxy.post("Ticket 1")).request.story.version == pinned
    )


def test_observe_reports_saving_and_serves_only_last_tier(proxy):
    status = send_until(
        proxy, lambda s: s["observed"] and s["observed"]["requests"] > 20, "watching"
    )
    assert status["served_by"].keys() == {"large"}
    assert status["observed"]["cheap_share"] > 0.3
    assert status["observed"]["saving"] > 0
    assert status["net_saving"]["usd"] < 0


def test_learning_stops_at_daily_budget(proxy):
    def poll_blind_status():
        send_requests(proxy, 20, "capped")
        return (status := proxy.get_status("capped"))["state"] == "blind" and status

    audits = wait_until(poll_blind_status)["audits"]
    assert audits["spent_today_usd"] <= audits["daily_usd"]


def test_two_workers_run_one_campaign_and_restart_loses_no_label(upstream, postgres, tmp_path):
    config = build_config(upstream, auto={"tiers": SCORED, "audit": {"noise_rate": 0}})
    config["database"] = postgres.create_database()

    def wait_for_labels(proxy, label_count):
        return proxy.wait_for_status(lambda status: status["learning"]["labels"] == label_count)

    first_count = MIN_EXAMPLE_COUNT - 1
    with Proxy(tmp_path, config) as proxy:
        send_requests(proxy, first_count)
        wait_for_labels(proxy, first_count)
    with ExitStack() as stack:
        proxy = stack.enter_context(Proxy(tmp_path, None, "--no-worker"))
        workers = [stack.enter_context(Process(tmp_path, "worker")) for _ in range(2)]
        wait_until(lambda: all("auditing" in worker.log for worker in workers))
        send_requests(proxy, 1)
        wait_for_labels(proxy, first_count + 1)
        assert len(upstream.get_requests("small")) == first_count + 1
        status = send_until(proxy, lambda status: status["state"] == "ok", batch_size=100)
    assert get_event_kinds(status)[:2] == ["learning", "certified"]
    assert status["learning"]["campaign"] == 1
