"""The Berkeley Function Calling Leaderboard's questions, as requests and accepted calls."""

import itertools
import json
import re

from tests.support.recorded import load_recorded_rows
from tierwise.core.request import Request
from tierwise.core.response import ModelResponse, ToolCall

OMITTED = ""  # among an argument's accepted values
_TYPES = {"dict": "object", "float": "number", "tuple": "array"}


def load_questions():
    """Return the questions that have at least one accepted call."""
    return [row for row in load_recorded_rows("extras/bfcl") if row["possible_answers"]]


def to_json_schema(schema):
    converted = {key: value for key, value in schema.items() if key not in ("type", "optional")}
    if schema.get("type", "any") != "any":
        converted["type"] = _TYPES.get(schema["type"], schema["type"])
    if "properties" in schema:
        converted["properties"] = {n: to_json_schema(p) for n, p in schema["properties"].items()}
    if "items" in schema:
        converted["items"] = to_json_schema(schema["items"])
    return converted


def build_request(row):
    functions = [f | {"parameters": to_json_schema(f["parameters"])} for f in row["functions"]]
    tools = [{"type": "function", "function": function} for function in functions]
    return Request.from_messages(row["messages"], tools=tools)


def build_tool_response(name, arguments):
    return ModelResponse(tool_calls=(ToolCall(name, json.dumps(arguments)),), finish="tool_calls")


def generate_accepted_calls(row):
    ((name, accepted),) = row["possible_answers"][0].items()
    return ((name, arguments) for arguments in _expand_accepted_values(accepted))


def _expand_accepted_values(accepted):
    if isinstance(accepted, list):
        yield from map(list, itertools.product(*map(_expand_accepted_values, accepted)))
    elif isinstance(accepted, dict):
        choices = (
            [expanded for value in values for expanded in _expand_accepted_values(value)]
            if isinstance(values, list)
            else [values]
            for values in accepted.values()
        )
        for values in itertools.product(*choices):
            yield {n: v for n, v in zip(accepted, values, strict=True) if v != OMITTED}
    else:
        yield accepted


def is_accepted(row, name, arguments):
    """Strings are compared without case, spaces or punctuation."""
    normalized_call = name, _normalize_value(arguments)
    return any(
        normalized_call == (accepted_name, _normalize_value(values))
        for accepted_name, values in generate_accepted_calls(row)
    )


def _normalize_value(value):
    if isinstance(value, dict):
        return {name: _normalize_value(member) for name, member in value.items()}
    if isinstance(value, list):
        return list(map(_normalize_value, value))
    return re.sub(r"[\W_]", "", value).casefold() if isinstance(value, str) else value
