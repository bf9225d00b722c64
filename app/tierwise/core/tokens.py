"""Estimates token counts where an upstream reports none.

The weights are tokens per character, calibrated against the `o200k_base` tokenizer.
"""

import string
from contextlib import suppress

import msgspec
from msgspec import Raw

# A longer text is estimated from evenly spaced windows, so the cost is bounded.
_WINDOW_COUNT, _WINDOW_LENGTH = 16, 256

_LOWERCASE_WEIGHT = 0.25
_ASCII_CLASSES = (
    (b" ", 0.1),
    (string.ascii_uppercase.encode(), 0.45),
    (string.digits.encode(), 0.65),
    (string.punctuation.encode() + b"\t\n\r", 0.45),
)
# An accented letter also splits the word that contains it.
_LATIN_1_WEIGHT = 1.0
# By page, which is the high byte of a UTF-16 code unit: (first page, last page, weight).
_PAGE_WEIGHTS = (
    (0x01, 0x02, 1.5),  # extended Latin
    (0x03, 0x03, 0.5),  # Greek, combining marks
    (0x04, 0x04, 0.34),  # Cyrillic
    (0x05, 0x06, 0.38),  # Armenian, Hebrew, Arabic
    (0x09, 0x09, 0.36),  # Devanagari, Bengali
    (0x0A, 0x0E, 0.46),  # other Indic scripts, Thai
    (0x0F, 0x0F, 1.5),  # Tibetan
    (0x10, 0x10, 0.42),  # Myanmar, Georgian
    (0x17, 0x17, 0.62),  # Khmer
    (0x1E, 0x1E, 0.5),  # Vietnamese
    (0x20, 0x27, 1.0),  # punctuation, symbols
    (0x30, 0x30, 0.68),  # kana, CJK punctuation
    (0x4E, 0x9F, 0.86),  # Han
    (0xAC, 0xD7, 0.76),  # Hangul
    (0xD8, 0xDF, 0.8),  # each half of a surrogate pair: emoji
    (0xFE, 0xFF, 0.8),  # variation selectors, full-width forms
)
# A script that the tokenizer has few merges for is split into bytes.
_RARE_SCRIPT_WEIGHT = 2.0
# Lao is such a script, but shares Thai's page. These are its UTF-8 prefixes.
_LAO_PREFIXES, _LAO_EXTRA_WEIGHT = (b"\xe0\xba", b"\xe0\xbb"), 1.5

_NON_ASCII_BYTES = bytes(range(128, 256))
_CLASS_TABLE = bytes(
    next((members[0] for members, _ in _ASCII_CLASSES if byte in members), 0) for byte in range(256)
)
_CLASS_OFFSETS = [(members[0], weight - _LOWERCASE_WEIGHT) for members, weight in _ASCII_CLASSES]
_PAGE_PERCENT_TABLE = bytes(
    round(100 * next((w for lo, hi, w in _PAGE_WEIGHTS if lo <= page <= hi), _RARE_SCRIPT_WEIGHT))
    for page in range(256)
)


def estimate_tokens(text: str) -> float:
    if len(text) > _WINDOW_COUNT * _WINDOW_LENGTH:
        starts = [
            (len(text) - _WINDOW_LENGTH) * (2 * index + 1) // (2 * _WINDOW_COUNT)
            for index in range(_WINDOW_COUNT)
        ]
        sample = "".join([text[start : start + _WINDOW_LENGTH] for start in starts])
        return estimate_tokens(sample) * len(text) / len(sample)
    encoded = text.encode(errors="ignore")
    classes = encoded.translate(_CLASS_TABLE, _NON_ASCII_BYTES)
    token_count = len(classes) * _LOWERCASE_WEIGHT
    for character_class, offset in _CLASS_OFFSETS:
        token_count += classes.count(character_class) * offset
    if text.isascii():
        return token_count
    pages = text.encode("utf-16-be", "surrogatepass")[::2]
    token_count += (pages.count(0) - len(classes)) * _LATIN_1_WEIGHT
    if 0x0E in pages:
        token_count += sum(map(encoded.count, _LAO_PREFIXES)) * _LAO_EXTRA_WEIGHT
    return token_count + sum(pages.translate(_PAGE_PERCENT_TABLE, b"\0")) / 100


def estimate_json_tokens(value: bytes | Raw) -> float:
    r"""Estimate a raw JSON field, counting a `\uXXXX` escape as the character that it encodes."""
    data = bytes(value)
    if b"\\u" in data:
        with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            data = msgspec.json.encode(msgspec.json.decode(data))
    return estimate_tokens(data.decode(errors="replace"))
