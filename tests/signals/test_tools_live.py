"""The stencil and decider on simulated traffic through the real proxy and the official SDK."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.signals.bfcl import build_tool_response
from benchmarks.signals.tool_traffic import ToolTraffic, load_domains
from tests.support.proxy import Proxy, build_gated_route, wait_until
from tests.support.scripted import ScriptedResponse
from tierwise.autopilot.state import RouteState
from tierwise.store import workloads

TRAFFIC = ToolTraffic(load_domains()["office"])
USAGE = {"prompt_tokens": 600, "completion_tokens": 12}


@pytest.fixture(scope="module")
def proxy(upstream, tmp_path_factory):
    models = {
        "small": upstream.build_model("small", 0.1),
        "large": upstream.build_model("large", 2),
    }
    # A wide tolerance needs few training examples.
    learning = {"tiers": ["decider", "large"], "tolerance": 0.2, "audit": {"rate": 0.3}}
    config = {
        "models": models,
        "routes": {"auto": learning, "checked": build_gated_route(0.5, "stencil")},
    }
    with Proxy(tmp_path_factory.mktemp("tools"), config) as proxy:
        yield proxy


def send_request(proxy, question, model="auto", **options):
    return proxy.openai.chat.completions.with_raw_response.create(
        model=model,
        messages=[{"role": "user", "content": question}],
        tools=TRAFFIC.tools,
        **options,
    )


def get_tool_call(message):
    (call,) = message.tool_calls
    return call.function.name, json.loads(call.function.arguments)


def test_stencil_serves_grounded_call_and_explains_ungrounded_call(proxy, upstream):
    expected, invented = (
        ScriptedResponse(None, calls=[("close_ticket", json.dumps({"ticket": ticket}))])
        for ticket in ("HELP-12", "HELP-1")
    )
    upstream.set_script("small", expected, invented)
    upstream.set_script("large", expected)
    served, escalated = (send_request(proxy, "Close HELP-12", "checked") for _ in range(2))
    assert served.headers["x-tierwise-tier"] == "small"
    assert escalated.headers["x-tierwise-reason"] == "check_failed"
    assert get_tool_call(escalated.parse().choices[0].message) == (
        "close_ticket",
        {"ticket": "HELP-12"},
    )
    proxy.wait_for_details(escalated)
    shown = proxy.run("explain", escalated.headers["x-tierwise-id"]).stdout
    assert "close_ticket: the value of `ticket` is not in the conversation" in shown


class TrafficDriver:
    """Simulates the reference model and its clients."""

    def __init__(self, proxy, upstream):
        self._proxy, self._sent, self._workload_id = proxy, 0, None
        self.responses = {}
        upstream.set_script("large", self._build_response)

    def _build_response(self, seen):
        response = self.responses.get(seen.question)
        calls = [(c.name, c.arguments) for c in response.tool_calls] if response else []
        return ScriptedResponse(None if calls else "Let me explain.", calls=calls, usage=USAGE)

    def send_batch(self, count=50):
        """Return the tiers that served."""
        batch = [TRAFFIC.generate_question() for _ in range(count)]
        self.responses.update(batch)
        with ThreadPoolExecutor(4) as pool:
            sent = list(
                pool.map(lambda asked: self._proxy.post(asked[0], tools=TRAFFIC.tools), batch)
            )
        self._sent += count
        self._workload_id = sent[-1].headers["x-tierwise-workload"]
        self._proxy.wait_for_audits(self._sent)
        return {response.headers["x-tierwise-tier"] for response in sent}

    def send_until(self, predicate):
        """Return the tiers that served until `predicate` held for the workload's state."""
        tiers = set()
        for _ in range(40):
            wait_until(self._is_idle)
            served = set() if predicate(self.state) else self.send_batch()
            if predicate(self.state):
                return tiers
            tiers |= served
        raise AssertionError(self.state)

    @property
    def state(self):
        with self._proxy.database.open_connection() as connection:
            managed = workloads.read_record(connection, "auto").managed
        workload = managed.workloads.get(self._workload_id)
        return workload.state if workload else RouteState(binding="", stepped_at=0)

    def _is_idle(self):
        with self._proxy.database.open_connection() as connection:
            return not any(
                connection.exec_driver_sql("SELECT training_until FROM routes").scalars()
            )


@pytest.mark.timeout(600)
def test_decider_is_trained_certified_served_and_audited(proxy, upstream):
    driver = TrafficDriver(proxy, upstream)
    assert driver.send_until(lambda state: state.taught) == {"large"}
    assert driver.send_until(lambda state: state.certificate) == {"large"}
    assert driver.state.certificate.gates["decider"].signal["type"] == "decider"
    before = proxy.wait_for_status(lambda status: status["state"] == "ok")

    question, call = (
        "Assign HELP-7 to Zoe Park.",
        ("assign_ticket", {"ticket": "HELP-7", "person": "Zoe Park"}),
    )
    driver.responses[question] = build_tool_response(*call)
    response = wait_until(
        lambda: (r := send_request(proxy, question)).headers["x-tierwise-tier"] == "decider" and r
    )
    completion, entry = response.parse(), proxy.wait_for_details(response).request
    assert get_tool_call(completion.choices[0].message) == call
    assert (completion.model, completion.usage.total_tokens) == ("tierwise-decider", 0)
    assert (entry.tier, entry.cost_usd, entry.story.calls) == ("decider", 0, [])
    assert entry.top_tier_usd == pytest.approx((600 * 2 + 12 * 8) / 1e6, rel=0.3)
    messages = [{"role": "user", "content": question}]
    with proxy.openai.chat.completions.stream(
        model="auto", messages=messages, tools=TRAFFIC.tools
    ) as stream:
        streamed = stream.get_final_completion()
    assert (streamed.model, get_tool_call(streamed.choices[0].message)) == (
        "tierwise-decider",
        call,
    )

    tools = [{"type": "function", **tool["function"]} for tool in TRAFFIC.tools]
    answer = proxy.openai.responses.create(model="auto", input=question, tools=tools)
    (item,) = answer.output
    assert (answer.model, item.name, json.loads(item.arguments)) == ("tierwise-decider", *call)

    refused = send_request(proxy, "Do not assign HELP-7 to Zoe Park.")
    assert refused.headers["x-tierwise-tier"] == "large"
    abstention = proxy.wait_for_details(refused).request.story.attempts[0]
    assert (abstention.tier, abstention.reason) == ("decider", "abstained")
    assert abstention.reasons[0]

    assert driver.send_batch(100) == {"decider", "large"}
    after = proxy.wait_for_status(
        lambda status: status["audits"]["done"] >= before["audits"]["done"] + 5
    )
    assert after["disagreement"]["estimate"] < 0.05
    assert proxy.get_metric("tierwise_requests_total", route="auto", tier="decider") > 30
