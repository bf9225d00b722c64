"""Workloads through two real replicas that share a database, over scripted models."""

import json
from itertools import count

import pytest

from tests.support.proxy import Proxy, build_gated_route, wait_until
from tests.support.scripted import ScriptedResponse
from tierwise.config.load import ConfigSource
from tierwise.core.errors import UsageError
from tierwise.workers.workload_control import bypass_workload, rename_workload, resume_workload

BILLING = "You answer billing questions for the finance team. Reply with one number."
SHIPPING = "You estimate delivery times for parcels in the warehouse. Reply with one number."
LEGAL = "You count the clauses of a contract for the legal department. Reply with one number."
TICKET_NUMBERS = count()


def create_config(upstream):
    return {
        "models": {
            "small": upstream.build_model("small", 0.1),
            "large": upstream.build_model("large", 2),
        },
        "routes": {
            "auto": {"tiers": ["small", "large"], "tolerance": 0.2, "learning_cap": 5},
            "fixed": build_gated_route(tolerance=0.1, audit={"rate": 1}, groups=["europe"]),
            "single": {"tiers": ["large"]},
        },
    }


def set_small_script(upstream, failing_prompt=None):
    upstream.set_script(
        "small",
        lambda received: ScriptedResponse(
            "Answer: 5"
            if received.body["messages"][0]["content"] == failing_prompt
            else "Answer: 4"
        ),
    )


@pytest.fixture(scope="module")
def proxy(upstream, tmp_path_factory):
    upstream.reset()
    upstream.set_script("large", ScriptedResponse("Answer: 4"))
    set_small_script(upstream)
    with Proxy(tmp_path_factory.mktemp("workloads"), create_config(upstream)) as proxy:
        yield proxy


def send_request(proxy, prompt, route, headers=None):
    """Return the response's headers."""
    question = f"What is 2 + 2? Ticket {next(TICKET_NUMBERS)}"
    messages = [{"role": "system", "content": prompt}, {"role": "user", "content": question}]
    body = {"model": route, "messages": messages}
    response = proxy.http.post("/v1/chat/completions", json=body, headers=headers)
    return response.raise_for_status().headers


def send_until(proxy, prompt, route, header, predicate):
    def get_matching_value():
        values = [send_request(proxy, prompt, route)[f"x-tierwise-{header}"] for _ in range(3)]
        return predicate(values[-1]) and values[-1]

    return wait_until(get_matching_value)


def discover_workload(proxy, prompt, route):
    return send_until(proxy, prompt, route, "workload", lambda value: value.startswith("w-"))


def test_each_workload_needs_its_own_certificate(proxy, upstream):
    set_small_script(upstream, SHIPPING)
    billing_id = discover_workload(proxy, BILLING, "auto")
    send_until(proxy, BILLING, "auto", "tier", lambda tier: tier == "small")

    headers = [send_request(proxy, SHIPPING, "auto") for _ in range(40)]
    assert headers[0]["x-tierwise-workload"] == "unmatched"
    shipping_id = discover_workload(proxy, SHIPPING, "auto")
    headers += [send_request(proxy, SHIPPING, "auto") for _ in range(40)]
    assert {header["x-tierwise-tier"] for header in headers} == {"large"}

    status = proxy.wait_for_status(
        lambda status: status["workloads"][shipping_id]["learning"]["labels"] > 0
    )
    billing, shipping = status["workloads"][billing_id], status["workloads"][shipping_id]
    assert (status["state"], billing["state"]) == ("ok", "ok")
    assert shipping["state"] in ("learning", "bypassed")
    assert billing["excerpt"] == BILLING
    assert status["workloads"]["unmatched"]["learning"]["labels"] == 0
    versions = json.loads(proxy.run("gates", "list", "--route", "auto", "--json").stdout)
    assert {version["workload"] for version in versions} == {billing_id}
    assert BILLING not in proxy.admin.get("/metrics").text


