"""Parses a complete Chat Completions response, and encodes one as a body or as events."""

import time
from secrets import token_hex
from typing import Any

import msgspec
from msgspec import Raw
from msgspec.json import encode
from msgspec.structs import replace

from tierwise.core.errors import InvalidResponseError
from tierwise.core.request import RawFields, Request, encode_raw
from tierwise.core.response import FinishReason, ModelResponse, ToolCall, Usage
from tierwise.dialects import provenance, sse
from tierwise.dialects.chat import signatures, wire
from tierwise.dialects.chat.request import includes_usage
from tierwise.dialects.chat.responses_body import unwrap_custom_calls
from tierwise.dialects.reported_errors import build_reported_error
from tierwise.dialects.stream_reader import decode_response, parse_finish_reason

DONE_EVENT = sse.encode_event(b"[DONE]")

_NULL = Raw(b"null")
_STANDARD_FINISH_REASONS = ("stop", "tool_calls", "length", "content_filter", "function_call")
_FIELDS_DECODER, _OBJECTS_DECODER = (
    msgspec.json.Decoder(RawFields),
    msgspec.json.Decoder(list[RawFields] | None),
)


def _decode_fields(data: bytes | Raw) -> RawFields:
    return decode_response(_FIELDS_DECODER, data, "a chat completion")


def _decode_objects(data: Raw) -> list[RawFields]:
    return decode_response(_OBJECTS_DECODER, data, "a chat completion") or []


def parse_response(data: bytes, issuer: str) -> ModelResponse:
    body = wire.parse_body(data)
    if not body.choices:
        raise InvalidResponseError("its response has no choices")
    usage = body.read_usage()
    first, *others = [_read_choice(choice, usage, body.model or "") for choice in body.choices]
    message = body.choices[0].message
    has_signable_content = message and (
        first.reasoning or first.tool_calls or message.reasoning_details
    )
    signature = (
        signatures.encode_message_signature(message, issuer)
        if message and has_signable_content
        else ""
    )
    for choice in body.choices:
        if not _is_standard(choice):
            data = _normalize_body(data, body.choices, [first, *others])
            break
    return replace(first, others=tuple(others), body=data, seal=signature)


def _is_standard(choice: wire.ChatWireChoice) -> bool:
    message = choice.message
    assert message
    if choice.finish_reason not in _STANDARD_FINISH_REASONS or isinstance(message.content, list):
        return False
    return not message.tool_calls or all(
        call.function_call.arguments for call in message.tool_calls
    )


def _normalize_body(
    data: bytes, choices: list[wire.ChatWireChoice], responses: list[ModelResponse]
) -> bytes:
    """Rewrite a provider's own spellings as the ones that OpenAI clients expect."""
    fields = _decode_fields(data)
    raw_choices = _decode_objects(fields["choices"])
    for raw_choice, choice, response in zip(raw_choices, choices, responses, strict=True):
        assert choice.message
        if reason := normalize_finish_reason(choice.finish_reason, response.finish):
            raw_choice["finish_reason"] = encode_raw(reason)
        message, content = _decode_fields(raw_choice["message"]), choice.message.content
        if isinstance(content, list) and all(part.text is not None for part in content):
            message["content"] = encode_raw(response.text)
        if choice.message.tool_calls:
            raw_calls = _decode_objects(message["tool_calls"])
            for raw_call, call in zip(raw_calls, choice.message.tool_calls, strict=True):
                if call.function and not call.function.arguments and response.finish != "length":
                    raw_call["function"] = encode_raw(
                        {"name": call.function.name, "arguments": "{}"}
                    )
            message["tool_calls"] = encode_raw(raw_calls)
        raw_choice["message"] = encode_raw(message)
    return encode({**fields, "choices": raw_choices})


def normalize_finish_reason(reason: str | None, finish: FinishReason) -> str | None:
    """Return the standard spelling of `reason`, or None if it is standard or unrecognized."""
    return None if reason in _STANDARD_FINISH_REASONS or finish == "unknown" else finish


def _read_choice(choice: wire.ChatWireChoice, usage: Usage, model: str) -> ModelResponse:
    if choice.error:
        raise build_reported_error(choice.error)
    message = choice.message
    if message is None:
        raise InvalidResponseError("its response has no message")
    calls = message.calls
    if choice.finish_reason:
        finish = parse_finish_reason(choice.finish_reason)
    else:
        finish = "tool_calls" if calls else "stop"
    return ModelResponse(
        text=message.text,
        tool_calls=tuple([_read_call(call, finish) for call in calls]),
        refusal=message.refusal_text,
        finish=finish,
        finish_inferred=not choice.finish_reason,
        logprobs=choice.logprobs.get_values() if choice.logprobs else None,
        usage=usage,
        model=model,
        reasoning=message.reasoning_text,
    )


