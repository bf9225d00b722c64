"""Derives the time that a log covers, which scales its saving to a month."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tierwise.core.formatting import format_timestamp
from tierwise.core.units import DAY_S, HOUR_S

MONTH_DAYS = 30
_MIN_TIMESTAMP_SHARE = 0.5
_OUTLIER_SHARE = 0.01  # at each end


class LogPeriod(NamedTuple):
    days: float
    description: str

    @property
    def monthly_factor(self) -> float:
        return MONTH_DAYS / self.days


def derive_period(timestamps: Sequence[float], call_count: int, days: float | None) -> LogPeriod:
    """`days` is the value of `--days`, which takes precedence."""
    if days:
        return LogPeriod(days, f"A month is {MONTH_DAYS} days, and --days gives the log {days:g}.")
    if len(timestamps) < _MIN_TIMESTAMP_SHARE * call_count:
        return _assume_month("Most calls have no timestamp")
    start, low, high, end = np.quantile(timestamps, (0, _OUTLIER_SHARE, 1 - _OUTLIER_SHARE, 1))
    if end - start > 2 * (high - low):  # a few wrong clocks must not stretch the period
        start, end = low, high
    if end - start < HOUR_S:
        return _assume_month("The timestamps span less than an hour")
    days = float(end - start) / DAY_S
    return LogPeriod(
        days,
        f"A month is {MONTH_DAYS} days at the rate of the log, which covers {days:.3g} days from "
        f"{format_timestamp(start)}. If it is a sample of the traffic, scale the amounts up.",
    )


def _assume_month(cause: str) -> LogPeriod:
    return LogPeriod(
        MONTH_DAYS, f"{cause}, so the log counts as one month. Give its length with --days."
    )
