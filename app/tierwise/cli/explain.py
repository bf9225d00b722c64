from typing import Annotated

from typer import Argument

from tierwise.cli.options import AsJson, ConfigFile
from tierwise.cli.output import print_json
from tierwise.core.errors import TierwiseError
from tierwise.core.formatting import format_single_line
lazy from tierwise.config.load import ConfigSource
lazy from tierwise.reporting.request_report import format_request_report, read_request_report
lazy from tierwise.store.engine.migrate import open_database


def run_command(
    request_id: Annotated[str, Argument(metavar="ID", help="From the x-tierwise-id header.")],
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Show one request's attempts, scores, reasons, cost and audit."""

    database = open_database(ConfigSource(config).resolve_database_url(), create=False)
    report = read_request_report(database, request_id.strip().lower())
    if report is None:
        raise TierwiseError(
            f"{database} has no request {format_single_line(request_id, 60)}; "
            "ids come from the x-tierwise-id header"
        )
    if as_json:
        print_json(report)
        return
    for heading, text in format_request_report(report):
        print(f"{heading:<11}{format_single_line(text)}")
