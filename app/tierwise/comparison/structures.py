"""Compares JSON responses and tool calls. None means that the judge decides."""

import re
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

import msgspec

from tierwise.comparison.english import find_ambiguous_separator
from tierwise.comparison.equivalence import is_close
from tierwise.comparison.extraction import ANSWER_FIELDS, REASONING_FIELDS
from tierwise.comparison.numbers import parse_number
from tierwise.core.request import Request
from tierwise.core.response import ToolCall

# Larger or deeper values go to the judge, so that a comparison never blocks the event loop.
MAX_TEXT_LENGTH = 64_000
_MAX_DEPTH = 32
_MAX_VALUES = 2000
_MAX_CALLS = 32
_MAX_SCHEMA_COST = 500_000  # values times the bytes of their schema

_FENCE = re.compile(r"```(?:json)?", re.IGNORECASE)
_IDENTIFIER = re.compile(r"[A-Za-z]{0,8}[-_#]?[0-9]{1,30}|[0-9]{4}-[0-9]{2}-[0-9]{2}")
# A difference in these fields neither proves nor explains a difference in the result.
COMMENTARY_FIELDS = REASONING_FIELDS | {"reason", "confidence"}

JsonSchema = dict[str, Any]


def parse_json(text: str) -> Any:
    """Parse `text` as one object or array, fenced or not; None if it is anything else."""
    if len(text) > MAX_TEXT_LENGTH:
        return None
    text = text.strip()
    if (fence := _FENCE.match(text)) and text.endswith("```"):
        text = text[fence.end() : -3].strip()
    try:
        return msgspec.json.decode(text) if text.startswith(("{", "[")) else None
    except msgspec.DecodeError, RecursionError, UnicodeError:
        return None


def get_answer_field(value: Any) -> str | None:
    """Return the result in `{"reasoning": …, "answer": 4}`; None if it has other data fields."""
    if not isinstance(value, dict):
        return None
    names = {n for n, item in value.items() if not (n in REASONING_FIELDS and _is_prose(item))}
    if len(names) != 1 or not names <= ANSWER_FIELDS:
        return None
    answer = value[names.pop()]
    return str(answer) if isinstance(answer, str | int | float) else None


def _is_prose(value: Any) -> bool:
    return all(isinstance(item, str) for item in (value if isinstance(value, list) else [value]))


def get_response_schema(request: Request) -> JsonSchema:
    return _get_child(_get_child(request.decode_field("response_format"), "json_schema"), "schema")


def build_json_key(value: Any, schema: JsonSchema) -> str | None:
    """Serialize `value` canonically, with the defaults of `schema` filled in."""
    schema = _limit_schema(schema, _count_values(value))
    try:
        filled = _fill_defaults(value, schema, schema, 0)
    except RecursionError:
        return None
    return msgspec.json.encode(filled, order="sorted").decode()


def compare_json(a: Any, b: Any, schema: JsonSchema) -> bool | None:
    size = _count_values([a, b])
    if size > _MAX_VALUES:
        key = build_json_key(a, {})
        return (key is not None and key == build_json_key(b, {})) or None
    schema = _limit_schema(schema, size)
    try:
        return _compare_values(
            _fill_defaults(a, schema, schema, 0),
            _fill_defaults(b, schema, schema, 0),
            schema,
            schema,
        )
    except RecursionError:
        return None


def _count_values(value: Any) -> int:
    """Return an upper bound on the number of values nested in `value`."""
    try:
        text = msgspec.json.encode(value)
    except RecursionError:
        return MAX_TEXT_LENGTH
    return 1 + sum(map(text.count, (b",", b"[", b"{")))


def _limit_schema(schema: JsonSchema, size: int) -> JsonSchema:
    """Drop `schema` if applying it is too costly, which leaves more pairs to the judge."""
    return schema if size * len(msgspec.json.encode(schema)) <= _MAX_SCHEMA_COST else {}


def build_calls_key(request: Request, calls: tuple[ToolCall, ...]) -> str | None:
    """Serialize `calls` canonically, in any order; None if any arguments are invalid JSON."""
    if len(calls) > _MAX_CALLS or sum(len(call.arguments) for call in calls) > MAX_TEXT_LENGTH:
        return None
    schemas, keys = _get_parameter_schemas(request), []
    for call in calls:
        arguments = _parse_arguments(call)
        key = None if arguments is None else build_json_key(arguments, schemas.get(call.name, {}))
        if key is None:
            return None
        keys.append(f"{call.name}({key})")
    return "\n".join(sorted(keys))


def compare_tool_calls(
    request: Request, a: tuple[ToolCall, ...], b: tuple[ToolCall, ...]
) -> bool | None:
    if sorted(call.name for call in a) != sorted(call.name for call in b):
        return False
    keys = build_calls_key(request, a), build_calls_key(request, b)
    if None in keys:
        return None
    if keys[0] == keys[1]:
        return True
    schemas = _get_parameter_schemas(request)
    verdicts: list[bool | None] = []
    for name in {call.name for call in a}:
        left, right = ([_parse_arguments(c) for c in calls if c.name == name] for calls in (a, b))
        verdicts.append(_compare_arguments(left, right, schemas.get(name, {})))
    return False if False in verdicts else None if None in verdicts else True


def _compare_arguments(left: list[Any], right: list[Any], schema: JsonSchema) -> bool | None:
    """Return False if one call differs from every call to that function on the other side."""
    if len(left) == 1:
        return compare_json(left[0], right[0], schema)
    if len(left) > 4:
        return None
    table = [[compare_json(x, y, schema) is False for y in right] for x in left]
    return False if any(map(all, [*table, *zip(*table, strict=True)])) else None


