"""The sweep, trace replay and the live proxy make identical routing decisions."""

import asyncio
from contextlib import suppress

import httpx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tierwise
from tests.lab.simulated import build_config, simulate_rows, write_rows
from tests.support.programs import find_free_port
from tests.support.proxy import Process, Proxy, build_gated_route, wait_until, write_config
from tierwise.lab.experiment import load_dataset
from tierwise.lab.replay import TraceReplayer
from tierwise.lab.scoring import score_tier
from tierwise.lab.sweeping.sweep import build_outcome_table
from tierwise.lab.sweeping.table import ThresholdGrid
from tierwise.routing.cascade import run_cascade
from tierwise.routing.plan import Plan, build_policy
from tierwise.routing.route import Route

MODELS = ("small", "middle", "large")
SIGNALS = ("logprob", "{type: free_gate, pin: qwen2.5-1.5b}")
RESPONSE_OVERRIDES = (
    {"text": ""},
    {"finish": "length"},
    {"refusal": "No."},
    {"mean_logprob": None},
    {"mean_logprob": -9999},
    {"logprobs": [-0.2, 0, -0.1], "completion_tokens": 3},
)


def replay_policy(policy, trace):
    return TraceReplayer(trace).replay_flow(run_cascade(policy, trace.to_request()))


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    rows = simulate_rows(60, models=MODELS)
    for index, override in enumerate(RESPONSE_OVERRIDES * 4):
        rows[index * 2]["answers"][MODELS[index // 12]] |= override
    return load_dataset(
        write_rows(tmp_path_factory.mktemp("same") / "t.jsonl", rows), MODELS, SIGNALS
    )


@pytest.fixture(scope="module")
def table(dataset):
    return build_outcome_table(
        dataset, [score_tier(dataset, tier) for tier in dataset.route.tiers]
    )[0]


@pytest.fixture(scope="module")
def routes(dataset, table):
    """One route per policy of the sweep's grid; every threshold equals a tied score."""
    grid, routes = ThresholdGrid(table), {}
    for policy in range(len(grid.means.good)):
        tiers = [
            tier.model_dump(mode="json", exclude_none=True) | {"threshold": threshold}
            for tier, threshold in zip(
                dataset.route.cheap_tiers, grid.get_thresholds(policy), strict=True
            )
            if threshold is not None
        ]
        routes[f"p{policy}"] = {"tiers": [*tiers, "large"], "audit": {"rate": 1e-9}}
    return routes


@pytest.fixture(scope="module")
def replay_url(dataset):
    port = find_free_port()

    def fetch_models():
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/v1/models", trust_env=False)

    with Process(dataset.path.parent, "replay", dataset.path, "--port", port):
        wait_until(fetch_models)
        yield f"http://127.0.0.1:{port}/v1"


@pytest.fixture(scope="module")
def proxy(dataset, routes, replay_url):
    with Proxy(dataset.path.parent, build_config(replay_url, routes), "--no-worker") as running:
        yield running


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.data())
def test_sweep_replay_and_proxy_select_same_tier(dataset, table, routes, proxy, data):
    policy = data.draw(st.integers(0, len(routes) - 1))
    row = data.draw(st.integers(0, len(table) - 1))
    trace, route = dataset.traces[row], Route.model_validate(routes[f"p{policy}"])
    sweep_tier = MODELS[table.find_serving_tiers(ThresholdGrid(table).get_thresholds(policy))[row]]
    decision = replay_policy(build_policy(route, Plan("")), trace)
    live = proxy.post(trace.prompt, f"p{policy}", stream=data.draw(st.booleans()))
    assert sweep_tier == decision.served.tier == live.headers["x-tierwise-tier"]
    assert decision.served.reason == live.headers["x-tierwise-reason"]


def test_grid_means_match_replayed_decisions(dataset, table, routes):
    means = ThresholdGrid(table).means
    for policy, route_config in enumerate(routes.values()):
        gates = build_policy(Route.model_validate(route_config), Plan(""))
        decisions = [replay_policy(gates, trace) for trace in dataset.traces]
        pairs = zip(dataset.traces, decisions, strict=True)
        good = [trace.answers[decision.served.tier].correct for trace, decision in pairs]
        cost = [sum(a.outcome.cost_usd for a in decision.attempts) for decision in decisions]
        cheap = [decision.cheap for decision in decisions]
        grid_means = means.good[policy], means.cost[policy], means.served[policy]
        assert grid_means == pytest.approx((np.mean(good), np.mean(cost), np.mean(cheap)))


def test_replay_server_rejects_unrecorded_and_invalid_requests(replay_url):
    with httpx.Client(base_url=replay_url, trust_env=False) as client:
        body = {"model": "small", "messages": [{"role": "user", "content": "New?"}]}
        assert "was recorded" in client.post("/chat/completions", json=body).text
        assert client.post("/chat/completions", json=body | {"model": "x"}).status_code == 404
        assert client.post("/chat/completions", content=b"{").status_code == 400
        assert client.get("/models", headers={"host": "example.com"}).status_code == 403


def test_python_api_routes_and_records_without_server(
    dataset, table, replay_url, run_cli, tmp_path
):
    write_config(tmp_path, build_config(replay_url, {"auto": build_gated_route(0.9)}))

    async def send_requests():
        async with tierwise.connect() as gateway:
            with pytest.raises(tierwise.RequestError, match="large failed"):
                await gateway.complete("Never recorded")
            return [await gateway.complete(trace.prompt) for trace in dataset.traces[:20]]

    responses = asyncio.run(send_requests())
    assert [a.tier for a in responses] == [
        MODELS[n] for n in table.find_serving_tiers((0.9, None))[:20]
    ]
    assert "21" in run_cli("status")
    assert responses[0].tier in run_cli("explain", responses[0].id)
