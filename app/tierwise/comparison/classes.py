"""Maps a response to its class, so that a rare class can be counted without storing text."""

from typing import Any

from tierwise.comparison.choices import parse_options
from tierwise.comparison.compare import extract_answer_key
from tierwise.comparison.extraction import strip_thinking, truncate_middle
from tierwise.comparison.labels import find_label_sets, hash_class, normalize_label
from tierwise.comparison.structures import COMMENTARY_FIELDS, parse_json
from tierwise.core.request import Request
from tierwise.core.response import ModelResponse


def compute_response_class(request: Request, response: ModelResponse | None) -> int | None:
    """Return a hash that is equal within a class, or None if `response` is free text."""
    if response is None or response.refusal or response.is_empty:
        return None
    name = _get_class_name(request, response)
    return hash_class(name) if name else None


def _get_class_name(request: Request, response: ModelResponse) -> str | None:
    if response.tool_calls:
        labels = _collect_labels(request)
        calls = {
            f"{call.name}({_format_categories(parse_json(call.arguments), labels)})"
            for call in response.tool_calls
        }
        return "\n".join(sorted(calls))
    text = strip_thinking(response.text)
    if (value := parse_json(text)) is not None:
        if categories := _format_categories(value, _collect_labels(request)):
            return categories
        values = value if isinstance(value, list) else [v for _, v in _get_data_fields(value)]
        return normalize_label(str(values[0])) if len(values) == 1 else None
    if key := extract_answer_key(request, response):
        # An option's letter means something else in each question, and its text does not.
        return parse_options(truncate_middle(request.question)).get(key, key).casefold()
    if label := normalize_label(text):
        return label
    # A listed label may precede or follow an explanation.
    lines = text.partition("\n")[0], text.rpartition("\n")[2]
    candidates = [normalize_label(line.rpartition(":")[2]) for line in lines]
    labels = _collect_labels(request) if any(candidates) else set()
    return next((label for label in candidates if label in labels), None)


def _collect_labels(request: Request) -> set[str]:
    return set().union(*find_label_sets(request))


def _get_data_fields(value: dict[str, Any]) -> list[tuple[str, Any]]:
    return [(name, value[name]) for name in sorted(value.keys() - COMMENTARY_FIELDS)]


def _format_categories(value: Any, labels: set[str]) -> str:
    """Serialize the top-level values of `value` that are booleans or listed labels."""
    categories = set()
    for name, field in _get_data_fields(value) if isinstance(value, dict) else [("", value)]:
        for item in field if isinstance(field, list) else [field]:
            if isinstance(item, bool):
                categories.add(f"{name}={item}")
            elif isinstance(item, str) and (label := normalize_label(item)) in labels:
                categories.add(f"{name}={label}")
    return ",".join(sorted(categories))
