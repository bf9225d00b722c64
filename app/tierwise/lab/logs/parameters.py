"""Selects a request's parameters from a row that also has other columns."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

import msgspec

from tierwise.core.files.json_text import decode_json
from tierwise.lab.logs.cells import decode_cell
from tierwise.lab.logs.records import JsonObject

_TYPES: dict[str, Any] = {
    **dict.fromkeys(("temperature", "top_p", "frequency_penalty", "presence_penalty"), int | float),
    **dict.fromkeys(("min_p", "repetition_penalty"), int | float),
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "max_output_tokens"), int),
    **dict.fromkeys(("top_k", "seed", "n", "top_logprobs", "max_tool_calls"), int),
    **dict.fromkeys(("parallel_tool_calls", "stream", "store", "logprobs"), bool),
    **dict.fromkeys(("response_format", "logit_bias", "stream_options", "prediction"), dict),
    **dict.fromkeys(("web_search_options", "audio", "chat_template_kwargs", "tierwise"), dict),
    **dict.fromkeys(("thinking", "output_config", "output_format", "cache_control"), dict),
    **dict.fromkeys(("reasoning", "text"), dict),
    **dict.fromkeys(("tools", "functions", "stop_sequences", "modalities", "include"), list),
    "mcp_servers": list,
    **dict.fromkeys(("tool_choice", "function_call", "container", "conversation"), str | dict),
    **dict.fromkeys(("stop", "system"), str | list),
    "context_management": dict | list,
    **dict.fromkeys(("model", "instructions", "reasoning_effort", "verbosity", "user"), str),
    **dict.fromkeys(("service_tier", "speed", "safety_identifier", "truncation"), str),
    **dict.fromkeys(("prompt_cache_key", "prompt_cache_retention", "previous_response_id"), str),
}
API_PARAMETERS = frozenset(_TYPES)
# In a row without `model`, these names are more often columns of a data set than parameters.
_AMBIGUOUS_NAMES = {
    *("n", "user", "text", "reasoning", "thinking", "prediction", "audio", "speed", "include"),
    *("conversation", "container", "store", "stream", "logprobs"),
}
TASK_PARAMETERS = API_PARAMETERS - _AMBIGUOUS_NAMES
_UNSET_VALUES = (None, "", "null", "None", "Infinity", "inf", "NaN")


def select_parameters(values: JsonObject, names: Collection[str] = API_PARAMETERS) -> JsonObject:
    """Return the `names` in `values`, with text converted to each parameter's type."""
    return {
        name: _convert_parameter(name, value)
        for name, value in values.items()
        if name in names and value not in _UNSET_VALUES
    }


def restore_integers(body: JsonObject) -> JsonObject:
    """A data frame turns a column of integers with a missing value into floats."""
    return {
        name: int(value)
        if isinstance(value, float) and value.is_integer() and _TYPES.get(name) is int
        else value
        for name, value in body.items()
    }


def _convert_parameter(name: str, value: Any) -> Any:
    expected_type = _TYPES[name]
    if expected_type is str:
        return str(value)
    if isinstance(value, str) and isinstance("", expected_type):
        decoded = decode_cell(value)
        return decoded if isinstance(decoded, expected_type) else value
    converted = decode_cell(value)
    if isinstance(converted, str):
        if isinstance(0.5, expected_type):
            converted = converted.replace(",", ".")  # these are below 10, so it is a decimal comma
        with suppress(ValueError):
            converted = decode_json(converted.lower())
    if isinstance(converted, expected_type):
        return converted
    try:
        return msgspec.convert(converted, expected_type, strict=False)
    except msgspec.ValidationError as error:
        hint = "; write a number as 0.5 or 1000" if isinstance(1, expected_type) else ""
        raise ValueError(f"`{name}` is {str(value)[:40]!r}: {error}{hint}") from None
