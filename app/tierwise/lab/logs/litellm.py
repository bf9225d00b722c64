"""Extracts entries from LiteLLM's spend logs and its `StandardLoggingPayload`."""

import re

from msgspec.json import encode

from tierwise.lab.logs.cells import decode_cell, decode_object, get_first_value
from tierwise.lab.logs.pairs import check_status, extract_usage
from tierwise.lab.logs.parameters import select_parameters
from tierwise.lab.logs.records import JsonObject, LogEntry, SkipCause, SkippedRowError
from tierwise.lab.logs.requests import build_body
from tierwise.lab.logs.responses import decode_response

_GENERATION_CALL_TYPE = re.compile(r"a?(?:completion|responses)|a?anthropic_messages")
_OMISSION_MARKERS = (
    *(b"redacted-by-litellm", b"(litellm_truncated skipped ", b"...truncated by litellm"),
    *(b"[base64_data truncated: ", b"... (truncated "),
)


def is_litellm_row(values: JsonObject) -> bool:
    return "proxy_server_request" in values or (
        "call_type" in values and ("starttime" in values or "model_parameters" in values)
    )


def extract_litellm_row(values: JsonObject) -> LogEntry:
    check_status(values)
    call_type = str(values.get("call_type") or "completion")
    if not _GENERATION_CALL_TYPE.fullmatch(call_type):
        raise SkippedRowError(SkipCause.NOT_GENERATION, f"its `call_type` is {call_type[:40]}")
    if str(values.get("cache_hit")).lower() == "true":
        raise SkippedRowError(SkipCause.CACHE_HIT, "LiteLLM served it from its cache")
    body, logged_response = _extract_body(values), values.get("response")
    response = decode_response(logged_response) if decode_cell(logged_response) else None
    encoded = encode([body, response])
    for marker in _OMISSION_MARKERS:
        if marker in encoded:
            raise SkippedRowError(
                SkipCause.INCOMPLETE,
                f"LiteLLM replaced text with {marker.decode().strip()!r}; see its settings "
                "MAX_STRING_LENGTH_PROMPT_IN_DB and turn_off_message_logging",
            )
    return LogEntry(
        body,
        response,
        str(values.get("model") or ""),
        extract_usage(values),
        get_first_value(values, "starttime", "start_time"),
        allows_prefill=True,
    )


def _extract_body(values: JsonObject) -> JsonObject:
    request = decode_object(values.get("proxy_server_request"), "proxy_server_request")
    request = decode_object(request.get("body", request), "proxy_server_request.body")
    # The proxy adds its own fields to the client's body, so only those of the APIs are selected.
    if prompt := {name: request[name] for name in ("messages", "input") if request.get(name)}:
        return select_parameters(request) | prompt
    if not decode_cell(values.get("messages")):
        raise SkippedRowError(
            SkipCause.INCOMPLETE, "it has no prompt; set LiteLLM's store_prompts_in_spend_logs"
        )
    parameters = select_parameters(
        decode_object(values.get("model_parameters"), "model_parameters")
    )
    body = build_body(values["messages"], parameters)
    first_message = next(iter(body.get("messages", ())), None)
    if isinstance(first_message, dict) and first_message.get("role") == "system":
        body.pop("system", None)  # LiteLLM copies it into `messages`
    return body
