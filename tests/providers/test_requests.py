"""What each preset is sent, and which requests skip it."""

import json
import random
from contextlib import suppress

import pytest

from tests.dialects.test_fuzz import mutate_tree
from tests.dialects.vendors import VendorResponse, encode_event
from tests.dialects.wire import build_request, build_upstream_body
from tests.providers.strict_providers import PROVIDERS, find_violations
from tests.support.scripted import build_chunk
from tierwise.config.models import Model
from tierwise.core.commands import Call
from tierwise.core.errors import RequestError, UnsupportedFeatureError
from tierwise.dialects import registry, sse

TOOLS = [{"type": "function", "function": {"name": "f"}}]
BILLING_HEADER = "x-anthropic-billing-header: cc_version=2.1; cch=1a2b3;"


def build_targets(provider, **settings):
    defaults = {"url": "http://127.0.0.1/v1", "model": PROVIDERS[provider].model}
    return registry.resolve_targets(Model(provider=provider, **defaults | settings).targets)


def build_body(provider, request, purpose="draft", logprobs=False, **settings):
    call = Call("m", request, purpose, logprobs)
    _, fields = registry.select_target(call, build_targets(provider, **settings), live=False)
    return json.loads(b"".join(registry.encode_body(fields)))


def build_messages(*roles):
    return [{"role": role, "content": f"{role} {index}"} for index, role in enumerate(roles)]


def build_tool_turn(call_id="call_1", **assistant_fields):
    call = {"id": call_id, "type": "function", "function": {"name": "f", "arguments": "{}"}}
    return [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": None, "tool_calls": [call], **assistant_fields},
        {"role": "tool", "tool_call_id": call_id, "content": "4"},
    ]


@pytest.mark.parametrize("provider", PROVIDERS)
def test_simulated_provider_rejects_the_unadapted_request(provider):
    history = build_tool_turn("x" * 50, reasoning_details=[{"signature": "foreign"}])
    messages = [*history, {"role": "developer", "content": "Be brief."}]
    body = {"model": "m", "messages": messages, "store": False}
    assert find_violations(provider, "chat", body)


@pytest.mark.parametrize(
    ("provider", "fields", "message"),
    [
        ("ollama", {"tools": TOOLS, "tool_choice": "required"}, "tool_choice"),
        ("ollama", {"tools": TOOLS, "tool_choice": "none"}, "tool_choice"),
        ("ollama", {"n": 2}, "'n'"),
        ("ollama", {"messages": [{"role": "user", "content": "word " * 4000}]}, "context_tokens"),
        ("gemini", {"logit_bias": {"1": 5}}, "logit_bias"),
        ("gemini", {"frequency_penalty": 0.5}, "frequency_penalty"),
        ("groq", {"n": 2}, "'n'"),
        ("mistral", {"chat_template_kwargs": {"a": 1}}, "chat_template_kwargs"),
        ("together", {"logprobs": True, "top_logprobs": 3}, "top_logprobs"),
    ],
)
def test_unsupported_request_skips_a_draft_and_reaches_the_last_tier(provider, fields, message):
    request = build_request("chat", **fields)
    with pytest.raises(UnsupportedFeatureError, match=message):
        build_body(provider, request)
    assert fields.items() <= build_body(provider, request, "answer").items()


@pytest.mark.parametrize(("provider", "limit"), [("openai", 4), ("groq", 4), ("gemini", 5)])
def test_stop_sequences_above_the_limit_are_never_sent(provider, limit):
    stops = [f"END{index}" for index in range(limit + 1)]
    assert build_body(provider, build_request("messages", stop_sequences=stops[1:]))["stop"]
    with pytest.raises(UnsupportedFeatureError, match=f"more than {limit} items in 'stop'"):
        build_body(provider, build_request("messages", stop_sequences=stops), "answer")


