"""A template's fixed text, recovered from one matching request, for matching without tokenizing.

A pattern exists only in memory. If it rejects a text, the template's shingles decide.
"""

import re
from collections.abc import Sequence

from tierwise.workloads.shingles import (
    INSIDE_TOKEN_PATTERN,
    MASK_PATTERN,
    MASKED,
    Token,
    get_token_kind,
    tokenize_text,
)
from tierwise.workloads.template import Slot

_match_masked = re.compile(MASK_PATTERN).match
_match_inside_token = re.compile(INSIDE_TOKEN_PATTERN).match
# Plain words, the usual value, can be counted without the tokenizer.
_match_words = re.compile(r"[A-Za-zÀ-ÖØ-öø-ɏ ]*").fullmatch


class TextPattern:
    def __init__(
        self,
        text: str,
        tokens: Sequence[Token],
        slots: Sequence[Slot],
        slot_ranges: Sequence[tuple[int, int]],
    ) -> None:
        # The character range of each slot and, with None for its slot, of each masked token.
        variables: list[tuple[int, int, Slot | None]] = []
        slot_indexes: set[int] = set()
        for slot, token_range in zip(slots, slot_ranges, strict=True):
            variables.append((*locate_characters(text, tokens, token_range), slot))
            slot_indexes.update(range(*token_range))
        variables += [
            (*token.span(), None)
            for index, token in enumerate(tokens)
            if get_token_kind(token) == MASKED and index not in slot_indexes
        ]
        variables.sort(key=lambda variable: variable[:2])
        starts = [start for start, _, _ in variables] + [len(text)]
        self.prefix = text[: starts[0]]
        self._steps = [
            (slot, text[end : starts[index]], index == len(variables))
            for index, (_, end, slot) in enumerate(variables, 1)
        ]
        self.longest_literal = max([self.prefix, *(step[1] for step in self._steps)], key=len)

    def matches_text(self, text: str) -> bool:
        if not text.startswith(self.prefix):
            return False
        offset = len(self.prefix)
        for slot, literal, is_last in self._steps:
            if slot is None:
                if not (masked := _match_masked(text, offset)):
                    return False
                end = masked.end()
            else:
                end = len(text) - len(literal) if is_last else text.find(literal, offset)
            if end < offset or not text.startswith(literal, end):
                return False
            if slot and (_match_inside_token(text, offset) or _match_inside_token(text, end)):
                return False
            if slot and slot.kind == "value" and not _accepts_value(slot, text[offset:end]):
                return False
            offset = end + len(literal)
        return offset == len(text)


def _accepts_value(slot: Slot, value: str) -> bool:
    if _match_words(value):
        return len(value.split()) <= slot.max_tokens
    return slot.accepts_kinds([get_token_kind(token) for token in tokenize_text(value)])


def locate_characters(
    text: str, tokens: Sequence[Token], token_range: tuple[int, int]
) -> tuple[int, int]:
    """Return the range of characters between the tokens before and after `token_range`."""
    start, end = token_range
    return (
        tokens[start - 1].end() if start else 0,
        tokens[end].start() if end < len(tokens) else len(text),
    )
