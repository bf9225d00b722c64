"""Extracts the checkable result of a response, with the residue around it."""

import re
from collections.abc import Iterator
from enum import StrEnum
from fractions import Fraction
from itertools import islice
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from tierwise.comparison import choices, dates, english, expressions
from tierwise.comparison.choices import ChoiceOptions
from tierwise.comparison.numbers import ParsedNumber, find_numbers, format_canonical
from tierwise.comparison.residue import Residue

# Only both ends of a long text are read, which bounds the work on any input.
WINDOW_LENGTH = 4000
_OMISSION = "\n…\n"
_MAX_STATEMENT_LENGTH = 300
_MAX_STATEMENTS = 12

ANSWER_FIELDS = frozenset(("answer", "final_answer", "sol"))
REASONING_FIELDS = frozenset(("reasoning", "explanation", "rationale", "thoughts"))

_MARKER = re.compile(
    r"(?:\b(?<!incorrect )(?<!wrong )(?:answer|(?:correct|best) (?:option|choice|letter choice))"
    r"(?: to (?:the|this|your) (?:question|problem))?(?: is| would be| ?[:=])[:\s]{0,6}(?:#### ?)?"
    r"|^#### (?![0-9]{1,2}\. [a-z])(?=[-$0-9])|^A: (?=[-$0-9]))",
    re.IGNORECASE | re.MULTILINE,
)
_FIELD = re.compile(
    r"""["'](?:answer|final_answer|sol)["']\s?:\s{0,3}"""
    r"""(?:"([^"\n]{1,200})"|'([^'\n]{1,200})'|([^"'\n{}]{1,200}?))\s{0,9}\}"""
)
_OBJECT_START = re.compile(r"""\{\s{0,20}["']\w{1,20}["']\s?:""")
_OBJECT_KEY = re.compile(
    r"""[{,]\s{0,20}["']([^"'\n]{1,80})["']\s?:|["'],\s{0,20}(\w{1,80})\s?:\s?["'0-9]"""
)
_JSON_FENCE = re.compile(r"```(?:json)?\s{0,9}(?=\{)|(?<=\})\s{0,9}```")
_BOX = re.compile(r"\\boxed\s?\{")
_MARKUP = re.compile(r"<<[-+*/=()0-9., x%$]{0,200}>>|\*\*|__")
_MATH_DELIMITER = re.compile(r"(?<!\\)\$")
_SENTENCE_END = re.compile(r"(?<=[.!?])(?<!Mr\.)(?<!Mrs\.)(?<!Ms\.)(?<!Dr\.)\s+(?=[A-Z(])|\n")
_SHORT_HEADING = re.compile(r"\S{1,30}(?: \S{1,30}){0,3}[:：]")
_QUOTED = re.compile(r"""([`"']{1,2})([^`"']+)(?:\1|"`)(\.?)""")
_ASSIGNMENT = re.compile(r"([a-zA-Z]) ?= ?")
_FORMULA = re.compile(r"(?:\\[a-z]{2,12}|[a-z](?![a-z]{2})|[0-9+\-*/^_=<>(){}\[\],. ])++")
# Version 3.10 is not version 3.1.
_ASKS_DOTTED_NAME = re.compile(r"version|release|what time|wh\w+ (?:section|chapter)", re.I)
_BOOLEANS = {"yes": "yes", "true": "yes", "no": "no", "false": "no"}


class AnswerKind(StrEnum):
    CHOICE = "choice"
    BOOLEAN = "boolean"
    NUMBER = "number"
    DATE = "date"
    FORMULA = "formula"


