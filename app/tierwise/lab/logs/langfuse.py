"""Extracts entries from Langfuse's observations and traces, in camel case or snake case."""

from contextlib import suppress
from typing import Any

from msgspec.json import encode

from tierwise.core.files.json_text import decode_json
from tierwise.core.response import Usage
from tierwise.lab.logs.cells import decode_cell, decode_object, get_first_value, parse_token_count
from tierwise.lab.logs.parameters import select_parameters
from tierwise.lab.logs.records import JsonObject, LogEntry, SkipCause, SkippedRowError
from tierwise.lab.logs.requests import build_body, is_conversation
from tierwise.lab.logs.responses import convert_message, decode_output

_OBSERVATION_TYPES = frozenset(
    [
        "GENERATION",
        "SPAN",
        "EVENT",
        "AGENT",
        "TOOL",
        "CHAIN",
        "RETRIEVER",
        "EVALUATOR",
        "EMBEDDING",
        "GUARDRAIL",
    ]
)
_OBSERVATION_COLUMNS = frozenset({"traceid", "trace_id", "starttime", "start_time"})
_GENERATION_COLUMNS = frozenset(
    {"modelparameters", "model_parameters", "usagedetails", "usage_details", "provided_model_name"}
)
_TRACE_COLUMNS = frozenset({"projectid", "project_id", "bookmarked", "htmlpath"})
# Langfuse's OpenAI integration logs all of these, even if the request had none.
_DEFAULT_PARAMETERS = {"temperature": 1, "top_p": 1, "frequency_penalty": 0, "presence_penalty": 0}
_PARAMETER_ALIASES = {
    "maxTokens": "max_tokens",
    "maxOutputTokens": "max_tokens",
    "topP": "top_p",
    "topK": "top_k",
    "frequencyPenalty": "frequency_penalty",
    "presencePenalty": "presence_penalty",
}
_OMISSION_MARKERS = (b"@@@langfuseMedia:", b"<truncated due to size exceeding limit>")


def is_langfuse_row(values: JsonObject) -> bool:
    if _unquote_cell(str(values.get("type"))).upper() in _OBSERVATION_TYPES:
        return not _OBSERVATION_COLUMNS.isdisjoint(values) or is_conversation(values.get("input"))
    return "input" in values and (
        not _GENERATION_COLUMNS.isdisjoint(values)
        or ("timestamp" in values and not _TRACE_COLUMNS.isdisjoint(values))
    )


def extract_langfuse_row(row: JsonObject) -> LogEntry:
    values = {name: _unquote_cell(value) for name, value in row.items()}
    observation_type, prompt = str(values.get("type") or "").upper(), values.get("input")
    if observation_type not in ("", "GENERATION"):
        raise SkippedRowError(SkipCause.NOT_GENERATION, f"its `type` is {observation_type[:40]}")
    if values.get("level") == "ERROR":
        raise SkippedRowError(SkipCause.FAILED, "the call failed: its `level` is ERROR")
    if not prompt:
        raise SkippedRowError(SkipCause.INCOMPLETE, "it has no `input`")
    model = get_first_value(values, "model", "provided_model_name", "providedmodelname")
    if not (observation_type or model or is_conversation(prompt)):
        raise SkippedRowError(
            SkipCause.NOT_GENERATION, "it is a trace with no messages; export the observations"
        )
    body = build_body(decode_cell(prompt), _extract_parameters(values))
    if "messages" in body:
        body = _convert_langchain_messages(body)
    response = decode_output(values.get("output"))
    encoded = encode([body, response])
    for marker in _OMISSION_MARKERS:
        if marker in encoded:
            reason = f"Langfuse replaced content with {marker.decode()!r}"
            raise SkippedRowError(SkipCause.INCOMPLETE, reason)
    time = get_first_value(values, "starttime", "start_time", "timestamp")
    return LogEntry(body, response, str(model or ""), _extract_usage(values), time)


def _unquote_cell(value: Any) -> Any:
    """A CSV export may encode every cell as JSON, including text."""
    if isinstance(value, str) and value.startswith('"') and value.endswith('"'):
        with suppress(ValueError):
            return decode_json(value)
    return value


def _extract_parameters(values: JsonObject) -> JsonObject:
    name = "modelparameters" if "modelparameters" in values else "model_parameters"
    logged = decode_object(values.get(name), name)
    parameters = select_parameters({_PARAMETER_ALIASES.get(k, k): v for k, v in logged.items()})
    if _DEFAULT_PARAMETERS.keys() <= parameters.keys():
        parameters = {k: v for k, v in parameters.items() if _DEFAULT_PARAMETERS.get(k) != v}
    metadata = decode_cell(values.get("metadata"))
    if isinstance(metadata, dict):
        schema = decode_cell(get_first_value(metadata, "response_format", "text_format"))
        if isinstance(schema, dict):
            parameters.setdefault("response_format", _build_response_format(schema))
    return parameters


def _build_response_format(logged: JsonObject) -> JsonObject:
    """A Pydantic class is logged as its bare schema."""
    if "properties" not in logged:
        return logged
    schema = {"name": logged.get("title", "response"), "schema": logged}
    return {"type": "json_schema", "json_schema": schema}


def _convert_langchain_messages(body: JsonObject) -> JsonObject:
    """The LangChain integration appends each tool's definition as a message."""
    messages, tools = [], []
    for message in body["messages"]:
        if not isinstance(message, dict):
            raise ValueError("its `input` is not a list of messages")
        if message.get("role") == "tool" and "tool_call_id" not in message:
            tools.append(decode_object(message.get("content"), "a tool's definition"))
        else:
            messages.append(convert_message(message))
    return body | {"messages": messages} | ({"tools": tools} if tools else {})


def _extract_usage(values: JsonObject) -> Usage | None:
    """Usage types are disjoint: the prompt is the sum of those whose names contain `input`."""
    details: JsonObject = {}
    for name in ("usagedetails", "usage_details", "usage"):
        details = details or decode_object(values.get(name), name)
    details = details or {
        "input": get_first_value(values, "inputusage", "prompttokens", "inputtokens"),
        "output": get_first_value(values, "outputusage", "completiontokens", "outputtokens"),
    }

    def sum_counts(*substrings: str) -> int:
        return sum(
            parse_token_count(count, name)
            for name, count in details.items()
            if any(part in name for part in substrings) and not isinstance(count, dict)
        )

    usage = Usage(
        prompt=sum_counts("input") or sum_counts("prompt"),
        completion=sum_counts("output") or sum_counts("completion"),
        cached=sum_counts("cached", "cache_read"),
        cache_written=sum_counts("cache_creation", "cache_write"),
        reasoning=sum_counts("reasoning"),
    )
    return usage if usage.prompt else None
