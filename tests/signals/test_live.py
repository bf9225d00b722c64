"""The signals that call or run something, through a real proxy and the OpenAI SDK."""

import asyncio
import sys

import pytest

from tests.proxy.test_cascade import QUESTION, create_completion, with_both_stream_modes
from tests.support.proxy import Proxy, build_gated_route, run_tierwise, wait_until
from tests.support.scripted import ScriptedFailure, ScriptedResponse, ScriptedUpstream
from tierwise.config.load import ConfigSource
from tierwise.service.diagnostics import run_diagnostics
from tierwise.signals.verbal import INSTRUCTION

MONITOR = {"type": "monitor", "model": "checker"}
SIGNALS = {
    "execution": {"type": "execution", "timeout_s": 60},
    "vote": "vote",
    "verbal": "verbal",
    "monitor": MONITOR,
    "combine": {"type": "combine", "signals": ["verbal", MONITOR], "aggregate": "min"},
    "calibrated": {"type": "calibrated", "signal": "verbal", "knots": [[0.5, 0.1], [1, 0.9]]},
}
TESTS = {"tierwise": {"tests": "assert double(21) == 42"}}
RIGHT, WRONG = (f"```python\ndef double(n):\n    return n {op} 2\n```" for op in "*+")
USAGE = {"prompt_tokens": 100, "completion_tokens": 10}
PRICES = {"small": 0.1, "checker": 0.5, "large": 20}


def compute_expected_cost(*models):
    return pytest.approx(sum(140e-6 * PRICES[model] for model in models))


def build_responses(*texts):
    return [ScriptedResponse(text, usage=USAGE) for text in texts]


@pytest.fixture(scope="module")
def shared_servers(tmp_path_factory):
    with ScriptedUpstream() as upstream:
        routes = {
            name: build_gated_route(0.75, s, audit={"rate": 1e-12}) for name, s in SIGNALS.items()
        }
        routes["observed"] = build_gated_route(
            1, SIGNALS["execution"], mode="observe", audit={"rate": 1}
        )
        routes["audited"] = build_gated_route(
            0.75, SIGNALS["combine"], audit={"rate": 1, "noise_rate": 0}
        )
        models = {name: upstream.build_model(name, price) for name, price in PRICES.items()}
        with Proxy(tmp_path_factory.mktemp("proxy"), {"models": models, "routes": routes}) as proxy:
            yield upstream, proxy


@pytest.fixture
def upstream(shared_servers):
    shared_servers[0].reset()
    shared_servers[0].set_script("large", *build_responses("It is 4."))
    return shared_servers[0]


@pytest.fixture
def proxy(shared_servers, upstream):
    return shared_servers[1]


def send_and_get_entry(proxy, route, stream=False, **fields):
    """Return the response text and the request's ledger entry."""
    completion, headers = create_completion(proxy, stream, route, **fields)
    return completion.choices[0].message.content, proxy.wait_for_details(
        headers["x-tierwise-id"]
    ).request


@with_both_stream_modes
def test_code_is_served_only_if_tests_pass(proxy, upstream, stream):
    upstream.set_script("small", *build_responses(RIGHT, WRONG))
    text, entry = send_and_get_entry(proxy, "execution", stream, extra_body=TESTS)
    assert (text, entry.tier, entry.cost_usd) == (RIGHT, "small", compute_expected_cost("small"))
    text, entry = send_and_get_entry(proxy, "execution", stream, extra_body=TESTS)
    assert (text, entry.reason) == ("It is 4.", "check_failed")
    assert entry.story.attempts[0].reasons == ("an assertion failed at line 1 of the tests",)
    assert not any("tierwise" in seen.body for seen in upstream.received)


def test_audit_worker_executes_code(proxy, upstream):
    upstream.set_script("small", *build_responses(RIGHT))
    upstream.set_script("large", *build_responses(RIGHT))

    def get_audit():
        return proxy.wait_for_details(proxy.post(model="observed", **TESTS)).audit

    assert wait_until(get_audit).result == "agree"


@with_both_stream_modes
def test_every_vote_sample_is_billed(proxy, upstream, stream):
    upstream.set_script("small", *build_responses("It is 5.", "It is 4."))
    text, entry = send_and_get_entry(proxy, "vote", stream, temperature=0, seed=7)
    assert (text, entry.score, entry.cost_usd) == (
        "It is 4.",
        0.8,
        compute_expected_cost(*["small"] * 5),
    )
    assert entry.top_tier_usd == compute_expected_cost("large")
    assert {(s.body["temperature"], s.body.get("seed")) for s in upstream.received} == {(0.7, None)}


