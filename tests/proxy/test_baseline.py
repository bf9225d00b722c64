"""The reported saving and the audit budget, against a simulated upstream's own bill."""

import time

import pytest

from benchmarks.baseline import Scenario, measure_saving
from tests.support.proxy import Process, Proxy, build_gated_route
from tests.support.scripted import ScriptedFailure, ScriptedResponse

SCENARIOS = {
    "cheap model reasons": Scenario(cheap_output_tokens=2000, output_spread=0.01),
    "strong model reasons": Scenario(strong_output_tokens=2000, output_spread=0.01),
    "only the strong vendor caches": Scenario(system_tokens=8000, cache_lifetime=1000),
    "audits miss the cache": Scenario(system_tokens=8000, cache_lifetime=5),
    "audits hit the cache": Scenario(
        system_tokens=2000, cache_lifetime=1000, shared_cache=True, acceptance=1
    ),
    "no vendor caches": Scenario(system_tokens=8000, tokenizer_ratio=1.3),
}


@pytest.mark.parametrize("name", SCENARIOS)
def test_saving_matches_upstream_bill(name, tmp_path):
    reported, billed = measure_saving(SCENARIOS[name], tmp_path, request_count=400, rate=0.2)
    assert reported["share"] == pytest.approx(billed, abs=0.04)
    assert reported["low"] <= reported["share"] <= reported["high"]


def test_saving_has_no_interval_before_first_audit(upstream, tmp_path):
    upstream.reset()
    models = {
        "small": upstream.build_model("small", 0.1),
        "large": upstream.build_model("large", 2),
    }
    with Proxy(
        tmp_path, {"models": models, "routes": {"auto": build_gated_route()}}, "--no-worker"
    ) as proxy:
        proxy.post()
        saving = proxy.wait_for_status(lambda status: status["requests"])["net_saving"]
    assert (saving["low"], saving["high"]) == (None, None)


@pytest.mark.parametrize("model_limit", [None, 16_384])
def test_three_workers_keep_daily_budget_with_reasoning_reference(model_limit, upstream, tmp_path):
    billed = []

    def respond_with_reasoning(received):
        limit = received.body.get("max_tokens", 10_000)
        if model_limit and limit > model_limit:
            return ScriptedFailure(400, "max_tokens is too large")
        usage = {"prompt_tokens": 10, "completion_tokens": min(limit, 10_000)}
        billed.append((10 * 2 + usage["completion_tokens"] * 8) / 1e6)
        return ScriptedResponse(
            usage=usage, finish="length" if limit < 10_000 else None, delay_s=0.1
        )

    upstream.reset()
    upstream.set_script("large", respond_with_reasoning)
    models = {
        "small": upstream.build_model("small", 0.1),
        "large": upstream.build_model("large", 2),
    }
    route = build_gated_route(audit={"rate": 1, "daily_usd": 1}, on_breach="alert")
    with Proxy(tmp_path, {"models": models, "routes": {"auto": route}}, "--no-worker") as proxy:
        for _ in range(100):
            proxy.post()
        with Process(tmp_path, "worker"), Process(tmp_path, "worker"), Process(tmp_path, "worker"):
            proxy.wait_for_status(lambda status: status["state"] == "blind")
            time.sleep(0.5)  # an audit that started in spite of the cap would be billed by now
    assert 0.9 < sum(billed) <= 1
