"""Options that the lab's commands share."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal, cast

from typer import Argument, Option

from tierwise.core.errors import UsageError
from tierwise.core.formatting import format_single_line
lazy from tierwise.lab.experiment import TraceDataset, load_dataset
lazy from tierwise.lab.grading import GradingSource
lazy from tierwise.lab.sweeping.objective import Objective, ObjectiveKind

_MAX_WARNINGS = 20

TracesFile = Annotated[Path, Argument(metavar="TRACES", help="A file from `tierwise eval`.")]
TierNames = Annotated[
    str | None, Option("--tiers", metavar="A,B", help="The models to use, cheapest first.")
]
RouteFile = Annotated[
    Path | None,
    Option("--config", "-c", metavar="FILE", help="Take the tiers and signals from a route here."),
]
Signals = Annotated[
    list[str] | None,
    Option(
        "--signal",
        metavar="S",
        help="A name, {type: NAME, ...} or a gate file. Give one, or one for each cheap tier.",
    ),
]
LabelSource = Annotated[
    Literal["gold", "reference"] | None,
    Option(help="Grade against gold answers, or by agreement with the last tier."),
]
SplitBy = Annotated[
    Literal["document", "group"], Option(help="The unit that is never split between sets.")
]
Seed = Annotated[int, Option(min=0, help="Another seed gives another split.")]
Prices = Annotated[
    list[str] | None,
    Option("--price", metavar="MODEL=IN/OUT", help="USD per million tokens. Repeat it."),
]
RelativeAccuracy = Annotated[
    float | None, Option(help="Keep this share of the last tier's accuracy. Default: 0.98.")
]
AccuracyMargin = Annotated[float | None, Option(help="Stay this near the best tier, such as 0.01.")]
Accuracy = Annotated[float | None, Option(help="Reach at least this accuracy.")]
CostBudget = Annotated[
    float | None, Option(help="Spend at most this share of the last tier's cost.")
]
Tolerance = Annotated[
    float | None, Option(help="Allow this share of cheaply served answers to be bad.")
]


def parse_names(text: str | None) -> list[str]:
    return [name.strip() for name in (text or "").split(",") if name.strip()]


def _parse_prices(specifications: Sequence[str] | None) -> dict[str, tuple[float, float]]:
    prices = {}
    for specification in specifications or ():
        model, _, rates = specification.rpartition("=")
        try:
            input_price, output_price = map(float, rates.split("/"))
        except ValueError:
            input_price = output_price = -1
        if not (model and 0 <= input_price < 1e6 and 0 <= output_price < 1e6):
            raise UsageError(
                f"--price {specification}: write MODEL=IN/OUT, such as small=0.15/0.60"
            )
        prices[model] = input_price, output_price
    return prices


def load_trace_dataset(
    traces: Path,
    tiers: str | None,
    signals: Sequence[str] | None,
    config: Path | None,
    route: str | None,
    labels: GradingSource | None,
    prices: Sequence[str] | None,
    fitted_paths: Sequence[Path] = (),
) -> TraceDataset:
    arguments = traces, parse_names(tiers), signals or (), config, route
    return load_dataset(
        *arguments, labels=labels, prices=_parse_prices(prices), fitted=fitted_paths
    )


def print_warnings(errors: Sequence[str]) -> None:
    for error in errors[:_MAX_WARNINGS]:
        print(f"tierwise: {format_single_line(error)}", file=sys.stderr)
    if len(errors) > _MAX_WARNINGS:
        print(f"tierwise: and {len(errors) - _MAX_WARNINGS:,} more", file=sys.stderr)


def parse_objective(**options: float | None) -> Objective | None:
    objectives = [
        Objective(cast("ObjectiveKind", k), value)
        for k, value in options.items()
        if value is not None
    ]
    if len(objectives) > 1:
        raise UsageError(f"give only one of {', '.join(f'--{kind}' for kind in options)}")
    return objectives[0] if objectives else None
