"""The input and output of a fit, which are serialized between processes."""

import math
from typing import Any

from msgspec import Struct

from tierwise.autopilot.learning.campaign_state import Trial

# Where examples are split to certify in one pass, one in this many fits the gates.
TRAINING_STRIDE = 3
_FIT_GROWTH, _MAX_FIT_COUNT = 4, 5
_MIN_FIT_EXAMPLES = 40


class FitJob(Struct, frozen=True):
    """Propose gates for `tiers` from the first `labels` examples of `campaign`."""

    route: dict[str, Any]
    binding: str
    campaign: int
    look: int  # the number of earlier fits
    labels: int
    tiers: tuple[str, ...] = ()  # empty means every autopilot tier
    group: str = ""
    audit_cost: float = 1.0  # relative to a request's baseline cost
    is_backlog: bool = False  # the race has not seen these examples, so they can test the gates


class FitResult(Struct, frozen=True):
    campaign: int
    look: int
    labels: int = 0
    trial: Trial | None = None  # its `delta` fields sum to 1; None if no draft could be scored


def compute_fit_schedule(tolerance: float) -> tuple[int, ...]:
    """Return the example count of each fit. The first only places thresholds on given scores."""
    first_count = max(math.ceil(2 / tolerance), _MIN_FIT_EXAMPLES)
    return tuple(first_count * _FIT_GROWTH**index for index in range(_MAX_FIT_COUNT))