class ExtractedAnswer(Struct, frozen=True):
    kind: AnswerKind
    key: str
    # False if it was inferred from a closing sentence, which any prose has.
    is_explicit: bool = True
    number: ParsedNumber | None = None
    variable: str = ""  # `x` in `x = 5`
    # Other possible keys: the closing sentence's other numbers, or a date read day first.
    alternatives: tuple[str, ...] = ()
    residue: Residue = Residue()
    # The residue of the same number in the previous sentence: `So 5 kg remain.` before `#### 5`.
    derivation: Residue = Residue()
    # The part of the numeral whose meaning the question does not determine: `,` in `1,125`.
    notation: str = ""


class _Statement(NamedTuple):
    """The text of a result, and the span of the markup that contains it."""

    text: str
    start: int
    end: int


def strip_thinking(text: str) -> str:
    """Remove the `<think>` block that some servers leave at the start of `text`."""
    text = text.strip()
    return text.partition("</think>")[2].strip() if text.startswith("<think>") else text


def truncate_middle(text: str) -> str:
    return (
        text
        if len(text) <= 2 * WINDOW_LENGTH
        else f"{text[:WINDOW_LENGTH]}{_OMISSION}{text[-WINDOW_LENGTH:]}"
    )


def extract_answer(question: str, text: str, *, use_options: bool = True) -> ExtractedAnswer | None:
    """Return the result in `text`, or None. Apply `truncate_middle` to both arguments first."""
    text = _MARKUP.sub(lambda match: match[0] if _is_power(match, text) else "", text).strip()
    options = choices.parse_options(question) if use_options else {}
    if "\n" not in text and (bare := _parse_bare_result(text, question, options)):
        return bare
    if _FIELD.search(text):
        text = _JSON_FENCE.sub("", text)
        statements = _find_fields(text)
    elif _BOX.search(text):
        statements = list(islice(_find_boxes(text), _MAX_STATEMENTS + 1))
    elif not (statements := _find_marked_statements(text, question, options)):
        if not options:
            return None if "```" in text else _parse_closing_sentence(text, question)
        first_line = _get_line(text, 0)
        statements = [_Statement(first_line, 0, len(first_line))]
    if "```" in text or not 0 < len(statements) <= _MAX_STATEMENTS:
        return None
    return _merge_statements(text, statements, question, options)


def _is_power(match: re.Match[str], text: str) -> bool:
    """Return whether `match` is `**` between digits, which is not bold markup."""
    before, after = text[match.start() - 1 : match.start()], text[match.end() : match.end() + 1]
    return match[0] == "**" and before.isdigit() and after.isdigit()


def _find_fields(text: str) -> list[_Statement]:
    """Find answer fields in JSON that may be invalid. Any other data field prevents a result."""
    keys = {quoted or unquoted for quoted, unquoted in _OBJECT_KEY.findall(text)}
    if not keys <= ANSWER_FIELDS | REASONING_FIELDS:
        return []
    statements, previous_end = [], 0
    for field in islice(_FIELD.finditer(text), _MAX_STATEMENTS + 1):
        if not (opening := _OBJECT_START.search(text, previous_end, field.end())):
            return []
        statements.append(
            _Statement(field[1] or field[2] or field[3], opening.start(), field.end())
        )
        previous_end = field.end()
    return statements


def _find_boxes(text: str) -> Iterator[_Statement]:
    for box in _BOX.finditer(text):
        depth, content = 1, text[box.end() : box.end() + _MAX_STATEMENT_LENGTH]
        for brace in re.finditer("[{}]", content):
            depth += 1 if brace[0] == "{" else -1
            if not depth:
                yield _Statement(content[: brace.start()], box.start(), box.end() + brace.end())
                break
        else:
            yield _Statement("", box.start(), box.end())


def _find_marked_statements(text: str, question: str, options: ChoiceOptions) -> list[_Statement]:
    statements = []
    for count, marker in enumerate(_MARKER.finditer(text)):
        line = _get_line(text, marker.end())
        # `Answer: Paris` is a second answer, but `the answer is as follows` is only a lead-in.
        is_label = marker[0].startswith("Answer:")
        if is_label or count >= _MAX_STATEMENTS or _parse_statement(line, question, options):
            statements.append(_Statement(line, marker.start(), marker.end() + len(line)))
        if len(statements) > _MAX_STATEMENTS:
            break
    return statements


