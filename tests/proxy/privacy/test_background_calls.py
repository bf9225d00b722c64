"""References, judges, checks and shadow drafts keep privacy settings and drop priority ones."""

import pytest

from tests.dialects.vendors import APIS, VendorResponse
from tests.proxy.privacy.request_fields import post_request
from tierwise.dialects.privacy import PRIVACY_FIELDS

PROVIDER = {"zdr": True, "data_collection": "deny"}
OPENAI_PRIVACY = {"store": False, "provider": PROVIDER, "prompt_cache_retention": "in_memory"}
PRIVACY = {
    "chat": OPENAI_PRIVACY,
    "responses": OPENAI_PRIVACY,
    "messages": {"inference_geo": "us", "provider": PROVIDER},
}
PRIORITY = {
    "chat": {"service_tier": "priority"},
    "responses": {"service_tier": "fast"},
    "messages": {"speed": "fast"},
}


def get_privacy_fields(received):
    return {name: received.body[name] for name in PRIVACY_FIELDS if name in received.body}


def run_audit(proxy, upstream, api, route, **fields):
    """Return the call whose response the client received, and the background calls."""
    assert proxy.wait_for_details(post_request(proxy, api, route, **fields)).audit is not None
    live_call, *background_calls = upstream.received
    return live_call, background_calls


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(("suffix", "replayed"), [("", "large"), ("-observe", "small")])
def test_privacy_is_kept_and_priority_is_dropped(proxy, upstream, api, suffix, replayed):
    fields = PRIVACY[api] | PRIORITY[api]
    live_call, background_calls = run_audit(proxy, upstream, api, api + suffix, **fields)
    assert fields.items() <= live_call.body.items()
    expected_models = {f"{role}-{api}" for role in ("monitor", replayed, "judge")}
    assert {received.model for received in background_calls} >= expected_models
    for received in background_calls:
        assert get_privacy_fields(received) == PRIVACY[api], received.model
        assert received.body.keys().isdisjoint(PRIORITY[api]), received.model


@pytest.mark.parametrize("suffix", ["", "-observe"])
@pytest.mark.parametrize(
    ("api", "fields"),
    [("chat", {"store": True}), ("responses", {"store": True}), ("responses", {})],
)
def test_background_calls_disable_store(proxy, upstream, api, fields, suffix):
    fields = fields | {"metadata": {"ticket": "7"}}
    live_call, background_calls = run_audit(proxy, upstream, api, api + suffix, **fields)
    assert live_call.body.get("store") is fields.get("store")
    assert len(background_calls) >= 3
    for received in background_calls:
        assert (received.body["store"], "metadata" in received.body) == (False, False), (
            received.model
        )


@pytest.mark.parametrize(
    ("api", "judge", "expected"),
    [
        ("responses", "chat", OPENAI_PRIVACY),
        ("chat", "responses", OPENAI_PRIVACY),
        ("chat", "messages", {"provider": PROVIDER}),
        ("messages", "chat", {"provider": PROVIDER}),
        ("messages", "responses", {"provider": PROVIDER, "store": False}),
        ("chat", "openai", {"store": False, "prompt_cache_retention": "in_memory"}),
        ("responses", "openrouter", {"store": False, "provider": PROVIDER}),
        ("responses", "gemini", {}),
    ],
)
def test_judge_receives_only_supported_privacy_fields(proxy, upstream, api, judge, expected):
    run_audit(proxy, upstream, api, f"{api}-judge-{judge}", **PRIVACY[api])
    calls = upstream.get_requests(f"judge-{judge}")
    assert calls and all(get_privacy_fields(received) == expected for received in calls)


def test_provider_object_merges_with_preset_logprob_fields(proxy, upstream):
    upstream.set_script("small-openrouter", VendorResponse())
    post_request(proxy, "chat", "openrouter", provider=PROVIDER).raise_for_status()
    assert upstream.received[0].body["provider"] == PROVIDER | {"require_parameters": True}


def test_templated_prompt_keeps_store_false(proxy, upstream):
    post_request(proxy, "responses", "templated", store=False).raise_for_status()
    assert upstream.received[0].body["store"] is False