@with_both_stream_modes
@pytest.mark.parametrize("route", ["verbal", "calibrated"])
def test_confidence_line_is_removed_from_response(proxy, upstream, stream, route):
    thoughts = {"reasoning_content": "I must end with CONFIDENCE."}
    upstream.set_script(
        "small", ScriptedResponse("Four.\nCONFIDENCE: 0.95", usage=USAGE, message=thoughts)
    )
    assert "CONFIDENCE" not in proxy.post(model=route, stream=stream).text
    text, entry = send_and_get_entry(proxy, route, stream)
    assert (text, entry.cost_usd) == ("Four.", compute_expected_cost("small"))
    assert (
        entry.top_tier_usd < 0.6 * compute_expected_cost("large").expected
    )  # the confidence line is not counted as a saving
    upstream.set_script("small", *build_responses("Five.\nCONFIDENCE: 0.3"))
    assert send_and_get_entry(proxy, route, stream)[0] == "It is 4."
    assert upstream.get_requests("small")[0].question == f"What is 2 + 2?{INSTRUCTION}"
    assert upstream.get_requests("large")[0].question == "What is 2 + 2?"


@with_both_stream_modes
@pytest.mark.parametrize("api", ["responses", "messages"])
def test_confidence_line_is_removed_in_other_dialects(proxy, upstream, stream, api):
    upstream.set_script("small", *build_responses("Four.\nCONFIDENCE: 0.95"))
    fields = {"input": QUESTION} if api == "responses" else {"messages": QUESTION, "max_tokens": 99}
    response = proxy.http.post(f"/v1/{api}", json={"model": "verbal", "stream": stream, **fields})
    assert response.headers["x-tierwise-tier"] == "small"
    assert "Four." in response.text
    assert "CONFIDENCE" not in response.text


@with_both_stream_modes
def test_monitor_call_is_billed_and_failure_escalates(proxy, upstream, stream):
    upstream.set_script("small", *build_responses("Four."))
    upstream.set_script("checker", *build_responses('{"probability": 0.9}'), ScriptedFailure(400))
    text, entry = send_and_get_entry(proxy, "monitor", stream)
    assert (text, entry.cost_usd) == ("Four.", compute_expected_cost("small", "checker"))
    assert [call.purpose for call in entry.story.calls] == ["draft", "check"]
    text, entry = send_and_get_entry(proxy, "monitor", stream)
    assert (text, entry.reason) == ("It is 4.", "no_score")


@with_both_stream_modes
def test_lowest_member_score_decides(proxy, upstream, stream):
    upstream.set_script("small", *build_responses("Four.\nCONFIDENCE: 0.95"))
    upstream.set_script("checker", *build_responses('{"probability": 0.8}', '{"probability": 0.2}'))
    assert [send_and_get_entry(proxy, "combine", stream)[0] for _ in range(2)] == [
        "Four.",
        "It is 4.",
    ]
    assert "CONFIDENCE" not in upstream.get_requests("checker")[0].question


def test_explain_shows_member_reasons_and_audit(proxy, upstream):
    upstream.set_script("small", *build_responses("It is 4.\nCONFIDENCE: 0.95"))
    upstream.set_script("checker", *build_responses('{"probability": 0.8}'))
    shown = proxy.run("explain", send_and_get_entry(proxy, "audited")[1].id).stdout
    assert "the model stated a confidence of 0.95" in shown
    assert "checker gives the draft a 0.8 chance of being right" in shown
    assert "agree" in shown
    assert [seen.question for seen in upstream.get_requests("large")] == ["What is 2 + 2?"]


def test_check_reports_why_full_sandbox_is_unavailable(proxy, tmp_path):
    checked = run_tierwise("check", cwd=proxy.directory, PATH=str(tmp_path))
    assert "note  sandbox: monty works, but runs only part of Python" in checked.stdout
    assert "install the bubblewrap package" in checked.stdout


def test_check_fails_without_working_sandbox(proxy, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setitem(sys.modules, "pydantic_monty", None)
    results = asyncio.run(
        run_diagnostics(ConfigSource(proxy.directory / "tierwise.yaml").load_config())
    )
    [result] = [result for result in results if result.exit_status]
    assert (result.grade, result.subject) == ("FAIL", "sandbox")
    assert "install `tierwise[sandbox]`" in result.message
