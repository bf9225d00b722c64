from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from tierwise.cli import lab_options as lab
from tierwise.cli.options import RouteName
from tierwise.core.formatting import format_percent
lazy from tierwise.lab.origin import save_gate
lazy from tierwise.lab.report.document import format_auroc, format_decimal
lazy from tierwise.lab.train import train_gate


def run_command(
    traces: lab.TracesFile,
    gate: Annotated[
        Literal["router", "free_gate", "tree", "hybrid", "calibrated", "preflight"],
        Option(help="`hybrid` and `calibrated` build on --signal."),
    ] = "router",
    out: Annotated[Path, Option("--out", "-o", metavar="FILE")] = Path("gate.json"),
    tiers: lab.TierNames = None,
    signal: lab.Signals = None,
    config: lab.RouteFile = None,
    route: RouteName = None,
    labels: lab.LabelSource = None,
    price: lab.Prices = None,
    split_by: lab.SplitBy = "document",
    seed: lab.Seed = 0,
) -> None:
    """Fit a cheap tier's gate, and write the file that `serve` loads."""
    dataset = lab.load_trace_dataset(traces, tiers, signal, config, route, labels, price)
    lab.print_warnings([*dataset.parse_errors, *dataset.notes])
    trained = train_gate(dataset, gate, split_by, seed)
    save_gate(out, trained.provenance, **trained.content)
    print(f"Fitted on {trained.training_row_count:,} tasks, and wrote {out}.")
    print(f"On the other {trained.holdout_row_count:,}:")
    if quality := trained.quality:
        print(
            f"  AUROC {format_auroc(quality.auroc)}, ECE {format_decimal(quality.ece)}, "
            f"Brier {format_decimal(quality.brier)}, APGR {format_decimal(quality.apgr)}"
        )
        print(f"Use it as `signal: {{type: {trained.content['signal']['type']}, file: {out}}}`.")
        print(f"Next: tierwise sweep {traces} --tiers {','.join(dataset.tiers)} --signal {out}")
    else:
        print(f"  it skips {format_percent(trained.skipped_share)} of drafts")
        print(f"Next: tierwise certify {traces} -c tierwise.yaml --preflight {out}")
