"""`evidence` and contextual escalation, through the real proxy and the official SDK."""

import json

import pytest

from tests.support.proxy import Proxy
from tests.support.scripted import ScriptedResponse

MESSAGES = [
    {"role": "system", "content": "Cloud revenue, in thousands: 67,918 in 2019; 45,218 in 2018."},
    {"role": "user", "content": "What was the cloud revenue in 2019?"},
]
RIGHT, INVENTED = "$67,918 thousand", "It was $71,333 thousand, up from $50,107 thousand."
RATINGS = {"grounding": 5, "correctness": 5, "completeness": 5, "uncertainty": 5}


@pytest.fixture(scope="module")
def shared_proxy(upstream, tmp_path_factory):
    prices = {"small": 0.1, "checker": 0.5, "large": 2}
    small = {
        "model": "small",
        "signal": {"type": "evidence", "judge": "checker"},
        "threshold": 0.7,
        "template": {"user": "{question} Quote the report."},
    }
    route = {"tiers": [small, {"model": "large", "contextual": True}], "audit": {"rate": 1}}
    models = {name: upstream.build_model(name, price) for name, price in prices.items()}
    config = {"models": models, "routes": {"auto": route}}
    with Proxy(tmp_path_factory.mktemp("evidence"), config) as proxy:
        yield proxy


@pytest.fixture
def proxy(shared_proxy, upstream):
    upstream.reset()
    upstream.set_script("checker", ScriptedResponse(json.dumps(RATINGS)))
    upstream.set_script(
        "large", ScriptedResponse(RIGHT, usage={"prompt_tokens": 300, "completion_tokens": 2})
    )
    return shared_proxy


def send_request(proxy, **options):
    completions = proxy.openai.chat.completions.with_raw_response
    return completions.create(model="auto", messages=MESSAGES, **options)


def test_grounded_draft_is_served_billed_and_audited(proxy, upstream):
    upstream.set_script("small", ScriptedResponse(RIGHT))
    response = send_request(proxy)
    assert response.headers["x-tierwise-tier"] == "small"
    report = proxy.wait_for_details(response)
    draft, check = report.request.story.calls
    assert (check.model, check.purpose) == ("checker", "check")
    assert check.cost_usd == pytest.approx((100 * 0.5 + 8 * 2) / 1e6)
    assert report.request.cost_usd == pytest.approx(draft.cost_usd + check.cost_usd)
    assert report.audit.result == "agree"
    assert upstream.get_requests("small")[0].question.endswith("Quote the report.")
    assert [seen.body["messages"] for seen in upstream.get_requests("large")] == [MESSAGES]


@pytest.mark.parametrize("stream", [False, True])
def test_next_tier_receives_ungrounded_draft_and_reasons(proxy, upstream, stream):
    upstream.set_script("small", ScriptedResponse(INVENTED))
    response = send_request(proxy, stream=stream)
    if stream:
        text = "".join(c.choices[0].delta.content or "" for c in response.parse() if c.choices)
    else:
        text = response.parse().choices[0].message.content
    assert (text, response.headers["x-tierwise-reason"]) == (RIGHT, "check_failed")
    *original, draft, feedback = upstream.get_requests("large")[0].body["messages"]
    assert (original, draft["content"]) == (MESSAGES, INVENTED)
    assert "not in the context" in feedback["content"]
    assert "67,918" not in feedback["content"]
    assert not upstream.get_requests("checker")
    # The retry messages count toward the cost, but not toward the baseline cost.
    entry = proxy.wait_for_details(response).request
    assert entry.top_tier_usd < 0.8 * entry.story.calls[-1].cost_usd


@pytest.mark.parametrize(
    ("path", "fields", "last_event"),
    [
        ("messages", {"system": MESSAGES[0]["content"], "messages": MESSAGES[1:]}, "message_stop"),
        ("responses", {"input": MESSAGES}, "response.completed"),
    ],
)
def test_contextual_response_streams_in_client_dialect(proxy, upstream, path, fields, last_event):
    upstream.set_script("small", ScriptedResponse(INVENTED))
    limit = {"max_tokens": 99} if path == "messages" else {}
    body = {"model": "auto", "stream": True, **fields, **limit}
    response = proxy.http.post(f"/v1/{path}", json=body)
    assert f"event: {last_event}" in response.text
    assert "67,918" in response.text
    assert upstream.get_requests("large")[0].body["messages"][-2]["content"] == INVENTED


def test_explain_shows_reasons_and_judge_call(proxy, upstream):
    upstream.set_script("small", ScriptedResponse("$45,218 thousand"))
    upstream.set_script("checker", ScriptedResponse(json.dumps(RATINGS | {"correctness": 1})))
    response = send_request(proxy)
    proxy.wait_for_details(response)
    shown = proxy.run("explain", response.headers["x-tierwise-id"]).stdout
    for words in ("check_failed", "every figure is in the context", "correctness 1"):
        assert words in shown
    assert "checker (check)" in shown
