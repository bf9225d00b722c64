from pathlib import Path
from typing import Annotated
lazy from collections.abc import Mapping

from typer import Argument, Option, Typer
lazy from msgspec.structs import asdict

from tierwise.cli.options import AsJson, ConfigFile
from tierwise.cli.output import print_json
from tierwise.core.errors import UsageError
from tierwise.core.formatting import format_single_line
lazy from tierwise.config.schema import Config
lazy from tierwise.reporting.status import read_status
lazy from tierwise.reporting.workload_summary import WorkloadFormatter
lazy from tierwise.store import workloads
lazy from tierwise.store.engine.database import Database
lazy from tierwise.store.saved_tiers import open_configured_database
lazy from tierwise.workers import workload_control

command = Typer(help="List, explain, rename and bypass workloads.", no_args_is_help=True)

_MAX_LISTED_MATCHES = 5

RouteName = Annotated[str | None, Option("--route", metavar="NAME", help="Default: every route.")]
WorkloadReference = Annotated[
    str, Argument(metavar="WORKLOAD", help="An id, a name, or a unique prefix of an id.")
]


@command.command("list")
def list_workloads(
    config: ConfigFile = None, route: RouteName = None, as_json: AsJson = False
) -> None:
    """Show one line for each workload, by descending share of the bill."""
    database, settings = open_configured_database(config)
    route_names = _select_routes(settings, route)
    status = read_status(database, settings)
    if as_json:
        print_json(
            [
                {"route": name, "id": workload_id, **asdict(workload)}
                for name in route_names
                for workload_id, workload in status.routes[name].workloads.items()
            ]
        )
        return
    if status.simulated:
        print("These figures are simulated.")
    for name in route_names:
        print(f"{name}:")
        print(*WorkloadFormatter(settings, name, status.routes[name]).format_list(), sep="\n")


@command.command("show")
def show_workload(
    workload: WorkloadReference,
    config: ConfigFile = None,
    route: RouteName = None,
    as_json: AsJson = False,
) -> None:
    """Show who serves a workload and why, with each candidate's results."""
    database, settings, route, workload_id = _open_workload(config, route, workload)
    status = read_status(database, settings).routes[route]
    if workload_id not in status.workloads:
        raise UsageError(f"workload `{workload_id}` of `{route}` has had no request")
    if as_json:
        print_json({"route": route, "id": workload_id, **asdict(status.workloads[workload_id])})
        return
    if settings.simulated:
        print("These figures are simulated.")
    print(*WorkloadFormatter(settings, route, status).format_details(workload_id), sep="\n")


@command.command("rename")
def rename_workload(
    workload: WorkloadReference,
    name: Annotated[str, Argument(help="An empty name removes the current one.")],
    config: ConfigFile = None,
    route: RouteName = None,
    as_json: AsJson = False,
) -> None:
    """Name a workload. Metrics, alerts and webhooks keep using its id."""
    database, settings, route, workload_id = _open_workload(config, route, workload)
    workload_control.rename_workload(database, settings, route, workload_id, name)
    message = f"The workload is now named `{name}`." if name else "The workload has no name."
    _print_change(route, workload_id, message, as_json)


@command.command("bypass")
def bypass_workload(
    workload: WorkloadReference,
    config: ConfigFile = None,
    route: RouteName = None,
    as_json: AsJson = False,
) -> None:
    """Send a workload to the last tier until it is resumed."""
    database, settings, route, workload_id = _open_workload(config, route, workload)
    message = workload_control.bypass_workload(database, settings, route, workload_id)
    _print_change(route, workload_id, message, as_json)


@command.command("resume")
def resume_workload(
    workload: WorkloadReference,
    config: ConfigFile = None,
    route: RouteName = None,
    as_json: AsJson = False,
) -> None:
    """End a workload's bypass."""
    database, settings, route, workload_id = _open_workload(config, route, workload)
    message = workload_control.resume_workload(database, settings, route, workload_id)
    _print_change(route, workload_id, message, as_json)


def _print_change(route: str, workload_id: str, message: str, as_json: bool) -> None:
    if as_json:
        print_json({"route": route, "id": workload_id, "message": message})
    else:
        print(f"{route}, {workload_id}: {message}")


def _select_routes(settings: Config, route: str | None) -> list[str]:
    if route is None:
        return list(settings.routes)
    if route not in settings.routes:
        raise UsageError(
            f"there is no route `{format_single_line(route, 60)}`; "
            f"set --route to one of {', '.join(settings.routes)}"
        )
    return [route]


def _open_workload(
    config: Path | None, route: str | None, reference: str
) -> tuple[Database, Config, str, str]:
    """Return the database, the configuration, and the route and id that `reference` selects."""
    database, settings = open_configured_database(config)
    with database.open_connection() as connection:
        names = {
            (route_name, workload_id): workload.info.name
            for route_name in _select_routes(settings, route)
            for workload_id, workload in workloads.read_record(
                connection, route_name
            ).managed.workloads.items()
        }
    return database, settings, *resolve_reference(names, reference)


def resolve_reference(names: Mapping[tuple[str, str], str], reference: str) -> tuple[str, str]:
    """`names` is keyed by route and id. An exact id or name takes precedence over a prefix."""
    matches = [key for key, name in names.items() if reference in (key[1], name)] or [
        key for key in names if key[1].startswith(reference)
    ]
    quoted = f"`{format_single_line(reference, 60)}`"
    if not (reference and matches):
        raise UsageError(f"no workload matches {quoted}; see `tierwise workloads list`")
    if len(matches) > 1:
        listed = ", ".join(f"{key} of {route}" for route, key in matches[:_MAX_LISTED_MATCHES])
        has_one_route = len({route for route, _ in matches}) == 1
        raise UsageError(
            f"{quoted} matches {len(matches)} workloads "
            f"({listed}{', …' * (len(matches) > _MAX_LISTED_MATCHES)}); "
            + ("give a longer prefix" if has_one_route else "set --route")
        )
    return matches[0]
