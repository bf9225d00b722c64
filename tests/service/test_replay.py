"""Recorded responses of gpt-4o-mini and gpt-4o, through the running proxy."""

import math
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.proxy import Proxy, build_gated_route
from tests.support.recorded import load_recorded_rows
from tests.support.scripted import ScriptedResponse
from tierwise.routing.sampling import SamplingFactors, SamplingRates, ScoreStratum, draw_selection
from tierwise.stats.intervals import WeightedCount, estimate_disagreement

CHEAP, STRONG, THRESHOLD = "gpt-4o-mini", "gpt-4o", 0.99


@pytest.fixture(scope="module")
def rows():
    return load_recorded_rows("traces/mmlu-logprob")


def compute_score(row):
    return math.exp(row["answers"][CHEAP]["mean_logprob"])


def is_disagreement(row):
    return row["answers"][CHEAP]["text"].strip()[0] != row["answers"][STRONG]["text"].strip()[0]


def test_decisions_audits_and_costs_match_recorded_responses(rows, upstream, tmp_path):
    def respond_from_record(received):
        response = rows[received.body["seed"]]["answers"][received.model]
        usage = {name: response[name] for name in ("prompt_tokens", "completion_tokens")}
        return ScriptedResponse(response["text"], response["mean_logprob"], usage=usage)

    # No prices are given: `provider` selects the catalogue, which has both models.
    models = {
        name: {"provider": "openai", "api": "chat", "url": upstream.url, "model": name}
        for name in (CHEAP, STRONG)
    }
    for name in models:
        upstream.set_script(name, respond_from_record)
    route = build_gated_route(THRESHOLD, cheap=CHEAP, last=STRONG, audit={"rate": 1}, tolerance=0.5)
    with Proxy(
        tmp_path, {"models": models, "routes": {"auto": route}}, OPENAI_API_KEY="unused"
    ) as proxy:

        def fetch_served_tier(index, row):
            messages = [
                {"role": "system", "content": row["system"]},
                {"role": "user", "content": row["prompt"]},
            ]
            return proxy.post(messages=messages, seed=index).headers["x-tierwise-tier"]

        with ThreadPoolExecutor(2) as clients:
            tiers = list(clients.map(fetch_served_tier, range(len(rows)), rows))
        status = proxy.wait_for_audits(len(rows))

    def sum_cost(model, selected_rows):
        return sum(row["answers"][model]["cost_usd"] for row in selected_rows)

    served = [row for row in rows if compute_score(row) >= THRESHOLD]
    escalated = [row for row in rows if compute_score(row) < THRESHOLD]
    assert tiers == [CHEAP if compute_score(row) >= THRESHOLD else STRONG for row in rows]
    assert status["served_by"] == {CHEAP: len(served), STRONG: len(escalated)}
    assert (status["audits"]["done"], status["audits"]["missing"]) == (len(served), 0)
    assert status["disagreement"]["estimate"] == pytest.approx(
        sum(map(is_disagreement, served)) / len(served)
    )
    assert status["cost_usd"]["serving"] == pytest.approx(
        sum_cost(CHEAP, rows) + sum_cost(STRONG, escalated)
    )
    assert status["cost_usd"]["audit"] == pytest.approx(sum_cost(STRONG, served))
    print(status)


@pytest.mark.parametrize("strata", [(), (ScoreStratum(below=0.99999, rate=0.6),)])
def test_interval_covers_true_rate_at_20_percent_sampling(rows, strata):
    served = [
        (compute_score(row), is_disagreement(row))
        for row in rows
        if compute_score(row) >= THRESHOLD
    ]
    true_rate = sum(disagrees for _, disagrees in served) / len(served)
    rates, factors, covered_count = SamplingRates(rate=0.2, strata=strata), SamplingFactors(), 0
    for seed in range(200):
        rng, weighted_counts = random.Random(seed), [WeightedCount(), WeightedCount()]
        for value, disagrees in served:
            if selection := draw_selection(rates, factors, value, rng.random()):
                weighted_counts[disagrees] += WeightedCount.from_probability(selection.probability)
        estimate = estimate_disagreement(*weighted_counts, WeightedCount())
        covered_count += estimate.low <= true_rate <= estimate.high
    print(f"covered {covered_count} of 200")
    assert covered_count >= 186
