"""Replaces the positions in a judge's reason, such as `answer_2`, with the responses' names."""

import re

_NAMES = ("the cheap response", "the reference")
# `comparison.judge` adds these notes. Without one, the cheap response was first.
_ORDER_SUFFIX = re.compile(r" \(the cheap response was answer_([12])\)$")
_ORDER_PREFIX = re.compile(r"only with the (reference|served response) as answer 1: ")
_BOTH_POSITIONS = re.compile(r"\b(?:both )?answers 1 and 2\b", re.IGNORECASE)
# In "the answer 2" and "answer 2.5", the number is a value and not a position.
_POSITION = re.compile(
    r"\b(?:answer_|(?<!the )(?<!final )(?:answer|response) ?#?)(?P<number>[12])\b(?![.,/]\d)"
    r"|\b(?:the )?(?P<ordinal>first|second) (?:answer|response)\b",
    re.IGNORECASE,
)


def replace_positions(reason: str) -> str:
    is_reversed, note = False, ""
    if suffix := _ORDER_SUFFIX.search(reason):
        is_reversed, reason = suffix[1] == "2", reason[: suffix.start()]
    elif prefix := _ORDER_PREFIX.match(reason):
        is_reversed, reason = prefix[1] == "reference", reason[prefix.end() :]
        note = f" (only when {_NAMES[is_reversed]} was shown first)"

    def get_name(match: re.Match[str]) -> str:
        is_second = (match["number"] or match["ordinal"].lower()) in ("2", "second")
        name = _NAMES[is_second != is_reversed]
        is_sentence_start = not match.start() or match.string.endswith(". ", 0, match.start())
        return name.capitalize() if is_sentence_start else name

    return _POSITION.sub(get_name, _BOTH_POSITIONS.sub("both responses", reason)) + note
