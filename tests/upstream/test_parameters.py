"""A model's `params`, its preset's restrictions, and the choice of API for each call."""

import itertools
import json

import pytest
from pydantic import ValidationError

from tests.dialects.wire import build_request
from tests.upstream.strict_openai import CHEAP_MODEL, STRONG_MODEL, find_violation, get_effort
from tierwise.config.load import ConfigSource
from tierwise.config.models import Model
from tierwise.config.presets import load_presets
from tierwise.core.commands import Call
from tierwise.core.errors import UnsupportedFeatureError, UsageError
from tierwise.dialects import registry

APIS = ("chat", "responses", "messages")
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
HIGH_EFFORT = {
    "chat": {"reasoning_effort": "high"},
    "responses": {"reasoning": {"effort": "high"}},
    "messages": {"thinking": {"type": "enabled", "budget_tokens": 20000}},
}
SONNET = {"provider": "anthropic", "model": "claude-sonnet-5-6"}


def build_call(client_request, purpose="answer", **settings):
    """The API that is called, and the body."""
    model = Model.model_validate({"provider": "openai", "model": STRONG_MODEL} | settings)
    targets = registry.resolve_targets(model.targets)
    target, fields = registry.select_target(Call("m", client_request, purpose), targets, live=False)
    return target.api, json.loads(b"".join(registry.encode_body(fields)))


@pytest.mark.parametrize(("client_api", "upstream_api"), list(itertools.product(APIS, APIS)))
def test_params_override_client_on_every_api(client_api, upstream_api):
    client_request = build_request(client_api, **HIGH_EFFORT[client_api])
    params = {"reasoning_effort": "low", "custom": 1}
    _, body = build_call(client_request, model="m", api=upstream_api, params=params)
    expected = {
        "chat": {"reasoning_effort": "low"},
        "responses": {"reasoning": {"effort": "low"}},
        "messages": {"output_config": {"effort": "low"}, "thinking": {"type": "adaptive"}},
    }[upstream_api]
    assert body.items() >= (expected | {"custom": 1}).items()
    assert "Hi" in json.dumps(body)


def test_params_preserve_sibling_keys_and_store():
    client_request = build_request("responses", reasoning={"effort": "high", "summary": "auto"})
    _, body = build_call(client_request, params={"reasoning_effort": "low"})
    assert body["reasoning"] == {"effort": "low", "summary": "auto"}
    assert "store" not in body


def test_native_params_select_their_api():
    assert (
        build_call(build_request("chat"), params={"reasoning": {"effort": "low"}})[0] == "responses"
    )
    assert build_call(build_request("responses"), params={"seed": 1})[0] == "chat"
    _, body = build_call(build_request("chat"), **SONNET, params={"service_tier": "standard_only"})
    assert body["service_tier"] == "standard_only"


@pytest.mark.parametrize(
    "params",
    [{"model": "x"}, {"messages": []}, {"stream": True}, {"max_tokens": 5}, {"store": True}],
)
def test_model_rejects_reserved_params(params):
    with pytest.raises(ValidationError, match=f"remove `{next(iter(params))}`"):
        Model(provider="openai", model="m", params=params)


def test_identity_includes_only_non_empty_params():
    def get_identity(params):
        return Model(provider="openai", model="m", params=params).identity

    assert get_identity({}) == "openai/m"
    assert get_identity({"a": 1, "b": 2}) == get_identity({"b": 2, "a": 1})
    assert len({get_identity(params) for params in ({}, {"a": 1}, {"a": 2})}) == 3


def test_duplicate_tier_option_raises():
    with pytest.raises(UsageError, match=r"given twice.*`params`"):
        ConfigSource(tiers=("openai/gpt-6.2-sol", "OpenAI/gpt-6.2-sol")).load_config()


@pytest.mark.parametrize("provider", load_presets())
def test_preset_rules_validate(provider):
    assert Model(provider=provider, model="m", url="http://localhost/v1").targets


