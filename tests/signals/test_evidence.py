import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from benchmarks.signals.evidence import extract_gold_numbers, find_parse_errors, grade_responses
from tests.support.recorded import load_recorded_rows
from tierwise.core.commands import Call, Failure, Outcome, run_flow
from tierwise.core.request import Request
from tierwise.core.response import ModelResponse, ToolCall
from tierwise.signals.base import read_signal
from tierwise.stats.ranking import compute_auroc

REPORT = """\
[1] Annual report, see https://example.com/report and invoice INV-2026-17.
(in thousands of dollars) | 2019 | 2018
Cloud revenue | 67,918 | 45,218
Operating loss | (1,161) | (2,407)
[2] The board of directors approved the statements. The margin was 12.5%."""
QUESTION = "What was the cloud revenue in 2019?"
PASSING_RATINGS = {"grounding": 5, "correctness": 5, "completeness": 4, "uncertainty": 4}


def assess_draft(
    draft, *, question=QUESTION, context=REPORT, role="system", ratings=None, **options
):
    """Return the score and the calls made for it."""
    calls = []

    def perform(call):
        calls.append(call)
        return (
            ratings if isinstance(ratings, Outcome) else Outcome(ModelResponse(json.dumps(ratings)))
        )

    messages = [{"role": role, "content": context}, {"role": "user", "content": question}]
    request, response = Request.from_messages(messages), draft
    if isinstance(draft, str):
        response = ModelResponse(draft)
    signal = read_signal({"type": "evidence", **options})
    return run_flow(signal.assess_draft(Call("small", request), request, response), perform)[
        0
    ], calls


def score_draft(draft, **options):
    return assess_draft(draft, **options)[0]


@pytest.mark.parametrize(
    "draft",
    [
        "It was $67,918 thousand [1].",
        "$67,918,000",
        "$67.918m, see https://example.com/report.",
        "A loss of $1,161k on INV-2026-17",
        "1. The margin was 0.125 [Source 2]\n12. That is 12.5 per cent.",
    ],
)
def test_quoted_numbers_score_one(draft):
    assert score_draft(draft).value == 1


@pytest.mark.parametrize(
    "draft",
    [
        "About $67.9 million.",
        "It rose by 22,700.",
        "From 45,218 to 67,918 is 22,700, or 50.2%.",
        "The mean of 45,218 and 67,918 is 56,568.",
        "12.5% of 67,918 is 8,489.75.",
    ],
)
def test_derived_numbers_score_high(draft):
    assert 0.7 <= score_draft(draft).value < 1


@pytest.mark.parametrize(
    "draft",
    ["It was 67,981.", "$67,918 million", "From 45,218 to 67,918 is 22,600.", "$7 billion"],
)
def test_one_ungrounded_number_scores_low(draft):
    assert score_draft(draft).value == 0.1


def test_two_ungrounded_numbers_fail_without_being_quoted():
    result = score_draft("In 2019:\nrevenue was 71,333,\nand the loss 1,616.")
    assert (result.value, result.veto) == (0, True)
    assert result.reasons == (
        "not in the context, nor worked out from it: number 2 (line 2), number 3 (line 3)",
    )


def test_coincidental_match_scores_low():
    crowded = " ".join(str(n * n + 11) for n in range(4, 40))
    assert score_draft("It is 58.", context=crowded).value < 0.5


def test_exempt_number_needs_no_source():
    draft = "Tax at 18% on 45,218 is 8,139.24."
    assert score_draft(draft).value <= 0.1
    assert score_draft(draft, exempt=[18]).value >= 0.7


@pytest.mark.parametrize(
    "citation", ["[3]", "[Source 7]", "INV-2026-1", "https://example.com/other"]
)
def test_missing_citation_fails(citation):
    assert score_draft(f"It was 67,918 {citation}.").veto


def test_citation_pattern_is_configurable():
    options = {"citation": "§[a-z]+", "context": f"§fees {REPORT}"}
    assert score_draft("67,918 §fees", **options).value == 1
    assert score_draft("67,918 §tax", **options).veto


def test_only_unjustified_abstention_fails():
    assert score_draft("That cannot be determined.").veto
    assert score_draft("I don’t know.", question="Who founded the firm?").value == 0.5
    assert score_draft("It was 67,918, so it is not that I don't know.").value == 1


def test_question_is_excluded_from_evidence():
    assert not score_draft("I don't know.", context="Be brief.").veto
    assert (
        score_draft("Paris is in Spain.", context="", question="Is Paris in Spain?").value is None
    )


def test_evidence_excludes_only_assistant_turns():
    assert score_draft("67,918", role="tool").value == 1
    assert score_draft("67,918", context="", question=f"{REPORT}\n\n{QUESTION}").value == 1
    assert score_draft("67,918", role="assistant").value == 0.1


def test_word_overlap_scores_draft_without_numbers():
    assert score_draft("The board of directors.").value == 0.9
    assert score_draft("In 2019 it moved to Mars.").value == 0


def test_unverifiable_draft_scores_unknown():
    assert score_draft(ModelResponse(tool_calls=(ToolCall("f", "{}"),))).value is None
    assert score_draft("67,918", context=REPORT * 5000).value is None
    assert score_draft("67,918", context="17 and " * 6000).value is None


def test_failed_rule_skips_judge():
    result, calls = assess_draft("67,918 [9]", judge="large", ratings=PASSING_RATINGS)
    assert (result.veto, calls) == (True, [])


def test_rules_and_judge_must_both_pass():
    result, [call] = assess_draft("67,918", judge="large", ratings=PASSING_RATINGS)
    assert (result.value, call.model, call.purpose) == (0.9, "large", "check")
    assert json.loads(call.request.question)["answer"] == {"text": "67,918"}
    assert score_draft("67,981", judge="large", ratings=PASSING_RATINGS).value == 0.1
    assert score_draft("45,218", judge="large", ratings=PASSING_RATINGS | {"correctness": 3}).veto


def test_judge_scores_without_rules():
    assert (
        score_draft("67,981 [9]", judge="large", rules=False, ratings=PASSING_RATINGS).value == 0.9
    )
    with pytest.raises(ValidationError, match="name a `judge`"):
        score_draft("", rules=False)


@pytest.mark.parametrize(
    "ratings",
    [
        "5",
        {"grounding": 5},
        PASSING_RATINGS | {"grounding": 9},
        PASSING_RATINGS | {"grounding": True},
        Outcome(failure=Failure("status", "cannot read: Cloud revenue")),
    ],
)
def test_invalid_judge_ratings_score_unknown(ratings):
    result = score_draft("67,918", judge="large", ratings=ratings)
    assert result.value is None
    assert "Cloud" not in result.reasons[0]


PIECES = ["0", "7", "99", "2019", "e99", "e-99", "9" * 60, " million", *" ,.%$()[]?\n-A"]
texts = st.lists(st.sampled_from(PIECES), max_size=25).map("".join)


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(texts, texts, texts)
def test_score_is_in_range_for_any_text(draft, context, question):
    value = score_draft(draft, context=context, question=question).value
    assert value is None or 0 <= value <= 1


def test_recorded_numbers_parse_in_every_format():
    rows = load_recorded_rows("extras/tatqa")
    assert len(extract_gold_numbers(rows)) > 150
    assert find_parse_errors(rows)[0] == []


def test_evidence_ranks_recorded_responses_above_chance():
    assert (
        compute_auroc(*zip(*grade_responses(load_recorded_rows("extras/tatqa")), strict=True)).low
        > 0.6
    )
