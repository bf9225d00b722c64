"""Tests whether a text mentions a value, in any common spelling."""

import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

from tierwise.comparison.dates import DATE, parse_date_candidates
from tierwise.comparison.numbers import SCALES, find_numbers, to_json_number

# Synonyms, keyed by the value's text.
Aliases = Mapping[str, Sequence[str]]

_UNITS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_ORDINALS = "first second third fourth fifth sixth seventh eighth ninth tenth"
CARDINALS = {word: n for n, word in enumerate(_UNITS.split())} | {
    word: 10 * n for n, word in enumerate(_TENS.split(), 2)
}
_QUANTITIES: dict[str, float] = {
    **{word: n for n, word in enumerate(_ORDINALS.split(), 1)},
    "single": 1,
    "once": 1,
    "twice": 2,
    "pair": 2,
    "couple": 2,
    "half": 0.5,
    "dozen": 12,
    "annually": 1,
    "yearly": 1,
    "quarterly": 4,
    "monthly": 12,
    "decade": 10,
    "century": 100,
}

_PERIODS = {"day": (1,), "week": (1, 7), "month": (1, 30), "year": (1, 12, 365)}
_ONE_PERIOD = re.compile(r"\b(?:a|next|last|past|this|coming|upcoming) (day|week|month|year)\b")
_DEFAULT_ALIASES = {
    ">": ("greater than", "more than", "above", "over"),
    "<": ("less than", "fewer than", "below", "under"),
    ">=": ("at least",),
    "<=": ("at most",),
    "=": ("is", "equal"),
    "women": ("woman",),
    "men": ("man",),
    "USD": ("us dollar", "american dollar", "$"),
    "EUR": ("euro", "€"),
    "GBP": ("british pound", "sterling", "£"),
    "JPY": ("yen",),
    "CNY": ("yuan", "renminbi"),
    "INR": ("indian rupee", "₹"),
    "CHF": ("swiss franc",),
    "CAD": ("canadian dollar",),
    "AUD": ("australian dollar",),
}

# Scripts that put no spaces between words are matched character by character.
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_WORD = re.compile(rf"[{_UNSPACED}]|\d+|[^\W\d_{_UNSPACED}]+(?:[+#]{{1,2}}(?![\w+#]))?|[@$€£¥₹]")
_ACCENTS = re.compile("[\u0300-\u036f]")
_INFLECTION = re.compile(r"(?<=[a-z]{3})s\b|(?<=[a-z]{4})ed\b")
# With the consonant that `shipped` doubles, and so with the second one of `bill` and `billing`.
_SUFFIX = re.compile(r"(?<=[a-z]{2}([a-z]))\1?(?:ies|es|s|ed|ings?|e|y)?\b")
_STOP_WORDS = {"with", "from", "that", "this", "what", "which", "about", "given", "based", "using"}
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])")
_NUMBER_LIST = re.compile(r"\[[-0-9.,]{3,2000}\]")
_TIME_OF_DAY = re.compile(
    r"(?<![\d:])(\d{1,2})(?::(\d\d))?(?: ?([ap])\.?m\b|(?<=:\d\d))", re.IGNORECASE
)
# `Mar.11,2022` and `2022-03-11T09:00` hold dates, once they are spaced.
_DATE_PART_BOUNDARY = re.compile(r"(?<=[a-z]{3})\.?(?=\d\d?,? ?\d{4})|,(?=\d{4})|(?<=\d)T(?=\d\d:)")
_ISO_DATETIME = re.compile(r"(\d{4}-\d\d-\d\d)?[T ]?(?:(\d\d:\d\d)(?::00)?Z?)?")
# What may not come before, and after, a whole word or identifier, or a whole number.
_LETTER = "[a-z0-9\u00c0-\u06ff]"
_WORD_BOUNDARIES = (
    re.compile(rf"(?<!{_LETTER})(?<!{_LETTER}[-.@_])"),
    re.compile(rf"(?![-.@_]?{_LETTER}|[+#])"),
)
_NUMBER_BOUNDARIES = re.compile(r"(?<![^\s:=\[])(?<!\d.)"), re.compile(r"(?!.?\d)")
_MAX_OCCURRENCES = 50


def normalize_words(text: str) -> str:
    """Return space-separated words without case, accents or punctuation."""
    plain = _ACCENTS.sub("", unicodedata.normalize("NFKD", text)) if not text.isascii() else text
    return " ".join(_WORD.findall(unicodedata.normalize("NFC", plain).casefold()))


def stem_words(text: str) -> str:
    return _SUFFIX.sub("", normalize_words(text))


def _fold_case(text: str) -> str:
    return text.casefold().replace("**", "^")


def extract_keywords(text: str) -> frozenset[str]:
    """Return the stems of the words of four or more letters, excluding stop words."""
    long_words = (
        word
        for word in normalize_words(_CAMEL_CASE_BOUNDARY.sub(" ", text)).split()
        if len(word) > 3
    )
    return frozenset(
        _SUFFIX.sub("", " ".join(w for w in long_words if w not in _STOP_WORDS)).split()
    )