def _read_call(call: wire.ChatWireToolCall, finish: FinishReason) -> ToolCall:
    # Some servers send "" as the arguments of a function that has no parameters.
    default = "" if call.custom or finish == "length" else "{}"
    return ToolCall(
        call.function_call.name or "", call.function_call.arguments_text or default, call.id or ""
    )


def encode_body(request: Request, response: ModelResponse) -> bytes:
    if request.custom_tools:
        response = unwrap_custom_calls(response, request.custom_tools)
    if response.body is None or response.dialect != "chat":
        return _render_body(response)
    if not _needs_signature(response) and (
        request.requests_logprobs or b'"logprobs"' not in response.body
    ):
        return response.body
    fields, choices = _unpack_body(request, response)
    return encode({**fields, "choices": choices})


def encode_events(request: Request, response: ModelResponse) -> bytes:
    """Encode the complete `response` as an event stream."""
    if request.custom_tools:
        response = unwrap_custom_calls(response, request.custom_tools)
    fields, choices = _unpack_body(request, response)
    usage = fields.pop("usage", None)
    fields["object"] = Raw(b'"chat.completion.chunk"')
    chunks: list[dict[str, Any]] = []
    for index, choice in enumerate(choices):
        delta: dict[str, Any] = _decode_fields(choice.pop("message"))
        delta.pop("role", None)
        if calls := _decode_objects(delta.pop("tool_calls", _NULL)):
            delta["tool_calls"] = [
                {**call, "index": call_index} for call_index, call in enumerate(calls)
            ]
        step = {"index": index, "logprobs": None, "finish_reason": None}
        steps: tuple[dict[str, Any], ...] = (
            {**step, "delta": {"role": "assistant"}},
            {**step, "delta": delta, "logprobs": choice.pop("logprobs", None)},
            {**step, **choice, "delta": {}},
        )
        chunks += [{**fields, "choices": [step]} for step in steps]
    if includes_usage(request):
        chunks.append({**fields, "choices": [], "usage": usage or render_usage(response.usage)})
    # An indented body leaves line breaks inside raw values; in JSON they are only whitespace.
    return (
        b"".join([sse.encode_event(encode(chunk).translate(None, b"\r\n")) for chunk in chunks])
        + DONE_EVENT
    )


def _unpack_body(request: Request, response: ModelResponse) -> tuple[RawFields, list[RawFields]]:
    """Return the body's fields and choices, without logprobs that the client did not request."""
    fields = _decode_fields(
        (response.dialect == "chat" and response.body) or _render_body(response)
    )
    choices = _decode_objects(fields["choices"])
    if not request.requests_logprobs:
        for choice in choices:
            choice["logprobs"] = _NULL
    if _needs_signature(response):
        message = _decode_fields(choices[0]["message"])
        choices[0]["message"] = encode_raw({**message, "reasoning_signature": response.seal})
    return fields, choices


def _needs_signature(response: ModelResponse) -> bool:
    return bool(response.issuer and response.seal and provenance.is_signed(response.seal))


def _render_body(response: ModelResponse) -> bytes:
    choices = [
        {
            "index": index,
            "message": render_message(choice),
            "finish_reason": get_finish_reason(choice),
        }
        for index, choice in enumerate((response, *response.others))
    ]
    return encode(
        {
            "id": f"chatcmpl-{token_hex(12)}",
            "object": "chat.completion",
            "created": int(time.time()),
            "model": response.model,
            "choices": choices,
            "usage": render_usage(response.usage),
        }
    )


def get_finish_reason(response: ModelResponse) -> str:
    # A response with an unknown finish reason must not appear complete.
    return "length" if response.finish == "unknown" else response.finish


def render_message(response: ModelResponse) -> dict[str, Any]:
    message: dict[str, Any] = {
        "role": "assistant",
        "content": response.text or None,
        "refusal": response.refusal,
    }
    if response.reasoning:
        message["reasoning_content"] = response.reasoning
    if response.seal and provenance.is_signed(response.seal):
        message["reasoning_signature"] = response.seal
    if response.tool_calls:
        message["tool_calls"] = [
            {
                "id": call.id or f"call_{token_hex(12)}",
                "type": "function",
                "function": {"name": call.name, "arguments": call.arguments},
            }
            for call in response.tool_calls
        ]
    return message


def render_usage(usage: Usage) -> dict[str, Any]:
    return {
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.completion,
        "total_tokens": usage.prompt + usage.completion,
        "prompt_tokens_details": {
            "cached_tokens": usage.cached,
            "cache_write_tokens": usage.cache_written,
        },
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
    }
