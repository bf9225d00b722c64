from pathlib import Path
from typing import Annotated

from typer import Argument

from tierwise.cli.options import ConfigFile
lazy from tierwise.config.load import ConfigSource
lazy from tierwise.store.engine.migrate import open_database
lazy from tierwise.store.transfer import import_ledger


def run_command(
    file: Annotated[Path, Argument(help="From `tierwise export`.", exists=True, dir_okay=False)],
    config: ConfigFile = None,
) -> None:
    """Load an exported ledger into a new database."""
    database = open_database(ConfigSource(config).resolve_database_url())
    counts = import_ledger(database, file)
    print(f"Read {counts['requests']:,} requests and {counts['audits']:,} audits into {database}.")
    print("Client keys are never exported: make new ones with `tierwise keys`.")
