"""Writes a report as HTML or Markdown."""

import base64
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape

from tierwise.core.errors import UsageError
from tierwise.core.files.atomic_files import open_atomic_writer
from tierwise.core.formatting import format_percent
from tierwise.lab.report.document import ChartPoint, ReportChart, ReportDocument

_TEMPLATES = {".html": "report.html", ".htm": "report.html", ".md": "report.md"}
_TICK_COUNT = 5
_CHARACTER_WIDTH_PX = 8


class ChartAxis:
    """Maps data values to pixels, between round tick values."""

    def __init__(self, values: Sequence[float], start: float, end: float) -> None:
        low, high = min(values, default=0), max(values, default=1)
        raw_step = (high - low if high - low > 1e-9 else abs(high) or 1) / _TICK_COUNT
        power = 10.0 ** math.floor(math.log10(raw_step))
        step = next(size * power for size in (1, 2, 5, 10) if size * power >= raw_step * 0.8)
        first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
        self.ticks = [round(n * step, 12) for n in range(first - (first == last), last + 1)]
        self._start, self._end = start, end

    def __call__(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self._start + share * (self._end - self._start), 1)

    def format_ticks(
        self, format_value: Callable[[float], str] = format_percent
    ) -> list[tuple[float, str]]:
        """Return each tick's value and label. Labels are distinct and do not overlap."""
        labels = list(map(format_value, self.ticks))
        if format_value is format_percent:  # its three significant digits would round a tick
            labels = [f"{100 * tick:.10g}%" for tick in self.ticks]
        elif len(set(labels)) < len(labels):
            labels = [f"{tick:.12g}" for tick in self.ticks]
        spacing = (self._end - self._start) / (len(labels) - 1)  # negative on the vertical axis
        stride = max(1, math.ceil(_CHARACTER_WIDTH_PX * max(map(len, labels)) / spacing))
        return list(zip(self.ticks, labels, strict=True))[::stride]


def _build_axes(
    chart: ReportChart, left: int, right: int, bottom: int, top: int
) -> tuple[ChartAxis, ChartAxis]:
    points = [point for series in chart.series for point in series.points]
    y_values = [y for point in points for y in (point.y, *(point.span or ()))]
    return ChartAxis([point.x for point in points], left, right), ChartAxis(y_values, bottom, top)


def _project_points(
    points: Sequence[ChartPoint], x: ChartAxis, y: ChartAxis
) -> list[tuple[float, float]]:
    return [(x(point.x), y(point.y)) for point in points]


def _escape_markdown(value: object) -> str:
    """Escape `value`: names from users' files must not be interpreted as Markdown or HTML."""
    return re.sub(r"[\\`*_\[\]<>|&!#~$]", r"\\\g<0>", " ".join(str(value).split()))


def _encode_svg_uri(svg: str) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"


def get_template_name(path: Path) -> str:
    if path.suffix.lower() not in _TEMPLATES:
        raise UsageError(f"{path}: end the report's name in .html or .md")
    return _TEMPLATES[path.suffix.lower()]


def write_report(document: ReportDocument, path: Path) -> None:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=select_autoescape(["html", "svg"]),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {
        "axes": _build_axes,
        "project_points": _project_points,
    }
    environment.filters |= {"text": _escape_markdown, "image": _encode_svg_uri}
    page = environment.get_template(get_template_name(path)).render(report=document)
    with open_atomic_writer(path, private=False) as write:
        write(page.encode())
