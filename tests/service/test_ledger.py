"""The same behaviour on SQLite and on PostgreSQL."""

import json

import pytest

from tests.support.proxy import Process, Proxy
from tests.support.scripted import LOW_LOGPROB, ScriptedResponse

AUDIT_ALL = {"audit": {"rate": 1}}


def test_audit_queue_persists_until_worker_drains_it(configured, upstream, database_url, tmp_path):
    upstream.set_script(
        "small",
        lambda s: ScriptedResponse(
            "4\x00" if "\x00" in s.question else "4", -len(s.question) / 100
        ),
    )
    upstream.set_script(
        "large", lambda received: ScriptedResponse("4\x00" if "\x00" in received.question else "4")
    )
    questions = ["2 + 2?"] * 39 + ["2 + 2?\x00"] + ["A question so long that it is not sure"] * 10
    with Proxy(tmp_path, configured(AUDIT_ALL, database=database_url), "--no-worker") as proxy:
        assert proxy.get_status()["disagreement"] is None
        responses = [proxy.post(question) for question in questions]
    status = json.loads(proxy.run("status", "--json").stdout)["routes"]["auto"]
    assert (status["requests"], status["served_by"]) == (50, {"small": 40, "large": 10})
    assert (status["audits"]["pending"], status["state"]) == (40, "inconclusive")

    with Process(tmp_path, "worker"):
        all_details = [proxy.wait_for_details(response) for response in responses[:40]]
    assert {details.audit.result for details in all_details} == {"agree"}
    assert all_details[39].texts.question == "2 + 2?\x00"
    assert len(upstream.get_requests("large")) == 50


def test_drift_raises_breach_and_recovery_clears_it(configured, upstream, database_url, tmp_path):
    route = {**AUDIT_ALL, "tolerance": 0.3, "learning_cap": 3}
    with Proxy(tmp_path, configured(route, database=database_url)) as proxy:

        def serve_until_state(state):
            proxy.wait_for_status(
                lambda status: [proxy.post() for _ in range(10)] and status["state"] == state
            )

        serve_until_state("ok")
        assert proxy.get_metric("tierwise_breach", route="auto") == 0
        assert proxy.get_metric("tierwise_disagreement_ratio", bound="high") <= 0.3

        upstream.set_script("small", ScriptedResponse("5"))
        serve_until_state("breach")
        assert proxy.get_metric("tierwise_breach", route="auto") == 1
        assert proxy.get_metric("tierwise_audits_total", route="auto", verdict="disagree") > 10
        headers = proxy.post().headers
        assert (headers["x-tierwise-tier"], headers["x-tierwise-reason"]) == ("large", "breach")
        result = proxy.run("status", "--fail-on-breach")
        assert (result.returncode, "auto: breach" in result.stdout) == (3, True)

        upstream.set_script("small", ScriptedResponse("4"))
        serve_until_state("ok")
        assert proxy.post().headers["x-tierwise-tier"] == "small"


def test_estimate_weights_strata_by_inverse_probability(configured, upstream, tmp_path):
    upstream.set_script(
        "small",
        lambda received: (
            ScriptedResponse("5", -0.2) if received.question == "hard" else ScriptedResponse("4")
        ),
    )
    route = {"audit": {"rate": 0.25, "strata": [{"below": 0.9, "rate": 1}]}, "tolerance": 0.9}
    with Proxy(tmp_path, configured(route)) as proxy:
        responses = [proxy.post(question) for question in ["hard"] * 10 + ["easy"] * 80]
        status = proxy.wait_for_audits(90)
        probabilities = [
            proxy.wait_for_details(responses[n]).request.audit_probability for n in (0, -1)
        ]
    assert probabilities == [1, 0.25]
    easy_audits = status["audits"]["done"] - 10
    assert status["disagreement"]["estimate"] == pytest.approx(10 / (10 + 4 * easy_audits))


def test_tier_without_threshold_is_not_called_inline(configured, upstream, tmp_path):
    upstream.set_script("small", ScriptedResponse(logprob=LOW_LOGPROB, delay_s=600))
    config = configured() | {"routes": {"auto": {"tiers": ["small", "large"]}}}
    with Proxy(tmp_path, config) as proxy:
        headers = proxy.post().headers
        assert (headers["x-tierwise-tier"], headers["x-tierwise-reason"]) == ("large", "learning")
        assert "x-tierwise-score" not in headers
        assert proxy.get_status()["state"] == "learning"
