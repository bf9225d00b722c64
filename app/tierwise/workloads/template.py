"""A prompt template: runs of fixed shingles, separated by slots.

A request matches only if it has every run, in order, and all its other text fits the slots. There
is no similarity threshold, so one changed word outside a slot is a mismatch.
"""

from collections.abc import Sequence
from typing import Literal

import msgspec
from msgspec import Struct

from tierwise.workloads.fingerprint import Partition, hash_bytes
from tierwise.workloads.shingles import (
    DELIMITER,
    NEWLINE,
    OVERLAP,
    PUNCTUATION,
    SENTENCE_END,
    SHINGLE_BYTES,
    count_words,
    list_kinds,
    unpack_shingles,
)

_MAX_GENERIC_WORDS = 30


class Slot(Struct, frozen=True, omit_defaults=True):
    """A `value`, such as a name, is bounded. `content` and a `truncation` accept any text."""

    kind: Literal["value", "content", "truncation"]
    max_tokens: int = 0
    max_boundaries: int = 0  # sentence ends and newlines
    allows_punctuation: bool = False

    def accepts_kinds(self, token_kinds: Sequence[int]) -> bool:
        return (
            len(token_kinds) <= self.max_tokens
            and count_boundaries(token_kinds) <= self.max_boundaries
            and (self.allows_punctuation or not has_punctuation(token_kinds))
        )


def count_boundaries(token_kinds: Sequence[int]) -> int:
    return token_kinds.count(SENTENCE_END) + token_kinds.count(NEWLINE)


def has_punctuation(token_kinds: Sequence[int]) -> bool:
    return PUNCTUATION in token_kinds or DELIMITER in token_kinds


class Template(Struct, frozen=True):
    id: str  # a hash of the other fields
    partition: Partition
    runs: tuple[bytes, ...]  # one more than `slots`; the first may be empty
    slots: tuple[Slot, ...]

    @property
    def child_partition(self) -> Partition | None:
        """The partition of the user messages under a generic system prompt, and otherwise None.

        A system prompt is generic if it is so short that several applications may share it.
        """
        if self.partition.source == "user" or any(slot.kind != "value" for slot in self.slots):
            return None
        if count_words(unpack_shingles(b"".join(self.runs))) > _MAX_GENERIC_WORDS:
            return None
        return Partition("user", self.partition.group_hash, parent=self.id)

    def locate_slots(self, shingles: bytes) -> list[tuple[int, int]] | None:
        """Return each slot's range of token indexes, or None if `shingles` does not match."""
        if not (shingles.startswith(self.runs[0]) and shingles.endswith(self.runs[-1])):
            return None
        ranges = []
        offset = len(self.runs[0])
        for index, slot in enumerate(self.slots, 1):
            run = self.runs[index]
            is_last = index == len(self.slots)
            start = len(shingles) - len(run) if is_last else shingles.find(run, offset)
            if start < offset or start % SHINGLE_BYTES:
                return None
            end = max(offset, start - OVERLAP * SHINGLE_BYTES)
            if slot.kind == "value" and not slot.accepts_kinds(
                list_kinds(unpack_shingles(shingles[offset:end]))
            ):
                return None
            ranges.append((offset // SHINGLE_BYTES, end // SHINGLE_BYTES))
            offset = start + len(run)
        return ranges if offset == len(shingles) else None


def build_template(partition: Partition, runs: Sequence[bytes], slots: Sequence[Slot]) -> Template:
    digest = hash_bytes(msgspec.json.encode((partition, runs, slots)), 6)
    return Template(f"w-{digest}", partition, tuple(runs), tuple(slots))
