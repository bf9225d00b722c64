"""Simulated providers that reject what the real ones reject. None of this reads presets.yaml.

The rules come from each provider's SDK, documentation or reported error messages.
"""

import json
import re
from dataclasses import dataclass
from itertools import count, pairwise

from aiohttp import web

from tests.dialects.vendors import VendorResponse, detect_api
from tests.upstream import strict_openai

FINAL_TEXT = "It is sunny in both cities."
_CORE_FIELDS = {"model", "messages", "stream", "max_tokens", "temperature", "top_p", "stop", "n"}
_CORE_FIELDS |= {"tools", "tool_choice", "parallel_tool_calls", "response_format"}
_CORE_FIELDS |= {"reasoning_effort", "presence_penalty", "service_tier"}
_CORE_MESSAGE_FIELDS = {"role", "content", "tool_calls", "tool_call_id"}


def get_roles(body):
    return [message["role"] for message in body["messages"]]


def get_call_turns(body):
    return [message for message in body["messages"] if message.get("tool_calls")]


def get_calls(body):
    return [call for message in get_call_turns(body) for call in message["tool_calls"]]


def check_fields(values, known_fields):
    for value in values:
        yield from (f"unknown field {name}" for name in value.keys() - known_fields)


def check_chat_history(body):
    result_ids = [m["tool_call_id"] for m in body["messages"] if m["role"] == "tool"]
    if result_ids != [call["id"] for call in get_calls(body)]:
        yield "tool results do not match the calls"


def check_no_developer_role(body):
    if "developer" in get_roles(body):
        yield "unknown role developer"


def check_openai(api, body):
    if violation := strict_openai.find_violation(api, body):
        yield violation
    if api == "chat":
        if any(len(call["id"]) > 40 for call in get_calls(body)):
            yield "tool call id above 40 characters"
        if isinstance(body.get("stop"), list) and len(body["stop"]) > 4:
            yield "more than 4 stop sequences"
        return
    if len(body.get("user", "")) > 64:
        yield "user above 64 characters"
    for item in body["input"] if isinstance(body["input"], list) else ():
        if item.get("type") == "reasoning" and item["encrypted_content"] != get_signature(body):
            yield "invalid encrypted content"


def check_anthropic(api, body):
    known_fields = {"model", "messages", "max_tokens", "stream", "system", "tools", "tool_choice"}
    known_fields |= {"metadata", "service_tier", "stop_sequences", "temperature", "top_k"}
    yield from check_fields([body], known_fields | {"thinking", "output_config", "cache_control"})
    yield from check_fields([body.get("metadata", {})], {"user_id"})
    if body.get("temperature", 1) != 1:
        yield "non-default temperature"
    if body.get("thinking", {}).get("type") == "disabled":
        yield "thinking cannot be disabled"
    if body.get("tool_choice", {}).get("type") == "any":
        yield "tool_choice any"
    if body.get("service_tier", "auto") not in ("auto", "standard_only"):
        yield "unknown service tier"
    for first, second in pairwise([None, *get_roles(body)]):
        if (second == "system" and first != "user") or (first, second) == ("system", "user"):
            yield "misplaced system message"
    contents = [m["content"] for m in body["messages"] if isinstance(m["content"], list)]
    for block in (block for content in contents for block in content):
        if block["type"] == "thinking" and block["signature"] != get_signature(body):
            yield "invalid thinking signature"
        if block["type"] == "tool_use" and not re.fullmatch(r"[a-zA-Z0-9_-]+", block["id"]):
            yield "invalid tool_use id"


def check_gemini(api, body):
    yield from check_fields([body], _CORE_FIELDS | {"stream_options", "max_completion_tokens"})
    yield from check_fields(body["messages"], _CORE_MESSAGE_FIELDS | {"name"})
    for message in get_call_turns(body):
        google = message["tool_calls"][0].get("extra_content", {}).get("google", {})
        valid_signatures = (get_signature(body), "skip_thought_signature_validator")
        if google.get("thought_signature") not in valid_signatures:
            yield "function call is missing a thought_signature"


def check_openrouter(api, body):
    for message in body["messages"]:
        for detail in message.get("reasoning_details", ()):
            if detail["signature"] != get_signature(body):
                yield "invalid reasoning signature"


def check_groq(api, body):
    extra_fields = {"stream_options", "max_completion_tokens", "seed", "user"}
    yield from check_fields([body], _CORE_FIELDS | extra_fields)
    yield from check_fields(body["messages"], _CORE_MESSAGE_FIELDS | {"name", "reasoning"})
    yield from check_fields(get_calls(body), {"id", "type", "function"})
    if body.get("service_tier", "auto") not in ("auto", "on_demand", "flex", "performance"):
        yield "unknown service tier"


def check_together(api, body):
    yield from check_no_developer_role(body)
    if isinstance(body.get("logprobs"), bool):
        yield "logprobs must be an integer"


def check_fireworks(api, body):
    yield from check_fields(body["messages"], _CORE_MESSAGE_FIELDS | {"reasoning_content"})
    if "store" in body:
        yield "unknown field store"
    yield from check_fields(get_calls(body), {"id", "type", "function"})


def check_deepseek(api, body):
    yield from check_no_developer_role(body)
    if not all(message.get("reasoning_content") for message in get_call_turns(body)):
        yield "missing reasoning_content"