def test_breach_retreats_one_workload_on_every_replica(proxy, upstream):
    set_small_script(upstream)
    billing_id = discover_workload(proxy, BILLING, "fixed")
    shipping_id = discover_workload(proxy, SHIPPING, "fixed")
    set_small_script(upstream, SHIPPING)
    send_until(proxy, SHIPPING, "fixed", "reason", lambda reason: reason == "breach")

    with Proxy(proxy.directory, None, "--no-worker") as replica:
        for server in (proxy, replica):
            billing, shipping = (send_request(server, p, "fixed") for p in (BILLING, SHIPPING))
            assert (billing["x-tierwise-workload"], billing["x-tierwise-tier"]) == (
                billing_id,
                "small",
            )
            assert (shipping["x-tierwise-workload"], shipping["x-tierwise-tier"]) == (
                shipping_id,
                "large",
            )

    status = proxy.get_status("fixed")
    assert (status["state"], status["workloads"][shipping_id]["state"]) == ("breach", "breach")
    assert status["workloads"][shipping_id]["regression"]["worse"] > 0.1
    assert [e["workload"] for e in status["events"] if e["kind"] == "breach"] == [shipping_id]
    assert proxy.get_metric("tierwise_breach", route="fixed") == 1

    set_small_script(upstream)
    send_until(proxy, SHIPPING, "fixed", "tier", lambda tier: tier == "small")
    assert proxy.get_metric("tierwise_breach", route="fixed") == 0


def test_route_totals_are_sums_over_workloads(proxy):
    discover_workload(proxy, BILLING, "fixed")
    status = proxy.wait_for_status(lambda status: not status["audits"]["pending"], "fixed")
    workloads = status["workloads"].values()
    assert sum(workload["requests"] for workload in workloads) == status["requests"]
    assert sum(workload["baseline_usd"] for workload in workloads) == pytest.approx(
        status["cost_usd"]["top_tier_only"]
    )
    assert sum(workload["net_saving"]["usd"] for workload in workloads) == pytest.approx(
        status["net_saving"]["usd"]
    )


def test_operator_renames_bypasses_and_resumes_workload(proxy, upstream):
    set_small_script(upstream)
    workload_id = discover_workload(proxy, LEGAL, "fixed")
    config = ConfigSource(proxy.directory / "tierwise.yaml").load_config()
    rename_workload(proxy.database, config, "fixed", workload_id, "legal")
    with pytest.raises(UsageError, match="is in use"):
        rename_workload(proxy.database, config, "fixed", "unmatched", "legal")

    bypass_workload(proxy.database, config, "fixed", "legal")
    send_until(proxy, LEGAL, "fixed", "reason", lambda reason: reason == "bypass")
    workload = proxy.get_status("fixed")["workloads"][workload_id]
    assert (workload["name"], workload["state"]) == ("legal", "bypassed")
    assert send_request(proxy, BILLING, "fixed")["x-tierwise-tier"] == "small"

    resume_workload(proxy.database, config, "fixed", "legal")
    send_until(proxy, LEGAL, "fixed", "tier", lambda tier: tier == "small")
    with pytest.raises(UsageError, match="has no workload `absent`"):
        bypass_workload(proxy.database, config, "fixed", "absent")


def test_group_header_partitions_traffic(proxy):
    headers = send_request(proxy, BILLING, "fixed", {"x-tierwise-group": "europe"})
    assert headers["x-tierwise-workload"].startswith("unmatched.")
    request = proxy.wait_for_details(headers["x-tierwise-id"]).request
    assert (request.request_group, request.workload) == ("europe", headers["x-tierwise-workload"])


def test_route_with_one_tier_has_no_workloads(proxy):
    assert "x-tierwise-workload" not in send_request(proxy, BILLING, "single")
    assert proxy.wait_for_status(lambda status: status["requests"], "single")["workloads"] == {}
