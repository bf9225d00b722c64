from typing import Annotated

from typer import Option

from tierwise.cli import lab_options as lab
from tierwise.cli.options import AsJson, RouteName
from tierwise.cli.output import print_json
from tierwise.core.errors import UsageError
lazy from tierwise.lab.report import sweep_report, terminal
lazy from tierwise.lab.sweeping.pairs import run_sweep_or_ranking
lazy from tierwise.lab.sweeping.sweep import get_metric_names
lazy from tierwise.lab.sweeping.voting import evaluate_voting_rules


def run_command(
    traces: lab.TracesFile,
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
    votes: Annotated[bool, Option("--votes", help="Only accuracy against samples.")] = False,
    as_json: AsJson = False,
) -> None:
    """Find the cost and accuracy frontier of recorded responses. With no tiers, rank the pairs."""

    objective = lab.parse_objective(
        keep=keep, within=within, accuracy=accuracy, budget=budget, tolerance=tolerance
    )
    dataset = lab.load_trace_dataset(traces, tiers, signal, config, route, labels, price)
    lab.print_warnings(dataset.parse_errors)
    result: object
    if votes:
        if not (voting_results := evaluate_voting_rules(dataset)):
            raise UsageError(f"{dataset.tiers[0]} lacks samples; record them with `eval --samples`")
        section = sweep_report.build_voting_section(
            voting_results, get_metric_names(dataset.grader.source)[0]
        )
        result, lines = {"voting": voting_results}, terminal.render_section(section)
    else:
        result = sweep_result = run_sweep_or_ranking(dataset, objective, split_by, seed)
        lines = terminal.render_report(sweep_report.build_sweep_report(sweep_result))
    if as_json:
        print_json(result)
    else:
        print("\n".join(lines))
