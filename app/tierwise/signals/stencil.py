"""Checks tool calls and structured output against their schema and against the conversation."""

import re
from collections.abc import Iterator
from typing import Any, Literal

import msgspec
from msgspec.structs import replace
from pydantic import ConfigDict, field_validator

from tierwise.comparison.extraction import truncate_middle
from tierwise.comparison.structures import MAX_TEXT_LENGTH, get_response_schema
from tierwise.core.commands import Call, Flow
from tierwise.core.decision import Score
from tierwise.core.request import Request
from tierwise.core.response import ModelResponse
from tierwise.features.mentions import MentionIndex, extract_keywords
from tierwise.features.schemas import (
    MAX_REASON_LENGTH,
    JsonLeaf,
    SchemaNode,
    UnsupportedSchemaError,
    compile_schema,
    get_enum_values,
    get_properties,
)
from tierwise.features.tool_catalog import get_tool_catalog, parse_tool_choice
from tierwise.features.validity import requires_json
from tierwise.signals.base import AnySignal, Signal, overrides_draft

# These bound the time that one request can take from the event loop.
MAX_CONVERSATION_LENGTH = 32_000  # characters, counted back from the end
MAX_CALLS = 16
MAX_LOOKUPS = 1000  # values and enum options looked up in the conversation

# The score of a valid call when another function matches better. Keyword overlap is weak
# evidence, so this is not a veto, and a certificate may still accept such calls.
AMBIGUOUS_CALL_SCORE = 0.25
_MIN_OVERLAP_MARGIN = 2  # words

_LOOKUP_CHARACTERS = 50  # a longer value counts as several
_MAX_REASONS = 5
_STATED_DEFAULT = re.compile(r"\bdefaults?\b(?:[^.;]|\.\S){0,60}", re.IGNORECASE)


class Stencil(Signal):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    type: Literal["stencil"] = "stencil"
    aliases: dict[str, tuple[str, ...]] = {}  # synonyms, by value
    free: tuple[str, ...] = ()  # `field`, `function.field` or `*`: composed, so not grounded
    roles: tuple[Literal["user", "tool", "system", "assistant"], ...] = ("user", "tool")
    narrow: bool = False  # offer the model only the enum values that were mentioned
    prose: AnySignal | None = None  # scores a response that is neither a call nor JSON

    @field_validator("prose")
    @classmethod
    def _validate_prose_signal(cls, prose: Signal | None) -> Signal | None:
        if prose and overrides_draft(prose):
            raise ValueError("a vote would sample before prose is known: name another signal")
        return prose

    def get_model_names(self) -> frozenset[str]:
        return self.prose.get_model_names() if self.prose else frozenset()

    def runs_code(self) -> bool:
        return bool(self.prose and self.prose.runs_code())

    def get_untrained_reason(self) -> str | None:
        return self.prose.get_untrained_reason() if self.prose else None

    def prepare_call(self, call: Call, threshold: float | None) -> Call:
        # A request that uses features of its own dialect cannot be rewritten.
        if self.narrow and not call.request.constraints.features:
            call = replace(call, request=_GroundingChecker(self, call.request).narrow_request())
        return self.prose.prepare_call(call, None) if self.prose else call

    def assess_draft(
        self, call: Call, request: Request, response: ModelResponse
    ) -> Flow[tuple[Score, ModelResponse]]:
        if self.prose and _is_prose(request, response):
            return (yield from self.prose.assess_draft(call, request, response))
        return self.score_response(request, response), response

    def score_response(self, request: Request, response: ModelResponse) -> Score:
        if _is_prose(request, response):
            return Score.from_unknown("the answer is prose, and the stencil has no `prose` signal")
        try:
            violations = list(
                dict.fromkeys(_GroundingChecker(self, request).find_violations(response))
            )
        except UnsupportedSchemaError as error:
            return Score.from_unknown(f"the schema cannot be checked: {error}")
        if violations:
            return Score.from_failure(*violations[:_MAX_REASONS])
        if better_function := _find_better_function(request, response):
            return Score(
                AMBIGUOUS_CALL_SCORE,
                (f"{better_function[:MAX_REASON_LENGTH]} is nearer to the question's words",),
            )
        return Score(1.0, ("it fits the schema, and its values are grounded",))


