"""Decides whether a served response agrees with the reference: by rule, or else by a judge."""

import re
from itertools import zip_longest
from random import Random

from msgspec.structs import replace

from tierwise.comparison import english, structures
from tierwise.comparison.equivalence import build_key, compare_answers
from tierwise.comparison.extraction import (
    AnswerKind,
    ExtractedAnswer,
    extract_answer,
    strip_thinking,
    truncate_middle,
)
from tierwise.comparison.judge import query_judge
from tierwise.comparison.labels import are_different_labels
from tierwise.comparison.settings import ComparisonSettings
from tierwise.core.audit_records import ComparisonResult, Verdict
from tierwise.core.commands import Flow
from tierwise.core.request import Request
from tierwise.core.response import ModelResponse

# A short word that starts with `M` or `P` may be a unit: `Mbit` is not `mbit`.
_CAPITALISED_WORD = re.compile(r"(?![MP][a-z]{1,3}\b)[^\W\d_]{3}")


def compare_responses(
    comparison: ComparisonSettings,
    request: Request,
    served: ModelResponse,
    reference: ModelResponse,
    judge: str,
    random: Random | None = None,
) -> Flow[ComparisonResult]:
    """Compare every choice of `served`, and return the verdict of the worst.

    With `random`, which draws the order of each pair, the judge is directional. Without, the
    verdict is never `better`.
    """
    reference = replace(reference, others=reference.others[: len(served.others)])
    pairs = _pair_choices(served, reference)
    results = [_compare_without_judge(comparison, request, *pair) for pair in pairs]
    for index, pair in enumerate(pairs):
        if any(result and result.verdict == Verdict.DISAGREE for result in results):
            break
        if results[index] is None:
            served_index = random.randrange(2) if random else None
            results[index] = yield from _compare_with_judge(
                comparison, request, *pair, judge, served_index
            )
    severity = (Verdict.DISAGREE, Verdict.MISSING, Verdict.AGREE, Verdict.BETTER)
    return min(filter(None, results), key=lambda r: (severity.index(r.verdict), r.by != "judge"))


def strip_choice_metadata(response: ModelResponse) -> tuple[ModelResponse, ...]:
    """Return the choices of `response`, with only the fields that a comparison reads."""
    return tuple(map(_strip_metadata, (response, *response.others)))


def compare_by_rule(
    comparison: ComparisonSettings, request: Request, a: ModelResponse, b: ModelResponse
) -> ComparisonResult | None:
    """Return None if no rule can decide. The order of `a` and `b` does not matter."""
    results = [_apply_rules(comparison, request, *pair) for pair in _pair_choices(a, b)]
    disagreement = next((r for r in results if r and r.verdict == Verdict.DISAGREE), None)
    return disagreement or (None if None in results else results[0])


def extract_answer_key(request: Request, response: ModelResponse) -> str | None:
    """Return a canonical key for the result, such as `B`, `1200.5`, `2024-03-01` or `yes`.

    Equal keys mean equal results. JSON, tool calls and formulas with unequal keys may still
    agree, which `compare_by_rule` detects.
    """
    if response.refusal or _is_empty(response):
        return None
    if response.tool_calls:
        return structures.build_calls_key(request, response.tool_calls)
    text, question = strip_thinking(response.text), truncate_middle(request.question)
    value = structures.parse_json(text)
    if value is not None and structures.get_answer_field(value) is None:
        return structures.build_json_key(value, structures.get_response_schema(request))
    answer = _extract_result(question, text, value, is_complete=not _is_truncated(response))
    return build_key(question, answer) if answer and _is_requested(answer, question) else None


def _pair_choices(a: ModelResponse, b: ModelResponse) -> list[tuple[ModelResponse, ModelResponse]]:
    """Pair identical choices, then the rest in order. The shorter list repeats its first choice."""
    if not (a.others or b.others):
        return [(a, b)]
    padded = [(x or a, y or b) for x, y in zip_longest((a, *a.others), (b, *b.others))]
    left, right = ([_strip_metadata(pair[side]) for pair in padded] for side in (0, 1))
    pairs = []
    for choice in tuple(left):
        if choice in right:
            left.remove(choice)
            right.remove(choice)
            pairs.append((choice, choice))
    return list(dict.fromkeys((*zip(left, right, strict=True), *pairs)))


def _strip_metadata(choice: ModelResponse) -> ModelResponse:
    calls = tuple(replace(call, id="") for call in choice.tool_calls)
    return ModelResponse(choice.text, calls, choice.refusal, choice.finish)


def _compare_without_judge(
    comparison: ComparisonSettings,
    request: Request,
    served: ModelResponse,
    reference: ModelResponse,
) -> ComparisonResult | None:
    if _is_empty(reference):
        return ComparisonResult(Verdict.MISSING, "empty", "the reference response is empty")
    if _is_empty(served):
        return ComparisonResult(Verdict.DISAGREE, "empty", "the served response is empty")
    if result := _apply_rules(comparison, request, served, reference):
        return result
    if _is_truncated(reference) and not (request.max_tokens and reference.finish == "length"):
        return ComparisonResult(Verdict.MISSING, "truncated", "the reference was truncated")
    return None