@pytest.mark.parametrize("provider", PROVIDERS)
def test_mutated_request_is_adapted_or_raises_request_error(provider):
    rng, targets, adapted_count = random.Random(provider), build_targets(provider), 0
    history = build_tool_turn(reasoning="Hm", refusal="No", annotations=[])
    question = {"role": "user", "name": "ada", "content": [{"type": "text", "text": "Hi"}]}
    messages = [*build_messages("system", "developer"), *history, question]
    valid_fields = {"messages": messages, "tools": TOOLS, "stop": ["a"], "service_tier": "flex"}
    for _ in range(200):
        body = json.dumps(mutate_tree({"model": "m", **valid_fields}, rng)).encode()
        with suppress(RequestError):
            request = registry.get_dialect("chat").parse_request(body, {})
            _, fields = registry.select_target(Call("m", request, "answer"), targets, live=False)
            adapted_count += "model" in json.loads(b"".join(registry.encode_body(fields)))
    assert adapted_count > 10


def test_empty_unknown_field_is_dropped_and_params_are_kept():
    request = build_request("chat", frequency_penalty=0, logprobs=None, seed=1)
    body = build_body("gemini", request, params={"seed": 2, "new_field": 1})
    assert body.keys() == {"model", "messages", "seed", "new_field"}
    assert body["seed"] == 2


def test_embeddings_are_not_subject_to_chat_rules():
    request = registry.get_dialect("embeddings").parse_request(b'{"model":"m","input":"Hi"}', {})
    assert build_body("gemini", request, "answer")["input"] == "Hi"


def test_mistral_is_sent_random_seed_and_a_name_as_text():
    messages = [{"role": "user", "name": "ada", "content": "Hi"}]
    body = build_body("mistral", build_request("chat", seed=0, temperature=2, messages=messages))
    assert (body["random_seed"], body["temperature"]) == (0, 1.5)
    assert [part["text"] for part in body["messages"][0]["content"]] == ["ada:", "Hi"]
    assert not find_violations("mistral", "chat", body)


def test_together_is_sent_integer_logprobs():
    logprobs = build_body("together", build_request("chat"), logprobs=True)["logprobs"]
    assert (type(logprobs), logprobs) == (int, 1)


@pytest.mark.parametrize("source_field", ["reasoning", "reasoning_content"])
@pytest.mark.parametrize(
    ("provider", "expected_field"), [("deepseek", "reasoning_content"), ("ollama", "reasoning")]
)
def test_reasoning_is_sent_in_the_providers_field(provider, expected_field, source_field):
    request = build_request("chat", messages=build_tool_turn(**{source_field: "Hm"}))
    message = build_body(provider, request)["messages"][1]
    assert {k: v for k, v in message.items() if "reasoning" in k} == {expected_field: "Hm"}


def test_gemini_keeps_its_own_signature_on_parallel_calls():
    messages = build_tool_turn()
    calls = messages[1]["tool_calls"]
    calls.append(calls[0] | {"id": "call_2"})
    calls[0]["extra_content"] = {"google": {"thought_signature": "own"}}
    assert build_body("gemini", build_request("chat", messages=messages))["messages"] == messages


def test_gemini_2_is_sent_no_placeholder_signature():
    request = build_request("chat", messages=build_tool_turn())
    assert build_body("gemini", request, model="gemini-2.5-pro")["messages"] == build_tool_turn()


def test_template_server_is_sent_one_system_message():
    request = build_request(
        "chat", messages=build_messages("system", "developer", "user", "system")
    )
    assert build_body("vllm", request)["messages"] == [
        {"role": "system", "content": "system 0\n\ndeveloper 1"},
        {"role": "user", "content": "user 2"},
        {"role": "user", "content": "system 3"},
    ]


@pytest.mark.parametrize("provider", ["openai", "gemini", "mistral", "vllm", "deepseek"])
def test_large_valid_prompt_is_not_copied(provider):
    request = build_request("chat", messages=[{"role": "user", "content": "word " * 10_000}])
    _, fields = registry.select_target(Call("m", request), build_targets(provider), live=False)
    assert fields["messages"] is request.fields["messages"]


