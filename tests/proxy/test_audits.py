import json

import pytest
from aiohttp import web

from tests.support.scripted import ScriptedFailure, ScriptedResponse

PROSE = ("Paris is a lovely place to visit in spring.", "Go to Lyon: it is quieter, and cheaper.")


def is_judge_request(received):
    return "answer_1" in received.question


def build_reference_step(response, *judge_responses):
    """Return `response` as the reference, and `judge_responses` in order as the judge."""
    remaining = list(judge_responses)
    return lambda received: (
        (remaining.pop(0) if remaining[1:] else remaining[0])
        if is_judge_request(received)
        else response
    )


def build_judge_response(verdict, better=None):
    return ScriptedResponse(
        json.dumps({"reason": "They name different cities.", "verdict": verdict, "better": better})
    )


def run_audit(proxy, question="What is 2 + 2?", **fields):
    response = proxy.post(question, model="audited", **fields)
    assert response.headers["x-tierwise-tier"] == "small"
    return proxy.wait_for_details(response)


@pytest.mark.parametrize(
    ("draft_text", "reference_text", "verdict"),
    [
        ("-8", "8", "disagree"),
        ("It is 40, in all, I think", "40", "agree"),
        (*PROSE[:1] * 2, "agree"),
    ],
)
def test_rules_compare_verifiable_responses_without_judge(
    proxy, upstream, draft_text, reference_text, verdict
):
    upstream.set_script("small", ScriptedResponse(draft_text))
    upstream.set_script("large", ScriptedResponse(reference_text))
    details = run_audit(proxy, "How many are left?", stream=True, n=1, store=True)
    assert (details.audit.result, details.request.audit_probability) == (verdict, 1)
    (call,) = upstream.get_requests("large")
    messages = upstream.received[0].body["messages"]
    assert call.body == {"model": "large", "messages": messages, "store": False}
    assert details.audit.cost_usd == pytest.approx(
        (100 * 2 + 8 * len(reference_text.split())) / 1e6
    )


def test_credit_is_confirmed_on_blinded_responses_in_both_orders(proxy, upstream):
    upstream.set_script("small", ScriptedResponse(PROSE[0]))

    def prefer_draft(received):
        is_first = json.loads(received.question)["answer_1"]["text"] == PROSE[0]
        return build_judge_response("disagree", "answer_1" if is_first else "answer_2")

    upstream.set_script("large", build_reference_step(ScriptedResponse(PROSE[1]), prefer_draft))
    details = run_audit(proxy, "Where should I go?")
    assert (details.audit.result, details.audit.by) == ("better", "judge")
    assert "different cities" in details.audit.reason
    judge_prompts = [
        received.question
        for received in upstream.get_requests("large")
        if is_judge_request(received)
    ]
    assert {text.index(PROSE[0]) < text.index(PROSE[1]) for text in judge_prompts} == {True, False}
    assert not any(name in text for text in judge_prompts for name in ("small", "large"))
    assert proxy.get_status("audited")["audits"]["judged_by_reference"]


def test_failed_audit_is_retried(proxy, upstream):
    upstream.set_script("large", ScriptedFailure(503), ScriptedFailure(503), ScriptedResponse())
    assert run_audit(proxy).audit.result == "agree"


def test_truncated_judge_gives_missing_verdict_and_wider_interval(proxy, upstream):
    run_audit(proxy)
    before = proxy.wait_for_audits(1, "audited")
    upstream.reset()
    upstream.set_script("small", ScriptedResponse(PROSE[0]))
    upstream.set_script(
        "large",
        build_reference_step(
            ScriptedResponse(PROSE[1]), ScriptedResponse('{"verdict": "agree"}', finish="length")
        ),
    )
    assert run_audit(proxy, "Where should I go?").audit.result == "missing"
    assert sum(map(is_judge_request, upstream.get_requests("large"))) == 3

    after = proxy.get_status("audited")
    assert after["audits"]["missing"] == before["audits"]["missing"] + 1
    assert after["audits"]["done"] == before["audits"]["done"]
    assert after["disagreement"]["estimate"] == before["disagreement"]["estimate"]
    assert after["disagreement"]["high"] > before["disagreement"]["high"]
    assert after["cost_usd"]["audit"] > before["cost_usd"]["audit"]


def test_tool_call_audit_includes_tool_definitions(proxy, upstream):
    tools = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]

    def build_call_step(arguments):
        async def respond_with_logprobs(received):
            body = ScriptedResponse(None, calls=[("add", arguments)]).build_body(received)
            body["choices"][0]["logprobs"] = {"content": [{"token": "add", "logprob": -0.01}]}
            return web.json_response(body)

        return respond_with_logprobs

    upstream.set_script("small", build_call_step('{"a": 1, "b": 2}'))
    upstream.set_script(
        "large", build_call_step('{"b": 2, "a": 1}'), build_call_step('{"a": 1, "b": 3}')
    )
    assert [run_audit(proxy, tools=tools).audit.result for _ in "ab"] == ["agree", "disagree"]
    assert all(received.body["tools"] == tools for received in upstream.get_requests("large"))


def test_text_is_stored_only_for_sampled_requests(proxy):
    assert proxy.wait_for_details(proxy.post("an unaudited secret")).texts is None
    assert run_audit(proxy, "an audited question").texts.question == "an audited question"
    stored = b"".join(file.read_bytes() for file in proxy.directory.glob("tierwise.db*"))
    assert b"an audited question" in stored
    assert b"unaudited secret" not in stored
    assert "secret" not in proxy.log


def test_explain_prints_request_details_with_escaped_control_characters(proxy, upstream):
    upstream.set_script("large", ScriptedResponse("5"))
    details = run_audit(proxy, "What is 2 + 2?\x1b[2J")
    output = proxy.run("explain", details.request.id).stdout
    for part in (
        "small: accepted, score 0.99",
        "threshold of 0.8",
        "disagree",
        "large: 5",
        "\\x1b",
    ):
        assert part in output
    unknown = proxy.run("explain", "nonsense")
    assert (unknown.returncode, "no request nonsense" in unknown.stderr) == (1, True)
