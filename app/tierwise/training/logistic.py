"""Logistic regression on stored features, returned as the weights that serving reads."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

# Importing scikit-learn takes seconds, and certifying pretrained signals fits no model.
lazy from sklearn.exceptions import ConvergenceWarning
lazy from sklearn.linear_model import LogisticRegression
lazy from sklearn.model_selection import StratifiedKFold

from tierwise.core.audit_records import FeatureVector
from tierwise.features.extraction import BUCKET_COUNT
from tierwise.features.weights import FeatureWeights
from tierwise.stats.logistic import compute_logit
from tierwise.training.arrays import BoolArray, FloatArray

FOLD_COUNT = 5


class FeatureBlock:
    """The prompt's or the response's features, for all examples."""

    def __init__(self, names: Sequence[str], rows: Sequence[FeatureVector]) -> None:
        self.names = tuple(names)
        self.values = np.full((len(rows), len(names)), np.nan)
        for index, row in enumerate(rows):
            self.values[index, : len(row.values)] = np.array(row.values, dtype=float)
        buckets = np.fromiter(chain.from_iterable(row.words for row in rows), dtype=np.int32)
        starts = np.cumsum([0, *(len(row.words) for row in rows)], dtype=np.int32)
        self.words = sparse.csr_array(
            (np.ones(len(buckets)), buckets, starts), shape=(len(rows), BUCKET_COUNT)
        )

    def get_available_features(self, share: float = 1.0) -> tuple[str, ...]:
        """Return the features that at least `share` of the examples have."""
        shares = np.isfinite(self.values).mean(axis=0)
        return tuple(
            name for name, coverage in zip(self.names, shares, strict=True) if coverage >= share
        )


@dataclass(frozen=True)
class RegressionConfig:
    features: tuple[str, ...]
    words: float = 0.0  # the scale of word features; smaller values regularize them more
    c: float = 1.0  # scikit-learn's inverse strength of regularisation
    balanced: bool = False


class RegressionFit(NamedTuple):
    weights: tuple[FeatureWeights, ...]  # one for each block, on raw features
    bias: float


class RegressionTrainer:
    """Predicts `good`. Examples that lack one of `config.features` are excluded."""

    def __init__(
        self, blocks: Sequence[FeatureBlock], good: Sequence[bool], config: RegressionConfig
    ) -> None:
        self._blocks, self._config = blocks, config
        self._targets: BoolArray = np.array(good, dtype=bool)
        self._columns = [
            (block_index, name)
            for block_index, block in enumerate(blocks)
            for name in block.names
            if name in config.features
        ]
        values = np.zeros((len(good), len(self._columns)))
        for column, (block_index, name) in enumerate(self._columns):
            values[:, column] = blocks[block_index].values[:, blocks[block_index].names.index(name)]
        self._rows = np.flatnonzero(np.isfinite(values).all(axis=1))
        usable = values[self._rows] if len(self._rows) else np.zeros((1, values.shape[1]))
        self._mean, standard_deviation = usable.mean(axis=0), usable.std(axis=0)
        # A constant's standard deviation is rounding error, which division would amplify.
        self._scale = np.where(np.ptp(usable, axis=0) > 0, standard_deviation, np.inf)
        self._matrix: Any = np.nan_to_num((values - self._mean) / self._scale)
        if config.words:
            parts = [sparse.csr_array(self._matrix), *(b.words * config.words for b in blocks)]
            self._matrix = sparse.hstack(parts, format="csr")
        # The optimizer's time grows with the column count, and an empty column's slope is zero.
        self._used_columns = np.flatnonzero(abs(self._matrix).sum(axis=0))

    def fit_model(self) -> RegressionFit:
        slopes, bias = self._fit_coefficients(self._rows)
        raw_slopes = slopes[: len(self._columns)] / self._scale
        words = (slopes[len(self._columns) :] * self._config.words).reshape(-1, BUCKET_COUNT)
        weights = tuple(
            FeatureWeights(
                values={
                    name: float(weight)
                    for (column_block, name), weight in zip(self._columns, raw_slopes, strict=True)
                    if column_block == block_index and weight
                },
                words=tuple(words[block_index].round(3).tolist()) if len(words) else (),
            )
            for block_index in range(len(self._blocks))
        )
        return RegressionFit(weights, bias - float(raw_slopes @ self._mean))

    def predict_out_of_fold(self) -> FloatArray:
        """Return out-of-fold log-odds; -inf for an example that cannot be predicted."""
        log_odds = np.full(len(self._targets), -np.inf)
        for train, test in self._iter_folds():
            slopes, bias = self._fit_coefficients(train)
            log_odds[test] = self._matrix[test] @ slopes + bias
        return log_odds

    def _iter_folds(self) -> Iterator[tuple[NDArray[np.intp], NDArray[np.intp]]]:
        targets = self._targets[self._rows]
        # `StratifiedKFold` requires one class to have a row for each fold.
        fold_count = min(FOLD_COUNT, int(np.bincount(targets, minlength=2).max()))
        if fold_count < 2:
            return
        with warnings.catch_warnings():
            # A rare class may be absent from some test folds, whose predictions are pooled.
            warnings.filterwarnings("ignore", "The least populated class", UserWarning)
            # Shuffled, so that each fold covers the whole period of the traffic.
            splitter = StratifiedKFold(fold_count, shuffle=True, random_state=0)
            folds = list(splitter.split(self._rows, targets))
        for train, test in folds:
            yield self._rows[train], self._rows[test]

    def _fit_coefficients(self, rows: NDArray[np.intp]) -> tuple[FloatArray, float]:
        good, feature_count = self._targets[rows], self._matrix.shape[1]
        slopes = np.zeros(feature_count)
        if good.all() or not good.any() or not len(self._used_columns):
            return slopes, compute_logit((int(good.sum()) + 0.5) / (len(good) + 1))
        class_weight = "balanced" if self._config.balanced else None
        model = LogisticRegression(
            alpha=1 / self._config.c, class_weight=class_weight, max_iter=2000
        )
        with warnings.catch_warnings():
            # An unconverged fit only ranks worse: certification does not assume convergence.
            warnings.simplefilter("ignore", ConvergenceWarning)
            model.fit(self._matrix[rows][:, self._used_columns], good)
        slopes[self._used_columns] = model.coef_[0]
        return slopes, float(model.intercept_[0])
