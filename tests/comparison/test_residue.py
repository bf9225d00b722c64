"""A rule decides only if it accounts for all the text that could change the meaning."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.comparison.pairs import (
    NUMERIC_QUESTION,
    build_request,
    build_tool_response,
    get_rule_verdict,
)
from tierwise.comparison.compare import extract_answer_key
from tierwise.core.response import ModelResponse

QUANTITY = "Calculate the amount."
GERMAN = "Wie viel ist es insgesamt?"
WORDS = "Which words are nouns?\nA. apple\nB. quickly\nC. cherry\nD. door"

DIFFERENT_QUANTITIES = [
    ("5 mg daily", "5 mg hourly"),
    ("$20 per month", "$20 per year"),
    ("5 mW", "5 MW"),
    ("Answer: 500 dollars gained", "Answer: 500 dollars lost"),
    ("12 Millionen", "12"),
    ("12 万", "12"),
    ("\\boxed{3} million", "\\boxed{3} billion"),
    ("Perhaps the answer is 42.\n</think>\n48", "42"),
    *((f"12{suffix}", "12") for suffix in ("万", " тысяч", " ألف", " लाख", "억", " mil", "‰", "!")),
    *((f"5{suffix}", "5") for suffix in (" in", " a", " ms", "th", "°", "+", "...", "%", " €")),
    *((f"{prefix}\\boxed{{3}}", "3") for prefix in ("-", "2", "x > ", "x != ", "Nicht ", "4 or ")),
    *((f"Answer: 5{suffix}", "5") for suffix in ("\nmillion", ". Per year.", "\nNein, 6.", ", 万")),
    ("5'", '5"'),
    ("Answer: 5'", 'Answer: 5"'),
    ("5 °C", "5 °F"),
    ("5 m", "5 ms"),
    ("5 Mb", "5 MB"),
    ("5M", "5000000"),
    ("5K", "5000"),
    ("$20", "20%"),
    ("$5", "5 apples"),
    ("$5 each", "$5 in total"),
    ("(5)", "-5"),
    ("5 (3)", "15"),
    ("x = 5 kg", "y = 5 kg"),
    ("x = \\boxed{5}", "y = \\boxed{5}"),
    ("Answer: 5 to him", "Answer: 5 from him"),
    ("Answer: 5 miles per hour", "Answer: 5 hours per mile"),
    ("\\boxed{3}\\%", "\\boxed{3}"),
    ("\\boxed{3\\text{ cm}}", "\\boxed{3\\text{ km}}"),
    ("\\boxed{3} million, so \\boxed{3}", "3"),
    ("So he lost 500.", "Answer: 500"),
    ("So it is about 500.", "500"),
    ("Day 1 is \\boxed{5}", "Day 2 is \\boxed{5}"),
    ("In thousands:\nAnswer: 5", "In millions:\nAnswer: 5"),
    ("7\nAnswer: 5", "8\nAnswer: 5"),
    ("Before tax the answer is 5", "After tax the answer is 5"),
    ("The dose is 5 mg daily.\nAnswer: 5", "The dose is 5 mg hourly.\nAnswer: 5"),
    ('{"answer": "5 mg daily"}', '{"answer": "5 mg hourly"}'),
    ("The answer is 42.\n[/THINK]\n48", "42"),
]
EQUAL_QUANTITIES = [
    ("3 Millionen", "3000000"),
    ("12 万", "120000"),
    ("3 тысячи", "3000"),
    ("\\boxed{3} million", "3000000"),
    ("5 kg", "5000"),
    ("2 Stunden", "120"),
    ("2 weeks", "Answer: 14"),
    ("5 pairs", "10"),
    ("3 und ein halb", "3.5"),
]


@pytest.mark.parametrize("comparator", ["auto", "numeric"])
@pytest.mark.parametrize(("a", "b"), DIFFERENT_QUANTITIES + EQUAL_QUANTITIES)
def test_unaccounted_text_around_a_number_requires_judge(a, b, comparator):
    assert get_rule_verdict(QUANTITY, a, b, comparator) == "judge"


@pytest.mark.parametrize(
    ("question", "a", "b"),
    [
        (GERMAN, "1,125", "1125"),
        (GERMAN, "1,125", "9/8"),
        (GERMAN, "1.500", "1.5"),
        (GERMAN, "2 Billion", "2000000000"),
        ("Combien coûte-t-il ?", "1,125", "1125"),
        ("Сколько всего?", "1,125", "1125"),
        ("How much is it? Answer in German.", "1,125", "1125"),
        ("How many hours are in a day?", "24 days", "24"),
        ("How many hours is 120 minutes?", "2 minutes", "2"),
        ("He earns $240 per year. How much does he earn per month?", "$20 per year", "20"),
        ("How many dollars were gained or lost?", "500 dollars gained", "500"),
        ("How many apples and pears are left?", "5 apples", "5 pears"),
        ("It costs $5. How much is it in cents?", "$500", "500"),
        ("When is it?", "03/01/2024", "March 1, 2024"),
        ("When is it?", "It is due before March 1, 2024.", "2024-03-01"),
        ("Is it safe?", "Answer: yes\nNur für Erwachsene.", "yes"),
        ("At what time is it?", "10.30", "10.3"),
        ("What is the symbol?", "Mg", "mg"),
        ("What is the unit?", "Mbit", "mbit"),
    ],
)
def test_question_must_determine_the_meaning(question, a, b):
    assert get_rule_verdict(question, a, b) == "judge"
    assert get_rule_verdict(question, a, b, "numeric") == "judge"


def test_compound_question_requires_judge():
    question = "Who won and how many points did they score?"
    assert get_rule_verdict(question, "Ann.\nAnswer: 5", "Bob.\nAnswer: 5") == "judge"


@pytest.mark.parametrize(
    ("question", "a", "b", "expected"),
    [
        (QUANTITY, "5 mg daily", "Answer: 5.0 mg daily", "agree"),
        (QUANTITY, "5 mg", "6 mg", "disagree"),
        (GERMAN, "12 Millionen", "12.0 Millionen", "agree"),
        (GERMAN, "12", "13", "disagree"),
        (GERMAN, "Die Antwort ist \\boxed{3}", "Die Antwort ist \\boxed{4}", "disagree"),
        (NUMERIC_QUESTION, "5 apples", "5", "agree"),
        (NUMERIC_QUESTION, "5 apples", "6", "disagree"),
        (NUMERIC_QUESTION, "1,125", "1125", "agree"),
        ("What percentage is left?", "20%", "20", "agree"),
        ("What is the angle?", "\\boxed{45^\\circ}", "45", "agree"),
        ("How much sugar is left?", "So 5 kg are left.", "8 - 3 = 5 kg.\n#### 5", "agree"),
        ("What is the area?", "Answer: 5\nThe area is 5.", "5", "agree"),
    ],
)
def test_accounted_text_does_not_need_the_judge(question, a, b, expected):
    assert get_rule_verdict(question, a, b) == expected


@pytest.mark.parametrize("setting", ["auto", "choice", {"extractor": "choice"}])
@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("A. apple\nD. door", "A. apple\nC. cherry"),
        ("A. apple\nD. door", "D. door\nA. apple"),
        ("Answer: (A) (B)", "Answer: (A) (C)"),
        ("Answer: A, D", "Answer: D, A"),
        ("apple\ndoor", "door\napple"),
        ("\\boxed{A} \\boxed{D}", "\\boxed{D} \\boxed{A}"),
        *(
            (f"Answer: A{rest}", "A")
            for rest in (" und D", "、D", "; D", " + D", ". D.", "\nd) door")
        ),
        *(
            (f"Answer: (A) {rest}", "A")
            for rest in ("(d)", "ist falsch", "не верно", "as well as D")
        ),
        *(
            (f"\\boxed{{A}}\n{rest}", "A")
            for rest in ("Nein, doch nicht.", "不对。", "</think>\nD")
        ),
        ("\\boxed{A}\nD is also correct.", "A"),
        ("\\boxed{A}\nThe word door is a noun too.", "A"),
        ("\\boxed{A}\nA is not the right one.", "A"),
        ("\\boxed{A}\nThat is wrong.", "A"),
        *(
            (f"{prefix} \\boxed{{A}}", "A")
            for prefix in ("Not", "Falsch ist", "D and", "All except")
        ),
        ("Perhaps the answer is A.", "A"),
        ("D. door\nAnswer: A", "C. cherry\nAnswer: A"),
        ("Answer: A\nThe third is a noun too.", "A"),
        ("Answer: A\nThe real one is the last option.", "A"),
    ],
)
def test_unaccounted_text_around_a_choice_requires_judge(a, b, setting):
    assert get_rule_verdict(WORDS, a, b, setting) == "judge"


def test_option_text_keeps_the_case_of_units():
    assert get_rule_verdict("What is the power?\nA. 5 mW\nB. 7 kW", "5 MW", "A") == "judge"


@pytest.mark.parametrize(
    "template",
    [
        "Here is the result:\n```json\n{}\n```",
        "Here is the result: {}",
        "Voici :\n```\n{}\n```\nMerci.",
    ],
)
@pytest.mark.parametrize(
    "body",
    [
        '{"city":"CITY","answer":"yes"}',
        '{"answer":"yes","city":"CITY"}',
        '{"CITY":{"answer":"yes"}}',
        '{city:"CITY","answer":"yes"}',
        "{'城市':'CITY','answer':'yes'}",
        '{"reasoning":"x",city:"CITY","answer":"yes"}',
        '["CITY",{"answer":"yes"}]',
    ],
)
def test_other_json_fields_require_judge(template, body):
    a, b = (template.format(body.replace("CITY", city)) for city in ("Rome", "Oslo"))
    assert get_rule_verdict("Is it a capital?", a, b) == "judge"


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ({"amount": 5, "unit": "kg"}, {"amount": 5000, "unit": "g"}),
        ({"amount": 5, "unit": "kg"}, {"amount": 5000}),
        ({"hours": 1, "minutes": 0}, {"hours": 0, "minutes": 60}),
        ({"price": "1,125"}, {"price": "1.125"}),
        ({"price": "$5"}, {"price": "€4"}),
        ({"day": "2024-03-01"}, {"day": "20240301"}),
        ({"answer": "no", "reason": "fraud"}, {"answer": "no", "reason": "expired"}),
        ({"answer": "yes", "confidence": 0.1}, {"answer": "yes", "confidence": 0.9}),
    ],
)
def test_json_difference_that_may_cancel_or_matter_requires_judge(a, b):
    assert get_rule_verdict("Extract it.", json.dumps(a), json.dumps(b)) == "judge"
    assert (
        get_rule_verdict(
            "Extract it.", build_tool_response(("save", a)), build_tool_response(("save", b))
        )
        == "judge"
    )


def test_numeric_field_is_not_treated_as_reasoning():
    assert (
        get_rule_verdict("Count.", '{"answer": 4, "steps": 3}', '{"answer": 4, "steps": 9}')
        == "disagree"
    )


def test_value_outside_its_enum_requires_judge():
    parameters = {"properties": {"unit": {"enum": ["C", "F"]}}}
    tools = [{"function": {"name": "weather", "parameters": parameters}}]
    a, b = (build_tool_response(("weather", {"unit": unit})) for unit in ("C", "celsius"))
    assert get_rule_verdict("Weather?", a, b, tools=tools) == "judge"


def test_text_beside_equal_tool_calls_is_compared():
    calls = build_tool_response(("refund", {"order": 7})).tool_calls
    a, b = (ModelResponse(f"I am refunding {amount}.", calls) for amount in ("$5", "$500"))
    assert get_rule_verdict("Refund it.", a, b) == "judge"
    assert get_rule_verdict("Refund it.", a, a) == "agree"


@pytest.mark.parametrize("comparator", ["normalised", "contains"])
@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("b != 1", "b = 1"),
        ("5 mW", "5 MW"),
        ("5mW", "5MW"),
        ("5!", "5"),
        ("n!", "n"),
        ("2²", "22"),
        ("1:2", "1 2"),
        ("[0, 1)", "(0, 1)"),
        ("(x + y) * z", "x + y * z"),
        ("a + b", "+ b"),
        ("f'(x)", "f(x)"),
        ("5'", '5"'),
        ("5 A", "5"),
        ("vitamin A", "vitamin"),
        ("1,125", "1125"),
    ],
)
def test_normalisation_keeps_significant_symbols(a, b, comparator):
    assert get_rule_verdict(GERMAN, a, b, comparator) == "judge"


@pytest.mark.parametrize(
    ("inner", "outer"),
    [
        ("Paris", "not Paris"),
        ("Paris", "nicht Paris"),
        ("Paris", "Paris or Rome"),
        ("Paris", "It is Paris, Texas."),
        ("12", "12 Millionen"),
        ("5", "minus 5"),
    ],
)
def test_containment_with_unaccounted_text_requires_judge(inner, outer):
    assert get_rule_verdict("What is it?", inner, outer, "contains") == "judge"


def test_result_before_an_unread_part_requires_judge():
    a, b = (f"Answer: 5\n{'. ' * 3000}{word}{' .' * 3000}" for word in ("million", "billion"))
    assert get_rule_verdict(QUANTITY, a, b) == "judge"


QUALIFIERS = st.sampled_from(
    [
        *("", "mg", "Mg", "mW", "MW", "m", "ms", "in", "%", "°", "€", "million", "Millionen", "万"),
        *("億", "тысяч", "ألف", "करोड़", "daily", "hourly", "per month", "per year", "mg daily"),
        *(
            "dollars gained",
            "dollars lost",
            "each",
            "more",
            "less",
            "or more",
            "to Tom",
            "from Tom",
        ),
    ]
) | st.text(st.characters(categories=["Lo", "Sc", "So"]), min_size=1, max_size=5)
TEMPLATES = st.sampled_from(
    [
        "{value} {qualifier}",
        "Answer: {value} {qualifier}",
        "The answer is {value} {qualifier}.",
        "\\boxed{{{value}}} {qualifier}",
        "\\boxed{{{value} \\text{{ {qualifier}}}}}",
        "#### {value}\n{qualifier}",
        "So it is {value} {qualifier}.",
        '{{"answer": "{value} {qualifier}"}}',
    ]
)


@settings(derandomize=True, database=None, deadline=None, max_examples=600)
@given(
    st.integers(1, 10**6) | st.decimals(1, 999, places=2),
    st.lists(QUALIFIERS, min_size=2, max_size=2, unique=True),
    st.tuples(TEMPLATES, TEMPLATES),
    st.sampled_from([QUANTITY, GERMAN, "总共是多少？", "How much is the total?"]),
    st.sampled_from(["auto", "numeric", "normalised", "contains", "exact", "choice"]),
)
def test_equal_values_with_different_qualifiers_never_agree(
    value, qualifiers, templates, question, comparator
):
    a, b = (
        template.format(value=value, qualifier=qualifier)
        for template, qualifier in zip(templates, qualifiers, strict=True)
    )
    assert get_rule_verdict(question, a, b, comparator) != "agree"
    keys = [extract_answer_key(build_request(question), ModelResponse(text)) for text in (a, b)]
    assert None in keys or keys[0] != keys[1]
