"""Stores the `--tier` options, and resolves the configuration that belongs to a database."""

from pathlib import Path

import msgspec
import sqlalchemy as sa

from tierwise.config.load import DEFAULT_FILE, ConfigSource, get_database_url
from tierwise.config.schema import Config
from tierwise.core.errors import UsageError
from tierwise.store.engine.database import Database, build_upsert, encode_json
from tierwise.store.engine.migrate import open_database
from tierwise.store.engine.tables import facts

_TIERS_KEY = "tiers"


def save_tiers(database: Database, tiers: tuple[str, ...]) -> None:
    """A proxy started with --tier has no file, so later commands find its route here."""
    insert = build_upsert(database.engine.dialect.name, facts).values(
        name=_TIERS_KEY, value=encode_json(tiers)
    )
    with database.begin_transaction() as connection:
        connection.execute(
            insert.on_conflict_do_update(
                index_elements=["name"], set_={"value": encode_json(tiers)}
            )
        )


def open_configured_database(file: Path | None) -> tuple[Database, Config]:
    if file or DEFAULT_FILE.exists():
        config = ConfigSource(file).load_config()
        return open_database(get_database_url(config), create=False), config
    database = open_database(ConfigSource().resolve_database_url(), create=False)
    with database.open_connection() as connection:
        tiers = connection.scalar(sa.select(facts.c.value).where(facts.c.name == _TIERS_KEY))
    if tiers is None:
        raise UsageError(f"there is no {DEFAULT_FILE} here; name the configuration with -c")
    return database, ConfigSource(tiers=tuple(msgspec.json.decode(tiers))).load_config()
