"""A period report as CSV and as a terminal table."""

import csv
import io
import re
from collections.abc import Iterator
from decimal import Decimal

from msgspec.structs import asdict

from tierwise.core.formatting import format_percent, format_single_line, format_usd
from tierwise.reporting.period_report import PeriodReport, ReportRow

_VALUE_COLUMNS = ReportRow.__struct_fields__[ReportRow.__struct_fields__.index("requests") :]
# In some locales a spreadsheet splits cells at semicolons, regardless of quotes.
_FORMULA_START = re.compile(r"""(^|[;,])(?=[\s"]*[=+\-@\uff1d\uff0b\uff0d\uff20])""")


def encode_csv(report: PeriodReport) -> bytes:
    """Omits the total, so that a column can be summed."""
    text = io.StringIO()
    writer = csv.writer(text)
    label_columns: dict[str, str] = {report.by: "name"}
    if report.by == "workload":
        label_columns |= {"workload_id": "workload", "route": "route"}
    writer.writerow(("from", "to", *label_columns, *_VALUE_COLUMNS, "simulated"))
    for row in report.rows:
        values = asdict(row)
        cells = (_format_cell(values[name]) for name in (*label_columns.values(), *_VALUE_COLUMNS))
        writer.writerow((report.first_day, report.last_day, *cells, str(report.simulated).lower()))
    # Excel detects UTF-8 only by its byte order mark.
    return text.getvalue().encode("utf-8-sig")


def _format_cell(value: str | float | None) -> str | int | None:
    if isinstance(value, str):
        return _FORMULA_START.sub(r"\1'", format_single_line(value, len(value)))
    if isinstance(value, float):
        return f"{Decimal(f'{value:z.9f}').normalize():f}"
    return value


def format_lines(report: PeriodReport) -> Iterator[str]:
    if report.simulated:
        yield "These figures are simulated."
    yield f"{report.first_day} to {report.last_day} inclusive, UTC"
    if report.rows:
        titles = ("Requests", "Spend", "Of which audits", "Baseline", "Net saving", "Share")
        table = [(report.by.title(), *titles), *map(_format_row, (*report.rows, report.total))]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        for name, *values in table:
            cells = map(str.rjust, values, widths[1:], strict=True)
            yield "  ".join((name.ljust(widths[0]), *cells))
    else:
        yield "No requests in this period."
    yield from report.notes


def _format_row(row: ReportRow) -> tuple[str, ...]:
    amounts = row.spend_usd, row.audit_usd, row.baseline_usd, row.net_saving_usd
    return (
        format_single_line(f"{row.route}: {row.name}" if row.route else row.name),
        f"{row.requests:,}",
        *(format_usd(round(usd, 9)) for usd in amounts),
        "-" if row.net_saving_share is None else format_percent(round(row.net_saving_share, 6) + 0),
    )
