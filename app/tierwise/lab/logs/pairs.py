"""Extracts entries from request and response pairs, bare request bodies and fine-tuning rows."""

from typing import Any

from tierwise.core.response import Usage
from tierwise.lab.logs.cells import decode_cell, decode_object, get_first_value, parse_token_count
from tierwise.lab.logs.parameters import API_PARAMETERS, TASK_PARAMETERS, select_parameters
from tierwise.lab.logs.records import JsonObject, LogEntry, SkipCause, SkippedRowError
from tierwise.lab.logs.requests import build_body, is_conversation
from tierwise.lab.logs.responses import (
    convert_message,
    decode_output,
    decode_response,
    format_error,
)

REQUEST_COLUMNS = ("request", "request_body", "requestbody")
PROMPT_COLUMNS = ("messages", "prompt", "question", "input")
_RESPONSE_COLUMNS = ("response", "response_body", "responsebody", "chunks")
OUTPUT_COLUMNS = (*_RESPONSE_COLUMNS, "output", "completion")
_TIME_COLUMNS = ("timestamp", "@timestamp", "time", "ts", "created_at", "createdat", "created")
_ENDPOINT_FIELDS = ("url", "path", "endpoint")


def is_pair(values: JsonObject) -> bool:
    request = get_first_value(values, *REQUEST_COLUMNS)
    if request is None:
        return False
    return get_first_value(values, *PROMPT_COLUMNS) is None or is_conversation(request)


def extract_pair(values: JsonObject) -> LogEntry:
    body = decode_object(get_first_value(values, *REQUEST_COLUMNS), "request")
    endpoint = get_first_value(values, *_ENDPOINT_FIELDS)
    if "body" in body:
        endpoint = endpoint or get_first_value(body, *_ENDPOINT_FIELDS)
        body = decode_object(body["body"], "request.body")
    check_status(values)
    return LogEntry(
        body,
        unwrap_response(get_first_value(values, *_RESPONSE_COLUMNS)),
        usage=extract_usage(values),
        time=get_first_value(values, *_TIME_COLUMNS),
        endpoint=str(endpoint or ""),
    )


def extract_bare_request(values: JsonObject) -> LogEntry:
    """Extract a row whose columns are the request's own fields."""
    prompt = get_first_value(values, *PROMPT_COLUMNS)
    if prompt is None:
        columns = ", ".join(values)[:120]
        raise ValueError(f"it has no `request`, `messages` or `prompt`; its fields are: {columns}")
    if "messages" in values and isinstance(prompt, str) and not is_conversation(prompt):
        raise ValueError("`messages` is not a JSON list of messages")
    parameters = select_parameters(values, API_PARAMETERS if "model" in values else TASK_PARAMETERS)
    body = build_body(prompt, parameters)
    if "messages" in body:
        body["messages"] = _convert_history(body["messages"])
        if isinstance(body.get("system"), str) and "model" not in body:
            body["messages"].insert(0, {"role": "system", "content": body.pop("system")})
    return LogEntry(
        body,
        decode_output(get_first_value(values, *OUTPUT_COLUMNS, "preferred_output")),
        usage=extract_usage(values),
        time=get_first_value(values, *_TIME_COLUMNS),
    )


def _convert_history(messages: list[Any]) -> list[Any]:
    """The last message keeps its `weight`, which decides whether it is the response."""
    return [convert_message(m) if isinstance(m, dict) else m for m in messages[:-1]] + messages[-1:]


def unwrap_response(value: Any) -> Any:
    """Decode a response, which may be the `body` of an HTTP response."""
    response = decode_cell(value)
    if isinstance(response, dict) and "body" in response:
        check_status(response)
        response = decode_cell(response["body"])
    return None if response == "null" else decode_response(response)


def check_status(values: JsonObject) -> None:
    status = str(get_first_value(values, "status_code", "statuscode", "status")).lower()
    if status in ("error", "failed", "failure") or (status[:3].isdigit() and status[0] in "45"):
        raise SkippedRowError(SkipCause.FAILED, f"the call failed with status {status[:40]}")
    error = decode_cell(values.get("error"))
    if error and str(error).lower() not in ("null", "none", "false", "0"):
        raise SkippedRowError(SkipCause.FAILED, f"the call failed: {format_error(error)}")


def extract_usage(values: JsonObject) -> Usage | None:
    """Return the counts in the row's own columns or its `usage`, if it has any."""
    usage = decode_cell(values.get("usage"))
    counts = usage if isinstance(usage, dict) else values
    prompt, completion = (
        parse_token_count(get_first_value(counts, *names), names[0])
        for names in (("prompt_tokens", "input_tokens"), ("completion_tokens", "output_tokens"))
    )
    return Usage(prompt, completion) if prompt else None
