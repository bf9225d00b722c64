"""A tool loop that escalates between each pair of simulated providers, through one real proxy."""

import json

import pytest
from openai.types.chat import ChatCompletion

from tests.dialects.vendors import APIS
from tests.providers.strict_providers import FINAL_TEXT, PROVIDERS, StrictProviders
from tests.support.proxy import Proxy, build_gated_route
from tests.support.scripted import ScriptedUpstream
from tierwise.config.presets import load_presets

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
QUESTION = {"role": "user", "content": "What is the weather in Paris and in Rome?"}
REMINDER = "Answer briefly."
OPENAI_OPTIONS = {"store": False, "user": "u1", "prompt_cache_key": "k", "service_tier": "default"}


class ChatConversation:
    path = "/v1/chat/completions"

    def __init__(self):
        self.body = OPENAI_OPTIONS | {
            "messages": [{"role": "developer", "content": "Use the tools."}, QUESTION],
            "tools": [
                {"type": "function", "function": {"name": "get_weather", "parameters": SCHEMA}}
            ],
            "tool_choice": "auto",
            "temperature": 1.8,
            "max_completion_tokens": 500,
        }

    def add_tool_result(self, response):
        message = response["choices"][0]["message"]
        call_id = message["tool_calls"][0]["id"]
        result = {"role": "tool", "tool_call_id": call_id, "content": "tool-output"}
        self.body["messages"] += [message, result, {"role": "system", "content": REMINDER}]


class ResponsesConversation:
    path = "/v1/responses"

    def __init__(self):
        self.body = OPENAI_OPTIONS | {
            "instructions": "Use the tools.",
            "input": [QUESTION],
            "tools": [{"type": "function", "name": "get_weather", "parameters": SCHEMA}],
            "reasoning": {"effort": "minimal"},
            "include": ["reasoning.encrypted_content"],
        }

    def add_tool_result(self, response):
        call_id = response["output"][-1]["call_id"]
        result = {"type": "function_call_output", "call_id": call_id, "output": "tool-output"}
        reminder = {"role": "developer", "content": REMINDER}
        self.body["input"] += [*response["output"], result, reminder]


class MessagesConversation:
    path = "/v1/messages"

    def __init__(self):
        system_texts = ("x-anthropic-billing-header: cc_version=2.1; cch=1a2b3;", "Use the tools.")
        self.body = {
            "system": [{"type": "text", "text": text} for text in system_texts],
            "messages": [QUESTION],
            "tools": [{"name": "get_weather", "input_schema": SCHEMA}],
            "max_tokens": 500,
            "metadata": {"user_id": "user_" + "0" * 150},
            "service_tier": "standard_only",
        }

    def add_tool_result(self, response):
        call_id = response["content"][-1]["id"]
        result = {"type": "tool_result", "tool_use_id": call_id, "content": "tool-output"}
        self.body["messages"] += [
            {"role": "assistant", "content": response["content"]},
            {"role": "user", "content": [result, {"type": "text", "text": REMINDER}]},
        ]


CONVERSATIONS = {
    "chat": ChatConversation,
    "responses": ResponsesConversation,
    "messages": MessagesConversation,
}


@pytest.fixture(scope="module")
def providers():
    return StrictProviders()


@pytest.fixture(scope="module")
def proxy(tmp_path_factory, providers):
    with ScriptedUpstream() as upstream:
        for provider in PROVIDERS.values():
            upstream.set_script(provider.model, providers)
        models = {
            f"{name}-{tier}": {
                "provider": name,
                "model": provider.model,
                "url": f"{upstream.url.removesuffix('/v1')}/{name}/{tier}",
                "key_env": "PROVIDER_KEY",
                "price": {"input": price, "output": price},
            }
            for name, provider in PROVIDERS.items()
            for tier, price in (("cheap", 1), ("strong", 10))
        }
        routes = {
            f"{cheap}-{strong}": build_gated_route(
                0, "ungated", f"{cheap}-cheap", f"{strong}-strong", audit={"rate": 1e-9}
            )
            for cheap in PROVIDERS
            for strong in PROVIDERS
        }
        models["ollama-large-context"] = models["ollama-cheap"] | {"context_tokens": 32768}
        routes["large-context"] = build_gated_route(
            0, "ungated", "ollama-large-context", "openrouter-strong", audit={"rate": 1e-9}
        )
        config = {"models": models, "routes": routes}
        with Proxy(tmp_path_factory.mktemp("providers"), config, PROVIDER_KEY="k" * 20) as proxy:
            yield proxy


def test_every_preset_has_a_simulated_provider():
    # A preset with `extends` has the rules of another.
    assert PROVIDERS.keys() == {k for k, v in load_presets().items() if "extends" not in v}


@pytest.mark.parametrize("cheap", PROVIDERS)
@pytest.mark.parametrize("api", APIS)
def test_tool_loop_escalates_to_every_provider(proxy, providers, api, cheap):
    providers.violations.clear()
    for strong in PROVIDERS:
        conversation = CONVERSATIONS[api]()
        # In the last turn, both tiers receive a history that holds a call from each of them.
        for turn, expected_tier in enumerate((f"{cheap}-cheap", *[f"{strong}-strong"] * 2)):
            body = {"model": f"{cheap}-{strong}", **conversation.body}
            response = proxy.http.post(conversation.path, json=body)
            assert not providers.violations, json.dumps(providers.violations)
            assert response.status_code == 200, response.text
            assert response.headers["x-tierwise-tier"] == expected_tier, response.headers
            if turn == 1:
                assert response.headers["x-tierwise-reason"] == "truncated"
            if turn < 2:
                conversation.add_tool_result(response.json())
        assert FINAL_TEXT in response.text


def test_responses_body_on_the_chat_path_gets_a_chat_completion(proxy):
    body = ResponsesConversation().body | {"model": "mistral-anthropic"}
    completion = proxy.openai.post("/chat/completions", body=body, cast_to=ChatCompletion)
    assert completion.choices[0].message.tool_calls[0].function.name == "get_weather"


@pytest.mark.parametrize(
    ("route", "word_count", "fields", "expected_reason"),
    [
        ("ollama-openrouter", 3500, {}, "unsupported"),
        ("large-context", 3500, {}, "accepted"),
        ("gemini-openrouter", 1, {"min_p": 0.1}, "unsupported"),
        ("groq-openrouter", 1, {"stop": list("abcde")}, "unsupported"),
    ],
)
def test_unsupported_request_skips_the_cheap_tier(
    proxy, route, word_count, fields, expected_reason
):
    response = proxy.post(
        "word " * word_count, route, tools=ChatConversation().body["tools"], **fields
    )
    assert (response.status_code, response.headers["x-tierwise-reason"]) == (200, expected_reason)