def check_mistral(api, body):
    extra_fields = {"random_seed", "metadata", "prompt_cache_key", "frequency_penalty"}
    yield from check_fields([body], _CORE_FIELDS | extra_fields)
    yield from check_fields(body["messages"], _CORE_MESSAGE_FIELDS)
    yield from check_no_developer_role(body)
    if body.get("temperature", 0) > 1.5:
        yield "temperature above 1.5"
    if body.get("service_tier", "auto") not in ("auto", "priority", "fast", "standard_only"):
        yield "unknown service tier"
    if not all(re.fullmatch(r"[a-zA-Z0-9]{9}", call["id"]) for call in get_calls(body)):
        yield "tool call id must be 9 letters or digits"
    for pair in pairwise(get_roles(body)):
        if pair in (("tool", "user"), ("tool", "system"), ("assistant", "system")):
            yield f"unexpected role {pair[1]} after {pair[0]}"


def check_qwen_template(api, body):
    yield from check_no_developer_role(body)
    if "system" in get_roles(body)[1:]:
        yield "system message must be at the beginning"


def check_ollama(api, body):
    """Ollama accepts these requests, and silently ignores a part of each."""
    yield from check_no_developer_role(body)
    if body.get("tool_choice", "auto") != "auto":
        yield "tool_choice is ignored"
    if any("reasoning_content" in message for message in body["messages"]):
        yield "reasoning_content is ignored"
    if len(json.dumps(body["messages"]).split()) > 4096:
        yield "the prompt is truncated"


def get_signature(body):
    return f"signed-by-{body['model']}"


@dataclass
class Provider:
    model: str
    check_request: object
    call_id_format: str = "call_{:024d}"
    reasoning_field: str | None = None


PROVIDERS = {
    "openai": Provider("gpt-6.2-sol", check_openai),
    "azure": Provider("gpt-6.1-terra", check_openai),
    "anthropic": Provider("claude-sonnet-5-6", check_anthropic, "toolu_{:024d}"),
    "gemini": Provider("gemini-3-flash", check_gemini, "function-call-{:019d}"),
    "openrouter": Provider("z-ai/glm-5", check_openrouter, reasoning_field="reasoning"),
    "groq": Provider("openai/gpt-oss-20b", check_groq, "fc_{:036d}", "reasoning"),
    "together": Provider("moonshotai/Kimi-K2", check_together, "functions.f:{}", "reasoning"),
    "fireworks": Provider("models/glm-5", check_fireworks, reasoning_field="reasoning_content"),
    "deepseek": Provider("deepseek-v4", check_deepseek, "call_00_{:024d}", "reasoning_content"),
    "mistral": Provider("mistral-large", check_mistral, "{:09d}"),
    "vllm": Provider("Qwen3.5-27B", check_qwen_template, "chatcmpl-tool-{:032d}", "reasoning"),
    "sglang": Provider("Qwen3.5-9B", check_qwen_template, reasoning_field="reasoning_content"),
    "llama.cpp": Provider("local", check_qwen_template, "{:032d}", "reasoning_content"),
    "ollama": Provider("qwen3:8b", check_ollama, "call_{:08d}", "reasoning"),
}


def find_violations(provider, api, body):
    violations = list(PROVIDERS[provider].check_request(api, body))
    if api == "chat":
        violations += check_chat_history(body)
    text = json.dumps(body)
    if "tierwise." in text:
        violations.append("a signature of the proxy")
    if "x-anthropic-billing-header" in text and provider != "anthropic":
        violations.append("the billing header is prompt text")
    return violations


class StrictProviders:
    """A step for `ScriptedUpstream`, at the URL `/PROVIDER/TIER`.

    A `cheap` tier calls a tool in the first turn, and truncates its later responses. A `strong`
    tier calls a tool until the history has two results.
    """

    def __init__(self):
        self.violations = []
        self._call_numbers = count()

    def __call__(self, received):
        provider, tier = received.request.path.split("/")[1:3]
        api, body = detect_api(received), received.body
        if violations := find_violations(provider, api, body):
            self.violations.append((provider, violations, body))
            return web.json_response({"error": {"message": violations[0]}}, status=400)
        result_count = json.dumps(body).count("tool-output")
        if tier == "cheap" and result_count:
            return VendorResponse("It is", truncated=True)
        if result_count == 2:
            return VendorResponse(FINAL_TEXT)
        return web.json_response(self._build_call_response(provider, api, body))

    def _build_call_response(self, name, api, body):
        provider, signature = PROVIDERS[name], get_signature(body)
        thinking = "" if api == "chat" else "Look it up."
        step = VendorResponse("", calls=(("get_weather", '{"city": "Paris"}'),), thinking=thinking)
        call_id = provider.call_id_format.format(next(self._call_numbers))
        response = json.loads(json.dumps(step.build_body(api, body)).replace("call_0", call_id))
        if api != "chat":
            return response
        message = response["choices"][0]["message"]
        if provider.reasoning_field:
            message[provider.reasoning_field] = "Look it up."
        if name == "gemini":
            message["tool_calls"][0]["extra_content"] = {"google": {"thought_signature": signature}}
        elif name == "openrouter":
            message["reasoning_details"] = [{"type": "reasoning.text", "signature": signature}]
        elif name in ("openai", "azure", "vllm"):
            message |= {"refusal": None, "annotations": []}
        return response
