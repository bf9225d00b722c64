from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tierwise.cli.options import ConfigFile
lazy from tierwise.config.load import ConfigSource
lazy from tierwise.store.engine.migrate import open_database
lazy from tierwise.store.transfer import export_ledger


def run_command(
    file: Annotated[Path, Argument(help="Such as ledger.jsonl.gz.")],
    config: ConfigFile = None,
    with_text: Annotated[
        bool,
        Option("--with-text", help="Include stored prompts and responses. The file has no expiry."),
    ] = False,
) -> None:
    """Write the ledger to a file, without any key."""
    counts = export_ledger(
        open_database(ConfigSource(config).resolve_database_url(), create=False), file, with_text
    )
    print(f"Wrote {counts['requests']:,} requests and {counts['audits']:,} audits to {file}.")
    if not with_text:
        print("Prompts and responses were not exported. Pending audits need them: add --with-text.")
