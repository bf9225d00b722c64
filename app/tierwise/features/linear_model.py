"""A linear classifier on hashed n-grams, in a compact serializable form."""

import zlib
from base64 import b64decode, b64encode
from functools import lru_cache
from typing import Self

from pydantic import Field
lazy import numpy as np
lazy from numpy.typing import NDArray

from tierwise.core.settings import Positive, Proportion, Settings

IDF_SCALE = 16  # an inverse document frequency is stored in one byte
MAX_WEIGHT_LEVEL = 31  # weights are rounded to integers of at most this magnitude


class _Tables:
    def __init__(self, encoded: str, class_count: int) -> None:
        data = np.frombuffer(zlib.decompress(b64decode(encoded)), np.uint8)
        planes = data.reshape(5 + class_count, -1)
        self.buckets = planes[:4].T.copy().view("<u4").ravel().cumsum(dtype=np.uint32)
        self.idf = planes[4] / IDF_SCALE
        self.weights = planes[5:].T.copy().view(np.int8)  # a row for each of `buckets`


# Audits parse their plan's signals anew, so the cache is keyed by content.
_decode_tables = lru_cache(maxsize=128)(_Tables)


class LinearModel(Settings):
    """One-versus-rest scores on binary n-gram features, weighted by IDF and L2-normalized."""

    bias: tuple[float, ...] = Field(min_length=2)  # by class
    weight_step: Positive
    unknown_idf: Positive  # of an n-gram outside the vocabulary
    min_familiarity: Proportion
    tables: str  # Base64 of zlib: the buckets' gaps, the IDF values, and the weights by class

    @classmethod
    def from_arrays(
        cls,
        buckets: NDArray[np.uint32],
        idf_levels: NDArray[np.uint8],
        weight_levels: NDArray[np.int8],
        **fields: object,
    ) -> Self:
        """`weight_levels` has a row for each class."""
        # Byte planes compress better than interleaved bytes.
        gaps = np.diff(buckets, prepend=0).astype("<u4").view(np.uint8).reshape(-1, 4).T
        data = gaps.tobytes() + idf_levels.tobytes() + weight_levels.tobytes()
        compressor = zlib.compressobj(strategy=zlib.Z_RLE)
        tables = b64encode(compressor.compress(data) + compressor.flush()).decode()
        return cls.model_validate({**fields, "tables": tables})

    def compute_scores(self, ngrams: NDArray[np.uint32]) -> tuple[list[float], float]:
        """Return the score of each class, and the share of the feature mass that is known."""
        tables = _decode_tables(self.tables, len(self.bias))
        rows = tables.buckets.searchsorted(ngrams)
        rows = rows[tables.buckets.take(rows, mode="clip") == ngrams]
        idf = tables.idf[rows]
        # All terms are small dyadic numbers, so the sums are exact on every machine.
        known_mass = float(idf @ idf)
        mass = known_mass + (len(ngrams) - len(rows)) * self.unknown_idf**2
        sums = np.einsum("i,ij->j", idf, tables.weights.take(rows, axis=0))
        scores = sums * (self.weight_step / mass**0.5) + self.bias
        return scores.tolist(), known_mass / mass
