"""Classification responses, and the damaged response of a control pair."""

import json

import pytest

from tests.comparison.pairs import (
    CHOICE_QUESTION,
    build_request,
    build_tool_response,
    get_rule_verdict,
)
from tierwise.comparison.classes import compute_response_class
from tierwise.comparison.compare import compare_by_rule
from tierwise.comparison.control import damage_response
from tierwise.comparison.settings import ComparisonSettings
from tierwise.core.request import Request
from tierwise.core.response import ModelResponse

INTENTS = "Choose the intent: card_arrival, card_delivery_estimate, or age_limit."


def build_instructed_request(instructions):
    return Request.from_messages(
        [{"role": "system", "content": instructions}, {"role": "user", "content": "Where is it?"}]
    )


def get_instructed_verdict(instructions, a, b):
    request, responses = build_instructed_request(instructions), map(ModelResponse, (a, b))
    comparison = compare_by_rule(ComparisonSettings(), request, *responses)
    return comparison.verdict if comparison else "judge"


@pytest.mark.parametrize(
    ("instructions", "a", "b"),
    [
        (INTENTS, "card_arrival", "card_delivery_estimate"),
        (INTENTS, "`card_arrival`", "Age_limit."),
        (INTENTS, "card_arrival", "card_lost"),
        (INTENTS, '["card_arrival"]', '["card_arrival", "age_limit"]'),
        (
            INTENTS,
            '{"intent": "card_arrival", "urgent": true, "reason": "a"}',
            '{"intent": "age_limit", "urgent": false, "reason": "b"}',
        ),
        ("Queues:\n- Billing: money\n- Tech support (bugs)\nPick one.", "Billing", "Tech support"),
        ("Intents:\ncard_arrival\nage_limit\n\nReply with one.", "card_arrival", "age_limit"),
        ('Reply with one of ["spam", "ham"].', "spam", "ham"),
        ("Kategorien: Rechnung, Versand, Technik", "Rechnung", "Technik"),
        ("类别：账单、物流、技术。", "账单", "物流"),
    ],
)
def test_different_listed_labels_disagree(instructions, a, b):
    assert get_instructed_verdict(instructions, a, b) == "disagree"
    assert get_instructed_verdict(instructions, b, a) == "disagree"


@pytest.mark.parametrize(
    ("instructions", "a", "b"),
    [
        ("Name the variable.", "row_count", "total_rows"),
        (INTENTS, "card_arrival", "the arrival of the card"),
        (INTENTS, "card_arrival", '"Card_Arrival"'),
        (INTENTS, '["card_arrival", "age_limit"]', '["age_limit", "card_arrival"]'),
        ("Cities: NYC, Boston.\nStates: New York, Ohio.", "NYC", "New York"),
        ("Units: kg, g.", '{"unit": "kg", "mass": 5}', '{"unit": "g", "mass": 5000}'),
    ],
)
def test_possible_paraphrase_goes_to_judge(instructions, a, b):
    assert get_instructed_verdict(instructions, a, b) == "judge"


def test_list_in_user_message_needs_a_sign_of_classification():
    assert get_rule_verdict(f"{INTENTS}\nWhere is it?", "card_arrival", "age_limit") == "disagree"
    assert get_rule_verdict("Classify it: spam or ham?\nBuy!", "spam", "ham") == "disagree"
    assert get_rule_verdict("Names: NYC, New York. Where is it?", "NYC", "New York") == "judge"


def test_several_different_enum_fields_disagree():
    properties = {"queue": {"enum": ["billing", "tech"]}, "priority": {"enum": ["low", "high"]}}
    response_format = {"type": "json_schema", "json_schema": {"schema": {"properties": properties}}}
    a, b = '{"queue": "billing", "priority": "low"}', '{"queue": "tech", "priority": "high"}'
    assert get_rule_verdict("Route it.", a, b, response_format=response_format) == "disagree"


def get_class(text, request=None):
    response = ModelResponse(text) if isinstance(text, str) else text
    return compute_response_class(request or build_instructed_request(INTENTS), response)


@pytest.mark.parametrize(
    "build_response",
    [
        lambda label, text: label,
        lambda label, text: f"The customer wrote about {text} at some length.\nIntent: {label}",
        lambda label, text: json.dumps({"intent": label, "summary": text}),
        lambda label, text: build_tool_response(("route", {"intent": label, "note": text})),
    ],
)
def test_class_depends_on_label_alone(build_response):
    expected = get_class(build_response("age_limit", "children"))
    assert expected is not None
    assert get_class(build_response("age_limit", "parents")) == expected
    assert get_class(build_response("card_arrival", "children")) != expected


def test_prose_has_no_class():
    assert get_class("Your card should reach you within a week of the order.") is None


def test_class_of_option_is_its_text():
    reordered = build_request("Which is the capital of France?\nA. Paris\nB. Rome")
    paris = get_class("B", build_request(CHOICE_QUESTION))
    assert paris == get_class("A", reordered) != get_class("B", reordered)


@pytest.mark.parametrize(
    "text",
    ["4", "Paris", "巴黎是法国的首都，位于塞纳河畔。", "No. " + "It is late. " * 40 + "Bye."],
)
def test_damaged_response_is_a_short_loop_of_its_own_characters(text):
    damaged = damage_response(ModelResponse(text)).text
    assert damaged not in text
    assert set(damaged) <= set(text)
    assert len(damaged) <= 150


def test_damaged_response_makes_no_tool_call():
    damaged = damage_response(build_tool_response(("search", {"q": "trains"})))
    assert damaged.text
    assert not damaged.tool_calls


def test_response_that_is_a_loop_has_no_control_pair():
    assert damage_response(ModelResponse("a" * 100)) is None
