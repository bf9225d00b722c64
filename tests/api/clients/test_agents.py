"""Conversations with vendor-side state: signed reasoning and stored responses."""

from dataclasses import replace

import pytest
from openai import omit

from tests.api.clients.sdks import ERRORS, build_tool_turns, send_request
from tests.api.clients.test_dialect_pairs import (
    CALLS,
    FAILING_SCORE,
    PASSING_SCORE,
    parametrize_stream,
)
from tests.dialects.vendors import APIS, VendorResponse
from tests.support.scripted import LOW_LOGPROB

QUESTION = {"role": "user", "content": "Where?"}
SIGNED_TOOL_RESPONSE = VendorResponse(
    "", calls=CALLS, thinking="Let me look", include_signature=True
)

parametrize_api = pytest.mark.parametrize("api", APIS)
parametrize_client = pytest.mark.parametrize("client", APIS)


def start_tool_loop(proxy, client, route, stream=False):
    """Send the first request of a tool loop, and return the turns that continue it."""
    return [
        QUESTION,
        *build_tool_turns(client, send_request(proxy, client, route, stream, tools=True)),
    ]


def assert_signed(received, signer):
    """Assert that the reasoning is returned as issued, without provenance markers."""
    body = str(received.body)
    assert f"'signed-by-{signer}'" in body and "'Let me look'" in body
    assert "tierwise" not in body and "_tw0" not in body


@parametrize_client
@parametrize_api
@parametrize_stream
def test_tool_loop_stays_with_signing_last_tier(proxy, upstream, client, api, stream):
    upstream.set_script(f"small-{api}", VendorResponse())
    upstream.set_script("monitor", FAILING_SCORE, PASSING_SCORE)
    upstream.set_script(f"large-{api}", SIGNED_TOOL_RESPONSE, VendorResponse("Sunny"))
    turns = start_tool_loop(proxy, client, api, stream)
    result = send_request(proxy, client, api, stream, turns, tools=True)
    assert result.route == (f"large-{api}", "unsupported")
    assert_signed(upstream.received[-1], f"large-{api}")

    # Once the loop is over, another vendor may draft, and sees none of that thinking.
    turns += [{"role": "assistant", "content": "Sunny"}, QUESTION]
    assert send_request(proxy, client, api, stream, turns, tools=True).route[1] == "accepted"
    draft = str(upstream.get_requests(f"small-{api}")[-1].body)
    assert "Oslo" in draft
    assert not any(marker in draft for marker in ("signed-by", "Let me look", "tierwise"))


@parametrize_client
@parametrize_api
def test_loop_signed_by_cheap_vendor_is_gated_and_audited(proxy, upstream, client, api):
    upstream.set_script(f"small-{api}", SIGNED_TOOL_RESPONSE, VendorResponse("41"))
    upstream.set_script("monitor", PASSING_SCORE)
    turns = start_tool_loop(proxy, client, api)
    upstream.set_script(f"large-{api}", VendorResponse("42"))
    result = send_request(proxy, client, f"{api}-audited", True, turns, tools=True)
    assert (result.text, result.route) == ("41", (f"small-{api}", "accepted"))
    assert_signed(upstream.get_requests(f"small-{api}")[-1], f"small-{api}")

    assert proxy.wait_for_details(result.headers["x-tierwise-id"]).audit.result == "disagree"
    [reference] = upstream.get_requests(f"large-{api}")
    assert not any(marker in str(reference.body) for marker in ("signed-by", "tierwise"))


@parametrize_client
@parametrize_api
@parametrize_stream
def test_loop_signed_by_cheap_vendor_escalates(proxy, upstream, client, api, stream):
    upstream.set_script(f"small-{api}", SIGNED_TOOL_RESPONSE, VendorResponse("41"))
    upstream.set_script("monitor", PASSING_SCORE, FAILING_SCORE)
    upstream.set_script(f"large-{api}", VendorResponse("42"))
    result = send_request(
        proxy, client, api, stream, start_tool_loop(proxy, client, api, stream), tools=True
    )
    assert (result.text, result.route) == ("42", (f"large-{api}", "low_score"))
    body = str(upstream.received[-1].body)
    assert "sunny" in body
    assert not any(marker in body for marker in ("signed-by", "Let me look", "tierwise"))


@parametrize_client
@pytest.mark.parametrize(("route", "reason"), [("bypassed", "bypass"), ("observed", "observe")])
def test_cheap_signature_does_not_override_mode(proxy, upstream, client, route, reason):
    upstream.set_script("small-responses", SIGNED_TOOL_RESPONSE)
    upstream.set_script("monitor", PASSING_SCORE)
    upstream.set_script("large-responses", VendorResponse("42"))
    result = send_request(
        proxy, client, route, turns=start_tool_loop(proxy, client, "responses"), tools=True
    )
    assert (result.text, result.route) == ("42", ("large-responses", reason))


def test_unmarked_signature_resolves_to_multi_api_last_tier(proxy, upstream):
    upstream.set_script("small-chat", VendorResponse())
    upstream.set_script("monitor", FAILING_SCORE, PASSING_SCORE)
    upstream.set_script("gpt-6.2-sol", SIGNED_TOOL_RESPONSE, VendorResponse("Sunny"))
    fields = {"tools": True, "reasoning_effort": "none"}
    turns = [QUESTION, *build_tool_turns("chat", send_request(proxy, "chat", "two-apis", **fields))]
    result = send_request(proxy, "chat", "two-apis", turns=turns, **fields)
    assert result.route == ("sol", "unsupported")
    assert_signed(upstream.received[-1], "gpt-6.2-sol")