def _get_line(text: str, start: int) -> str:
    return text[start : start + _MAX_STATEMENT_LENGTH].partition("\n")[0]


def _merge_statements(
    text: str, statements: list[_Statement], question: str, options: ChoiceOptions
) -> ExtractedAnswer | None:
    """Return the result that all `statements` give, with the residue of each."""
    merged: ExtractedAnswer | None = None
    for statement in statements:
        parsed = _parse_statement(statement.text, question, options)
        if parsed is None or (merged and merged.key != parsed[0].key):
            return None
        answer, remainder = parsed
        before = _SENTENCE_END.split(text[: statement.start])[-1]
        if not before.strip(" $\\[("):
            previous_line = text[: statement.start - len(before)].rstrip().rpartition("\n")[2]
            if _is_other_result(previous_line, answer, question, options):
                return None
            # A short heading such as `In millions:` qualifies the result below it.
            if answer.kind != AnswerKind.CHOICE and _SHORT_HEADING.fullmatch(previous_line):
                before = previous_line
        after = text[statement.end :]
        if statement is not statements[-1]:
            after = _SENTENCE_END.split(after, maxsplit=1)[0]
        if _OMISSION in after:
            return None
        before, after = _strip_layout(before), remainder + _strip_layout(after)
        # `Answer: 5⏎The area is 5.` restates the result, so the sentence counts as a lead-in.
        lead_in, _, restated = after.strip().removesuffix(".").rpartition(" is ")
        is_restated = not remainder and restated.strip() == _strip_layout(statement.text).strip()
        if is_restated and after.startswith("\n") and not _SENTENCE_END.search(lead_in):
            before, after = f"{before} {lead_in} is", ""
        if answer.kind == AnswerKind.CHOICE:
            residue = choices.get_residue(answer.key, before, after, question, options)
        elif english.UNCERTAINTY.search(before):
            return None
        else:
            residue = Residue.from_text(before, after)
        merged = replace(
            answer, residue=merged.residue.merge_tokens(residue) if merged else residue
        )
    if merged and merged.number:
        derivation = _find_derivation(text[: statements[-1].start], merged.number)
        return replace(merged, derivation=derivation)
    return merged


def _is_other_result(
    line: str, answer: ExtractedAnswer, question: str, options: ChoiceOptions
) -> bool:
    """Return whether `line` is only a different result, which makes `answer` a list item."""
    parsed = len(line) <= _MAX_STATEMENT_LENGTH and _parse_statement(line, question, options)
    if not parsed or parsed[0].kind != answer.kind or parsed[0].key == answer.key:
        return False
    return parsed[1].strip(" .") in ("", options.get(parsed[0].key))


def _strip_layout(text: str) -> str:
    return expressions.strip_layout(_MATH_DELIMITER.sub("", text))


def _find_derivation(text: str, result: ParsedNumber) -> Residue:
    sentence = _strip_layout(_SENTENCE_END.split(text[-_MAX_STATEMENT_LENGTH:].rstrip())[-1])
    matches = [number for number in find_numbers(sentence) if number.value == result.value]
    if not matches:
        return Residue()
    before, after = sentence[: matches[-1].start], sentence[matches[-1].end :]
    # A number before an equals sign is an operand, not the result.
    return Residue() if "=" in after else Residue.from_text(before, after)


def _parse_bare_result(text: str, question: str, options: ChoiceOptions) -> ExtractedAnswer | None:
    """Parse a one-line response that has no marker and at most a short unit."""
    if len(text) > _MAX_STATEMENT_LENGTH or _BOX.search(text) or _MARKER.search(text):
        return None
    parsed = None if options else _parse_statement(text, question, options)
    if parsed is None or parsed[0].kind == AnswerKind.FORMULA or len(parsed[1].split()) > 3:
        return None
    return replace(parsed[0], residue=Residue.from_text("", parsed[1]))


