"""Each SDK over each upstream dialect, plain and streamed."""

import pytest

from tests.api.clients.sdks import ERRORS, build_tool_turns, send_request
from tests.dialects.vendors import APIS, PAIRS, VendorResponse
from tests.support.scripted import LOW_LOGPROB, ScriptedFailure, ScriptedResponse

PASSING_SCORE, FAILING_SCORE = (
    ScriptedResponse('{"probability": 0.9}'),
    ScriptedResponse('{"probability": 0.1}'),
)
CALLS = (("weather", '{"city": "東京"}'), ("weather", '{"city": "Oslo"}'))

parametrize_pairs = pytest.mark.parametrize(("client", "api"), PAIRS)
parametrize_stream = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(params=["served", "escalated"])
def expected_route(request, upstream, api):
    """The expected tier and reason: a buffered draft, or the last tier's live response."""
    upstream.set_script(f"small-{api}", VendorResponse("A draft"))
    upstream.set_script("monitor", PASSING_SCORE if request.param == "served" else FAILING_SCORE)
    cheap = request.param == "served"
    return (f"small-{api}", "accepted") if cheap else (f"large-{api}", "low_score")


@parametrize_pairs
@parametrize_stream
def test_text_response_is_converted(proxy, upstream, client, api, stream, expected_route):
    upstream.set_script(expected_route[0], VendorResponse())
    result = send_request(proxy, client, api, stream)
    assert (result.text, result.finish_reason, result.usage) == (
        "It is 東京🙂",
        "done",
        (1000, 900, 5),
    )
    assert (result.route, result.model) == (expected_route, expected_route[0])


@parametrize_pairs
@parametrize_stream
def test_tool_loop_preserves_parallel_calls(proxy, upstream, client, api, stream, expected_route):
    upstream.set_script(
        expected_route[0], VendorResponse("Looking.", calls=CALLS), VendorResponse("Sunny")
    )
    result = send_request(proxy, client, api, stream, tools=True)
    assert result.calls == [("weather", {"city": "東京"}), ("weather", {"city": "Oslo"})]
    assert (result.text, result.finish_reason, result.route) == (
        "Looking.",
        "tools",
        expected_route,
    )

    turns = [{"role": "user", "content": "Where?"}, *build_tool_turns(client, result)]
    assert send_request(proxy, client, api, stream, turns, tools=True).text == "Sunny"
    sent = str(upstream.get_requests(expected_route[0])[-1].body)
    assert [sent.count(fragment) for fragment in ("call_0", "call_1", "sunny", "Oslo")] == [
        2,
        2,
        2,
        1,
    ]


@parametrize_pairs
@parametrize_stream
def test_client_token_limit_truncates_response(
    proxy, upstream, client, api, stream, expected_route
):
    upstream.set_script(expected_route[0], VendorResponse("One two", truncated=True))
    result = send_request(proxy, client, api, stream, limit=5)
    assert (result.text, result.finish_reason, result.route) == (
        "One two",
        "truncated",
        expected_route,
    )
    sent = upstream.get_requests(expected_route[0])[0].body
    assert [value for name, value in sent.items() if name.startswith("max_")] == [5]


@parametrize_pairs
@pytest.mark.parametrize("stream_failure", ["closes", "error"])
def test_failed_stream_raises_without_retry(proxy, upstream, client, api, stream_failure):
    upstream.set_script(f"large-{api}", VendorResponse(stream_failure=stream_failure))
    message = "the vendor broke" if stream_failure == "error" else "ended before the answer"
    with pytest.raises(ERRORS, match=message):
        send_request(proxy, client, f"large-{api}", stream=True)
    assert len(upstream.received) == 1


@parametrize_pairs
def test_upstream_error_uses_client_envelope(proxy, upstream, client, api):
    upstream.set_script(f"large-{api}", ScriptedFailure(400, "prompt is too long"))
    with pytest.raises(ERRORS, match="prompt is too long") as raised:
        send_request(proxy, client, f"large-{api}")
    body = raised.value.response.json()
    assert raised.value.status_code == 400
    if api != "messages":  # the scripted error is in OpenAI's envelope
        assert (body.get("type") == "error") == (client == "messages")


@pytest.mark.parametrize("api", APIS)
def test_all_apis_produce_same_decision_cost_and_audit(proxy, upstream, api):
    upstream.set_script("monitor", PASSING_SCORE)
    upstream.set_script(f"small-{api}", VendorResponse("41"))
    upstream.set_script(f"large-{api}", VendorResponse("42"))
    results = [send_request(proxy, c, f"{api}-audited", s) for c in APIS for s in (False, True)]
    details = [proxy.wait_for_details(result.headers["x-tierwise-id"]) for result in results]
    assert [detail.request.api for detail in details[::2]] == list(APIS)
    [(tier, score, cost_usd, verdict, audit_usd, question)] = {
        (r.tier, r.score, r.cost_usd, a.audit.result, a.audit.cost_usd, a.texts.question)
        for a in details
        for r in [a.request]
    }
    assert (tier, score, verdict, question) == (f"small-{api}", 0.9, "disagree", "Where?")
    tokens = 100 + 900 / 10 + 5 * 4
    assert (cost_usd, audit_usd) == pytest.approx((0.1 * tokens / 1e6, 2 * tokens / 1e6))


@pytest.mark.parametrize("client", APIS)
@pytest.mark.parametrize("api", ["chat", "responses"])
def test_logprobs_gate_draft_and_are_stripped(proxy, upstream, client, api):
    upstream.set_script(f"small-{api}", VendorResponse(), VendorResponse(logprob=LOW_LOGPROB))
    upstream.set_script(f"large-{api}", VendorResponse())
    assert send_request(proxy, client, f"{api}-logprob").route == (f"small-{api}", "accepted")
    assert send_request(proxy, client, f"{api}-logprob").route == (f"large-{api}", "low_score")


def test_draft_is_skipped_without_logprob_support(proxy, upstream):
    upstream.set_script("large-messages", VendorResponse())
    assert send_request(proxy, "chat", "messages-logprob").route == (
        "large-messages",
        "no_logprobs",
    )
    assert not upstream.get_requests("small-messages")


@pytest.mark.parametrize("client", APIS)
def test_templated_response_uses_client_dialect(proxy, upstream, client):
    upstream.set_script("large-chat", VendorResponse())
    assert send_request(proxy, client, "templated", stream=True).text == "It is 東京🙂"
    assert upstream.received[0].body["messages"][0] == {"role": "system", "content": "Be brief."}


def test_length_only_gate_needs_no_logprobs(proxy, upstream):
    upstream.set_script("small-messages", VendorResponse())
    assert send_request(proxy, "chat", "by-length").route == ("small-messages", "accepted")
