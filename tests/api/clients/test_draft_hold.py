from types import SimpleNamespace

import pytest

from tests.api.clients.sdks import ERRORS, send_request
from tests.api.clients.test_dialect_pairs import parametrize_stream
from tests.dialects.vendors import APIS, VendorResponse, encode_event
from tests.dialects.wire import build_request
from tests.support.proxy import wait_until
from tests.support.scripted import HIGH_LOGPROB, LOW_LOGPROB, ScriptedStream
from tierwise.config.schema import Config
from tierwise.dialects import registry

WORDS = "one two three four five"

parametrize_client = pytest.mark.parametrize("client", APIS)
parametrize_logprob_api = pytest.mark.parametrize("api", ["chat", "responses"])


@parametrize_stream
def test_slow_draft_is_cancelled_and_billed(proxy, upstream, stream):
    upstream.set_script("small-chat", VendorResponse(first_token_s=120))
    upstream.set_script("large-chat", VendorResponse())
    result = send_request(proxy, "chat", "short-hold", stream)
    assert result.route == ("large-chat", "max_hold")
    draft, _ = proxy.wait_for_details(result.headers["x-tierwise-id"]).request.story.calls
    assert (draft.failure, draft.usage.estimated, draft.cost_usd > 0) == ("overdue", True, True)
    wait_until(lambda: all(received.cancelled for received in upstream.get_requests("small-chat")))


@parametrize_client
@parametrize_logprob_api
def test_accepted_prefix_releases_stream(proxy, upstream, client, api):
    upstream.set_script(f"small-{api}", VendorResponse(WORDS, token_interval_s=0.01))
    result = send_request(proxy, client, f"{api}-early", stream=True)
    assert (result.text, result.usage) == (WORDS, (1000, 900, 5))
    assert result.route == (f"small-{api}", "accepted")
    entry = proxy.wait_for_details(result.headers["x-tierwise-id"]).request
    assert (entry.cheap, entry.estimated, len(entry.story.calls)) == (True, False, 1)


def build_stalled_stream(api, logprob=HIGH_LOGPROB):
    """Return a script that streams three words and then hangs."""
    response = VendorResponse("one two three", logprob, stream_failure="closes")
    return lambda received: ScriptedStream(
        *(encode_event(api, event) for event in response.build_events(api, received.body)), 120
    )


def test_first_tokens_arrive_before_stream_ends(proxy, upstream):
    upstream.set_script("small-chat", build_stalled_stream("chat"))
    request_body = {
        "model": "chat-early",
        "messages": [{"role": "user", "content": "Hi"}],
        "stream": True,
    }
    with proxy.openai.chat.completions.create(**request_body) as stream:
        assert next(c for c in stream if c.choices[0].delta.content).model == "small-chat"
    wait_until(lambda: upstream.received[0].cancelled)


@parametrize_client
@parametrize_logprob_api
def test_rejected_prefix_cancels_draft(proxy, upstream, client, api):
    upstream.set_script(f"small-{api}", build_stalled_stream(api, LOW_LOGPROB))
    upstream.set_script(f"large-{api}", VendorResponse("Better"))
    result = send_request(proxy, client, f"{api}-early", stream=True)
    assert (result.text, result.route) == ("Better", (f"large-{api}", "low_score"))
    draft, _ = proxy.wait_for_details(result.headers["x-tierwise-id"]).request.story.calls
    assert draft.usage.estimated and draft.cost_usd > 0
    wait_until(lambda: upstream.received[0].cancelled)


def test_stream_failure_escalates_before_release_and_raises_after(proxy, upstream):
    upstream.set_script(
        "small-chat",
        VendorResponse("one", stream_failure="closes"),
        VendorResponse(WORDS, stream_failure="closes", token_interval_s=0.1),
    )
    upstream.set_script("large-chat", VendorResponse())
    assert send_request(proxy, "chat", "chat-early", True).route == ("large-chat", "draft_failed")
    with pytest.raises(ERRORS, match="ended before"):
        send_request(proxy, "chat", "chat-early", True)


@parametrize_stream
def test_audit_receives_complete_released_draft(proxy, upstream, stream):
    upstream.set_script("small-chat", VendorResponse(WORDS, token_interval_s=0.01))
    upstream.set_script("large-chat", VendorResponse(WORDS))
    details = proxy.wait_for_details(
        send_request(proxy, "chat", "early-audited", stream).headers["x-tierwise-id"]
    )
    assert (details.audit.result, details.texts.answers) == ("agree", {"small-chat": WORDS})


def test_draft_with_tools_is_fully_buffered(proxy, upstream):
    upstream.set_script("small-chat", VendorResponse(WORDS))
    assert send_request(proxy, "chat", "chat-early", True, tools=True).route[1] == "accepted"
    assert "stream" not in upstream.received[0].body


def test_first_tokens_setting_changes_certificate_binding(upstream):
    def compute_binding(**options):
        tiers = [{"model": "a", "signal": {"type": "logprob", **options}}, "b"]
        models = {name: upstream.build_model(name) for name in "ab"}
        config = Config(models=models, routes={"auto": {"tiers": tiers}})
        return config.compute_binding(config.routes["auto"])

    assert (
        len({compute_binding(), compute_binding(first_tokens=8), compute_binding(first_tokens=16)})
        == 3
    )


@parametrize_client
def test_sdk_accepts_keep_alive_before_response(upstream, client):
    response = [
        encode_event(client, event)
        for event in VendorResponse().build_events(client, {"model": "m"})
    ]

    def build_response(received):
        return ScriptedStream(
            registry.get_dialect(client).get_keep_alive(build_request(client)), *response
        )

    upstream.set_script("m", build_response)
    direct = SimpleNamespace(url=upstream.url.removesuffix("/v1"))
    assert send_request(direct, client, "m", stream=True).text == VendorResponse().text
