"""Validation against a client's JSON Schema, at a bounded cost.

A schema of a few hundred bytes can keep a validator busy for years: references that fan out
double its work at each step. So the work is counted before the validator is given any.
"""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

import msgspec
from msgspec import Struct
lazy import jsonschema_rs  # 11 MB that only routes that validate schemas need

from tierwise.features.memo import memoize_by_size

SchemaNode = dict[str, Any]
JsonPath = tuple[str | int, ...]

MAX_BYTES = 256 * 1024
MAX_NODES = 2000
MAX_DEPTH = 64
MAX_BRANCHES = 500  # subschemas that one subschema may apply to the same value
MAX_PATTERNS = 32
MAX_PATTERN_CHARACTERS = 2000  # in all, since a Unicode class is slow to compile
PATTERN_BYTES = 256 * 1024  # for each pattern's program, and again for its cache
MAX_STEPS = 50_000  # a step is one subschema applied to one value
STEPS_PER_MATCHED_CHARACTER = 5
MAX_ERROR_BYTES = 20_000_000  # each failing step may copy the value and the schema
MAX_REASON_LENGTH = 120
CACHE_BYTES = 32 * 1024 * 1024

# Keywords by how they hold subschemas: directly or in a list, or under names.
_IN_PLACE_KEYWORDS = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else")
_NAMED_IN_PLACE_KEYWORDS = ("dependentSchemas", "dependencies")
_ITEM_KEYWORDS = ("items", "prefixItems", "additionalItems", "contains")
_CHILD_KEYWORDS = (*_ITEM_KEYWORDS, "additionalProperties", "propertyNames", "contentSchema")
_NAMED_CHILD_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions")
# What these apply to depends on the run, so their work cannot be counted beforehand.
_UNSUPPORTED_KEYWORDS = (
    "$dynamicRef",
    "$recursiveRef",
    "unevaluatedProperties",
    "unevaluatedItems",
)


class UnsupportedSchemaError(Exception):
    """The schema is invalid or exceeds a limit, so the response cannot be validated."""


class JsonLeaf(Struct, frozen=True):
    """A string, number, boolean or null within a response."""

    path: JsonPath
    value: Any
    schemas: list[SchemaNode]  # all that may describe it


class SchemaValidationResult(Struct):
    error_message: str | None = None  # never quotes the value, since the ledger stores it
    leaves: list[JsonLeaf] = []
    step_count: int = 0


def _iter_subschemas(
    node: SchemaNode, direct: tuple[str, ...], named: tuple[str, ...] = ()
) -> Iterator[SchemaNode]:
    for keyword, value in node.items():
        if keyword in named and isinstance(value, dict):
            value = list(value.values())
        elif keyword not in direct:
            continue
        yield from (v for v in (value if isinstance(value, list) else [value]) if type(v) is dict)


def get_enum_values(node: SchemaNode) -> list[Any]:
    """Return the values of a subschema's `enum`."""
    values = node.get("enum")
    return values if isinstance(values, list) else []


def _get_patterns(node: SchemaNode) -> list[str]:
    named = node.get("patternProperties")
    patterns = [str(node["pattern"])] if "pattern" in node else []
    return [*patterns, *named] if isinstance(named, dict) else patterns


