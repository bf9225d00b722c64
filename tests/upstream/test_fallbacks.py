"""Fallbacks, forwarded headers and deployment reports, through a running proxy."""

import json

import pytest
from aiohttp import web

from tests.support.proxy import Proxy, build_gated_route
from tests.support.scripted import LOW_LOGPROB, ScriptedFailure, ScriptedResponse

# Neither retried nor pausing, so that tests do not wait for each other's breakers.
OUTAGE = ScriptedFailure(503, headers={"x-should-retry": "false", "x-request-id": "req_failed"})


@pytest.fixture(scope="module")
def proxy(upstream, tmp_path_factory):
    deployments = [{"model": "a", "name": "east"}, {"model": "b"}]
    config = {
        "models": {
            "small": upstream.build_model("small", 0.1, fallbacks=["backup"]),
            "large": upstream.build_model("large", deployments=deployments, fallbacks=["backup"]),
            "single": upstream.build_model("single", fallbacks=["backup"]),
            "backup": upstream.build_model("backup", 3),
        },
        "routes": {
            "auto": build_gated_route(audit={"rate": 1}),
            "audited": build_gated_route(last="single", audit={"rate": 1}),
        },
        "cache": {"routes": ["auto"]},
    }
    with Proxy(tmp_path_factory.mktemp("fallbacks"), config) as running:
        yield running


@pytest.fixture(autouse=True)
def reset_upstream(upstream):
    upstream.reset()


def test_check_reports_each_deployment(proxy, upstream):
    upstream.set_script("b", OUTAGE)
    result = proxy.run("check")
    grades = {
        label: line.split()[0]
        for line in result.stdout.splitlines()
        for label in ("large[east]", "large[1]")
        if f"model {label}" in line
    }
    assert (grades, result.returncode) == ({"large[east]": "ok", "large[1]": "FAIL"}, 1)


def test_fallback_is_marked_priced_apart_and_neither_cached_nor_audited(proxy, upstream):
    upstream.set_script("small", ScriptedResponse(logprob=LOW_LOGPROB))
    upstream.set_script("backup", ScriptedResponse("backup-text"))
    for name in "ab":
        upstream.set_script(name, OUTAGE)
    for stream in (False, True) * 4:  # the later ones find both breakers open
        response = proxy.post(stream=stream)
        assert "backup-text" in response.text
        assert response.headers["x-tierwise-tier"] == "backup"
        assert response.headers["x-tierwise-fallback"] == "large"
        assert response.headers["x-tierwise-cache"] == "miss"
    entry = proxy.wait_for_details(response).request
    assert entry.audit_probability == 0
    assert entry.top_tier_usd == entry.story.calls[-1].cost_usd == pytest.approx(312e-6)
    assert proxy.wait_for_audits(8)["reasons"] == {"fallback": 8}
    assert proxy.get_metric("tierwise_fallbacks_total", route="auto", model="backup") == 8
    labels = {"model": "large", "deployment": "east"}
    assert proxy.get_metric("tierwise_deployment_circuit_open", **labels) == 1
    assert proxy.get_metric("tierwise_deployment_calls_total", **labels, result="failed") >= 5
    deployments = proxy.admin.get("/admin/status").json()["models"]["large"]["deployments"]
    assert [entry["circuit_open"] for entry in deployments.values()] == [True, True]

    upstream.reset()
    upstream.set_script("backup", OUTAGE)
    assert proxy.post(model="large").headers["x-tierwise-tier"] == "large"


def test_last_tier_error_is_returned_when_fallback_also_fails(proxy, upstream):
    upstream.set_script("single", OUTAGE)
    upstream.set_script("backup", ScriptedFailure(400))
    response = proxy.post(model="single")
    assert response.status_code == 503
    assert response.headers["x-should-retry"] == "false"
    assert response.headers["x-request-id"] == response.headers["request-id"] == "req_failed"
    assert [received.model for received in upstream.received] == ["single", "backup"]


def test_invalid_and_hosted_tool_requests_do_not_fall_back(proxy, upstream):
    upstream.set_script("single", ScriptedFailure(400), OUTAGE)
    assert proxy.post(model="single").status_code == 400
    assert proxy.post(model="single", web_search_options={}).status_code == 503
    assert not upstream.get_requests("backup")


@pytest.mark.parametrize("stream", [False, True])
def test_rate_limit_headers_reach_the_client(proxy, upstream, stream):
    def respond(received):
        headers = {"X-RateLimit-Remaining-Tokens": "7", "set-cookie": "a=b"}
        if not stream:
            return web.json_response(ScriptedResponse().build_body(received), headers=headers)
        events = [*map(json.dumps, ScriptedResponse().generate_chunks(received)), "[DONE]"]
        text = "".join(f"data: {event}\n\n" for event in events)
        return web.Response(text=text, content_type="text/event-stream", headers=headers)

    upstream.set_script("single", respond)
    headers = proxy.post(model="single", stream=stream).headers
    assert headers["x-ratelimit-remaining-tokens"] == "7"
    assert "set-cookie" not in headers
    assert "x-tierwise-fallback" not in headers


def test_drafts_and_audits_do_not_fall_back(proxy, upstream):
    upstream.set_script("small", OUTAGE, ScriptedResponse())
    assert proxy.post(model="audited").headers["x-tierwise-tier"] == "single"
    upstream.set_script("single", ScriptedFailure(404))
    assert proxy.post(model="audited").headers["x-tierwise-tier"] == "small"
    proxy.wait_for_status(
        lambda status: "reference" in status["recent_failures"]["calls"].get("single", ()),
        "audited",
    )
    assert not upstream.get_requests("backup")
