"""Sends a request through each official SDK, and normalizes the response."""

import json
from dataclasses import dataclass, field
from functools import cache

import anthropic
import openai

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
_FUNCTION = {"name": "weather", "parameters": SCHEMA}
TOOLS = {
    "chat": [{"type": "function", "function": _FUNCTION}],
    "responses": [{"type": "function", "strict": False, **_FUNCTION}],
    "messages": [{"name": "weather", "input_schema": SCHEMA}],
}
ERRORS = (openai.APIError, anthropic.APIError)


@dataclass
class SdkResponse:
    text: str
    calls: list  # of (name, arguments)
    finish_reason: str  # `done`, `tools` or `truncated`
    usage: tuple  # prompt, cached, completion
    model: str
    headers: dict = field(repr=False)
    parsed: object = field(repr=False)

    @property
    def route(self):
        return self.headers["x-tierwise-tier"], self.headers["x-tierwise-reason"]


@cache
def get_sdk_client(api, url):
    """Return a client that validates every body and event against the SDK's types."""
    settings = {"api_key": "unused", "max_retries": 0, "_strict_response_validation": True}
    if api == "messages":
        return anthropic.Anthropic(base_url=url, **settings)
    return openai.OpenAI(base_url=f"{url}/v1", **settings)


def send_request(proxy, api, model, stream=False, turns="Where?", tools=False, limit=200, **fields):
    turns = [{"role": "user", "content": turns}] if isinstance(turns, str) else turns
    fields |= {"model": model, "tools": TOOLS[api]} if tools else {"model": model}
    return _API_CALLERS[api](get_sdk_client(api, proxy.url), stream, turns, limit, fields)


def build_tool_turns(api, result):
    """Return the turns that a client appends after running the tools, as in the SDK's examples."""
    parsed = result.parsed
    if api == "chat":
        message = parsed.choices[0].message
        results = [
            {"role": "tool", "tool_call_id": c.id, "content": "sunny"} for c in message.tool_calls
        ]
        return [message.model_dump(exclude_none=True), *results]
    if api == "messages":
        calls = [block.id for block in parsed.content if block.type == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": c, "content": "sunny"} for c in calls]
        return [
            {"role": "assistant", "content": parsed.content},
            {"role": "user", "content": results},
        ]
    calls = [item.call_id for item in parsed.output if item.type == "function_call"]
    results = [{"type": "function_call_output", "call_id": c, "output": "sunny"} for c in calls]
    return [*parsed.output, *results]


def _call_chat(client, stream, turns, limit, fields):
    fields |= {"messages": turns, "max_completion_tokens": limit}
    create = client.chat.completions.with_raw_response.create
    if stream:
        response = create(stream=True, stream_options={"include_usage": True}, **fields)
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in response.parse():
            state.handle_chunk(chunk)
        parsed = state.current_completion_snapshot
    else:
        parsed = (response := create(**fields)).parse()
    choice, usage = parsed.choices[0], parsed.usage
    assert not choice.logprobs
    calls = [c.function for c in choice.message.tool_calls or ()]
    return SdkResponse(
        choice.message.content or "",
        [(call.name, json.loads(call.arguments)) for call in calls],
        {"stop": "done", "tool_calls": "tools", "length": "truncated"}[choice.finish_reason],
        (usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens, usage.completion_tokens),
        parsed.model,
        response.headers,
        parsed,
    )


def _call_responses(client, stream, turns, limit, fields):
    fields = {"store": False, **fields, "input": turns, "max_output_tokens": limit}
    if stream:
        with client.responses.stream(**fields) as accumulator:
            events, response = list(accumulator), accumulator._response
        parsed = events[-1].response
        assert events[-1].type == f"response.{parsed.status}"
        assert [event.sequence_number for event in events] == list(range(len(events)))
        deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
        assert "".join(deltas) == parsed.output_text
    else:
        parsed = (response := client.responses.with_raw_response.create(**fields)).parse()
    assert not any(p.logprobs for i in parsed.output if i.type == "message" for p in i.content)
    calls = [(i.name, json.loads(i.arguments)) for i in parsed.output if i.type == "function_call"]
    is_truncated = (
        parsed.status == "incomplete" and parsed.incomplete_details.reason == "max_output_tokens"
    )
    usage = parsed.usage
    return SdkResponse(
        parsed.output_text,
        calls,
        "truncated" if is_truncated else {"completed": "tools" if calls else "done"}[parsed.status],
        (usage.input_tokens, usage.input_tokens_details.cached_tokens, usage.output_tokens),
        parsed.model,
        response.headers,
        parsed,
    )


def _call_messages(client, stream, turns, limit, fields):
    fields |= {"messages": turns, "max_tokens": limit}
    if stream:
        with client.messages.stream(**fields) as accumulator:
            assert list(accumulator)[-1].type == "message_stop"
            parsed, response = accumulator.get_final_message(), accumulator.response
    else:
        parsed = (response := client.messages.with_raw_response.create(**fields)).parse()
    usage, cached = parsed.usage, parsed.usage.cache_read_input_tokens
    return SdkResponse(
        "".join(block.text for block in parsed.content if block.type == "text"),
        [(block.name, block.input) for block in parsed.content if block.type == "tool_use"],
        {"end_turn": "done", "tool_use": "tools", "max_tokens": "truncated"}[parsed.stop_reason],
        (usage.input_tokens + cached, cached, usage.output_tokens),
        parsed.model,
        response.headers,
        parsed,
    )


_API_CALLERS = {"chat": _call_chat, "responses": _call_responses, "messages": _call_messages}