def _compare_with_judge(
    comparison: ComparisonSettings,
    request: Request,
    served: ModelResponse,
    reference: ModelResponse,
    judge: str,
    served_index: int | None,
) -> Flow[ComparisonResult]:
    if comparison.comparator == "judge" and (
        parts := _extract_parts(comparison, request, served, reference)
    ):
        served, reference = replace(served, text=parts[0]), replace(reference, text=parts[1])
    return (
        yield from query_judge(judge, request, served, reference, comparison.rubric, served_index)
    )


def _apply_rules(
    comparison: ComparisonSettings, request: Request, a: ModelResponse, b: ModelResponse
) -> ComparisonResult | None:
    if _is_empty(a) or _is_empty(b) or a.refusal or b.refusal:
        return None
    if not (a.tool_calls or b.tool_calls) and a.text.strip() == b.text.strip():
        return _build_result(True, "identical")
    if comparison.comparator == "judge":
        return None
    is_complete = not (_is_truncated(a) or _is_truncated(b))
    if a.tool_calls or b.tool_calls:
        is_equal = structures.compare_tool_calls(request, a.tool_calls, b.tool_calls)
        # The text that accompanies equal calls reaches the user too.
        if not is_complete or (is_equal and strip_thinking(a.text) != strip_thinking(b.text)):
            return None
        return _build_result(is_equal, "tool_calls")
    parts = _extract_parts(comparison, request, a, b)
    if parts is None:
        return None
    if comparison.comparator != "auto":
        is_equal = comparison.compare_parts(truncate_middle(request.question), *parts)
        return _build_result(is_equal, comparison.comparator)
    if _strip_sentence_form(parts[0]) == _strip_sentence_form(parts[1]):
        return _build_result(True, "identical")
    result = _compare_automatically(request, *parts, is_complete=is_complete)
    if result is None and is_complete and are_different_labels(request, *parts):
        return _build_result(False, "label")
    return result


def _is_requested(answer: ExtractedAnswer, question: str) -> bool:
    """Any prose can end in a number, which is its result only if `question` asks for one."""
    if answer.is_explicit or answer.kind == AnswerKind.DATE:
        return True
    return bool(english.QUANTITY_QUESTION.search(question))


def _compare_automatically(
    request: Request, a: str, b: str, *, is_complete: bool
) -> ComparisonResult | None:
    question = truncate_middle(request.question)
    values = structures.parse_json(a), structures.parse_json(b)
    x = _extract_result(question, a, values[0], is_complete=is_complete)
    y = _extract_result(question, b, values[1], is_complete=is_complete)
    # An open-ended task has many valid responses, and equal endings do not make them equivalent.
    if english.OPEN_ENDED_QUESTION.match(question) and not (
        x and y and x.kind == y.kind == AnswerKind.CHOICE
    ):
        is_equal = None not in values and structures.compare_json(*values, {})
        return _build_result(is_equal or None, "json")
    if x and y:
        if not (_is_requested(x, question) and _is_requested(y, question)):
            return None
        # The other parts of a compound question are answered outside the extracted result.
        has_other_text = x.kind != AnswerKind.CHOICE and max(len(a.split()), len(b.split())) > 2
        if has_other_text and english.COMPOUND_QUESTION.search(question[-400:]):
            return None
        return _build_result(compare_answers(question, x, y), x.kind)
    if None in values:
        return None
    schema = structures.get_response_schema(request)
    return _build_result(structures.compare_json(*values, schema), "json")


def _extract_result(
    question: str, text: str, value: object, *, is_complete: bool
) -> ExtractedAnswer | None:
    """`value` is `text` parsed as JSON, or None."""
    if value is not None:
        field = structures.get_answer_field(value)
        return (
            None if field is None else extract_answer(question, f"Answer: {truncate_middle(field)}")
        )
    answer = extract_answer(question, truncate_middle(text))
    # Truncation can split a number, but not a letter.
    return (
        answer
        if answer and (is_complete or answer.kind in (AnswerKind.CHOICE, AnswerKind.BOOLEAN))
        else None
    )


def _extract_parts(
    comparison: ComparisonSettings, request: Request, a: ModelResponse, b: ModelResponse
) -> tuple[str, str] | None:
    question = truncate_middle(request.question)
    x, y = (comparison.extract_part(question, strip_thinking(response.text)) for response in (a, b))
    return (x, y) if x and y else None


def _strip_sentence_form(text: str) -> str:
    """Remove the initial capital and the full stop that make a phrase a sentence."""
    text = text.replace("\r\n", "\n")
    if len(text) < 80 and _CAPITALISED_WORD.match(text) and text[1].islower():
        text = text[0].lower() + text[1:]
    return text.removesuffix(".")


def _is_empty(response: ModelResponse) -> bool:
    return not (response.tool_calls or response.refusal or strip_thinking(response.text))


def _is_truncated(response: ModelResponse) -> bool:
    return response.finish in ("length", "unknown")


def _build_result(is_equal: bool | None, rule: str) -> ComparisonResult | None:
    return (
        None
        if is_equal is None
        else ComparisonResult(Verdict.AGREE if is_equal else Verdict.DISAGREE, rule)
    )
