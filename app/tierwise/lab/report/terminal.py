"""Renders a report for a terminal, without charts."""

import textwrap
from collections.abc import Iterator, Sequence

from tierwise.core.formatting import format_single_line
from tierwise.lab.report.document import ReportDocument, ReportSection

_LINE_WIDTH = 100


def render_report(document: ReportDocument) -> Iterator[str]:
    for text in (
        f"{document.title}: {document.subtitle}",
        "",
        document.verdict,
        document.detail,
        "",
    ):
        yield _wrap_text(text)
    yield from render_table(
        [[metric.name, metric.value, metric.note] for metric in document.figures]
    )
    for section in document.sections:
        if section.table or section.code:
            yield ""
            yield from render_section(section)
    yield "\nLimits"
    yield from (_wrap_text(limit, "  ") for limit in document.limits)


def render_section(section: ReportSection) -> Iterator[str]:
    yield _wrap_text(f"{section.title}. {section.text}")
    yield from render_table(section.table)
    yield from (format_single_line(line, len(line)) for line in section.code.splitlines())


def render_table(table: Sequence[Sequence[str]]) -> Iterator[str]:
    rows = [[format_single_line(cell) for cell in row] for row in table]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for first, *others in rows:
        cells = [first.ljust(widths[0]), *map(str.rjust, others, widths[1:], strict=False)]
        yield f"  {'  '.join(cells)}".rstrip()


def _wrap_text(text: str, indent: str = "") -> str:
    line_text = format_single_line(text, len(text))
    return textwrap.fill(
        line_text,
        _LINE_WIDTH,
        initial_indent=indent,
        subsequent_indent=indent,
        break_on_hyphens=False,
    )
