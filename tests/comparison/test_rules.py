import pytest

from benchmarks.comparison import count_verdicts, generate_adjacent_pairs, load_equivalence_pairs
from tests.comparison.pairs import (
    CHOICE_QUESTION,
    NUMERIC_QUESTION,
    build_request,
    get_rule_verdict,
)
from tests.support.recorded import load_recorded_rows
from tierwise.comparison.compare import extract_answer_key
from tierwise.core.response import ModelResponse


@pytest.mark.parametrize(
    "response",
    [
        *("B.", "b", "(b)", "B)", "[B]", "**B**", " B\n", "Paris", "B. Paris", "B: Paris"),
        *("Option B", "Answer: B", "The answer is (B).", "The correct option is **B) Paris**"),
        *("{'sol': 'b'}", '{"answer": "B"}', "Rome is in Italy.\n{'sol': 'b'}"),
        *("So $\\boxed{\\text{B}}$", "B. Paris\n\nIt has been since 987."),
        "<think>The answer is A. No.</think>B",
    ],
)
def test_choice_is_extracted_from_each_format(response):
    assert get_rule_verdict(CHOICE_QUESTION, response, "B") == "agree"
    assert get_rule_verdict(CHOICE_QUESTION, response, "C") == "disagree"


@pytest.mark.parametrize(
    "response",
    [
        *("B. Rome", "B, C", "B\nD", "Answer: B or C", "Answer: B and D", "Answer: B\nC"),
        *("A good choice is Paris.", "The answer is a city", "The answer is not A."),
        *("A. Rome is wrong. It is Paris.", "A) Rome is in Italy, so no.\nIt is Paris."),
        *("Answer: B\nWait, actually it's C.", "The incorrect answer is B"),
        *("Answer: A\nAnswer: B", "\\boxed{A}. Wait, it is B.", "1. Answer: A\n2. B"),
    ],
)
def test_ambiguous_choice_requires_judge(response):
    assert {get_rule_verdict(CHOICE_QUESTION, response, letter) for letter in "ABCD"} == {"judge"}


def test_letters_are_compared_when_the_options_are_in_another_message():
    assert get_rule_verdict("Which one?", "B.", "(b)") == "agree"
    assert get_rule_verdict("Which one?", "B", "c") == "disagree"
    assert get_rule_verdict("What is the symbol for milli?", "m", "M") == "judge"


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("It is 40, in all, I think", "40"),
        ("1,000", "1 000"),
        ("$1,200.50", "1200.5"),
        ("−8", "-8"),
        ("0.5", "1/2"),
        ("50%", "0.5"),
        ("1.2 million", "1,200,000"),
        ("x = 5", "\\boxed{5.0}"),
        ("\\boxed{\\dfrac{\\sqrt{2}}{2}}", "\\boxed{1/\\sqrt2}"),
        ("3 * 4 = <<3*4=12>>12\n#### 12", "He had 15.\nSo 15 - 3 = 12 apples are left."),
        ("Yes", "yes."),
        ("March 1, 2024", "2024-03-01"),
    ],
)
def test_equal_results_agree(a, b):
    assert get_rule_verdict(NUMERIC_QUESTION, a, b) == "agree"


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("-8", "8"),
        ("It is 41", "40"),
        ("10000000", "10000001"),
        ("2^100", "2^100+1"),
        ("3.0", "3.4"),
        ("1.2 million", "1.3 million"),
        ("Yes", "No"),
        ("2024-03-01", "2024-01-03"),
    ],
)
def test_unequal_results_disagree(a, b):
    assert get_rule_verdict(NUMERIC_QUESTION, a, b) == "disagree"


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("3", "3.4"),
        ("0.333", "1/3"),
        ("1.000", "1000"),
        ("1234567.89", "1234567.12"),
        ("$5", "€5"),
        ("(5)", "5"),
        ("5 apples", "5 pears"),
        ("2 hours", "120"),
        ("x=5", "y=5"),
        ("40", "It is not 40."),
        ("40", "There are 40 left.\n\nLet me know if you need 1 more thing."),
        ("3", "40 apples are left. Tom ate 3."),
        ("5", "minus 5"),
        ("5", "5 below zero"),
        ("2", "2½"),
        ("2", "The answer is 2 and a half"),
        ("4", "The answer is 4 squared"),
        ("500000", "5 hundred thousand"),
        ("15", "3 pm"),
        ("Answer: 5", "Answer: 5\n7"),
        ("Answer: 4\nAnswer: Paris", "Answer: 4\nAnswer: Rome"),
        ("\\boxed{x+1}", "\\boxed{1+x}"),
        ("03/01/2024", "2024-01-03"),
        ("Paris", "The capital is Paris."),
        ("```\nprint(1)\n```\nThe answer is 1", "```\nprint(2 - 1)\n```\nThe answer is 1"),
    ],
)
def test_semantic_difference_requires_judge(a, b):
    assert get_rule_verdict(NUMERIC_QUESTION, a, b) == "judge"


@pytest.mark.parametrize(
    ("question", "a", "b"),
    [
        ("Write a riddle", "What has hands?\nAnswer: 4", "What has legs?\nAnswer: 4"),
        ("Pick a random number", "7", "3"),
        ("Generate a person as JSON", '{"age": 3}', '{"age": 4}'),
        ("What is the capital?", "Paris has 20 districts.", "20"),
        ("Which version of Python?", "3.10", "3.1"),
        ("Do both: (a) an intro (b) an outro", "(a) Hello.\n\nBye.", "(a) Go away.\n\nNow."),
    ],
)
def test_question_type_disables_rules(question, a, b):
    assert get_rule_verdict(question, a, b) == "judge"


def test_truncated_number_is_not_extracted():
    assert (
        get_rule_verdict(
            NUMERIC_QUESTION, ModelResponse("Answer: 12", finish="length"), "Answer: 125"
        )
        == "judge"
    )


def test_equal_answers_share_one_key():
    keys = {
        extract_answer_key(build_request(NUMERIC_QUESTION), ModelResponse(text))
        for text in ("1,200", "Answer: 1.2k")
    }
    assert keys == {"1200"}
    assert (
        extract_answer_key(
            build_request("Tell me of Paris."), ModelResponse("It has 20 districts.")
        )
        is None
    )


def test_rules_decide_most_checkable_pairs_correctly():
    total = count_verdicts(load_equivalence_pairs("choice", "number", "math"))
    assert total.decided_count >= 0.80 * total.pair_count
    assert total.correct_count >= 0.98 * total.decided_count


def test_rules_decide_no_open_ended_pair():
    total = count_verdicts(list(generate_adjacent_pairs(load_recorded_rows("extras/mtbench"))))
    assert (total.pair_count, total.decided_count) == (52, 0)


def test_rules_decide_recorded_choices_with_reasoning():
    rows = load_recorded_rows("traces/mmlu-reasoning")[::10]
    total = count_verdicts(list(generate_adjacent_pairs(rows)))
    assert total.decided_count >= 0.97 * total.pair_count
    assert total.correct_count >= 0.99 * total.labelled_count


def test_recorded_letters_never_need_the_judge():
    for row in load_recorded_rows("traces/mmlu-logprob"):
        a, b = (row["answers"][model]["text"] for model in ("gpt-4o-mini", "gpt-4o"))
        assert get_rule_verdict(row["prompt"], a, b) == ("agree" if a == b else "disagree")
