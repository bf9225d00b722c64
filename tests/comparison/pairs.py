"""Builds requests and responses, and applies the rules to a pair."""

import json

from tierwise.comparison.compare import compare_by_rule
from tierwise.comparison.settings import ComparisonSettings
from tierwise.core.request import Request
from tierwise.core.response import ModelResponse, ToolCall

NUMERIC_QUESTION = "How many apples are left?"
CHOICE_QUESTION = "Which is the capital of France?\nA. Rome\nB. Paris\nC. Oslo\nD. Bern"


def build_request(question, **fields):
    return Request.from_messages([{"role": "user", "content": question}], **fields)


def build_tool_response(*calls):
    tool_calls = tuple(ToolCall(name, json.dumps(arguments)) for name, arguments in calls)
    return ModelResponse(tool_calls=tool_calls, finish="tool_calls")


def get_rule_verdict(question, a, b, setting="auto", **fields):
    """Return `agree`, `disagree` or `judge`, and assert that argument order does not matter."""
    comparison, request = (
        ComparisonSettings.model_validate(setting),
        build_request(question, **fields),
    )
    a, b = (ModelResponse(answer) if isinstance(answer, str) else answer for answer in (a, b))
    forward, backward = (
        compare_by_rule(comparison, request, a, b),
        compare_by_rule(comparison, request, b, a),
    )
    assert forward == backward
    return forward.verdict if forward else "judge"