def _parse_statement(
    text: str, question: str, options: ChoiceOptions
) -> tuple[ExtractedAnswer, str] | None:
    """Return the result at the start of `text`, and all the text that follows it."""
    text = expressions.strip_layout(text).strip()
    if quoted := _QUOTED.fullmatch(text):
        text = quoted[2].strip() + quoted[3]
    if selection := options and choices.parse_selection(text, options):
        return ExtractedAnswer(AnswerKind.CHOICE, selection[0]), selection[1]
    sentence = _SENTENCE_END.split(text, maxsplit=1)[0].removesuffix(".").rstrip()
    remainder = text[len(sentence) :]
    if single_letter := re.fullmatch(r"[(\[]?([A-Za-z])[)\]]?", sentence):
        letter = single_letter[1]
        # Without options, a bare `x` may be a variable, and `m` is not `M`.
        if letter.isupper() or letter.upper() in (options or "ABCDE"):
            return ExtractedAnswer(AnswerKind.CHOICE, letter.upper()), remainder
    if options:
        return None
    if boolean := _BOOLEANS.get(sentence.casefold().removesuffix("!")):
        return ExtractedAnswer(AnswerKind.BOOLEAN, boolean), remainder
    if re.fullmatch(r"[0-9]+\.[0-9]+", sentence) and _ASKS_DOTTED_NAME.search(question):
        return None
    if dates.DATE.fullmatch(sentence):
        date = _parse_date(sentence, question)
        return (date, remainder) if date else None
    if assignment := _ASSIGNMENT.match(sentence):
        sentence = sentence[assignment.end() :]
    parsed = _parse_quantity(sentence, question) or _parse_formula(sentence, question)
    if parsed is None:
        return None
    return replace(parsed[0], variable=assignment[1] if assignment else ""), parsed[1] + remainder


def _parse_date(text: str, question: str) -> ExtractedAnswer | None:
    candidates = dates.parse_date_candidates(text, question)
    if not candidates:
        return None
    notation = text if len(candidates) > 1 else ""
    return ExtractedAnswer(
        AnswerKind.DATE, candidates[0], alternatives=candidates[1:], notation=notation
    )


def _parse_quantity(text: str, question: str) -> tuple[ExtractedAnswer, str] | None:
    """Parse one number and the words that follow it."""
    numbers = list(find_numbers(text))
    # A leading zero marks an identifier, such as a postcode.
    if len(numbers) != 1 or numbers[0].start or re.match("0[0-9]", text):
        return None
    remainder = text[numbers[0].end :]
    if re.match(
        r"[a-z]\b|\s?(?:[-+*^=\\(]|pi\b|/(?![a-z]{2}))", remainder
    ) or english.UNCERTAINTY.search(remainder):
        return None
    return _build_number(numbers[0], text, question), remainder


def _build_number(number: ParsedNumber, text: str, question: str) -> ExtractedAnswer:
    numeral = text[number.start : number.end]
    # `billion` is 10^12 in German, and `1,125` is a decimal.
    notation = english.find_ambiguous_separator(numeral) or ("illion" if number.power > 6 else "")
    if notation and english.uses_english_numerals(question):
        notation = ""
    # `5K` may be kelvins and `5M` molar.
    if not number.currency and numeral[-1] in "KMB":
        notation += numeral[-1]
    key = format_canonical(number.written if number.is_percent else number.value)
    return ExtractedAnswer(AnswerKind.NUMBER, key, number=number, notation=notation)