def _parse_arguments(call: ToolCall) -> Any:
    return parse_json(call.arguments.strip() or "{}")


def _get_parameter_schemas(request: Request) -> dict[str, JsonSchema]:
    tools = request.decode_field("tools")
    functions = [_get_child(tool, "function") for tool in tools] if isinstance(tools, list) else []
    return {str(function.get("name")): _get_child(function, "parameters") for function in functions}


def _get_child(parent: Any, name: str) -> JsonSchema:
    """Schemas come from clients, so any part may be absent or of the wrong type."""
    child = parent.get(name) if isinstance(parent, dict) else None
    return child if isinstance(child, dict) else {}


def _resolve_schema(schema: JsonSchema, root: JsonSchema) -> JsonSchema:
    """Follow a local reference, and unwrap the `anyOf` that makes a field optional."""
    if isinstance(branches := schema.get("anyOf"), list):
        non_null = [b for b in branches if isinstance(b, dict) and b.get("type") != "null"]
        schema = non_null[0] | schema if len(non_null) == 1 else schema
    reference = schema.get("$ref")
    if not isinstance(reference, str) or not reference.startswith("#/"):
        return schema
    target = root
    for name in reference[2:].split("/"):
        target = _get_child(target, name)
    return target | schema


def _fill_defaults(value: Any, schema: JsonSchema, root: JsonSchema, depth: int) -> Any:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if not isinstance(value, dict | list):
        return value
    if depth > _MAX_DEPTH:
        raise RecursionError
    schema = _resolve_schema(schema, root)
    if isinstance(value, list):
        return [
            _fill_defaults(item, _get_child(schema, "items"), root, depth + 1) for item in value
        ]
    properties = _get_child(schema, "properties")
    filled = {
        name: _fill_defaults(field["default"], {}, root, depth + 1)
        for name, field in properties.items()
        if name not in value and isinstance(field, dict) and "default" in field
    }
    for name, item in value.items():
        filled[name] = _fill_defaults(item, _get_child(properties, name), root, depth + 1)
    return filled


def _combine_verdicts(verdicts: Iterable[bool | None]) -> bool | None:
    """Only a single difference decides: two may cancel out, as in 5 kg and 5000 g."""
    differences = [verdict for verdict in verdicts if verdict is not True]
    return None if len(differences) > 1 else differences[0] if differences else True


def _compare_values(a: Any, b: Any, schema: JsonSchema, root: JsonSchema) -> bool | None:
    schema = _resolve_schema(schema, root)
    if isinstance(a, dict) and isinstance(b, dict):
        properties = _get_child(schema, "properties")
        verdicts = {
            name: _compare_values(a[name], b[name], _get_child(properties, name), root)
            if name in a and name in b
            else None
            for name in a.keys() | b.keys()
        }
        verdict = _combine_verdicts(verdicts[name] for name in verdicts.keys() - COMMENTARY_FIELDS)
        return None if verdict and not all(verdicts.values()) else verdict
    if isinstance(a, list) and isinstance(b, list):
        return _compare_lists(a, b, _get_child(schema, "items"), root)
    if type(a) is type(b) and a == b:
        return True
    if _are_enum_members((a, b), schema) or (isinstance(a, bool) and isinstance(b, bool)):
        return False
    if isinstance(a, str) and isinstance(b, str):
        return False if _are_different_identifiers(a, b) else None
    if {type(a), type(b)} <= {int, float}:
        if type(a) is type(b) is int:
            return False
        # Near values may be one result rounded twice.
        return None if abs(Fraction(a) - Fraction(b)) * 100 <= max(abs(a), abs(b)) else False
    return None


def _compare_lists(a: list[Any], b: list[Any], items: JsonSchema, root: JsonSchema) -> bool | None:
    if len(a) == len(b):
        verdict = _combine_verdicts(
            _compare_values(x, y, items, root) for x, y in zip(a, b, strict=True)
        )
        if verdict or len(a) == 1:
            return verdict
    # Order may or may not matter, so only different members decide.
    members = a + b
    are_strings = all(isinstance(item, str) for item in members)
    if all(isinstance(item, int) for item in members) or (
        are_strings and _are_enum_members(members, _resolve_schema(items, root))
    ):
        return None if set(a) == set(b) else False
    return None


def _are_enum_members(values: Iterable[Any], schema: JsonSchema) -> bool:
    members = schema.get("enum")
    return isinstance(members, list) and all(value in members for value in values)


def _are_different_identifiers(a: str, b: str) -> bool:
    """Compare numbers, ISO dates and identifiers such as `INV-204` that share one format."""
    if (x := parse_number(a)) and (y := parse_number(b)):
        if find_ambiguous_separator(a) != find_ambiguous_separator(b):
            return False
        if (x.power, x.currency, x.bracketed) != (y.power, y.currency, y.bracketed):
            return False
        return not is_close(x.value, y.value, relative=0.01 * bool(x.decimals or y.decimals))
    if not (_IDENTIFIER.fullmatch(a) and _IDENTIFIER.fullmatch(b)):
        return False
    if re.sub("[0-9]+", "0", a) != re.sub("[0-9]+", "0", b):
        return False
    return [int(n) for n in re.findall("[0-9]+", a)] != [int(n) for n in re.findall("[0-9]+", b)]
