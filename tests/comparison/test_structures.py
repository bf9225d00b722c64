import json

import pytest

from tests.comparison.pairs import build_tool_response, get_rule_verdict
from tierwise.core.response import ModelResponse, ToolCall

PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "days": {"type": "integer", "default": 1},
        "unit": {"anyOf": [{"$ref": "#/$defs/Unit"}, {"type": "null"}]},
    },
    "$defs": {"Unit": {"enum": ["C", "F"]}},
}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}]
OSLO, ROME = ("weather", {"city": "Oslo"}), ("weather", {"city": "Rome"})


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        (
            build_tool_response(OSLO),
            build_tool_response(("weather", {"days": 1.0, "city": "Oslo"})),
            "agree",
        ),
        (build_tool_response(OSLO, ROME), build_tool_response(ROME, OSLO), "agree"),
        (
            build_tool_response(OSLO),
            build_tool_response(("weather", {"city": "Oslo", "days": 2})),
            "disagree",
        ),
        (
            build_tool_response(("weather", {"unit": "C"})),
            build_tool_response(("weather", {"unit": "F"})),
            "disagree",
        ),
        (build_tool_response(OSLO), build_tool_response(("news", {"city": "Oslo"})), "disagree"),
        (build_tool_response(OSLO), build_tool_response(OSLO, OSLO), "disagree"),
        (build_tool_response(OSLO), ModelResponse("It is sunny."), "disagree"),
        (
            build_tool_response(OSLO),
            build_tool_response(("weather", {"city": "Oslo, Norway"})),
            "judge",
        ),
        (
            build_tool_response(OSLO),
            ModelResponse(tool_calls=(ToolCall("weather", '{"city'),)),
            "judge",
        ),
    ],
)
def test_tool_calls_are_compared_with_their_schema(a, b, expected):
    assert get_rule_verdict("Weather in Oslo?", a, b, tools=TOOLS) == expected


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ('{"a": 1, "b": [2]}', '```json\n{"b": [2.0], "a": 1}\n```', "agree"),
        ('{"reasoning": "one way", "answer": 4}', '{"answer": "4"}', "agree"),
        ('{"paid": true}', '{"paid": false}', "disagree"),
        ('{"id": "INV-204"}', '{"id": "INV-205"}', "disagree"),
        ("[1, 2]", "[1, 3]", "disagree"),
        ("[1, 2]", "[2, 1]", "judge"),
        ('{"paid": true}', '{"paid": 1}', "judge"),
        ('{"summary": "Late."}', '{"summary": "It is overdue."}', "judge"),
    ],
)
def test_json_is_compared_by_value(a, b, expected):
    assert get_rule_verdict("Extract the fields.", a, b) == expected


def test_schema_default_expansion_is_bounded():
    properties = {f"field{n}": {"default": n} for n in range(20_000)}
    schema = {"properties": {"rows": {"items": {"properties": properties}}}}
    tools = [{"function": {"name": "f", "parameters": schema}}]
    a, b = (build_tool_response(("f", {"rows": [{}] * count})) for count in (15_000, 15_001))
    assert get_rule_verdict("Go.", a, b, tools=tools) == "judge"


def test_large_equal_values_agree():
    rows = [{"a": n, "b": n} for n in range(2000)]
    assert (
        get_rule_verdict("List them.", json.dumps(rows), json.dumps(rows, separators=",:"))
        == "agree"
    )