class MentionIndex:
    """Each index is built only if a value needs it."""

    def __init__(self, text: str, aliases: Aliases | None = None) -> None:
        self._text = text
        self._aliases = aliases or {}

    def has_value(self, value: str | float) -> bool:
        """Return whether the text contains a string as a phrase, or a number in any spelling."""
        if isinstance(value, str):
            found = self._has_phrase(value) or self._has_datetime(value) or self._has_number(value)
        else:
            found = self._has_verbatim(str(value), _NUMBER_BOUNDARIES) or value in self._numbers
        synonyms = self._aliases.get(str(value)) or _DEFAULT_ALIASES.get(str(value), ())
        return found or any(map(self._has_phrase, synonyms))

    def has_option(self, value: str | float) -> bool:
        """The words of an enum's value, such as `opening_hours`, may come in any order."""
        if self.has_value(value):
            return True
        parts = (
            stem_words(_CAMEL_CASE_BOUNDARY.sub(" ", value)).split()
            if isinstance(value, str)
            else []
        )
        return bool(parts) and all(f" {part} " in self._stems for part in parts)

    def _has_phrase(self, phrase: str) -> bool:
        if not phrase.strip():
            return False
        if self._has_verbatim(phrase, _WORD_BOUNDARIES):
            return True
        # Part of an order number or an address is another number or address.
        if " " not in phrase and ("@" in phrase or any(map(str.isdigit, phrase))):
            return False
        needle = _INFLECTION.sub("", normalize_words(phrase))
        return f" {needle} " in self._phrases if needle else phrase in self._text

    def _has_verbatim(
        self, literal: str, boundaries: tuple[re.Pattern[str], re.Pattern[str]]
    ) -> bool:
        """The fast path: most values are copied verbatim, and need no index."""
        needle, text = _fold_case(literal), self._casefolded_text
        start = -1
        for _ in range(_MAX_OCCURRENCES):
            if (start := text.find(needle, start + 1)) < 0:
                break
            if boundaries[0].match(text, start) and boundaries[1].match(text, start + len(needle)):
                return True
        return False

    def _has_datetime(self, value: str) -> bool:
        if DATE.fullmatch(value):
            return not self._datetimes.isdisjoint(parse_date_candidates(value, ""))
        match = _ISO_DATETIME.fullmatch(value)
        parts = set(filter(None, match.groups())) if match else set()
        return bool(parts) and parts <= self._datetimes

    def _has_number(self, value: str) -> bool:
        return bool(re.fullmatch(r"-?[1-9]\d{0,11}(\.\d+)?", value)) and self.has_value(
            float(value)
        )

    @cached_property
    def _casefolded_text(self) -> str:
        return _fold_case(self._text)

    @cached_property
    def _words(self) -> str:
        return normalize_words(self._text)

    @cached_property
    def _phrases(self) -> str:
        return f" {_INFLECTION.sub('', self._words)} "

    @cached_property
    def _stems(self) -> str:
        return f" {_SUFFIX.sub('', ' '.join(set(self._words.split())))} "

    @cached_property
    def _datetimes(self) -> set[str]:
        spaced = _DATE_PART_BOUNDARY.sub(" ", self._text)
        dates = (
            iso for literal in DATE.findall(spaced) for iso in parse_date_candidates(literal, "")
        )
        return {*dates, *(f"{hour:02}:{minute:02}" for hour, minute in _parse_times(self._text))}

    @cached_property
    def _numbers(self) -> set[float]:
        # In `[200,300,400]` the commas separate numbers, and do not group digits.
        text = _NUMBER_LIST.sub(lambda match: match[0].replace(",", ", "), self._text)
        found: set[float] = {hour for hour, minute in _parse_times(text) if not minute}
        for parsed in find_numbers(text):
            for value in (parsed.value, parsed.written):
                number = to_json_number(value)
                found.update((number, -number) if parsed.bracketed else (number,))
        periods = (_PERIODS[period] for period in _ONE_PERIOD.findall(self._words))
        return found.union(_parse_number_words(self._words.split()), *periods)


def _parse_times(text: str) -> Iterator[tuple[int, int]]:
    for hour, minute, meridiem in _TIME_OF_DAY.findall(text):
        pm_offset = 12 * (meridiem.lower() == "p")
        yield int(hour) % 12 + pm_offset if meridiem else int(hour), int(minute or 0)


def _parse_number_words(text: list[str]) -> Iterator[float]:
    """Yield numbers written in English, such as `twenty five`, `two hundred` and `twice`."""
    number: int | None = None
    for word in (*text, ""):
        if len(word) > 3 and word in SCALES:
            number = (number or 1) * 10 ** SCALES[word] if (number or 0) < 1000 else None
        elif number and word in CARDINALS and number % 10 ** len(str(CARDINALS[word])) == 0:
            number += CARDINALS[word]
        else:
            if number is not None:
                yield number
            number = CARDINALS.get(word)
            if word in _QUANTITIES:
                yield _QUANTITIES[word]
