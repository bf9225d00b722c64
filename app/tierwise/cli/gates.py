from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from tierwise.cli.options import AsJson, ConfigFile
from tierwise.cli.output import print_json
from tierwise.core.formatting import format_percent, format_timestamp
lazy from tierwise.store.saved_tiers import open_configured_database
lazy from tierwise.workers.version_control import GateVersionManager

command = Typer(
    help="List, pin and roll back the gates that autopilot certified.", no_args_is_help=True
)

RouteName = Annotated[
    str | None, Option("--route", metavar="NAME", help="Needed if autopilot manages several.")
]
WorkloadName = Annotated[
    str | None,
    Option("--workload", metavar="ID", help="An id or a name. Needed if several could be meant."),
]


def _open_gates(config: Path | None, route: str | None, workload: str | None) -> GateVersionManager:
    return GateVersionManager(*open_configured_database(config), route, workload)


@command.command("list")
def list_versions(
    config: ConfigFile = None,
    route: RouteName = None,
    workload: WorkloadName = None,
    as_json: AsJson = False,
) -> None:
    """Show each version with its evidence, oldest first."""

    gates = _open_gates(config, route, workload)
    versions = gates.list_versions()
    if as_json:
        print_json(versions)
        return
    if not versions:
        print(
            f"{gates.route_name} has no certified version yet; "
            "`tierwise status` shows its progress."
        )
    for version in versions:
        scope = f" for {version.workload}" if version.workload else ""
        print(
            f"version {version.version} ({version.standing}){scope}, "
            f"{format_timestamp(version.certified_at)}: "
            f"serves {format_percent(version.share)} cheaply "
            f"and saves {format_percent(version.saving)} net"
        )
        for tier, gate in version.gates.items():
            auroc_text = "" if gate.auroc is None else f", held-out AUROC {gate.auroc:.3f}"
            print(f"  {tier}: {gate.type}{' after a preflight' * gate.preflight}{auroc_text}")
        for group, certified in version.groups.items():
            thresholds = ", ".join(
                f"{tier} at {threshold:.6g}" for tier, threshold in certified.thresholds.items()
            )
            evidence = (
                f"of {certified.labels:,} examples, {certified.disagreements:,} were worse "
                f"and {certified.better:,} better"
            )
            print(f"  {f'group {group}: ' if group else ''}{thresholds}; {evidence}")


@command.command("pin")
def pin_version(
    version: Annotated[int, Argument(help="From `tierwise gates list`.")],
    config: ConfigFile = None,
    route: RouteName = None,
    workload: WorkloadName = None,
) -> None:
    """Serve this version until it is unpinned. Audits and paging go on."""
    print(_open_gates(config, route, workload).pin_version(version))


@command.command("unpin")
def unpin_version(
    config: ConfigFile = None, route: RouteName = None, workload: WorkloadName = None
) -> None:
    """Let autopilot select the version again."""
    print(_open_gates(config, route, workload).unpin_version())


@command.command("rollback")
def roll_back_version(
    config: ConfigFile = None, route: RouteName = None, workload: WorkloadName = None
) -> None:
    """Pin the version before the current one."""
    print(_open_gates(config, route, workload).roll_back_version())