def test_background_calls_satisfy_restrictions_for_all_parameter_combinations():
    values = {
        "reasoning_effort": ("none", "minimal", "high"),
        "tools": (TOOLS,),
        "temperature": (0,),
        "top_p": (0.5,),
        "n": (1,),
        "stop": (["x"], []),
        "logprobs": (True,),
        "max_tokens": (5,),
    }
    sent_count = 0
    for combination in itertools.product(*((None, *options) for options in values.values())):
        fields = {k: v for k, v in zip(values, combination, strict=True) if v is not None}
        for model, purpose in ((CHEAP_MODEL, "draft"), (STRONG_MODEL, "reference")):
            try:
                api, body = build_call(build_request("chat", **fields), purpose, model=model)
            except UnsupportedFeatureError:
                assert fields.get("stop") or fields.keys() & {"logprobs", "max_tokens"}
                continue
            assert find_violation(api, body) is None, fields
            assert (body.get("stop") or None) == (fields.get("stop") or None)
            sent_count += 1
    assert sent_count > 500


@pytest.mark.parametrize(
    ("client_api", "fields", "expected_api"),
    [
        ("chat", {}, "chat"),
        ("chat", {"n": 2, "seed": 1, "stop": "x"}, "chat"),
        ("chat", {"tools": TOOLS}, "responses"),
        ("chat", {"tools": TOOLS, "max_tokens": 5}, "responses"),
        ("chat", {"tools": TOOLS, "reasoning_effort": "none", "seed": 1}, "chat"),
        ("responses", {}, "responses"),
        ("messages", {}, "responses"),
        ("messages", {"stop_sequences": ["x"]}, "chat"),
        ("messages", {"max_tokens": 1}, "chat"),
    ],
)
def test_api_is_selected_per_call(client_api, fields, expected_api):
    api, body = build_call(build_request(client_api, **fields))
    assert (api, find_violation(api, body)) == (expected_api, None)
    assert all(body[name] == fields[name] for name in fields.keys() & {"n", "seed", "stop"})


def test_configured_api_is_always_used():
    assert build_call(build_request("chat", tools=TOOLS), api="chat")[0] == "chat"
    assert build_call(build_request("chat"), api="responses")[0] == "responses"


def test_accepted_sampling_parameters_are_preserved():
    client_request = build_request("chat", temperature=0)
    assert build_call(client_request, params={"reasoning_effort": "none"})[1]["temperature"] == 0
    assert build_call(client_request, model="gpt-4.1")[1]["temperature"] == 0
    older_claude = SONNET | {"model": "claude-haiku-4-5"}
    assert build_call(client_request, **older_claude)[1]["temperature"] == 0


def test_azure_applies_openai_restrictions():
    azure = {"provider": "azure", "url": "https://example.openai.azure.com/openai/v1"}
    api, body = build_call(build_request("chat", tools=TOOLS, temperature=0), **azure)
    assert (api, "temperature" in body) == ("responses", False)


def test_reasoning_only_model_receives_lowest_effort():
    client_request = build_request("chat", reasoning_effort="none", temperature=0)
    _, body = build_call(client_request, model="gpt-6.3-astra")
    assert (get_effort(body), "temperature" in body) == ("low", False)


@pytest.mark.parametrize(
    "client_request",
    [
        build_request("chat", temperature=0, top_p=0.5, reasoning_effort="none"),
        build_request("messages", temperature=0, top_p=0.5, thinking={"type": "disabled"}),
    ],
)
def test_claude_gets_no_sampling_parameters_or_disabled_thinking(client_request):
    _, body = build_call(client_request, "draft", **SONNET)
    assert not body.keys() & {"temperature", "top_p"}
    assert (body["thinking"], body["output_config"]) == ({"type": "adaptive"}, {"effort": "low"})


def test_params_substitute_overrides_client():
    client_request = build_request("messages", output_config={"effort": "high"})
    _, body = build_call(client_request, **SONNET, params={"reasoning_effort": "none"})
    assert body["output_config"] == {"effort": "low"}


def test_required_tool_choice_skips_claude_draft():
    client_request = build_request("chat", tools=TOOLS, tool_choice="required")
    with pytest.raises(UnsupportedFeatureError, match="tool_choice"):
        build_call(client_request, "draft", **SONNET)
    _, body = build_call(client_request, "draft", **SONNET | {"model": "claude-sonnet-5"})
    assert body["tool_choice"] == {"type": "any"}


@pytest.mark.parametrize(
    "client_request",
    [
        build_request("responses", store=False).replace_fields(temperature=1),
        build_request("chat", store=None),
        build_request("chat", store=False),
    ],
)
def test_converted_request_disables_store_by_default(client_request):
    assert build_call(client_request, "draft", api="responses")[1]["store"] is False


@pytest.mark.parametrize("store", [True, False])
def test_conversion_to_messages_drops_store(store):
    assert "store" not in build_call(build_request("chat", store=store), "reference", **SONNET)[1]
