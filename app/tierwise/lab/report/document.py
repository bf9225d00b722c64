"""A report's content, independent of the output format."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal, NamedTuple

from tierwise.core.formatting import format_percent
from tierwise.stats.intervals import Estimate


class ReportSeverity(StrEnum):
    GOOD = "good"
    WARN = "warn"
    BAD = "bad"


class ChartPoint(NamedTuple):
    x: float
    y: float
    span: tuple[float, float] | None = None  # of y's 95% interval


class ChartSeries(NamedTuple):
    name: str
    points: Sequence[ChartPoint]
    style: Literal["line", "dashed", "dots", "ring"] = "line"


class ReportChart(NamedTuple):
    x_title: str
    y_title: str
    series: Sequence[ChartSeries]
    x_text: Callable[[float], str] = format_percent


class ReportBar(NamedTuple):
    name: str
    size: float
    text: str
    is_highlighted: bool


class ReportMetric(NamedTuple):
    name: str
    value: str
    note: str = ""


@dataclass(frozen=True)
class ReportSection:
    title: str
    text: str = ""
    chart: ReportChart | None = None
    bars: Sequence[ReportBar] = ()
    table: Sequence[Sequence[str]] = ()  # the header, then the rows
    code: str = ""
    narrow: bool = False  # may share a row with the next section


@dataclass(frozen=True)
class ReportDocument:
    title: str
    subtitle: str
    severity: ReportSeverity
    verdict: str
    detail: str
    figures: Sequence[ReportMetric]
    sections: Sequence[ReportSection]
    limits: Sequence[str]


def format_interval(estimate: Estimate | None) -> str:
    return (
        f"95% interval {format_percent(estimate.low)} to {format_percent(estimate.high)}"
        if estimate
        else ""
    )


def format_estimate(estimate: Estimate | None) -> str:
    if estimate is None:
        return "none"
    value, low, high = map(format_percent, (estimate.value, estimate.low, estimate.high))
    return f"{value} ({low} to {high})"


def format_auroc(auroc: Estimate | None) -> str:
    return f"{auroc.value:.3f} ({auroc.low:.3f} to {auroc.high:.3f})" if auroc else "none"


def format_decimal(value: float | None) -> str:
    return "none" if value is None else f"{value:.3f}"


def to_chart_point(x: float, estimate: Estimate) -> ChartPoint:
    return ChartPoint(x, estimate.value, (estimate.low, estimate.high))