@pytest.mark.parametrize(
    ("roles", "expected_roles"),
    [
        ("system user system assistant user", "user system assistant user"),
        ("system user assistant system user", "user assistant user system"),
        ("system user assistant system", "user assistant user"),
    ],
)
def test_later_system_message_does_not_change_claudes_prefix(roles, expected_roles):
    request = build_request("chat", messages=build_messages(*roles.split()))
    body = build_body("anthropic", request)
    assert body["system"] == [{"type": "text", "text": "system 0"}]
    assert [turn["role"] for turn in body["messages"]] == expected_roles.split()
    assert len(build_body("anthropic", request, model="claude-haiku-4-5")["system"]) == 2


def test_cache_write_request_reaches_only_the_last_tier():
    request = build_request("messages", max_tokens=0)
    assert build_body("anthropic", request, "answer", max_output_tokens=900)["max_tokens"] == 0
    assert build_body("deepseek", request, "answer", max_output_tokens=900)["max_tokens"] == 1
    assert not request.is_auditable
    with pytest.raises(UnsupportedFeatureError, match="max_tokens"):
        build_body("anthropic", request)


@pytest.mark.parametrize(("temperature", "expected"), [(0.7, 0.7), (1.8, 1)])
def test_converted_temperature_is_in_the_range_of_messages(temperature, expected):
    request = build_request("chat", temperature=temperature)
    assert build_upstream_body(request, "messages")["temperature"] == expected


def test_converted_token_limit_is_in_the_range_of_openai_responses():
    request = build_request("messages", max_tokens=1)
    assert build_body("openai", request, "answer", api="responses")["max_output_tokens"] == 16
    with pytest.raises(UnsupportedFeatureError, match="max_output_tokens"):
        build_body("openai", request, api="responses")


@pytest.mark.parametrize(
    "system",
    [
        f"{BILLING_HEADER}\n\nBe brief.",
        [{"type": "text", "text": BILLING_HEADER}, {"type": "text", "text": "Be brief."}],
    ],
)
def test_billing_header_reaches_only_anthropic(system):
    request = build_request("messages", system=system)
    assert build_body("anthropic", request)["system"] == system
    assert build_upstream_body(request, "chat")["messages"][0]["content"] == "Be brief."
    expected_blocks = [{"type": "text", "text": "Be brief."}]
    assert build_upstream_body(request, "messages")["system"] == expected_blocks


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_user_and_service_tier_are_converted_in_both_directions(api):
    openai_fields = {"user": "u1", "service_tier": "default"}
    anthropic_fields = {"metadata": {"user_id": "u1"}, "service_tier": "standard_only"}
    to_messages = build_upstream_body(build_request(api, **openai_fields), "messages")
    assert anthropic_fields.items() <= to_messages.items()
    from_messages = build_upstream_body(build_request("messages", **anthropic_fields), api)
    assert openai_fields.items() <= from_messages.items()


def test_email_address_is_hashed_and_flex_is_omitted_for_messages():
    request = build_request("chat", user="ada@example.com", service_tier="flex")
    body = build_upstream_body(request, "messages")
    assert len(bytes.fromhex(body["metadata"]["user_id"])) == 32
    assert "service_tier" not in body


def build_logprobs(tokens, logprob):
    return [{"token": token, "logprob": logprob} for token in tokens]


@pytest.mark.parametrize("marker_tokens", [["</think>"], ["</", "think", ">"]])
def test_sglang_reasoning_tokens_are_not_scored(marker_tokens):
    body = VendorResponse("4", thinking="Hm").build_body("chat", {"model": "m"})
    tokens = build_logprobs(["Hm", *marker_tokens], -5) + build_logprobs(["4"], -0.5)
    body["choices"][0]["logprobs"] = {"content": tokens}
    call, [target] = Call("m", build_request("chat")), build_targets("sglang")
    assert registry.parse_response(call, target, json.dumps(body).encode()).logprobs == (-0.5,)


def test_sglang_streamed_reasoning_tokens_are_not_scored():
    relay = registry.create_relay(Call("m", build_request("chat")), build_targets("sglang")[0])
    for field, logprob in (("reasoning_content", -5), ("content", -0.5)):
        chunk = build_chunk({field: "4"})
        chunk["choices"][0]["logprobs"] = {"content": build_logprobs(["4"], logprob)}
        relay.feed_event(*sse.EventSplitter().feed_chunk(encode_event("chat", chunk)))
    assert relay.logprobs == [-0.5]
