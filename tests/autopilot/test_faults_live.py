"""The monitor under upstream faults, through the real proxy and scripted models."""

import asyncio
import socket
from itertools import count

import pytest
from aiohttp import web

from tests.support.proxy import Proxy, build_gated_route, wait_until
from tests.support.scripted import HIGH_LOGPROB, LOW_LOGPROB, ScriptedFailure, ScriptedResponse

TICKETS = count()


def respond_by_ticket(received):
    return ScriptedResponse(
        "Answer: 4", LOW_LOGPROB if "hard" in received.question else HIGH_LOGPROB
    )


async def hang(received):
    await asyncio.Event().wait()
    return web.Response()


def send_request(proxy, route, question="What is 2 + 2?"):
    return proxy.post(f"{question} Ticket {next(TICKETS)}", route)


def get_events(proxy, route, kind):
    return [event for event in proxy.get_status(route)["events"] if event["kind"] == kind]


@pytest.fixture(scope="module")
def refusing_url():
    """A port that is bound but not listening refuses connections."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}/v1"


@pytest.fixture(scope="module")
def proxy(upstream, refusing_url, tmp_path_factory):
    names = ("small", "wrong", "unauthorized", "large", "first-hangs", "erroring", "hanging")
    models = {name: upstream.build_model(name, retries=0) for name in names}
    models["refusing"] = upstream.build_model("refusing", retries=0, url=refusing_url)
    upstream.set_script("small", respond_by_ticket)
    upstream.set_script("wrong", ScriptedResponse("Answer: 5", HIGH_LOGPROB))
    upstream.set_script("unauthorized", ScriptedFailure(401))
    upstream.set_script("large", ScriptedResponse("Answer: 4"))
    upstream.set_script("first-hangs", hang, ScriptedResponse("Answer: 4"))
    upstream.set_script("erroring", ScriptedFailure(503))
    upstream.set_script("hanging", hang)
    routes = {
        "hung-audit": build_gated_route(cheap="wrong", last="first-hangs", audit={"rate": 1}),
        "to-erroring": build_gated_route(last="erroring", audit={"rate": 1}),
        "to-refusing": build_gated_route(last="refusing", audit={"rate": 1}),
        "to-hanging": build_gated_route(last="hanging", audit={"rate": 1, "blind_after_s": 4}),
        "bad-key": {"tiers": ["unauthorized", "large"]},
    }
    config = {"models": models, "routes": routes, "limits": {"audits_at_once": 200}}
    with Proxy(tmp_path_factory.mktemp("faults"), config) as proxy:
        yield proxy


def test_hung_audit_does_not_block_alert(proxy, upstream):
    send_request(proxy, "hung-audit")
    wait_until(lambda: upstream.get_requests("first-hangs"))
    for _ in range(30):
        send_request(proxy, "hung-audit")
    status = proxy.wait_for_status(lambda status: status["state"] == "breach", "hung-audit")
    assert status["audits"]["pending"] >= 1
    assert not upstream.get_requests("first-hangs")[0].cancelled
    assert proxy.get_metric("tierwise_breach", route="hung-audit") == 1


@pytest.mark.parametrize("route", ["to-erroring", "to-refusing", "to-hanging"])
def test_policy_keeps_serving_while_last_tier_is_down(proxy, route):
    for _ in range(12):
        send_request(proxy, route).raise_for_status()
    if route != "to-hanging":
        assert send_request(proxy, route, "A hard question.").is_server_error
    [event] = wait_until(lambda: get_events(proxy, route, "blind"))
    assert event["evidence"]["cause"] == "outage"
    reasons = {send_request(proxy, route).headers["x-tierwise-reason"] for _ in range(10)}
    assert reasons == {"accepted"}


def test_failing_cheap_tier_emits_event_and_log_line(proxy):
    def send_until_reported():
        send_request(proxy, "bad-key").raise_for_status()
        return get_events(proxy, "bad-key", "tier_failing")

    [event] = wait_until(send_until_reported)
    assert "401" in event["message"]
    wait_until(lambda: "tier_failing" in proxy.log)
