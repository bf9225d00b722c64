"""Validates a `LogEntry` of any format, and separates its response from its prompt."""

from msgspec.structs import replace

from tierwise.core.request import Request
from tierwise.core.response import ModelResponse
from tierwise.lab.logs.records import JsonObject, LogEntry
from tierwise.lab.logs.requests import (
    detect_dialect,
    get_endpoint_dialect,
    get_objects,
    parse_request,
)
from tierwise.lab.logs.responses import parse_response


def parse_entry(entry: LogEntry) -> tuple[Request, ModelResponse | None]:
    dialect = get_endpoint_dialect(entry.endpoint) if entry.endpoint else None
    body, response = entry.body, parse_response(entry.response)
    dialect = dialect or detect_dialect(body, response.dialect if response else None)
    if response or not entry.allows_prefill:
        body, response = _split_final_turn(body, response)
    request = parse_request(body, dialect, entry.model or (response.model if response else ""))
    if response and not response.model:
        response = replace(response, model=entry.model or request.model)
    if response and response.usage.estimated and entry.usage:
        response = replace(response, usage=entry.usage)
    return request, response


def _split_final_turn(
    body: JsonObject, response: ModelResponse | None
) -> tuple[JsonObject, ModelResponse | None]:
    """Remove a final assistant turn, unless it is a prefill: one that differs from `response`."""
    name = "messages" if "messages" in body else "input"
    items = get_objects(body.get(name))
    start = len(items)
    while start and _is_model_output(items[start - 1]):
        start -= 1
    if start == len(items):
        return body, response
    turn = items[start:]
    # In a fine-tuning file, a weight of 0 marks a message that is not an example to learn.
    turn = [item for item in turn if item.get("weight") != 0]
    final = parse_response(turn if name == "input" and len(turn) > 1 else turn and turn[-1])
    if response and final and _get_content(final) != _get_content(response):
        return body, response
    return {**body, name: body[name][: start - len(items)]}, response or final


def _is_model_output(item: JsonObject) -> bool:
    is_output_item = item.get("type") in ("reasoning", "function_call", "custom_tool_call")
    return is_output_item or item.get("role") == "assistant"


def _get_content(response: ModelResponse) -> tuple[str, list[str]]:
    return response.text.strip(), [call.name for call in response.tool_calls]
