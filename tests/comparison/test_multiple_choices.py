"""With `n` above 1, every served choice is compared."""

import pytest

from tests.comparison.pairs import (
    NUMERIC_QUESTION,
    build_request,
    build_tool_response,
    get_rule_verdict,
)
from tests.comparison.test_judge import AGREE, DISAGREE, run_comparison
from tierwise.core.response import ModelResponse


def build_response(first, *others):
    return ModelResponse(first, others=tuple(map(ModelResponse, others)))


@pytest.mark.parametrize("comparator", ["auto", "exact", "numeric", "normalised", "contains"])
@pytest.mark.parametrize(
    ("served", "reference", "expected"),
    [
        (("4", "999", "999", "999"), ("4",), "disagree"),
        (("4", "4", "4", "999"), ("4", "4", "4", "4"), "disagree"),
        (("4", "4", "4", "4"), ("4",), "agree"),
        (("4", "5"), ("5", "4"), "agree"),
        (("9", "9", "9"), ("4", "9", "4"), "disagree"),
    ],
)
def test_every_choice_is_compared(served, reference, expected, comparator):
    served, reference = build_response(*served), build_response(*reference)
    assert get_rule_verdict(NUMERIC_QUESTION, served, reference, comparator) == expected
    request = build_request(NUMERIC_QUESTION, n=1 + len(served.others))
    result, calls = run_comparison(
        served=served, reference=reference, request=request, setting=comparator
    )
    assert (result.verdict, calls) == (expected, [])


def test_tool_calls_of_later_choices_are_compared():
    first, second = (
        build_tool_response(("pay", {"amount": 4})),
        build_tool_response(("pay", {"amount": 999})),
    )
    served = ModelResponse(tool_calls=first.tool_calls, others=(second,))
    assert get_rule_verdict("Pay.", served, first) == "disagree"


@pytest.mark.parametrize(
    ("judge_response", "expected"),
    [(AGREE, "agree"), (DISAGREE, "disagree"), (ModelResponse("?"), "missing")],
)
def test_judge_sees_each_distinct_undecided_choice_once(judge_response, expected):
    served = build_response("4", "four", "four")
    result, calls = run_comparison(
        *[judge_response] * 2, served=served, reference=ModelResponse("4")
    )
    assert (result.verdict, result.by, len(calls)) == (expected, "judge", 2)
    assert all("four" in call.request.question for call in calls)


@pytest.mark.parametrize("last_choice", ["999", ""])
def test_disagreement_by_rule_skips_the_judge(last_choice):
    served = build_response("four", last_choice)
    result, calls = run_comparison(served=served, reference=ModelResponse("4"))
    assert (result.verdict, calls) == ("disagree", [])
