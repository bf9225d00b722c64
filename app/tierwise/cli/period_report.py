"""The options and the output of `tierwise report` for a period."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from tierwise.cli.output import print_json
from tierwise.core.errors import UsageError
lazy from tierwise.core.files.atomic_files import open_atomic_writer
lazy from tierwise.core.periods import parse_period
lazy from tierwise.reporting import period_formats
lazy from tierwise.reporting.period_report import read_period_report
lazy from tierwise.store.saved_tiers import open_configured_database

FromDate = Annotated[
    str | None,
    Option(
        "--from",
        metavar="DATE",
        help="Report spend and saving from this UTC day or month, such as 2027-01-31 or 2027-01. "
        "Default: the first day of the month of --to.",
    ),
]
ToDate = Annotated[
    str | None,
    Option("--to", metavar="DATE", help="The last day or month, inclusive. Default: today."),
]
GroupBy = Annotated[
    Literal["key", "workload", "route"] | None,
    Option("--by", help="The rows of a period's report. Default: route."),
]


def write_period_report(
    config: Path | None,
    start: str | None,
    end: str | None,
    by: GroupBy,
    out: Path | None,
    as_json: bool,
) -> None:
    if out and out.suffix.lower() != ".csv":
        raise UsageError(f"a period's report is written as CSV, so --out must end in .csv: {out}")
    period = parse_period(start, end, datetime.now(UTC).date())
    database, settings = open_configured_database(config)
    report = read_period_report(database, period, by or "route", settings.simulated)
    if out:
        with open_atomic_writer(out, private=False) as write:
            write(period_formats.encode_csv(report))
    if as_json:
        print_json(report)
        return
    print(*period_formats.format_lines(report), sep="\n")
    if out:
        print(f"Wrote {out}.")
