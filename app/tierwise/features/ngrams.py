"""Hashed word and character n-grams of a text in any script.

Fitted classifiers depend on these definitions.
"""

import re
import unicodedata
from zlib import crc32

lazy import numpy as np
lazy from numpy.typing import NDArray

BUCKET_BITS = 20
BUCKET_COUNT = 2**BUCKET_BITS
MAX_TEXT_LENGTH = 1000  # characters; the middle of a longer text is not read

_MAX_NGRAM_LENGTH = 4
_MULTIPLIER = 0x9E3779B1  # Knuth's multiplicative hash
_WORD = re.compile(r"\w+")
_DIGITS = re.compile(r"\d{2,}")


def truncate_middle(text: str, max_length: int) -> str:
    half = max_length // 2
    return text if len(text) <= max_length else f"{text[:half]}\n{text[-half:]}"


def hash_text(text: str) -> int:
    return crc32(text.encode(errors="replace"))


def mask_numbers(text: str) -> str:
    """Replace numbers of several digits, which are mostly identifiers and dates."""
    return _DIGITS.sub("00", text)


def extract_ngrams(text: str) -> NDArray[np.uint32]:
    """Return the sorted, distinct buckets of the n-grams of `text`."""
    text = unicodedata.normalize("NFKC", truncate_middle(text, MAX_TEXT_LENGTH)).casefold()
    text = mask_numbers(f" {' '.join(text.split())} ")
    characters = np.frombuffer(text.encode("utf-32-le", "replace"), np.uint32)
    words = np.array([hash_text(word) for word in _WORD.findall(text)], np.uint32)
    hashes = [*_hash_windows(words, 2), *_hash_windows(characters, _MAX_NGRAM_LENGTH)]
    buckets = np.concatenate(hashes)
    buckets >>= 32 - BUCKET_BITS
    buckets.sort()
    is_first = np.ones(len(buckets), bool)
    is_first[1:] = buckets[1:] != buckets[:-1]
    return buckets[is_first]


def _hash_windows(values: NDArray[np.uint32], max_length: int) -> list[NDArray[np.uint32]]:
    """Return the hashes of all windows of `values`, for each length up to `max_length`."""
    hashes = [values * _MULTIPLIER]
    for offset in range(1, max_length):
        previous = hashes[-1][:-1]
        hashes.append(((previous ^ (previous >> 15)) + values[offset:]) * _MULTIPLIER)
    return hashes
