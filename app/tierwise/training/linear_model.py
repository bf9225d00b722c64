"""Fits a linear support vector machine on n-grams, within fixed size, time and memory bounds."""

import warnings
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.svm import LinearSVC

from tierwise.features.linear_model import IDF_SCALE, MAX_WEIGHT_LEVEL, LinearModel
from tierwise.features.ngrams import BUCKET_COUNT, extract_ngrams

MAX_TABLE_BYTES = 320 * 2**10  # as Base64

_MAX_VOCABULARY_SIZE = 30_000
_MAX_WEIGHT_COUNT = 3_000_000  # features × classes, which is the decoded size in bytes
_MIN_DOCUMENT_COUNT = 2  # an n-gram of a single request is never stored
_MAX_DOCUMENT_SHARE = 0.95  # a more common n-gram belongs to the prompt template
# Memory is proportional to the matrix's entries, and time to entries × classes.
_MAX_ENTRY_COUNT, _MAX_OPERATION_COUNT = 17_000_000, 1_500_000_000
_UNFAMILIAR_SHARE = 0.02  # of inputs like the training set, on which the model abstains
_PRUNING_FACTOR = 0.85
_C = 1.0


def fit_linear_model(texts: Sequence[str], classes: Sequence[int]) -> LinearModel | None:
    """Return None if the texts have no n-gram or class to distinguish.

    `texts` are distinct and in order of priority: those beyond the bounds are ignored.
    """
    class_count = max(classes) + 1
    rows = _extract_rows(texts, min(_MAX_ENTRY_COUNT, _MAX_OPERATION_COUNT // class_count))
    targets = np.array(classes[: len(rows)])
    counts = np.zeros(BUCKET_COUNT, np.int32)
    for row in rows:
        counts[row] += 1
    buckets = _select_vocabulary(counts, class_count)
    if not len(buckets) or len(set(targets)) < 2:
        return None
    unknown_idf = round(IDF_SCALE * (1 + np.log(len(rows)))) / IDF_SCALE
    idf_levels = (IDF_SCALE * (1 + np.log(len(rows) / counts[buckets]))).round().astype(np.uint8)
    idf_levels[counts[buckets] > _MAX_DOCUMENT_SHARE * len(rows)] = 1
    matrix, familiarity = _build_matrix(rows, buckets, idf_levels / IDF_SCALE, unknown_idf, counts)
    del rows
    weights, bias = _fit_weights(matrix, targets, class_count)
    return _compress_model(
        buckets,
        idf_levels,
        weights,
        counts[buckets],
        bias=bias.round(4).tolist(),
        unknown_idf=unknown_idf,
        min_familiarity=float(np.quantile(familiarity, _UNFAMILIAR_SHARE)),
    )


def _extract_rows(texts: Sequence[str], max_entry_count: int) -> list[NDArray[np.uint32]]:
    rows, entry_count = [], 0
    for text in texts:
        rows.append(extract_ngrams(text))
        entry_count += len(rows[-1])
        if entry_count > max_entry_count:
            break
    return rows


def _select_vocabulary(counts: NDArray[np.int32], class_count: int) -> NDArray[np.uint32]:
    buckets = np.flatnonzero(counts >= _MIN_DOCUMENT_COUNT)
    size = min(_MAX_VOCABULARY_SIZE, _MAX_WEIGHT_COUNT // class_count)
    return np.sort(buckets[np.argsort(-counts[buckets], kind="stable")[:size]]).astype(np.uint32)


def _build_matrix(
    rows: Sequence[NDArray[np.uint32]],
    buckets: NDArray[np.uint32],
    idf: NDArray[np.float64],
    unknown_idf: float,
    counts: NDArray[np.int32],
) -> tuple[sparse.csr_array, list[float]]:
    """Return the features, and each row's familiarity had it not been in the training set."""
    columns_by_bucket = np.full(BUCKET_COUNT, -1, np.int32)
    columns_by_bucket[buckets] = np.arange(len(buckets))
    leave_one_out_mass = np.where(counts[buckets] > counts[buckets].min(), idf**2, 0)
    capacity = int(counts[buckets].sum())
    values, indices = np.empty(capacity), np.empty(capacity, np.int32)
    offsets, familiarity = [0], []
    for row in rows:
        columns = columns_by_bucket[row]
        columns = columns[columns >= 0]
        row_idf, masses = idf[columns], leave_one_out_mass[columns]
        mass = row_idf @ row_idf + (len(row) - len(columns)) * unknown_idf**2
        entries = slice(offsets[-1], offsets[-1] + len(columns))
        values[entries], indices[entries] = row_idf / mass**0.5, columns
        offsets.append(entries.stop)
        known_mass, unknown_count = masses.sum(), len(row) - np.count_nonzero(masses)
        familiarity.append(known_mass / (known_mass + unknown_count * unknown_idf**2))
    shape = (len(rows), len(buckets))
    return sparse.csr_array((values, indices, np.array(offsets, np.int32)), shape), familiarity


def _fit_weights(
    matrix: sparse.csr_array, targets: NDArray[np.int64], class_count: int
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    # LIBLINEAR's own default tolerance for the dual problem. `max_iter` bounds the time.
    model = LinearSVC(C=_C, dual=True, tol=0.1, max_iter=30, random_state=0)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model.fit(matrix, targets)
    weights, bias = np.zeros((class_count, matrix.shape[1])), np.full(class_count, -2.0)
    # With two classes, scikit-learn fits only the second one's score.
    signs = np.array([-1, 1]) if len(model.classes_) == 2 else np.ones(1)
    weights[model.classes_] = signs[:, None] * model.coef_
    bias[model.classes_] = signs * model.intercept_
    return weights, bias


def _compress_model(
    buckets: NDArray[np.uint32],
    idf_levels: NDArray[np.uint8],
    weights: NDArray[np.float64],
    counts: NDArray[np.int32],
    **fields: object,
) -> LinearModel:
    """Quantize `weights`, and zero the least important ones until the tables fit."""
    step = float(np.abs(weights).max()) / MAX_WEIGHT_LEVEL or 1.0
    levels = (weights / step).round().astype(np.int8)
    # The root of the squared error that removing a weight adds to the training scores.
    importance = np.abs(weights) * idf_levels * np.sqrt(counts)
    while True:
        model = LinearModel.from_arrays(buckets, idf_levels, levels, weight_step=step, **fields)
        if len(model.tables) <= MAX_TABLE_BYTES:
            return model
        levels[importance <= np.quantile(importance[levels != 0], 1 - _PRUNING_FACTOR)] = 0
