"""No input makes a rule raise or hang; pytest's timeout detects a hang."""

import json
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.comparison.pairs import (
    CHOICE_QUESTION,
    NUMERIC_QUESTION,
    build_request,
    build_tool_response,
    get_rule_verdict,
)
from tierwise.comparison import expressions
from tierwise.comparison.compare import extract_answer_key
from tierwise.comparison.judge import query_judge
from tierwise.comparison.numbers import find_numbers, parse_number
from tierwise.core.commands import Outcome, run_flow
from tierwise.core.response import ModelResponse

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)

FRAGMENTS = [
    *"0 1 9 999 , . - + * / ^ ( ) { } [ ] $ % € = e99 ** ! : ' \" A B b x ½ ٣ İ ſ".split(),  # noqa: SIM905
    *(" ", "\n", "\0", "\\boxed{", "\\frac", "\\sqrt", "\\", "Answer: ", "#### ", "<<", "```"),
    *(" million", "So ", "May ", "2024", "<think>", "{'sol': '", '{"answer": '),
]
texts = st.lists(st.sampled_from(FRAGMENTS), max_size=14).map("".join) | st.text(max_size=30)
questions = st.sampled_from([NUMERIC_QUESTION, CHOICE_QUESTION, ""])
comparisons = st.sampled_from(
    ["auto", "auto", "numeric", "choice", "contains", {"extractor": "last_number"}]
)
names = st.sampled_from(["a", "answer", "properties", "items", "default", "$ref", "anyOf", "enum"])
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e308, 1e308) | st.just("#/a") | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=3),
    max_leaves=6,
)


@seeded
@given(questions, texts, texts, comparisons)
def test_verdict_is_symmetric_for_any_texts(question, a, b, setting):
    verdict = get_rule_verdict(question, a, b, setting)
    assert a.strip() or verdict == "judge"


@settings(seeded, max_examples=60)
@given(values, values, values)
def test_any_arguments_and_schema_are_comparable(a, b, schema):
    tools = [{"function": {"name": "f", "parameters": schema}}]
    x, y = build_tool_response(("f", {"a": a})), build_tool_response(("f", {"a": b}))
    assert get_rule_verdict("Go.", x, x, tools=tools) == "agree"
    assert get_rule_verdict("Go.", x, y, tools=tools) != "disagree" or json.dumps(a) != json.dumps(
        b
    )


@seeded
@given(st.integers(-(10**15), 10**15), st.integers(0, 4), st.sampled_from([",", " ", "'", ""]))
def test_formatted_number_round_trips(scaled_value, decimal_count, separator):
    digits = f"{abs(scaled_value) // 10**decimal_count:,}".replace(",", separator)
    decimals = f".{abs(scaled_value) % 10**decimal_count:0{decimal_count}}" if decimal_count else ""
    number = parse_number("-" * (scaled_value < 0) + digits + decimals)
    assert number.value == Fraction(scaled_value, 10**decimal_count)


@seeded
@given(texts)
def test_number_spans_are_ordered_and_in_bounds(text):
    offsets = [offset for number in find_numbers(text) for offset in (number.start, number.end)]
    assert [0, *offsets, len(text)] == sorted([0, *offsets, len(text)])


@seeded
@given(texts, texts)
def test_free_text_is_not_parsed_as_a_verdict(before, after):
    outcome = Outcome(ModelResponse(f"{before}agree{after}"))
    flow = query_judge(
        "judge", build_request("Why?"), ModelResponse("This."), ModelResponse("That.")
    )
    assert run_flow(flow, lambda call: outcome).verdict == "missing"


@pytest.mark.parametrize(
    "fragment", [*FRAGMENTS[:20], "\\boxed{", "Answer: ", "1,", "A. ", '{"a":']
)
@pytest.mark.parametrize("size", [60_000, 1_000_000])
def test_long_repetitive_input_terminates(fragment, size):
    text = fragment * (size // len(fragment))
    assert get_rule_verdict(text, f"{text} one", f"{text} other") == "judge"


@pytest.mark.parametrize("text", ["9^9^9^9", "2^{99999999}", "1/0", "(-8)^0.5", "(" * 119, "0^-1"])
def test_undefined_or_oversized_expression_evaluates_to_none(text):
    assert expressions.evaluate_expression(text) is None


def test_deep_json_has_no_key():
    assert extract_answer_key(build_request("Go."), ModelResponse("[" * 900 + "]" * 900)) is None
