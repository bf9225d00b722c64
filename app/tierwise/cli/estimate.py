import math
import sys
from pathlib import Path
from tempfile import TemporaryFile
from typing import Annotated

from typer import Argument, Option

from tierwise.cli.lab_options import print_warnings
from tierwise.cli.options import AsJson, ConfigFile, RouteName, Tiers
from tierwise.cli.output import print_json
from tierwise.core.errors import UsageError
from tierwise.core.formatting import format_usd
lazy from tierwise.config.load import ConfigSource
lazy from tierwise.core import log
lazy from tierwise.lab.estimate.report import build_document
lazy from tierwise.lab.estimate.run import EstimateRun
lazy from tierwise.lab.logs import LogReader
lazy from tierwise.lab.report.render import get_template_name, write_report
lazy from tierwise.lab.report.terminal import render_report
lazy from tierwise.lab.routes import resolve_route_name
lazy from tierwise.upstream.client import validate_model


def run_command(
    logs: Annotated[list[Path], Argument(metavar="LOG...", help="Files or directories of logs.")],
    config: ConfigFile = None,
    tier: Tiers = None,
    route: RouteName = None,
    max_usd: Annotated[float, Option(min=0, help="Spend cap of this run, in USD.")] = 5.0,
    as_json: AsJson = False,
    out: Annotated[
        Path | None, Option("--out", "-o", metavar="FILE", help="Write the report as .html or .md.")
    ] = None,
    apply: Annotated[
        bool, Option("--apply", help="Store the certificates in the database, for `serve`.")
    ] = False,
    days: Annotated[
        float | None, Option(help="The days that the log covers. Default: from its timestamps.")
    ] = None,
    log_model: Annotated[
        list[str] | None, Option(metavar="NAME", help="The log's name for the last tier's model.")
    ] = None,
    cache: Annotated[
        Path, Option(metavar="FILE", help="Paid responses, from which a run resumes.")
    ] = Path("estimate.cache"),
    concurrency: Annotated[int, Option(min=1, max=256)] = 20,
    dry_run: Annotated[bool, Option("--dry-run", help="Only state the cost.")] = False,
) -> None:
    """Estimate the saving on a log of past traffic. Run it again to resume."""
    _validate_options(max_usd, days, out)
    settings = ConfigSource(config, tuple(tier or ())).load_config()
    route_name, reader = resolve_route_name(settings, route), LogReader(logs)
    log.configure_logging("error")
    with TemporaryFile() as spool_file:
        run = EstimateRun(settings, route_name, spool_file)
        for name in () if dry_run else sorted(run.route.get_model_names()):
            validate_model(name, settings.models[name])
        run.read_log(reader, log_model or ())
        exclusions = run.spool.format_exclusions(run.route)
        print_warnings([*exclusions, *reader.format_warnings()])
        workload_count = f"{len(run.workloads)} workload{'s' * (len(run.workloads) > 1)}"
        _print_status(
            f"{len(run.spool):,} calls in {workload_count}. Drafts and verdicts "
            f"will cost roughly {format_usd(run.forecast_cost())}, less what is cached. "
            f"The cap is {format_usd(max_usd)}."
        )
        if dry_run:
            return
        run.run_campaigns(cache, max_usd, concurrency)
        _print_status(run.format_progress())
        estimate = run.build_estimate(days)
        source = ", ".join(path.name for path in logs)
        document = build_document(estimate, source, route_name, [*exclusions, *run.list_notes()])
        if as_json:
            print_warnings(run.list_notes())
            _print_status(estimate.period.description)
            print_json(estimate.to_json())
        else:
            print("\n".join(render_report(document)), flush=True)
        if out:
            write_report(document, out)
            _print_status(f"Wrote {out}.")
        run.raise_if_incomplete()
        if apply:
            _apply_certificates(run)
        elif any(workload.regression for workload in estimate.workloads):
            _print_status(
                "Next: run it again with --apply, which repeats no call; then tierwise serve"
            )


def _validate_options(max_usd: float, days: float | None, out: Path | None) -> None:
    if not math.isfinite(max_usd):
        raise UsageError(f"--max-usd {max_usd}: give a finite amount")
    if days is not None and not 0 < days < math.inf:
        raise UsageError(f"--days {days:g}: give a number above 0")
    if out:
        get_template_name(out)
        if not out.parent.is_dir():
            raise UsageError(f"--out {out}: the directory {out.parent} does not exist")


def _apply_certificates(run: EstimateRun) -> None:
    result = run.store_certificates()
    for workload_id, reason in result.skip_reasons.items():
        _print_status(f"The certificate of {workload_id} is not stored, because {reason}.")
    _print_status(
        f"Certificates stored: {len(result.certified_ids)}. `tierwise serve`, with the same "
        "configuration, uses them from its first request."
    )


def _print_status(line: str) -> None:
    """Standard output holds the report alone."""
    print(line, file=sys.stderr, flush=True)
