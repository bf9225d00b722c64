import sys
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, progressbar

from tierwise.cli.lab_options import TierNames, parse_names, print_warnings
from tierwise.cli.options import ConfigFile, RouteName, Tiers
from tierwise.core.errors import UsageError
from tierwise.core.formatting import format_usd
lazy from tierwise.config.load import ConfigSource, get_database_url
lazy from tierwise.core import log
lazy from tierwise.lab.collecting.budget import DEFAULT_COMPLETION_TOKENS
lazy from tierwise.lab.collecting.evaluation import EvaluationRun
lazy from tierwise.lab.collecting.sources import generate_tasks, load_stored_tasks
lazy from tierwise.lab.collecting.task_spool import open_task_spool
lazy from tierwise.lab.logs import LogReader
lazy from tierwise.lab.routes import build_route, resolve_route_name
lazy from tierwise.lab.tasks import EvaluationTask, iterate_tasks
lazy from tierwise.store.engine.migrate import open_database


def run_command(
    tasks: Annotated[
        list[Path] | None,
        Argument(help="Files or directories of tasks or logs. Default: 120 generated tasks."),
    ] = None,
    config: ConfigFile = None,
    tier: Tiers = None,
    route: RouteName = None,
    tiers: TierNames = None,
    out: Annotated[Path, Option("--out", "-o", metavar="FILE")] = Path("traces.jsonl"),
    traffic: Annotated[bool, Option("--traffic", help="Use the route's stored requests.")] = False,
    limit: Annotated[int | None, Option(min=1, help="Maximum number of tasks.")] = None,
    max_usd: Annotated[float, Option(min=0, help="Spend cap of this run, in USD.")] = 5.0,
    concurrency: Annotated[int, Option(min=1, max=256)] = 8,
    max_tokens: Annotated[int | None, Option(min=1)] = None,
    temperature: Annotated[float | None, Option(min=0, max=2)] = None,
    samples: Annotated[int, Option(min=1, max=64, help="Responses from each cheap tier.")] = 1,
    dry_run: Annotated[bool, Option("--dry-run", help="Only estimate the cost.")] = False,
) -> None:
    """Collect each tier's response to each task. Run it again to resume."""
    settings = ConfigSource(config, tuple(tier or ())).load_config()
    selected_route = (
        build_route(parse_names(tiers))
        if tiers
        else settings.routes[resolve_route_name(settings, route)]
    )
    if unknown := selected_route.get_model_names() - settings.models.keys():
        raise UsageError(f"--tiers: {min(unknown)!r} is none of {', '.join(settings.models)}")
    if traffic and tasks:
        raise UsageError("give either a file of tasks or --traffic, not both")
    reader = LogReader(tasks or [])
    rows: Iterable[EvaluationTask]
    if traffic:
        database = open_database(get_database_url(settings), create=False)
        rows, warnings = load_stored_tasks(database, resolve_route_name(settings, route), limit)
        print_warnings(warnings)
    else:
        rows = iterate_tasks(reader) if tasks else generate_tasks()
    options = {"max_tokens": max_tokens, "temperature": temperature}
    overrides = {name: value for name, value in options.items() if value is not None}
    with open_task_spool(islice(rows, limit), overrides) as spool:
        print_warnings(reader.format_warnings())
        _run_evaluation(
            EvaluationRun(settings, selected_route, spool, out, max_usd, concurrency, samples),
            dry_run,
        )


def _run_evaluation(evaluation: EvaluationRun, dry_run: bool) -> None:
    task_count, tiers = len(evaluation.tasks), [tier.model for tier in evaluation.route.tiers]
    print(
        f"{task_count:,} tasks for {', '.join(tiers)}: "
        f"about {format_usd(evaluation.estimate_cost_usd())} "
        f"(an answer with no token limit counts as {DEFAULT_COMPLETION_TOKENS}), "
        "plus checks and judging, less what is cached. "
        f"The cap is {format_usd(evaluation.cap_usd)}.",
        flush=True,
    )
    if dry_run:
        return
    log.configure_logging("warning")
    try:
        with progressbar(length=task_count, label="Asking", show_pos=True, file=sys.stderr) as bar:
            evaluation.run_tasks(lambda: bar.update(1))
    finally:
        print_warnings(evaluation.failures)
        if evaluation.completed_count:
            budget = evaluation.budget
            print(
                f"Wrote {evaluation.completed_count:,} of {task_count:,} traces "
                f"to {evaluation.output_path}: "
                f"{budget.call_count:,} calls for {format_usd(budget.spent_usd)}, "
                f"{budget.cache_hit_count:,} cached."
            )
    print(f"Next: tierwise sweep {evaluation.output_path} --tiers {','.join(tiers)}")
