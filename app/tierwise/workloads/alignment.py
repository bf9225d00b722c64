"""Aligns samples from left to right, to derive their template or to split them into subsets.

Where samples diverge, the number of distinct values decides. A few values (four languages) are
separate prompts. Many values (names, documents) are a slot. With too little evidence for a slot,
the samples are split, so that an error delays a template and does not merge two.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from itertools import chain
from typing import Literal

from tierwise.workloads.fingerprint import Partition
from tierwise.workloads.shingles import (
    DELIMITER,
    END,
    KIND_BITS,
    NEWLINE,
    OVERLAP,
    PUNCTUATION,
    SENTENCE_END,
    TRUNCATION,
    WORD,
    count_words,
    list_kinds,
    pack_shingles,
)
from tierwise.workloads.template import (
    Slot,
    Template,
    build_template,
    count_boundaries,
    has_punctuation,
)

type Shingles = tuple[int, ...]

MIN_SAMPLES = 12
# A slot starts and ends with at least this many distinct tokens.
_MIN_EDGE_VALUES = 6
# A value slot has this many values that occur once, or this many values in all.
_MIN_SINGLETONS, _MIN_DISTINCT_VALUES = 10, 16
# The dissimilar values that a content slot needs. Many prompts under one header resemble content,
# above all when no label such as "Context:" introduces them.
_MIN_USER_CONTENTS, _MIN_SYSTEM_CONTENTS, _MIN_UNLABELLED_CONTENTS = 20, 30, 100
_MIN_UNLABELLED_TOKENS = 60
# A long fixed text in a user message may be a document with questions, and needs more of them.
_WORDS_PER_CONTENT, _MAX_REQUIRED_CONTENTS = 6, 60
_MIN_FIXED_WORDS, _MIN_SYSTEM_WORDS = 5, 3
# More than a common opening of a sentence has, such as "Which of the following is".
_MIN_OPENING_WORDS = 8
_MAX_TRIMMED_WORDS = 3
_LOOKAHEAD = 40
_NOVELTY_WINDOW = 24
# The length of a value shifts the truncation point, so shingles this near to it are not fixed.
_TRUNCATION_MARGIN = 60
_MIN_SUBSET_SHARE = 0.1
_MAJORITY_SHARE = 0.9
_BOUNDARY_KINDS = (NEWLINE, SENTENCE_END, DELIMITER)
# Matches token kinds: a line that is one sentence.
_SENTENCE_LINE = re.compile(
    b"(?<=%c)[%c%c]{2,40}%c(?=%c)" % (NEWLINE, WORD, PUNCTUATION, SENTENCE_END, NEWLINE)
)


def _count_common_prefix(sequences: Iterable[Shingles]) -> int:
    ordered = sorted(set(sequences))
    pairs = enumerate(zip(ordered[0], ordered[-1], strict=False))
    return next((index for index, (first, last) in pairs if first != last), len(ordered[0]))


def _count_shingles(sequences: Iterable[Shingles]) -> Counter[int]:
    return Counter(chain.from_iterable(map(set, sequences)))


def _count_novel_values(values: Iterable[Shingles]) -> int:
    seen: set[int] = set()
    novel_count = 0
    for value in values:
        start = set(value[:_NOVELTY_WINDOW])
        novel_count += 3 * len(start - seen) > len(start)
        seen |= start
    return novel_count


def _read_clause(shingles: Shingles) -> Shingles:
    """Return the shingles before the first boundary that follows a word."""
    kinds = list_kinds(shingles[:_LOOKAHEAD])
    start = kinds.index(WORD) if WORD in kinds else 0
    ends = (i for i in range(start, len(kinds)) if kinds[i] in _BOUNDARY_KINDS or kinds[i] == END)
    return shingles[: next(ends, len(kinds))]


def _get_quantile(values: Iterable[int], quantile: float) -> int:
    ordered = sorted(values)
    return ordered[int(quantile * len(ordered))]


def _starts_prose(shingles: Shingles) -> bool:
    return count_words(shingles[:5]) >= 4


def _find_phrase(shingles: Shingles, phrase: Shingles, start: int = 0) -> int | None:
    try:
        while True:
            start = shingles.index(phrase[0], start)
            if shingles[start : start + len(phrase)] == phrase:
                return start
            start += 1
    except ValueError:
        return None


def _find_instruction_lines(contents: list[Shingles]) -> list[Shingles]:
    """Return the recurring line of each content, if a few such lines cover nearly all contents."""
    lines = [
        [
            content[match.start() + OVERLAP : match.end()]
            for match in _SENTENCE_LINE.finditer(bytes(list_kinds(content)))
        ]
        for content in contents
    ]
    counts = Counter(chain.from_iterable(map(dict.fromkeys, lines)))
    frequent = {line for line, count in counts.most_common(_MIN_EDGE_VALUES) if count > 1}
    found = [next((line for line in own if line in frequent), ()) for own in lines]
    is_covered = sum(map(bool, found)) >= _MAJORITY_SHARE * len(contents)
    return found if is_covered else [()] * len(contents)


def _find_truncation(shingles: Shingles) -> int | None:
    index = bytes(list_kinds(shingles)).find(TRUNCATION)
    return None if index < 0 else index


class Sample:
    def __init__(self, shingles: Shingles) -> None:
        self.shingles = shingles
        self.truncation_index = _find_truncation(shingles)


class Alignment:
    """One pass over `samples`. `subsets` collects smaller sets that need a pass of their own."""

    def __init__(self, partition: Partition, samples: list[Sample]) -> None:
        self.subsets: list[list[Sample]] = []
        self._partition = partition
        self._is_user = partition.source == "user"
        self._samples = samples
        self._offsets = [0] * len(samples)
        self._runs: list[Shingles] = []
        self._slots: list[Slot] = []
        self._content_count = 0
        self._min_subset_size = max(MIN_SAMPLES, _MIN_SUBSET_SHARE * len(samples))

    def derive_template(self) -> Template | None:
        while True:
            is_truncated = self._extend_run()
            if not any(self._read_ahead(1)):
                return self._build_template()
            if not (self._add_open_slot("truncation") if is_truncated else self._add_slot()):
                return None

    def _read_ahead(self, count: int | None = None) -> list[Shingles]:
        return [
            sample.shingles[offset : None if count is None else offset + count]
            for sample, offset in zip(self._samples, self._offsets, strict=True)
        ]

    def _advance_offsets(self, counts: Iterable[int]) -> None:
        self._offsets = [offset + n for offset, n in zip(self._offsets, counts, strict=True)]

    def _split_samples(self, keys: Iterable[Hashable], min_size: float = MIN_SAMPLES) -> bool:
        """Add a subset per frequent key. Return whether there was any."""
        by_key = defaultdict(list)
        for key, sample in zip(keys, self._samples, strict=True):
            by_key[key].append(sample)
        subsets = [s for s in by_key.values() if min_size <= len(s) < len(self._samples)]
        self.subsets += subsets
        return bool(subsets)

    def _count_fixed_words(self) -> int:
        return sum(map(count_words, self._runs))

    def _extend_run(self) -> bool:
        """Append the common run. Return whether it stops at a truncation."""
        remainders = self._read_ahead()
        length = _count_common_prefix(remainders)
        limits = [
            max(sample.truncation_index - _TRUNCATION_MARGIN - offset, int(offset > 0))
            for sample, offset in zip(self._samples, self._offsets, strict=True)
            if sample.truncation_index is not None and offset <= sample.truncation_index
        ]
        limit = min(limits, default=length + 1)
        self._runs.append(remainders[0][: min(length, limit)])
        self._advance_offsets([min(length, limit)] * len(remainders))
        return limit <= length

    def _add_slot(self) -> bool:
        """Handle a divergence. Return False if the samples have no common template."""
        windows = self._read_ahead(_LOOKAHEAD)
        if self._is_content_start(windows):
            is_added = self._add_open_slot("content")
            if is_added or self._is_user or self.subsets:
                return is_added
        first_counts = Counter(window[:1] for window in windows)
        if len(first_counts) < _MIN_EDGE_VALUES:
            self._split_samples(window[:1] for window in windows)
            return False
        if found := self._find_value_slot(windows):
            slot, anchor = found
            if not all(anchor in window for window in windows):
                self._split_samples(anchor in window for window in windows)
                return False
            self._slots.append(slot)
            self._advance_offsets(window.index(anchor) for window in windows)
            return True
        keys = [w[:1] if first_counts[w[:1]] >= MIN_SAMPLES else None for w in windows]
        has_instructions = self._count_fixed_words() >= _MIN_FIXED_WORDS
        if not has_instructions and not self._slots and self._split_samples(keys):
            return False
        if self._add_open_slot("content"):
            return True
        self._split_samples(keys)
        return False

    def _trim_run(self) -> Shingles:
        """Return the last run without the few words with which all contents happen to start."""
        run = self._runs[-1]
        kinds = list_kinds(run)
        end = next((i for i in range(len(run), 0, -1) if kinds[i - 1] in _BOUNDARY_KINDS), 0)
        if kinds[end:].count(WORD) > _MAX_TRIMMED_WORDS or (end == 0 and self._slots):
            return run
        return run[:end]

    def _is_content_start(self, windows: list[Shingles]) -> bool:
        """Whether free text or a JSON string starts here, whose structure is only data."""
        kinds = list_kinds(self._trim_run()[-2:])
        if self._count_fixed_words() < (_MIN_FIXED_WORDS if self._is_user else _MIN_SYSTEM_WORDS):
            return False
        clauses = [_read_clause(window) for window in windows]
        is_long = _get_quantile(map(len, clauses), 0.5) >= _MIN_FIXED_WORDS
        is_paragraph = self._is_user and is_long and kinds[-1:] == [NEWLINE]
        is_labelled = is_long and kinds[-1:] == [DELIMITER]
        if not (is_paragraph or is_labelled or kinds == [DELIMITER, DELIMITER]):
            return False
        if len(set(clauses)) < _MIN_DISTINCT_VALUES:
            return False
        # One field of a form is followed by fixed text, and the start of a document is not.
        following = [window[_NOVELTY_WINDOW:] for window in windows]
        is_field = not is_paragraph and kinds[-2:] != [DELIMITER, DELIMITER]
        if is_field and _count_novel_values(following) < _MIN_DISTINCT_VALUES:
            return False
        return self._find_prose_anchor(windows) is None

    def _find_value_slot(self, windows: list[Shingles]) -> tuple[Slot, int] | None:
        """Return a bounded slot and the first shingle after it."""
        counts = _count_shingles(windows)
        candidates = []
        for anchor, count in counts.items():
            if count >= self._min_subset_size:
                values = [window[: window.index(anchor)] for window in windows if anchor in window]
                candidates.append((_get_quantile(map(len, values), 0.5), -count, anchor, values))
        for _, _, anchor, values in sorted(candidates):
            frequencies = list(Counter(values).values())
            if frequencies.count(1) < _MIN_SINGLETONS and len(frequencies) < _MIN_DISTINCT_VALUES:
                continue
            if len({value[:1] for value in values}) < _MIN_EDGE_VALUES:
                continue
            # Later candidates would put this anchor's fixed text inside the slot.
            slot = self._build_value_slot(values)
            return (slot, anchor) if slot else None
        return None

    def _build_value_slot(self, values: list[Shingles]) -> Slot | None:
        if len({value[-1:] for value in values}) < _MIN_EDGE_VALUES:
            return None
        kinds = [list_kinds(value[:-OVERLAP]) for value in values]
        low, median, high = (_get_quantile(map(len, kinds), q) for q in (0.1, 0.5, 0.9))
        boundaries = [_get_quantile(map(count_boundaries, kinds), q) for q in (0.1, 0.9)]
        is_short = median <= 8 and high - low <= 3 and boundaries[0] == boundaries[1] <= 2
        is_phrase = not (self._is_user or boundaries[1]) and len(set(values)) >= _MIN_USER_CONTENTS
        if not (is_short or is_phrase):
            return None
        # An unlabelled sentence that varies is an instruction, however many versions it has.
        is_line_start = list_kinds(self._runs[-1][-1:]) in ([], [NEWLINE], [SENTENCE_END])
        if is_line_start and _get_quantile((k.count(WORD) for k in kinds), 0.5) >= _MIN_FIXED_WORDS:
            return None
        # Coarse limits give the same template, and so the same id, from different samples.
        max_tokens = next(limit for limit in (5, 10, 20, 40, 80) if 5 * high <= 4 * limit)
        allows_punctuation = sum(map(has_punctuation, kinds)) > 0.1 * len(kinds)
        return Slot("value", max_tokens, boundaries[1], allows_punctuation)

    def _find_prose_anchor(self, remainders: list[Shingles]) -> Shingles | None:
        """Return the first phrase that nearly all `remainders` contain."""
        min_count = _MAJORITY_SHARE * len(remainders)
        counts = _count_shingles(remainders)
        for remainder in remainders[:: max(1, len(remainders) // 4)]:
            for index, shingle in enumerate(remainder):
                if counts[shingle] >= min_count:
                    phrase = remainder[index : index + 5]
                    if _starts_prose(phrase) and all(counts[s] >= min_count for s in phrase):
                        return phrase[OVERLAP:]  # the first shingles may include content
        return None

    def _add_open_slot(self, kind: Literal["content", "truncation"]) -> bool:
        if kind == "content" and not self._verify_content():
            return False
        remainders = self._read_ahead()
        starts = [0] * len(remainders)  # the first index of each remainder that may be fixed
        searched = list(remainders)
        for index, (sample, offset) in enumerate(zip(self._samples, self._offsets, strict=True)):
            if sample.truncation_index is not None and offset <= sample.truncation_index:
                remainder, cut = remainders[index], sample.truncation_index - offset
                starts[index] = min(cut + _TRUNCATION_MARGIN, len(remainder) - 1)
                head = remainder[: max(0, cut - _TRUNCATION_MARGIN)] if kind == "content" else ()
                searched[index] = head + remainder[starts[index] :]
        anchor = self._find_prose_anchor(searched) or remainders[0][-1:]
        if kind == "content":
            lines = _find_instruction_lines(
                [text[: _find_phrase(text, anchor)] for text in searched]
            )
            if len(set(lines)) > 1:
                self._split_samples(lines)
                return False
            anchor = lines[0] or anchor
        indexes = [_find_phrase(text, anchor) for text in searched]
        if None in indexes:
            self._split_samples(index is None for index in indexes)
            return False
        ends, values = [], []
        for remainder, start, text, match in zip(
            remainders, starts, searched, indexes, strict=True
        ):
            end = match or 0
            omitted_count = len(remainder) - len(text)
            is_after_truncation = end >= start - omitted_count
            ends.append(end + omitted_count if is_after_truncation else end)
            start = start if is_after_truncation else 0
            values.append(remainder[start : ends[-1]][::-1])
        suffix_length = _count_common_prefix(values)
        is_unlabelled = kind == "content" and not (self._is_user or self._has_label())
        if is_unlabelled and _get_quantile(map(len, values), 0.5) < _MIN_UNLABELLED_TOKENS:
            return False
        endings = [value[suffix_length : suffix_length + 4] for value in values]
        if kind == "content" and self._has_variant_endings(endings):
            self._split_samples(endings)
            return False
        # Contents share a final full stop or bracket by chance; a closing tag is fixed text.
        if anchor[0] & KIND_BITS == END and not count_words(values[0][:suffix_length]):
            suffix_length = 0
        starts = [end - suffix_length for end in ends]
        following = {r[start + 1 : start + 2] for r, start in zip(remainders, starts, strict=True)}
        first_token = remainders[0][max(0, starts[0] - OVERLAP)]
        if first_token & KIND_BITS == SENTENCE_END and len(following) == 1 and any(following):
            suffix_length -= 1
        if kind == "content":
            self._runs[-1] = self._trim_run()
        self._slots.append(Slot(kind))
        self._advance_offsets(end - suffix_length for end in ends)
        return True

    @staticmethod
    def _has_variant_endings(endings: list[Shingles]) -> bool:
        """Whether one of a few alternative instructions follows the content."""
        frequent = Counter(endings).most_common(_MIN_EDGE_VALUES - 1)
        is_few = sum(count for _, count in frequent) >= _MAJORITY_SHARE * len(endings)
        return is_few and any(ending for ending, _ in frequent)

    def _has_label(self) -> bool:
        """Whether the last run ends like "Context:" or a heading, and not with a sentence."""
        kinds = [kind for kind in list_kinds(self._runs[-1]) if kind != NEWLINE]
        return bool(kinds) and kinds[-1] != SENTENCE_END

    def _verify_content(self) -> bool:
        windows = self._read_ahead(_LOOKAHEAD)
        novel_count = _count_novel_values(windows)
        self._content_count = max(self._content_count, novel_count)
        required_count = _MIN_USER_CONTENTS
        if not self._is_user:
            if list_kinds(self._runs[-1][-1:]) == [WORD]:  # the middle of a sentence
                return False
            required_count = _MIN_SYSTEM_CONTENTS if self._has_label() else _MIN_UNLABELLED_CONTENTS
        if novel_count < required_count:
            return False
        # A sentence with which many contents start may be a further instruction.
        clauses = [_read_clause(window) for window in windows]
        self._split_samples(
            (
                c if count_words(c) >= 3 and len(c) < _LOOKAHEAD else i
                for i, c in enumerate(clauses)
            ),
            self._min_subset_size,
        )
        return True

    def _build_template(self) -> Template | None:
        word_count = self._count_fixed_words()
        has_content = any(slot.kind == "content" for slot in self._slots)
        if self._is_user:
            required_count = min(word_count // _WORDS_PER_CONTENT, _MAX_REQUIRED_CONTENTS)
            if not has_content or self._content_count < required_count:
                return None
        min_word_count = _MIN_FIXED_WORDS if has_content else _MIN_SYSTEM_WORDS
        if has_content and list_kinds(self._runs[0][-1:]) == [WORD] and len(self._slots) == 1:
            min_word_count = _MIN_OPENING_WORDS
        if self._slots and word_count < min_word_count:
            # The instructions may follow the content.
            has_subsets = self._split_samples(sample.shingles[-9:] for sample in self._samples)
            if has_subsets or not (self._is_user and self._partition.has_tools_or_schema):
                return None
        runs = [pack_shingles(run) for run in self._runs]
        return build_template(self._partition, runs, self._slots)
