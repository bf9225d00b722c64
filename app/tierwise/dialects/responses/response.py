"""Parses a complete Responses body, and encodes one as a body or as events."""

import time
from secrets import token_hex
from typing import Any

import msgspec
from msgspec.json import encode

from tierwise.core.errors import InvalidResponseError
from tierwise.core.request import RawFields, Request
from tierwise.core.response import FinishReason, ModelResponse, Usage
from tierwise.dialects import provenance
from tierwise.dialects.chat.wire import ChatLogprobs
from tierwise.dialects.conversion import JsonObject
from tierwise.dialects.reported_errors import build_reported_error
from tierwise.dialects.responses import tools, wire
from tierwise.dialects.responses.events import ResponsesEventEncoder
from tierwise.dialects.stream_reader import decode_response

# A response repeats these settings of its request.
_ECHOED_FIELDS = (
    *("parallel_tool_calls", "tool_choice", "temperature", "top_p", "max_output_tokens"),
    *("metadata", "reasoning", "text", "tools"),
)
# A response with an unknown finish reason must not appear complete.
_INCOMPLETE_REASONS = {
    "length": "max_output_tokens",
    "content_filter": "content_filter",
    "unknown": None,
}
_BODY_DECODER, _JSON_DECODER = (
    msgspec.json.Decoder(wire.ResponsesWireBody),
    msgspec.json.Decoder(dict[str, Any]),
)


def parse_response(data: bytes, issuer: str) -> ModelResponse:
    body = decode_response(_BODY_DECODER, data, "a response")
    if body.error:
        raise build_reported_error(body.error)
    if body.output is None:
        raise InvalidResponseError("its response has no output")
    parts = [part for item in body.output if item.type == "message" for part in item.content or ()]
    calls = tuple([item.tool_call for item in body.output if item.type in wire.TOOL_CALL_TYPES])
    reasoning_items = [item for item in body.output if item.type == "reasoning"]
    return ModelResponse(
        text="".join([part.text for part in parts]),
        tool_calls=calls,
        refusal="".join([part.refusal for part in parts]) or None,
        finish=body.get_finish_reason(bool(calls)),
        logprobs=ChatLogprobs(
            [token for part in parts for token in part.logprobs or ()]
        ).get_values(),
        usage=body.read_usage(),
        model=body.model or "",
        body=data,
        dialect="responses",
        reasoning="".join([item.reasoning for item in reasoning_items]),
        seal="".join(
            [
                provenance.encode_signature(issuer, item.get_signed_reasoning(bool(body.store)))
                for item in reasoning_items
            ]
        ),
    )


def encode_body(request: Request, response: ModelResponse) -> bytes:
    body = response.body if response.dialect == "responses" else None
    if (
        body is not None
        and not response.issuer
        and (request.requests_logprobs or not response.logprobs)
    ):
        return body
    return encode(_build_body(request, response))


def encode_events(request: Request, response: ModelResponse) -> bytes:
    """Encode the complete `response` as an event stream."""
    body, events = _build_body(request, response), ResponsesEventEncoder()
    return b"".join(
        [
            events.encode_start(body),
            *map(events.encode_item, body["output"]),
            events.encode_end(body),
        ]
    )


def _build_body(request: Request, response: ModelResponse) -> JsonObject:
    if response.body is None or response.dialect != "responses":
        return build_envelope(request.fields, response) | {
            "output": _build_output(request, response)
        }
    body = decode_response(_JSON_DECODER, response.body, "a response")
    if response.issuer:
        body["id"] = provenance.encode_response_id(response.issuer, body.get("id") or "")
    for item in body["output"]:
        if response.issuer and item["type"] == "reasoning":
            # An item that is neither encrypted nor stored cannot be sent back to its issuer.
            is_reusable = item.get("encrypted_content") or body.get("store") is not False
            item["encrypted_content"] = provenance.encode_signature(
                response.issuer, item if is_reusable else None
            )
        for part in () if request.requests_logprobs else item.get("content") or ():
            if part.get("logprobs"):
                part["logprobs"] = []
    return body


def build_envelope(fields: RawFields, response: ModelResponse) -> JsonObject:
    """Build a response object with an empty `output`."""
    return {
        "id": provenance.encode_response_id(provenance.UNSTORED_ISSUER, token_hex(12)),
        "object": "response",
        "created_at": int(time.time()),
        "model": response.model,
        "output": [],
        "error": None,
        "store": False,
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        **{name: fields[name] for name in _ECHOED_FIELDS if name in fields},
        **build_final_fields(response),
    }


def build_final_fields(response: ModelResponse) -> JsonObject:
    is_incomplete = response.finish in _INCOMPLETE_REASONS
    return {
        "status": "incomplete" if is_incomplete else "completed",
        "incomplete_details": {"reason": _INCOMPLETE_REASONS[response.finish]}
        if is_incomplete
        else None,
        "usage": _render_usage(response.usage),
    }


def _build_output(request: Request, response: ModelResponse) -> list[JsonObject]:
    items = (
        [build_reasoning_item(generate_item_id("rs"), response.reasoning, response.seal)]
        if response.seal
        else []
    )
    parts = [build_text_part(response.text)] if response.text else []
    if response.refusal:
        parts.append(build_refusal_part(response.refusal))
    if parts:
        items.append(build_message_item(generate_item_id("msg"), parts))
    declared_tools = tools.get_declared_tools(request.fields) if response.tool_calls else {}
    for call in response.tool_calls:
        tool = declared_tools.get(call.name) or tools.DeclaredTool(call.name)
        items.append(
            tools.build_call_item(
                tool, generate_item_id("fc"), call.id or generate_item_id("call"), call.arguments
            )
        )
    if items:
        mark_if_incomplete(items[-1], response.finish)
    return items


def mark_if_incomplete(last_item: JsonObject, finish: FinishReason) -> None:
    if finish in _INCOMPLETE_REASONS and "status" in last_item:
        last_item["status"] = "incomplete"


def generate_item_id(kind: str) -> str:
    return f"{kind}{provenance.GENERATED_ITEM_MARKER}{token_hex(10)}"


def build_text_part(text: str) -> JsonObject:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def build_refusal_part(text: str) -> JsonObject:
    return {"type": "refusal", "refusal": text}


def build_message_item(item_id: str, parts: list[JsonObject]) -> JsonObject:
    message = {"type": "message", "id": item_id, "role": "assistant", "status": "completed"}
    return {**message, "content": parts}


def build_reasoning_item(item_id: str, text: str, signature: str) -> JsonObject:
    summary = [{"type": "summary_text", "text": text}]
    return {"type": "reasoning", "id": item_id, "summary": summary, "encrypted_content": signature}


def _render_usage(usage: Usage) -> JsonObject:
    return {
        "input_tokens": usage.prompt,
        "input_tokens_details": {
            "cached_tokens": usage.cached,
            "cache_write_tokens": usage.cache_written,
        },
        "output_tokens": usage.completion,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning},
        "total_tokens": usage.prompt + usage.completion,
    }
