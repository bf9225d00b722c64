"""Splits traces so that those of one document, or one group, stay together."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from tierwise.core.errors import UsageError
from tierwise.lab.tasks import EvaluationTask
from tierwise.training.arrays import FloatArray

SplitUnit = Literal["document", "group"]


def compute_split_positions(
    tasks: Sequence[EvaluationTask], by: SplitUnit = "document", seed: int = 0
) -> FloatArray:
    """Return each task's position, 0 to 1, in a shuffle of the units that ignores row order."""
    keys = [(task.group or "") if by == "group" else task.document or task.id for task in tasks]
    units = sorted(set(keys))
    if len(units) < 2:
        raise UsageError(f"the traces hold one {by}, and a held-out part needs another")
    positions = np.random.default_rng(seed).permutation(len(units)) / (len(units) - 1)
    position_by_unit = dict(zip(units, positions.tolist(), strict=True))
    return np.array([position_by_unit[key] for key in keys])
