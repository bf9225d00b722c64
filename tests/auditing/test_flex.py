"""Background calls at the flex service tier."""

import asyncio
import json
from dataclasses import dataclass, field

import pytest

from tests.comparison.pairs import build_request
from tests.support.scripted import ScriptedFailure, ScriptedResponse, ScriptedUpstream
from tierwise.auditing.flex import apply_flex
from tierwise.config.models import Model
from tierwise.core.commands import Call, Failure, Outcome, ParallelCalls, run_flow
from tierwise.core.response import ModelResponse, Usage
from tierwise.dialects import registry
from tierwise.runtime.executor import CommandExecutor
from tierwise.upstream.client import create_upstreams
from tierwise.upstream.http import open_session
from tierwise.workers.auditor import FlexUpstreams


@dataclass
class FakeModels:
    flex_models: set = field(default_factory=lambda: {"large"})

    def get_timeout_s(self, model):
        return 30 if model in self.flex_models else None

    def record_failure(self, model):
        self.flex_models.discard(model)

    def compute_cost(self, model, usage):
        return 1.0 if usage.service_tier == "flex" else 2.0


def run_calls(*batches, failure=None, latency_s=1.0, request=None):
    """Return the costs that the flow saw, the billed total, and each call that was sent."""
    models, sent_calls = FakeModels(), []

    def make_calls():
        outcomes = []
        for batch in batches:
            calls = (Call(model, request or build_request("Why?")) for model in batch)
            outcomes += yield ParallelCalls(tuple(calls))
        return [outcome.cost_usd for outcome in outcomes]

    def perform(call):
        usage = Usage(service_tier=call.request.decode_field("service_tier") or "")
        sent_calls.append((call.model, usage.service_tier, call.within_s))
        if failure and usage.service_tier:
            return Outcome(failure=failure)
        cost_usd = models.compute_cost(call.model, usage)
        return Outcome(ModelResponse("So."), None, usage, cost_usd, latency_s)

    return *run_flow(apply_flex(make_calls(), models, 40), perform), sent_calls


def test_flow_sees_standard_prices_and_bill_has_flex_prices():
    assert run_calls(["small", "large"]) == (
        [2, 2],
        3,
        [("small", "", None), ("large", "flex", 30)],
    )


@pytest.mark.parametrize(
    "failure",
    [Failure("status", "busy", 429), Failure("status", "no", 400), Failure("overdue", "slow")],
)
def test_failure_falls_back_to_standard_tier(failure):
    costs, billed_usd, sent_calls = run_calls(["large"], ["large"], failure=failure)
    assert (costs, billed_usd) == ([2, 2], 4)
    assert [tier for _, tier, _ in sent_calls] == ["flex", "", ""]


def test_total_wait_is_bounded():
    *_, sent_calls = run_calls(["large"], ["large"], ["large"], latency_s=20)
    assert [timeout_s for *_, timeout_s in sent_calls] == [30, 20, None]


def test_flex_price_of_client_is_kept():
    costs, billed_usd, _ = run_calls(["large"], request=build_request("Why?", service_tier="flex"))
    assert (costs, billed_usd) == ([1], 1)


MESSAGES = [{"role": "user", "content": "Why?"}]
BODIES = {
    "chat": {"messages": MESSAGES},
    "responses": {"input": "Why?"},
    "messages": {"messages": MESSAGES, "max_tokens": 50},
}


def respond_at_requested_tier(received):
    return ScriptedResponse(extra={"service_tier": received.body.get("service_tier", "default")})


def call_upstream(monkeypatch, step, model_id="gpt-5", dialect="chat", max_wait_s=30):
    """Return the flow's outcome, the billed cost, and the service tier of each request."""
    monkeypatch.setenv("OPENAI_API_KEY", "sk-test")
    body = json.dumps({"model": "auto", **BODIES[dialect]}).encode()
    request = registry.get_dialect(dialect).parse_request(body, {})
    request.is_replay = True

    def make_call():
        return (yield Call("large", request, "reference"))

    async def run_call(server):
        model = Model(provider="openai", api="chat", url=server.url, model=model_id)
        async with open_session() as session:
            upstreams = create_upstreams({"large": model}, session)
            flow = apply_flex(make_call(), FlexUpstreams(upstreams, {}), max_wait_s)
            return await CommandExecutor(upstreams).run_flow(flow)

    with ScriptedUpstream() as server:
        server.set_script(model_id, step)
        outcome, billed_usd = asyncio.run(run_call(server))
        return outcome, billed_usd, [r.body.get("service_tier") for r in server.received]


@pytest.mark.parametrize("dialect", BODIES)
def test_model_with_listed_flex_price_is_billed_half(monkeypatch, dialect):
    outcome, billed_usd, tiers = call_upstream(
        monkeypatch, respond_at_requested_tier, dialect=dialect
    )
    assert tiers == ["flex"]
    assert 0 < billed_usd == pytest.approx(outcome.cost_usd / 2)


def test_model_without_listed_flex_price_uses_standard_tier(monkeypatch):
    assert call_upstream(monkeypatch, respond_at_requested_tier, "gpt-4.1")[2] == [None]


@pytest.mark.parametrize(
    "flex_step",
    [
        ScriptedFailure(400),
        ScriptedFailure(429, headers={"retry-after": "60"}),  # must not pause the model
        ScriptedResponse(delay_s=3),
    ],
)
def test_refused_or_slow_request_is_repeated_at_standard_tier(monkeypatch, flex_step):
    def respond(received):
        return flex_step if "service_tier" in received.body else ScriptedResponse()

    outcome, _, tiers = call_upstream(monkeypatch, respond, max_wait_s=1)
    assert (outcome.response.text, tiers) == ("4", ["flex", None])
