"""The coefficients of a linear model over features."""

from collections.abc import Sequence

from pydantic import field_validator

from tierwise.core.audit_records import FeatureVector
from tierwise.core.settings import Settings
from tierwise.features.extraction import BUCKET_COUNT


class FeatureWeights(Settings):
    values: dict[str, float] = {}  # by feature name
    words: tuple[float, ...] = ()  # by hash bucket

    @field_validator("words")
    @classmethod
    def _validate_bucket_count(cls, words: tuple[float, ...]) -> tuple[float, ...]:
        if len(words) not in (0, BUCKET_COUNT):
            raise ValueError(f"give {BUCKET_COUNT} numbers or none")
        return words

    def validate_names(self, names: Sequence[str]) -> None:
        if unknown := self.values.keys() - names:
            raise ValueError(f"no feature is called {min(unknown)}: use {', '.join(names)}")

    def compute_dot_product(self, names: Sequence[str], features: FeatureVector) -> float | None:
        """Return None if a weighted feature is missing."""
        total = sum(map(self.words.__getitem__, features.words)) if self.words else 0.0
        weights = self.values
        # Features stored before one was added are shorter than the names.
        for name, value in zip(names, features.values, strict=False):
            if name in weights:
                if value is None:
                    return None
                total += weights[name] * value
        return total
