from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tierwise.cli import lab_options as lab
from tierwise.cli import period_report
from tierwise.cli.options import AsJson, RouteName
from tierwise.core.errors import UsageError
from tierwise.core.formatting import format_single_line
lazy from tierwise.lab.report import route_report, sweep_report
lazy from tierwise.lab.report.render import get_template_name, write_report
lazy from tierwise.lab.routes import resolve_route_name
lazy from tierwise.lab.sweeping.pairs import run_sweep_or_ranking
lazy from tierwise.store.saved_tiers import open_configured_database


def run_command(
    traces: Annotated[
        Path | None, Argument(help="Traces to sweep. Without them, the report is of a live route.")
    ] = None,
    out: Annotated[
        Path | None,
        Option(
            "--out",
            "-o",
            metavar="FILE",
            help="Ends in .html or .md, and defaults to report.html. For a period, ends in .csv.",
        ),
    ] = None,
    start: period_report.FromDate = None,
    end: period_report.ToDate = None,
    by: period_report.GroupBy = None,
    as_json: AsJson = False,
    tiers: lab.TierNames = None,
    signal: lab.Signals = None,
    config: lab.RouteFile = None,
    route: RouteName = None,
    keep: lab.RelativeAccuracy = None,
    within: lab.AccuracyMargin = None,
    accuracy: lab.Accuracy = None,
    budget: lab.CostBudget = None,
    tolerance: lab.Tolerance = None,
    labels: lab.LabelSource = None,
    price: lab.Prices = None,
    split_by: lab.SplitBy = "document",
    seed: lab.Seed = 0,
) -> None:
    """Report spend and saving over a period, or write one file about a sweep or a live route."""
    objective = lab.parse_objective(
        keep=keep, within=within, accuracy=accuracy, budget=budget, tolerance=tolerance
    )
    is_csv = out is not None and out.suffix.lower() == ".csv"
    if start is not None or end is not None or by or as_json or (is_csv and not traces):
        if traces or route or objective or tiers or signal or labels or price:
            raise UsageError(
                "--from, --to, --by, --json and CSV report on all live routes, "
                "so they take no traces, --route or sweep options"
            )
        period_report.write_period_report(config, start, end, by, out, as_json)
        return
    out = out or Path("report.html")
    get_template_name(out)
    if traces:
        dataset = lab.load_trace_dataset(traces, tiers, signal, config, route, labels, price)
        lab.print_warnings(dataset.parse_errors)
        document = sweep_report.build_sweep_report(
            run_sweep_or_ranking(dataset, objective, split_by, seed)
        )
    elif objective or tiers or signal or labels or price:
        raise UsageError("those options are a sweep's: name the file of traces")
    else:
        database, settings = open_configured_database(config)
        document = route_report.build_route_report(
            database, settings, resolve_route_name(settings, route)
        )
    write_report(document, out)
    print(f"{format_single_line(document.verdict)} Wrote {out}.")
