import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

from tierwise.cli.options import ConfigFile, RouteName
from tierwise.core.errors import UsageError
lazy from tierwise.core.files.table_files import read_table
lazy from tierwise.lab.routes import resolve_route_name
lazy from tierwise.labeling import labeler, sheet_file
lazy from tierwise.reporting import summary
lazy from tierwise.reporting.status import read_true_error
lazy from tierwise.stats.gold import LABEL_SAMPLE_SIZE
lazy from tierwise.store.saved_tiers import open_configured_database

command = Typer(
    help="Measure true error with a sheet of responses that people label blind.",
    no_args_is_help=True,
    rich_markup_mode=None,
)


@command.command("export")
def export_labels(
    file: Annotated[Path | None, Argument(help="A new file. Default: standard output.")] = None,
    config: ConfigFile = None,
    route: RouteName = None,
    new: Annotated[
        bool, Option("--new", help="Sample a new sheet even if one is unfinished.")
    ] = False,
    size: Annotated[
        int | None, Option(metavar="N", help="Sample a new sheet of N rows. Default: 200.")
    ] = None,
) -> None:
    """Write the unfinished sheet as CSV, or else sample a new one."""
    if size is not None and not 2 <= size <= labeler.MAX_ROWS:
        raise UsageError(f"--size must be from 2 to {labeler.MAX_ROWS}")
    if file and file.exists():
        raise UsageError(f"{file} exists, and may hold labels; name another file")
    database, settings = open_configured_database(config)
    route = resolve_route_name(settings, route)
    with database.open_connection() as connection:
        _, lines = labeler.read_current_sheet(connection, route)
    is_new_sheet = new or size or all(line.correct is not None for line in lines)
    if is_new_sheet:
        labeler.create_sheet(database, settings, route, size or LABEL_SAMPLE_SIZE)
    with database.open_connection() as connection:
        sheet, lines = labeler.read_current_sheet(connection, route)
        if sheet and labeler.is_outdated(connection, sheet):
            print(f"{route} has changed since this sheet; --new replaces it.", file=sys.stderr)
        _write_output(file, sheet_file.export_csv(connection, lines))
    print(
        f"{'A new' if is_new_sheet else 'The unfinished'} sheet of {len(lines):,} "
        f"{'simulated ' * settings.simulated}answers from {route}. "
        "Put yes or no under `correct`, then run `tierwise labels import FILE`.",
        file=sys.stderr,
    )


@command.command("import")
def import_labels(
    file: Annotated[Path, Argument(help="The sheet, whole or in part, with its labels.")],
    config: ConfigFile = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Resolve conflicts in favour of the file's edits.")
    ] = False,
) -> None:
    """Import a sheet's labels and estimate true error. Exits with 1 if any row is rejected."""
    database, settings = open_configured_database(config)
    result = sheet_file.import_labels(
        database, read_table(file, sheet_file.IMPORT_COLUMNS), overwrite
    )
    for row in result.bad:
        print(f"{file}:{row.line}: row {row.number or row.line}: {row.reason}", file=sys.stderr)
    print(
        f"{result.labelled:,} labelled, {result.blank:,} left blank, {len(result.bad):,} refused."
    )
    if result.superseded:
        print(f"{result.superseded:,} changed since the export, and kept the newer label.")
    if result.conflicts:
        print("To replace the conflicting labels with the file's, add --overwrite.")
    if settings.simulated:
        print("These figures are simulated.")
    with database.open_connection() as connection:
        for route in result.routes:
            error = read_true_error(connection, route)
            print(f"{route}: true error {summary.format_true_error(error)}")
    if result.bad:
        raise Exit(1)


def _write_output(file: Path | None, content: bytes) -> None:
    if file is None:
        sys.stdout.buffer.write(content)
        return
    try:
        file.touch(mode=0o600, exist_ok=False)  # it will hold prompts
        file.write_bytes(content)
    except OSError as error:
        raise UsageError(f"cannot write {file}: {error.strerror}") from None
