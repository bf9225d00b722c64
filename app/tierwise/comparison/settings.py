"""A route's `audit.compare` setting, and the extractors and comparators that it names."""

from typing import Any, Literal, Self, get_args

import msgspec
from pydantic import field_validator, model_validator

from tierwise.comparison import choices
from tierwise.comparison.equivalence import (
    ABSOLUTE_TOLERANCE,
    RELATIVE_TOLERANCE,
    are_comparable,
    is_close,
    is_percentage_question,
)
from tierwise.comparison.extraction import (
    WINDOW_LENGTH,
    AnswerKind,
    extract_answer,
    truncate_middle,
)
from tierwise.comparison.normalisation import compare_containment, compare_normalised
from tierwise.comparison.numbers import find_numbers
from tierwise.comparison.patterns import Re2Pattern, find_matches
from tierwise.comparison.structures import MAX_TEXT_LENGTH, parse_json
from tierwise.core.settings import NonNegative, Settings

Comparator = Literal[
    "auto", "exact", "normalised", "numeric", "choice", "contains", "regex", "judge"
]
Extractor = Literal["identity", "final_line", "last_number", "choice", "regex", "json_field"]


class ComparisonSettings(Settings):
    comparator: Comparator = "auto"
    extractor: Extractor = "identity"
    pattern: Re2Pattern | None = None
    field: str | None = None  # a dotted path, such as `result.items.0`
    relative_tolerance: NonNegative = RELATIVE_TOLERANCE
    absolute_tolerance: NonNegative = ABSOLUTE_TOLERANCE
    rubric: str | None = None  # added to the judge's instructions

    @model_validator(mode="before")
    @classmethod
    def _parse_shorthand(cls, value: Any) -> Any:
        if not isinstance(value, str | dict | cls):
            raise ValueError("write a name such as auto, or {comparator: NAME, extractor: NAME}")
        return {"comparator": value} if isinstance(value, str) else value

    @field_validator("comparator", mode="before")
    @classmethod
    def _validate_comparator(cls, name: Any) -> Any:
        if name in get_args(Extractor) and name not in get_args(Comparator):
            raise ValueError(f"{name} is an extractor: write {{extractor: {name}}}")
        return "normalised" if name == "normalized" else name

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        uses_pattern = "regex" in (self.comparator, self.extractor)
        if uses_pattern != (self.pattern is not None):
            raise ValueError(
                "regex and pattern go together: write {comparator: regex, pattern: 'Total: (.+)'}"
            )
        if (self.extractor == "json_field") != (self.field is not None):
            raise ValueError(
                "json_field and field go together: write {extractor: json_field, field: label}"
            )
        tolerances = (self.relative_tolerance, self.absolute_tolerance)
        if self.comparator != "numeric" and tolerances != (RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE):
            raise ValueError("only numeric has tolerances: add comparator: numeric")
        return self

    def extract_part(self, question: str, text: str) -> str | None:
        """Return the part of `text` to compare, or None if the extractor finds none."""
        match self.extractor:
            case "final_line":
                text = text.rpartition("\n")[2]
            case "last_number":
                tail = text[-WINDOW_LENGTH:]
                numbers = list(find_numbers(tail))
                text = tail[numbers[-1].start : numbers[-1].end] if numbers else ""
            case "choice":
                text = _extract_letter(question, text) or ""
            case "json_field":
                text = _get_field(parse_json(text), self.field or "")
        if self.pattern is not None:
            text = "".join(find_matches(self.pattern, truncate_middle(text))[-1:])
        return text.strip() or None

    def compare_parts(self, question: str, a: str, b: str) -> bool | None:
        """Apply a comparator other than `auto`. None means that the judge decides."""
        match self.comparator:
            case "exact" | "regex":
                return a == b
            case "numeric":
                return self._compare_numbers(question, a, b)
            case "choice":
                x, y = _extract_letter(question, a), _extract_letter(question, b)
                return x == y if x and y else None
            case "normalised" if max(len(a), len(b)) <= MAX_TEXT_LENGTH:
                return compare_normalised(question, a, b)
            case "contains" if max(len(a), len(b)) <= MAX_TEXT_LENGTH:
                return compare_containment(question, a, b)
        return None

    def _compare_numbers(self, question: str, a: str, b: str) -> bool | None:
        first, second = (
            extract_answer(question, truncate_middle(t), use_options=False) for t in (a, b)
        )
        if not (first and second and are_comparable(question, first, second)):
            return None
        x, y = first.number, second.number
        if not (x and y):
            return None
        tolerances = self.relative_tolerance, self.absolute_tolerance
        if is_close(x.value, y.value, *tolerances):
            return True if x.bracketed == y.bracketed else None
        if x.power != y.power and is_close(x.written, y.written, *tolerances):
            return (
                True if {x.power, y.power} == {0, -2} and is_percentage_question(question) else None
            )
        return False if x.bracketed == y.bracketed else None


def _extract_letter(question: str, text: str) -> str | None:
    """Return the selected letter; None if there is none, or other text may change its meaning."""
    # The setting implies that there are options, even if they are not in `question`.
    if not choices.parse_options(question):
        question += "".join(f"\n{letter}. option {letter}" for letter in "ABCDEFGHIJ")
    answer = extract_answer(question, truncate_middle(text))
    return (
        answer.key if answer and answer.kind == AnswerKind.CHOICE and not answer.residue else None
    )


def _get_field(value: Any, path: str) -> str:
    for name in path.split("."):
        if isinstance(value, list) and name.isdecimal() and int(name) < len(value):
            value = value[int(name)]
        elif isinstance(value, dict) and name in value:
            value = value[name]
        else:
            return ""
    return value if isinstance(value, str) else msgspec.json.encode(value, order="sorted").decode()
