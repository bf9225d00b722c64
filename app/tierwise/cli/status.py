from typing import Annotated

from typer import Exit, Option

from tierwise.cli.options import AsJson, ConfigFile
from tierwise.cli.output import print_json
from tierwise.core.formatting import format_usd
lazy from tierwise.reporting import summary
lazy from tierwise.reporting.status import read_status
lazy from tierwise.reporting.workload_summary import WorkloadFormatter
lazy from tierwise.store.saved_tiers import open_configured_database

BREACH_EXIT_STATUS = 3
_MAX_EVENTS = 3


def run_command(
    config: ConfigFile = None,
    as_json: AsJson = False,
    fail_on_breach: Annotated[
        bool, Option("--fail-on-breach", help="Exit with 3 if an incident is open.")
    ] = False,
) -> None:
    """Show each route's state, workloads, regression and savings."""

    database, settings = open_configured_database(config)
    status = read_status(database, settings)
    if as_json:
        print_json(status)
    else:
        if status.simulated:
            print("These figures are simulated.")
        for name, route in status.routes.items():
            headline = summary.format_headline(route, settings.routes[name].audit.metric)
            print(f"{name}: {summary.get_display_state(route)}. {headline}")
            for line in WorkloadFormatter(settings, name, route).format_overview():
                print(line)
            print(*summary.format_status_lines(route, _MAX_EVENTS), sep="\n")
        for name, direct in status.models.items():
            if direct.requests or not status.routes:
                print(f"{name}: {direct.requests:,} direct requests")
        for name, usage in status.passthrough.items():
            print(f"{name}: {usage.requests:,} requests, {format_usd(usage.cost_usd)}")
    if fail_on_breach and any(route.state == "breach" for route in status.routes.values()):
        raise Exit(BREACH_EXIT_STATUS)
