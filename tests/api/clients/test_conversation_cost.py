"""The cost of a long conversation whose upstreams cache prompts."""

import pytest

from benchmarks.agents import bill
from tests.support.proxy import Proxy
from tests.support.scripted import ScriptedUpstream
from tierwise.core.commands import Outcome
from tierwise.core.decision import Attempt, Decision
from tierwise.core.request import Request
from tierwise.core.response import ModelResponse, Usage
from tierwise.routing.conversations import ConversationTracker
from tierwise.routing.prefix_cache import CACHE_TTL_S


def test_draft_overhead_is_bounded_and_accepted_drafts_save(tmp_path):
    price_ratios = bill.PRICE_RATIOS["a fifth"]
    with ScriptedUpstream() as upstream:
        config = bill.build_config(upstream, price_ratios, ["none", "most"])
        with Proxy(tmp_path, config) as proxy:
            baseline_cost, cost_none_pass, cost_most_pass = (
                bill.measure_cost(proxy, upstream, price_ratios, route, 2000, rate)
                for route, rate in (("large", 0), ("none", 0), ("most", bill.HIGH_PASS_RATE))
            )
            costs = proxy.wait_for_audits(bill.TURN_COUNT, "most")["cost_usd"]
    assert cost_most_pass < baseline_cost < cost_none_pass <= 1.02 * baseline_cost
    # The baseline cost assumes that the last tier's prompt cache was never interrupted.
    assert costs["serving"] == pytest.approx(cost_most_pass / 1e6, rel=0.001)
    assert costs["top_tier_only"] == pytest.approx(baseline_cost / 1e6, rel=0.02)


def build_price_function(scale, cached_rate=0.1):
    return lambda u: scale * (u.prompt - u.cached * (1 - cached_rate) + 4 * u.completion)


def build_request(turns, task="Task"):
    messages = [{"role": "system", "content": "rule" * 20_000}, {"role": "user", "content": task}]
    for turn in range(turns):
        messages += [{"role": "assistant", "content": "Go"}, {"role": "user", "content": f"{turn}"}]
    return Request.from_messages(messages)


def simulate_turn(route, turns, now, passes, caches=True):
    """Record one turn, and return whether a draft was made."""
    turn = route.begin_turn("", build_request(turns), now)
    usage = Usage(20_000, 100, cached=19_000 * (caches and turns > 0))
    drafted = turn.is_draft_profitable("small")
    tiers = ["small"] * drafted + ["large"] * (not (drafted and passes))
    attempts = [
        Attempt(
            tier,
            "accepted" if passes else "low_score",
            Outcome(ModelResponse(usage=usage), None, usage, route.prices[tier](usage)),
            threshold=0.5 if tier == "small" else None,
        )
        for tier in tiers
    ]
    turn.record_outcome(
        Decision(tuple(attempts), drafted and passes), sum(a.outcome.cost_usd for a in attempts)
    )
    return drafted


@pytest.fixture
def route():
    return ConversationTracker(
        "large", {"small": build_price_function(0.2), "large": build_price_function(1)}
    )


def test_draft_suppression_is_scoped_to_conversation(route):
    assert [simulate_turn(route, n, n + 1, False) for n in range(6)][-2:] == [False, False]
    assert route.begin_turn("", build_request(6, "Another task"), 7).is_draft_profitable("small")
    assert route.begin_turn("another client", build_request(6), 7).is_draft_profitable("small")


def test_drafts_continue_when_last_tier_has_no_cache(route):
    assert all(simulate_turn(route, n, n + 1, False, caches=False) for n in range(10))
    uncached = ConversationTracker("large", {"large": build_price_function(1, cached_rate=1)})
    assert uncached.begin_turn("", build_request(3), 1) is None


@pytest.mark.parametrize(("pause_s", "drafts"), [(1, True), (0.6 * CACHE_TTL_S, False)])
def test_cache_expiry_risk_suppresses_draft(route, pause_s, drafts):
    simulate_turn(route, 0, 1, False)
    assert simulate_turn(route, 1, 1 + pause_s, True) == drafts