@parametrize_client
def test_unsigned_reasoning_returns_to_issuer_without_constraint(proxy, upstream, client):
    upstream.set_script(
        "small-chat", replace(SIGNED_TOOL_RESPONSE, include_signature=False), VendorResponse()
    )
    upstream.set_script("large-chat", VendorResponse())
    upstream.set_script("monitor", PASSING_SCORE, FAILING_SCORE)
    result = send_request(
        proxy, client, "chat", turns=start_tool_loop(proxy, client, "chat"), tools=True
    )
    assert result.route == ("large-chat", "low_score")
    assert (
        upstream.get_requests("small-chat")[1].body["messages"][1]["reasoning_content"]
        == "Let me look"
    )
    assert "tierwise" not in str(upstream.get_requests("large-chat")[0].body)


@parametrize_stream
@pytest.mark.parametrize("store", [omit, None, True])
def test_stored_conversation_skips_cheap_vendor(proxy, upstream, stream, store):
    upstream.set_script("large-responses", VendorResponse())
    result = send_request(proxy, "responses", "responses", stream, store=store)
    assert result.route == ("large-responses", "stateful")
    for _ in range(2):
        fields = {"previous_response_id": result.parsed.id, "store": store}
        result = send_request(proxy, "responses", "responses", stream, **fields)
        assert upstream.received[-1].body["previous_response_id"] == "resp_large-responses"
    assert [received.model for received in upstream.received] == ["large-responses"] * 3


def test_cheap_vendor_storage_is_disabled_for_stateless_last_tier(proxy, upstream):
    upstream.set_script("small-responses", VendorResponse())
    first = send_request(proxy, "responses", "last-tier-chat", store=omit)
    assert first.route == ("small-responses", "accepted")
    assert upstream.received[0].body["store"] is False
    with pytest.raises(ERRORS, match="Send the whole conversation as 'input'"):
        send_request(proxy, "responses", "last-tier-chat", previous_response_id=first.parsed.id)
    assert len(upstream.received) == 1


def test_models_of_same_account_share_response_ids(proxy, upstream):
    upstream.set_script("sibling", VendorResponse(), VendorResponse(logprob=LOW_LOGPROB))
    upstream.set_script("large-responses", VendorResponse())
    first = send_request(proxy, "responses", "siblings", store=omit)
    second = send_request(
        proxy, "responses", "siblings", previous_response_id=first.parsed.id, store=omit
    )
    assert (first.route[0], second.route) == ("sibling", ("large-responses", "low_score"))
    assert upstream.received[-1].body["previous_response_id"] == "resp_sibling"


@pytest.mark.parametrize("route", ["responses", "bypassed", "observed"])
def test_cheap_vendor_response_id_is_rejected_with_remedy(proxy, upstream, route):
    upstream.set_script("small-responses", VendorResponse())
    upstream.set_script("monitor", PASSING_SCORE)
    first = send_request(proxy, "responses", "responses")
    assert first.route == ("small-responses", "accepted")
    upstream.reset()
    with pytest.raises(ERRORS, match="Send the whole conversation as 'input'") as raised:
        send_request(proxy, "responses", route, previous_response_id=first.parsed.id)
    assert (raised.value.status_code, upstream.received) == (400, [])


def test_unstored_response_id_is_rejected(proxy, upstream):
    upstream.set_script("small-chat", VendorResponse())
    upstream.set_script("large-responses", VendorResponse())
    first = send_request(proxy, "responses", "mixed", store=omit)
    with pytest.raises(ERRORS, match="was not stored"):
        send_request(proxy, "responses", "mixed", previous_response_id=first.parsed.id)
    assert send_request(proxy, "responses", "mixed", store=True).route == (
        "large-responses",
        "unsupported",
    )


@pytest.mark.parametrize("fields", [{"conversation": "conv_1"}, {"prompt": {"id": "pmpt_1"}}])
def test_request_with_side_effects_is_sent_once(proxy, upstream, fields):
    upstream.set_script("large-responses", VendorResponse())
    assert send_request(proxy, "responses", "siblings", **fields).route[1] == "unsupported"
    assert [received.model for received in upstream.received] == ["large-responses"]


def test_feature_unsupported_by_last_tier_is_rejected_before_draft(proxy, upstream):
    with pytest.raises(ERRORS, match="no equivalent of 'seed'") as raised:
        send_request(proxy, "chat", "mixed", seed=1)
    assert (raised.value.status_code, raised.value.code) == (400, "unsupported_feature")
    assert not upstream.received


def test_anthropic_headers_reach_only_messages_upstream(proxy, upstream):
    upstream.set_script("large-messages", VendorResponse())
    upstream.set_script("large-chat", VendorResponse())
    for client, api in [("messages", "messages"), ("chat", "messages"), ("messages", "chat")]:
        send_request(proxy, client, f"large-{api}", extra_headers={"anthropic-beta": "new"})
    native, converted, chat_headers = (received.request.headers for received in upstream.received)
    assert (native["anthropic-beta"], native["authorization"]) == (
        "new",
        "Bearer sk-vendor-0123456789",
    )
    assert (converted["anthropic-version"], "anthropic-beta" in converted) == ("2023-06-01", False)
    assert not any(name.startswith("anthropic") for name in chat_headers)
