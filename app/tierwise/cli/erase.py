from typing import Annotated

from typer import Option

from tierwise.cli.options import AsJson, ConfigFile
from tierwise.cli.output import print_json
from tierwise.core.errors import UsageError
lazy from tierwise.service.erasure import ErasureRequest, erase_text
lazy from tierwise.store.saved_tiers import open_configured_database


def run_command(
    user: Annotated[
        list[str] | None,
        Option(
            "--user",
            metavar="ID",
            help="An end user, as sent in `user`, `safety_identifier` or `metadata.user_id`.",
        ),
    ] = None,
    key: Annotated[
        list[str] | None, Option("--key", metavar="NAME", help="A client key's name.")
    ] = None,
    request_id: Annotated[
        list[str] | None, Option("--id", metavar="ID", help="A response's x-tierwise-id.")
    ] = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Delete the stored text of an end user, a key or a request. Totals remain."""
    # The options are lists because a repeated scalar option would silently keep its last value.
    options = {"user": user, "key": key, "id": request_id}
    selected = [(name, value) for name, values in options.items() for value in values or ()]
    if len(selected) != 1:
        raise UsageError("give exactly one of --user ID, --key NAME and --id ID")
    database, settings = open_configured_database(config)
    result = erase_text(database, settings.redis, ErasureRequest(**dict(selected)))
    if as_json:
        print_json(result)
        return
    print(
        f"Erased. Stored requests: {result.texts:,}, of which {result.pending_audits:,} had a "
        f"pending audit. Workload samples: {result.workload_samples:,}. "
        f"Redis cache entries: {result.redis_entries:,}."
    )
    if not result.texts:
        print("No stored request matched. Only sampled requests are stored, and matching is exact.")
    if not database.is_sqlite:
        print("PostgreSQL keeps deleted rows in its data files, write-ahead log and backups.")