class CompiledSchema:
    def __init__(self, source: bytes) -> None:
        if len(source) > MAX_BYTES:
            raise UnsupportedSchemaError(f"it is larger than {MAX_BYTES // 1024} KB")
        try:
            self.root = msgspec.json.decode(source, type=SchemaNode)
        except ValueError, RecursionError:
            raise UnsupportedSchemaError("it is not a JSON object") from None
        self._size = len(source)
        self._branches: dict[int, list[SchemaNode]] = {}
        self._property_names: set[str] = set()
        self.pattern_count = self._check_limits()
        self._validator = self._compile_validator()

    def _check_limits(self) -> int:
        """Raise if the schema exceeds a limit, and return its pattern count."""
        patterns: list[str] = []
        seen: set[int] = set()
        pending = [self.root]
        while pending:
            node = pending.pop()
            if id(node) in seen:
                continue
            seen.add(id(node))
            if len(seen) > MAX_NODES:
                raise UnsupportedSchemaError(f"it has more than {MAX_NODES} subschemas")
            for keyword in (
                _UNSUPPORTED_KEYWORDS
                if node is self.root
                else (*_UNSUPPORTED_KEYWORDS, "$id", "id")
            ):
                if keyword in node:
                    raise UnsupportedSchemaError(f"it uses {keyword}")
            patterns += _get_patterns(node)
            self._property_names.update(get_properties(node))
            pending += (
                *self.expand_branches(node)[1:],
                *_iter_subschemas(node, _CHILD_KEYWORDS, _NAMED_CHILD_KEYWORDS),
            )
        if len(patterns) > MAX_PATTERNS or sum(map(len, patterns)) > MAX_PATTERN_CHARACTERS:
            limits = f"{MAX_PATTERNS} patterns or {MAX_PATTERN_CHARACTERS:,} characters of them"
            raise UnsupportedSchemaError(f"it has more than {limits}")
        return len(patterns)

    def _compile_validator(self) -> Any:
        regex_options = jsonschema_rs.RegexOptions(
            size_limit=PATTERN_BYTES, dfa_size_limit=PATTERN_BYTES
        )
        try:
            return jsonschema_rs.validator_for(
                self.root, offline=True, validate_formats=True, pattern_options=regex_options
            )
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            raise UnsupportedSchemaError(_describe_schema_error(error)) from None

    def expand_branches(self, node: SchemaNode, depth: int = 0) -> list[SchemaNode]:
        """Return `node` and every subschema that it applies to the same value, with repeats."""
        if id(node) not in self._branches:
            if depth > MAX_DEPTH:
                raise UnsupportedSchemaError(
                    f"its references loop, or run more than {MAX_DEPTH} deep"
                )
            branches = [node]
            for branch in (
                *_iter_subschemas(node, _IN_PLACE_KEYWORDS, _NAMED_IN_PLACE_KEYWORDS),
                *self._resolve_reference(node),
            ):
                branches += self.expand_branches(branch, depth + 1)
                if len(branches) > MAX_BRANCHES:
                    raise UnsupportedSchemaError(
                        f"it has more than {MAX_BRANCHES} branches for one value"
                    )
            self._branches[id(node)] = branches
        return self._branches[id(node)]

    def _resolve_reference(self, node: SchemaNode) -> list[SchemaNode]:
        if "$ref" not in node:
            return []
        start, *steps = unquote(str(node["$ref"])).split("/")
        if start != "#":
            raise UnsupportedSchemaError(
                "a $ref is not a pointer into the schema itself, such as #/$defs/a"
            )
        target: Any = self.root
        try:
            for step in steps:
                key = step.replace("~1", "/").replace("~0", "~")
                target = target[int(key) if isinstance(target, list) else key]
        except LookupError, TypeError, ValueError:
            raise UnsupportedSchemaError("a $ref points at nothing") from None
        return [target] if isinstance(target, dict) else []

    def validate_value(self, value: Any) -> SchemaValidationResult:
        result = SchemaValidationResult()
        self._visit_value([self.root], value, (), result)
        try:
            if not self._validator.is_valid(value):
                result.error_message = self._describe_first_error(value, result.step_count)
        except ValueError:
            raise UnsupportedSchemaError("the validator cannot read this answer") from None
        return result

    def format_path(self, path: JsonPath) -> str:
        """Format `path`, hiding undeclared names, which may be user text."""
        steps = (
            f"[{step}]"
            if isinstance(step, int)
            else f".{step if step in self._property_names else '*'}"
            for step in path
        )
        return f"`{''.join(steps).removeprefix('.')[:MAX_REASON_LENGTH]}`" if path else "the object"

    def _describe_first_error(self, value: Any, steps: int) -> str:
        if steps * (self._size + len(msgspec.json.encode(value))) <= MAX_ERROR_BYTES:
            for error in self._validator.iter_errors(value):
                path = tuple(error.instance_path)
                if error.kind.name == "required":
                    return f"{self.format_path((*path, error.kind.property))} is missing"
                return f"{self.format_path(path)} breaks the schema's `{error.kind.name}`"
        return "the object does not match the schema"

    def _visit_value(
        self, nodes: list[SchemaNode], value: Any, path: JsonPath, result: SchemaValidationResult
    ) -> None:
        if len(path) > MAX_DEPTH:
            raise UnsupportedSchemaError(f"the answer is nested more than {MAX_DEPTH} deep")
        applicable = self._expand_and_count_steps(nodes, value, result)
        if isinstance(value, dict):
            names = [
                subschema
                for node in applicable
                for subschema in _iter_subschemas(node, ("propertyNames",))
            ]
            is_closed = _is_closed(applicable, is_root=not path)
            for name, member in value.items():
                self._expand_and_count_steps(names, name, result)
                _add_steps(
                    result, sum(1 + _estimate_regex_steps(node, name) for node in applicable)
                )
                if is_closed and not any(name in get_properties(node) for node in applicable):
                    result.error_message = (
                        f"{self.format_path(path)} has a field that the schema lacks"
                    )
                self._visit_value(
                    _get_member_schemas(applicable, name), member, (*path, name), result
                )
        elif isinstance(value, list):
            items = [
                subschema
                for node in applicable
                for subschema in _iter_subschemas(node, _ITEM_KEYWORDS)
            ]
            for index, item in enumerate(value):
                self._visit_value(items, item, (*path, index), result)
        else:
            result.leaves.append(JsonLeaf(path, value, applicable))

    def _expand_and_count_steps(
        self, nodes: list[SchemaNode], value: Any, result: SchemaValidationResult
    ) -> list[SchemaNode]:
        """Return the subschemas that apply to `value`, and count their validation steps."""
        text = value if isinstance(value, str) else ""
        size = len(value) if isinstance(value, str | list | dict) else 0
        applicable: list[SchemaNode] = []
        _add_steps(result, 1)
        for node in nodes:
            for branch in self.expand_branches(node):
                compared = size + len(get_enum_values(branch))
                _add_steps(result, 1 + compared // 100 + _estimate_regex_steps(branch, text))
                applicable.append(branch)
        return applicable


def _describe_schema_error(error: Exception) -> str:
    """The validator's own message quotes the schema's values, which may be users' text."""
    if str(error).partition("\n")[0].endswith('is not a "regex"'):
        return "a pattern is invalid, too large, or needs lookaround or backreferences"
    pointer = "/".join(map(str, getattr(error, "instance_path", ())))[:MAX_REASON_LENGTH]
    return f"it is not a valid JSON Schema at `#/{pointer}`"


def _add_steps(result: SchemaValidationResult, steps: int) -> None:
    result.step_count += steps
    if result.step_count > MAX_STEPS:
        raise UnsupportedSchemaError(
            f"this answer would take more than {MAX_STEPS:,} steps to validate"
        )


def _estimate_regex_steps(node: SchemaNode, text: str) -> int:
    return len(_get_patterns(node)) * len(text) * STEPS_PER_MATCHED_CHARACTER


def get_properties(node: SchemaNode) -> SchemaNode:
    named = node.get("properties")
    return named if isinstance(named, dict) else {}


def _get_member_schemas(applicable: list[SchemaNode], name: str) -> list[SchemaNode]:
    members: list[Any] = []
    for node in applicable:
        members.append(get_properties(node).get(name, node.get("additionalProperties")))
        if "patternProperties" in node:
            members += _iter_subschemas(node, (), ("patternProperties",))
    return [member for member in members if isinstance(member, dict)]


def _is_closed(applicable: list[SchemaNode], is_root: bool) -> bool:
    """Return whether an undeclared property counts as an error, though JSON Schema allows it."""
    if any(n.get("additionalProperties", False) is not False for n in applicable):
        return False
    if any("patternProperties" in node for node in applicable):
        return False
    return any(get_properties(node) or (is_root and "properties" in node) for node in applicable)


def _parse_schema(source: bytes) -> CompiledSchema | str:
    try:
        return CompiledSchema(source)
    except UnsupportedSchemaError as error:
        return str(error)


def _estimate_size(source: bytes, schema: CompiledSchema | str) -> int:
    if isinstance(schema, str):
        return 1024 + len(source)
    return 4096 + 50 * len(source) + 2 * PATTERN_BYTES * schema.pattern_count


_get_cached_schema = memoize_by_size(_parse_schema, _estimate_size, CACHE_BYTES)


def compile_schema(source: bytes) -> CompiledSchema:
    """Return the compiled schema for `source`. Raises `UnsupportedSchemaError`."""
    schema = _get_cached_schema(source)
    if isinstance(schema, str):
        raise UnsupportedSchemaError(schema)
    return schema
