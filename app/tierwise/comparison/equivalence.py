"""Compares two extracted answers. None means that no rule can decide."""

import re
from fractions import Fraction

from tierwise.comparison.extraction import AnswerKind, ExtractedAnswer
from tierwise.comparison.numbers import ParsedNumber, find_numbers
from tierwise.comparison.residue import QuestionVocabulary, Residue, are_nested, is_harmless

RELATIVE_TOLERANCE = 1e-6
ABSOLUTE_TOLERANCE = 1e-9


def compare_answers(question: str, a: ExtractedAnswer, b: ExtractedAnswer) -> bool | None:
    if not (a.is_explicit or b.is_explicit) or not are_comparable(question, a, b):
        return None
    is_equal = _compare_numbers(question, a, b) if a.kind == AnswerKind.NUMBER else a.key == b.key
    may_be_equal = (
        a.kind == AnswerKind.FORMULA or a.key in b.alternatives or b.key in a.alternatives
    )
    return None if is_equal is False and may_be_equal else is_equal


def are_comparable(question: str, a: ExtractedAnswer, b: ExtractedAnswer) -> bool:
    """Return whether everything in `a` and `b` other than their values is accounted for."""
    if a.kind != b.kind or a.notation != b.notation:
        return False
    if a.variable and b.variable and a.variable != b.variable:
        return False
    if not (_is_currency_implied(question, a, b) and _is_currency_implied(question, b, a)):
        return False
    x, y = (Residue(suffix=answer.derivation.suffix) for answer in (a, b))
    derivations_match = are_nested(x, y)
    if a.residue == b.residue and derivations_match:
        return True
    if a.kind == AnswerKind.CHOICE or not are_nested(a.residue, b.residue):
        return False
    vocabulary = QuestionVocabulary.from_question(question)
    if not (derivations_match or (is_harmless(x, vocabulary, y) and is_harmless(y, vocabulary, x))):
        return False
    return all(
        is_harmless(first.residue, vocabulary, second.residue or second.derivation)
        for first, second in ((a, b), (b, a))
    )


def build_key(question: str, answer: ExtractedAnswer) -> str:
    """Return the key of `answer`, extended by whatever `question` does not account for."""
    parts, residue, number = [answer.key, answer.notation], answer.residue, answer.number
    if answer.kind == AnswerKind.DATE:
        # Samples paraphrase which date it is; only an adjacent word such as `before` modifies it.
        residue = Residue.from_text(" ".join(residue.prefix[-1:]), " ".join(residue.suffix))
    if number and number.is_percent and not is_percentage_question(question):
        parts.append("%")
    if number and number.currency and not _is_only_currency(question, number.currency):
        parts.append(number.currency)
    if residue and (
        answer.kind == AnswerKind.CHOICE
        or not is_harmless(residue, QuestionVocabulary.from_question(question), Residue())
    ):
        parts += (*residue.prefix, "…", *residue.suffix)
    return " ".join(filter(None, parts))


def is_percentage_question(question: str) -> bool:
    return bool(re.search(r"(?i)(?:what|which|the|a|in|many) per ?cent|in %", question))


def is_close(
    a: Fraction,
    b: Fraction,
    relative: float = RELATIVE_TOLERANCE,
    absolute: float = ABSOLUTE_TOLERANCE,
) -> bool:
    """By default integers must be equal: one part in a million would merge large ones."""
    if a.denominator == b.denominator == 1 and relative == RELATIVE_TOLERANCE:
        return abs(a - b) <= absolute
    return abs(a - b) <= max(absolute, relative * max(abs(a), abs(b)))


def _is_currency_implied(question: str, a: ExtractedAnswer, b: ExtractedAnswer) -> bool:
    """Return whether `b` states the currency of `a`, or can only mean it."""
    if not (a.number and b.number) or a.number.currency in ("", b.number.currency):
        return True
    if b.number.currency or b.number.is_percent:
        return False
    if b.residue.unit and (a.number.currency, b.residue.unit) != ("USD", "dollars"):
        return False
    return _is_only_currency(question, a.number.currency)


def _is_only_currency(question: str, currency: str) -> bool:
    if re.search(r"(?i)\b(?:cents|pence|currency|in (?:euros|pounds|yen))\b", question):
        return False
    currencies = {number.currency for number in find_numbers(question[-1000:])} - {""}
    return (currencies or {"USD"}) == {currency}


def _compare_numbers(question: str, a: ExtractedAnswer, b: ExtractedAnswer) -> bool | None:
    x, y = a.number, b.number
    assert x is not None and y is not None
    if x.bracketed != y.bracketed and abs(x.written) == abs(y.written):
        # Parentheses mean a negative value only in accounting.
        return True if x.value == y.value and x.currency and y.currency else None
    if x.value == y.value:
        return True
    if is_close(x.value, y.value, absolute=0):
        return True if _is_rounded_to(x, y) or _is_rounded_to(y, x) else None
    if _may_be_grouped(x, y) or _may_be_grouped(y, x):
        return None
    if x.written == y.written:
        # `20%` answers "what percentage?" as `20` does, but `1.2 million` may not mean `1.2`.
        return True if {x.power, y.power} == {0, -2} and is_percentage_question(question) else None
    if not (a.is_explicit and b.is_explicit) and abs(x.written) == abs(y.written):
        return None
    return None if _is_rounded_to(x, y) or _is_rounded_to(y, x) else False


def _may_be_grouped(a: ParsedNumber, b: ParsedNumber) -> bool:
    """Many locales write one thousand as `1.000`."""
    return a.decimals == 3 and a.value * 1000 == b.value


def _is_rounded_to(exact: ParsedNumber, rounded: ParsedNumber) -> bool:
    """Whether rounding is acceptable depends on the question, so the judge decides."""
    step = Fraction(10) ** -rounded.decimals
    scaled = exact.value / Fraction(10) ** rounded.power
    return any(
        value % step and abs(value - rounded.written) < step for value in (scaled, exact.written)
    )
