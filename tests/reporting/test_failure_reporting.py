"""Failures of a scripted upstream, as each output of a running proxy reports them."""

import json

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.programs import require_program
from tests.support.proxy import Proxy, build_gated_route
from tests.support.scripted import ScriptedFailure, ScriptedResponse
from tierwise.core.formatting import format_percent

PROVIDER_KEY = "provider/credential"
QUESTION = "Is Quillfeather solvent?"
MARKUP = "<img src=x>"
EXPECTED_MESSAGE = f"Key [redacted] was revoked {MARKUP} for […]?"
STATUSES = (400, 401, 404)


@pytest.fixture(scope="module")
def proxy(upstream, tmp_path_factory):
    upstream.set_script(
        "revoked", ScriptedFailure(401, f"Key {PROVIDER_KEY} was revoked {MARKUP} for {QUESTION}")
    )
    upstream.set_script("strict", ScriptedFailure(400, "Unknown field"))
    models = {name: upstream.build_model(name, 2) for name in ("large", "strict")}
    models["small"] = upstream.build_model("small", 0.1)
    models["revoked"] = upstream.build_model("revoked", key_env="PROVIDER_KEY")
    routes = {"auto": {"tiers": ["revoked"]}, "invalid": {"tiers": ["strict"]}}
    for code in STATUSES:
        name = f"small-{code}"
        upstream.set_script(name, ScriptedFailure(code, "No such deployment"))
        models[name] = upstream.build_model(name, 0.1)
        routes[f"learning-{code}"] = {"tiers": [name, "large"]}
    routes["gated"] = build_gated_route(cheap="small-404")
    routes["saving"] = build_gated_route(audit={"rate": 0.5}, on_breach="alert")
    config = {"simulated": True, "models": models, "routes": routes}
    with Proxy(
        tmp_path_factory.mktemp("proxy"), config, PROVIDER_KEY=PROVIDER_KEY
    ) as started_proxy:
        for route in routes:
            for index in range(8):
                started_proxy.post(QUESTION, route, stream=bool(index % 2))
        for route in routes:
            started_proxy.wait_for_status(lambda status: status["requests"] == 8, route)
        yield started_proxy


def test_route_whose_requests_fail_is_failing_in_status_and_metrics(proxy):
    status = proxy.get_status()
    assert status["state"] == "failing"
    rate = status["recent_failures"]["requests"]
    assert (rate["rate"], rate["last_error"]["message"]) == (1, EXPECTED_MESSAGE)
    assert proxy.get_metric("tierwise_route_state", route="auto", state="failing") == 1
    assert proxy.get_metric("tierwise_route_state", route="auto", state="ok") == 0
    assert proxy.get_metric("tierwise_request_failure_ratio", route="auto") == 1
    label = "Key [redacted] was revoked img src=x for […]?"
    assert proxy.get_metric("tierwise_upstream_error_info", purpose="request", message=label) == 1


def test_terminal_and_log_give_message_without_request_text(proxy):
    output = proxy.run("status").stdout
    assert "auto: failing. 8 of the last 8 requests failed (revoked: 401)." in output
    assert f"revoked, 401: {EXPECTED_MESSAGE}" in output
    records = [json.loads(line) for line in proxy.log.splitlines() if '"requests_failed"' in line]
    assert {record["upstream_message"] for record in records} == {EXPECTED_MESSAGE}
    assert len(records) <= 2
    assert records[-1]["failed"] == records[-1]["count"] >= 5
    everything = output + proxy.log + proxy.admin.get("/metrics").text
    assert "Quillfeather" not in everything
    assert PROVIDER_KEY not in everything


def test_client_errors_are_reported_but_do_not_fail_route(proxy):
    status = proxy.get_status("invalid")
    assert (status["state"], status["recent_failures"]["requests"]["rejected"]) == ("ok", 8)
    assert proxy.get_metric("tierwise_rejected_total", route="invalid") == 8
    assert proxy.get_metric("tierwise_rejected_total", route="auto") == 0


def test_failing_live_drafts_are_reported_while_requests_succeed(proxy):
    recent = proxy.get_status("gated")["recent_failures"]
    assert (recent["requests"]["rate"], recent["calls"]["small-404"]["draft"]["rate"]) == (0, 1)
    assert proxy.get_metric("tierwise_model_failing", route="gated", model="small-404") == 1


@pytest.mark.parametrize("code", STATUSES)
def test_failing_shadow_drafts_are_reported_while_learning(proxy, code):
    route, model = f"learning-{code}", f"small-{code}"

    def is_failing(status):
        proxy.post(QUESTION, route)
        calls = status["recent_failures"]["calls"]
        return model in calls and calls[model]["shadow_draft"]["failing"]

    status = proxy.wait_for_status(is_failing, route, seconds=20)
    error = status["recent_failures"]["calls"][model]["shadow_draft"]["last_error"]
    assert (error["code"], error["message"]) == (str(code), "No such deployment")
    assert proxy.get_metric("tierwise_model_failing", route=route, purpose="shadow_draft") == 1


def test_dashboard_renders_message_as_text(proxy, tmp_path):
    executable = require_program("chromium")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=executable).new_page()
        page.goto(f"{proxy.url}/ui#view=overview&route=auto")
        expect(page.locator("h1 .badge.bad")).to_have_text("failing", timeout=60_000)
        expect(page.locator(".upstream-error").first).to_contain_text(EXPECTED_MESSAGE)
        assert page.locator("main img").count() == 0
        page.screenshot(path=tmp_path / "failing.png")


def build_usage(call_count):
    return {"prompt_tokens": 100, "completion_tokens": 1 + call_count % 7}


def test_saving_interval_is_reported_and_baseline_is_gauge(proxy, upstream):
    upstream.set_script(
        "large", lambda received: ScriptedResponse(usage=build_usage(len(upstream.received)))
    )

    for _ in range(60):
        proxy.post(QUESTION, "saving")
    saving = proxy.wait_for_audits(68, "saving")["net_saving"]
    assert saving["low"] < saving["high"]
    for bound in ("low", "high"):
        value = proxy.get_metric("tierwise_net_saving_ratio", route="saving", bound=bound)
        assert value == pytest.approx(saving[bound])
    bounds = f"; 95% interval {format_percent(saving['low'])} to {format_percent(saving['high'])})"
    assert bounds in proxy.run("status").stdout
    assert "# TYPE tierwise_top_tier_only_usd_total gauge" in proxy.admin.get("/metrics").text
