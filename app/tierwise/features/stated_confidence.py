"""Parses the confidence that a model states in its response."""

import re

_TAIL_LENGTH = 400
_LABEL = r"confidence(?: level| score)?[*_` ]{0,4}[:=]"
# Within a line only capitals count, since a sentence can end "with this confidence: 95%".
_TRAILING_LABEL = re.compile(
    rf"(?:(?<=\n)|\A|(?-i:(?=[*_`]*CONFIDENCE)))[*_`#> -]{{0,6}}{_LABEL}", re.I
)
_MENTION = re.compile(rf"{_LABEL}|(?-i:CONFIDENCE)", re.I)
_NUMBER = r"[0-9]{1,3}(?:[.,][0-9]{1,9})?|\.[0-9]{1,9}"
_VALUE = re.compile(
    rf"[*_`<\[~\s]*({_NUMBER})(?: ?(%|percent)| ?(?:/|out of) ?({_NUMBER}))?"
    r"[*_`>\].]*(?: \([^()]*\)\.?)?",
    re.I,
)
_FEATURE_VALUE = re.compile(rb"[\s*]{0,4}(\d{1,3}(?:\.\d{1,6})?)")


def extract_confidence_feature(lowercase_text: bytes) -> float:
    """Return the `confidence` feature: the last stated value anywhere in the text, or 0.

    Stored gates were fitted on this grammar, so it cannot follow `split_confidence`: "8/10" is
    0.08 here and 0.8 there.
    """
    _, label, rest = lowercase_text.rpartition(b"confidence:")
    match = _FEATURE_VALUE.match(rest) if label else None
    value = float(match[1]) if match else 0.0
    return min(value / 100, 1.0) if value > 1 else value


def mentions_confidence(text: str) -> bool:
    # The plain search is many times quicker than the pattern.
    return "confidence" in text.lower() and bool(_MENTION.search(text))


def split_confidence(text: str) -> tuple[str, float | None]:
    """Return `text` without its final confidence line, and that line's value if it parses."""
    stripped = text.rstrip()
    labels = list(_TRAILING_LABEL.finditer(stripped, max(0, len(stripped) - _TAIL_LENGTH)))
    if not labels or "\n" in (stated := stripped[labels[-1].end() :].lstrip("*_` \r\n")):
        return text, None
    return stripped[: labels[-1].start()].rstrip(), _parse_probability(stated)


def _parse_probability(stated: str) -> float | None:
    match = _VALUE.fullmatch(stated)
    if match is None:
        return None
    literal, percent, denominator = match.groups()
    value = float(literal.replace(",", "."))
    if denominator:
        scale = float(denominator.replace(",", "."))
    else:
        scale = 100 if percent or (value > 1 and literal.isdigit()) else 1
    return value / scale if scale and value <= scale else None
