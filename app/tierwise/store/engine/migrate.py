"""Creates a database, or brings one up to date."""

from pathlib import Path

import sqlalchemy as sa
lazy from alembic import command
lazy from alembic.config import Config

from tierwise.core.errors import UsageError
from tierwise.store.engine.database import Database
from tierwise.store.engine.tables import metadata
lazy from tierwise.store.engine import postgres

_ADVISORY_LOCK_ID = 0x7469657277697365  # "tierwise"
_VERSION_TABLE = sa.Table(
    "alembic_version", sa.MetaData(), sa.Column("version_num", sa.String(32), primary_key=True)
)


def get_migrations_directory() -> Path:
    """Inside the package once installed, and at the top of a checkout."""
    package = Path(__file__).parents[2]
    installed = package / "migrations"
    return installed if installed.is_dir() else package.parents[1] / "migrations"


def open_database(url: str, *, create: bool = True) -> Database:
    database = Database(url)
    if database.file and not database.file.exists():
        if not create:
            raise UsageError(
                f"there is no database at {database}; run `tierwise serve` first, "
                "or name its configuration with -c"
            )
        _create_private_file(database.file)
    # Revisions are numbered files, so only an upgrade pays for importing Alembic.
    revisions = sorted(
        path.name.partition("_")[0] for path in get_migrations_directory().glob("versions/*.py")
    )
    with database.open_connection() as connection:
        revision = _read_revision(connection)
    if revision is not None and revision not in revisions:
        raise UsageError(f"{database} was written by a newer tierwise; upgrade this one")
    if revision != revisions[-1]:
        _migrate_database(revisions[-1], database)
    return database


def _create_private_file(file: Path) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch(mode=0o600)  # it will hold prompts
    except OSError as error:
        raise UsageError(f"database: cannot create {file}: {error.strerror}") from None


def _read_revision(connection: sa.Connection) -> str | None:
    if not sa.inspect(connection).has_table(_VERSION_TABLE.name):
        return None
    revision: str | None = connection.scalar(sa.select(_VERSION_TABLE.c.version_num))
    return revision


def _migrate_database(newest: str, database: Database) -> None:
    with database.begin_transaction() as connection:
        if not database.is_sqlite:
            postgres.disable_timeouts(connection)
            # The lock serializes concurrent replicas; the later ones find the schema current.
            connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_ADVISORY_LOCK_ID)))
        if _read_revision(connection):
            upgrade_schema(connection)
        else:
            _create_schema(newest, connection)
    database.close()  # later connections have their deadlines again


def _create_schema(newest: str, connection: sa.Connection) -> None:
    """Create the latest schema directly. A test checks that the migrations build the same one."""
    if conflicts := sorted(metadata.tables.keys() & sa.inspect(connection).get_table_names()):
        raise UsageError(
            f"database: it has a table `{conflicts[0]}` of another program; use a new one"
        )
    metadata.create_all(connection, checkfirst=False)
    _VERSION_TABLE.create(connection)
    connection.execute(_VERSION_TABLE.insert().values(version_num=newest))


def upgrade_schema(connection: sa.Connection) -> None:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(get_migrations_directory()).replace("%", "%%"))
    command.upgrade(config, "head")