def _is_prose(request: Request, response: ModelResponse) -> bool:
    return not (
        response.tool_calls or parse_tool_choice(request).required or requires_json(request)
    )


def _find_better_function(request: Request, response: ModelResponse) -> str | None:
    """Check only the first call after a user message: later ones depend on tool results."""
    if not response.tool_calls or [message.role for message in request.messages[-1:]] != ["user"]:
        return None
    functions, choice = get_tool_catalog(request).functions, parse_tool_choice(request)
    if len(functions) < 2:
        return None
    question_keywords = extract_keywords(truncate_middle(request.question))
    called_keywords = frozenset[str]().union(
        *(functions[call.name].keywords for call in response.tool_calls)
    )
    overlaps = {
        name: len(question_keywords & f.keywords)
        for name, f in functions.items()
        if choice.permits_function(name)
    }
    better_function = max(overlaps, key=overlaps.__getitem__)
    return (
        better_function
        if overlaps[better_function]
        >= len(question_keywords & called_keywords) + _MIN_OVERLAP_MARGIN
        else None
    )


class _GroundingChecker:
    """Checks a response's values against one request's conversation."""

    def __init__(self, stencil: Stencil, request: Request) -> None:
        self._request, self._free_fields, self._lookup_count = request, frozenset(stencil.free), 0
        roles = {*stencil.roles, *(["developer"] if "system" in stencil.roles else [])}
        text = "\n;\n".join(message.text for message in request.messages if message.role in roles)
        self._mention_index = MentionIndex(text[-MAX_CONVERSATION_LENGTH:], stencil.aliases)

    def find_violations(self, response: ModelResponse) -> Iterator[str]:
        request, calls = self._request, response.tool_calls
        if len(calls) > MAX_CALLS or sum(len(call.arguments) for call in calls) > MAX_TEXT_LENGTH:
            raise UnsupportedSchemaError(
                f"there are over {MAX_CALLS} calls or {MAX_TEXT_LENGTH:,} characters"
            )
        choice, functions = parse_tool_choice(request), get_tool_catalog(request).functions
        if not calls and choice.required:
            yield "`tool_choice` requires a call, and there is none"
        elif not calls:
            schema = msgspec.json.encode(get_response_schema(request) or {"type": "object"})
            yield from self._find_value_violations("", schema, response.text)
        if len(calls) > 1 and request.decode_field("parallel_tool_calls") is False:
            yield "there are several calls, and `parallel_tool_calls` is off"
        for call in calls:
            name = call.name[:MAX_REASON_LENGTH]
            if call.name not in functions:
                yield "it calls a function that was not offered"
            elif not choice.permits_function(call.name):
                yield f"{name}: `tool_choice` rules it out"
            else:
                violations = self._find_value_violations(
                    name, functions[call.name].schema, call.arguments
                )
                yield from (f"{name}: {violation}" for violation in violations)

    def _find_value_violations(self, function: str, source: bytes, text: str) -> Iterator[str]:
        if len(text) > MAX_TEXT_LENGTH:
            raise UnsupportedSchemaError(f"the answer is over {MAX_TEXT_LENGTH:,} characters")
        try:
            value = msgspec.json.decode(text)  # unrepaired, as the client receives it
        except ValueError, RecursionError:
            yield "it is not valid JSON"
            return
        schema = compile_schema(source)
        result = schema.validate_value(value)
        if result.error_message:
            yield result.error_message
            return
        for leaf in result.leaves:
            free = self._is_free(function, *map(str, leaf.path))
            if not free and not self._is_grounded(leaf):
                yield f"the value of {schema.format_path(leaf.path)} is not in the conversation"

    def _is_free(self, function: str, *fields: str) -> bool:
        names = ("*", *fields, *(f"{function}.{field}" for field in fields))
        return not self._free_fields.isdisjoint(names)

    def _is_grounded(self, leaf: JsonLeaf) -> bool:
        value = leaf.value
        if value is None or isinstance(value, bool):
            return True
        allowed_values = [allowed for node in leaf.schemas for allowed in _get_allowed_values(node)]
        if value not in allowed_values:
            self._count_lookups([value])
            return self._mention_index.has_value(value) or self._is_default(leaf)
        if len(allowed_values) == 1 or self._filter_mentioned([value]):
            return True
        # A default is wrong where the conversation names another of the values.
        return self._is_default(leaf) and not self._filter_mentioned(allowed_values)

    def _filter_mentioned(self, values: list[Any]) -> list[Any]:
        self._count_lookups(values)
        return [
            v for v in values if type(v) in (str, int, float) and self._mention_index.has_option(v)
        ]

    def _is_default(self, leaf: JsonLeaf) -> bool:
        """Many schemas give a default only in words, as in `Defaults to 10.`"""
        for node in leaf.schemas:
            if "default" in node and node["default"] == leaf.value:
                return True
            if description := str(node.get("description", ""))[:1000]:
                self._count_lookups([description, leaf.value])
                match = _STATED_DEFAULT.search(description)
                if match and MentionIndex(match[0]).has_value(leaf.value):
                    return True
        return False

    def _count_lookups(self, values: list[Any]) -> None:
        self._lookup_count += sum(1 + len(str(value)) // _LOOKUP_CHARACTERS for value in values)
        if self._lookup_count > MAX_LOOKUPS:
            raise UnsupportedSchemaError(f"there are more than {MAX_LOOKUPS:,} values to ground")

    def narrow_request(self) -> Request:
        """Return the request without the enum values that the conversation excludes."""
        request = self._request
        try:
            fields = {name: request.decode_field(name) for name in ("tools", "response_format")}
            tools = fields["tools"] if isinstance(fields["tools"], list) else []
            narrowed_count = sum(
                self._narrow_definition(part) for part in (*tools, fields["response_format"])
            )
        except UnsupportedSchemaError, ValueError, RecursionError:
            return request
        return request.replace_fields(**fields) if narrowed_count else request

    def _narrow_definition(self, definition: object) -> int:
        match definition:
            case {"function": {"name": str(name), "parameters": dict(schema)}}:
                pass
            case {"json_schema": {"schema": dict(schema)}}:
                name = ""
            case _:
                return 0
        if self._is_free(name):
            return 0
        nodes, has_free_field = self._collect_groundable_nodes(name, schema)
        # A definition may be shared with a free field.
        if not has_free_field and isinstance(definitions := schema.get("$defs"), dict):
            inner, has_free_field = self._collect_groundable_nodes(name, *definitions.values())
            nodes += [] if has_free_field else inner
        return sum(map(self._narrow_enum, nodes))

    def _collect_groundable_nodes(
        self, function: str, *roots: object
    ) -> tuple[list[SchemaNode], bool]:
        """Return the subschemas outside free fields, and whether there is a free field."""
        nodes, pending, has_free_field = [], list(roots), False
        while pending:
            if isinstance(node := pending.pop(), list):
                pending += node
            elif isinstance(node, dict):
                nodes.append(node)
                fields = get_properties(node)
                groundable = [fields[name] for name in fields if not self._is_free(function, name)]
                has_free_field |= len(groundable) < len(fields)
                pending += (*groundable, node.get("items"), node.get("anyOf"))
        return nodes, has_free_field

    def _narrow_enum(self, node: SchemaNode) -> bool:
        allowed_values = get_enum_values(node)
        if not (mentioned := self._filter_mentioned(allowed_values)):
            return False
        node["enum"] = [value for value in allowed_values if value in mentioned or value is None]
        if node.get("default") not in node["enum"]:
            node.pop("default", None)
        return len(node["enum"]) < len(allowed_values)


def _get_allowed_values(node: SchemaNode) -> list[Any]:
    return [node["const"]] if "const" in node else get_enum_values(node)