def _parse_formula(text: str, question: str) -> tuple[ExtractedAnswer, str] | None:
    # Alone, `555-1234` or `10-12` is more likely an identifier or a range than a subtraction,
    # and `5 (3)` a remark than a product.
    if re.fullmatch(r"[0-9.() +]+(?:-[0-9. ]+)+|0[0-9].*|[0-9]+/[0-9]+/[0-9]+|[0-9.]+ \(.*", text):
        return None
    if english.find_ambiguous_separator(text) and not english.uses_english_numerals(question):
        return None
    expression = text.removesuffix("°")
    if (value := expressions.evaluate_expression(expression)) is not None:
        rounded = Fraction(format_canonical(value))
        answer = ExtractedAnswer(
            AnswerKind.NUMBER, format_canonical(rounded), number=ParsedNumber(rounded, decimals=12)
        )
        return answer, text[len(expression) :]
    if _FORMULA.fullmatch(text) and re.search(r"[0-9\\^+=]", text):
        return ExtractedAnswer(AnswerKind.FORMULA, re.sub(r"(?<![0-9]) | (?![0-9])", "", text)), ""
    return None


def _parse_closing_sentence(text: str, question: str) -> ExtractedAnswer | None:
    """Parse the result in a sentence such as `So 12 bales are left after 6 hours.`"""
    last_sentence = _SENTENCE_END.split(text[-2 * _MAX_STATEMENT_LENGTH :])[-1]
    if len(last_sentence) > _MAX_STATEMENT_LENGTH:
        return None
    sentence = expressions.strip_layout(last_sentence.replace("$", "\\$")).strip()
    if english.UNCERTAINTY.search(sentence):
        return None
    left_side, equals_sign, right_side = sentence.rpartition("=")
    if date := dates.DATE.search(right_side):
        if dates.DATE.search(right_side, date.end()):
            return None
        answer, start, end = _parse_date(date[0], question), date.start(), date.end()
    else:
        number = _select_result(right_side, question, is_computed=bool(equals_sign))
        if number is None or not _is_standalone(number, right_side):
            return None
        if number.decimals and _ASKS_DOTTED_NAME.search(question):
            return None
        # After other sentences, it may be an aside, unless it concludes or repeats a result.
        earlier_text = text.removesuffix(last_sentence)[-_MAX_STATEMENT_LENGTH:]
        is_repeated = any(other.value == number.value for other in find_numbers(earlier_text))
        if earlier_text and not (is_repeated or english.CONCLUSION.search(sentence)):
            return None
        keys = tuple(
            format_canonical(f.written if f.is_percent else f.value) for f in find_numbers(sentence)
        )
        answer = replace(_build_number(number, right_side, question), alternatives=keys)
        start, end = number.start, number.end
    residue = Residue.from_text(left_side + equals_sign + right_side[:start], right_side[end:])
    return answer and replace(answer, is_explicit=False, residue=residue)


def _select_result(text: str, question: str, *, is_computed: bool) -> ParsedNumber | None:
    """Return the number directly after an equals sign, or the only one not in `question`."""
    numbers = list(find_numbers(text))
    follows_equals_sign = is_computed and numbers and not text[: numbers[0].start].strip()
    candidates = numbers[:1] if follows_equals_sign else numbers
    if len(numbers) > 1:
        given_values = {number.value for number in find_numbers(question[-WINDOW_LENGTH // 4 :])}
        new_numbers = [number for number in numbers if number.value not in given_values]
        if len(candidates) > 1 or len({number.value for number in new_numbers}) > 1:
            candidates = new_numbers
    return candidates[0] if len({number.value for number in candidates}) == 1 else None


def _is_standalone(number: ParsedNumber, text: str) -> bool:
    """Return whether `number` is not part of a fraction, time, range, name or formula."""
    before, after = text[: number.start], text[number.end :]
    return not (
        re.search(r"(?:[0-9] ?[-/:*+]|[-{^√/]|\\[a-z]+) ?$", before[-12:])
        or re.match(r" ?[-/:*+,.] ?[0-9]|[\^{}!\\]| ?\\|[a-zπ]\b", after)
    )
