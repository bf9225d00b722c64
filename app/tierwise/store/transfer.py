"""Moves a ledger between databases, as JSON Lines: a header, then each table, then a count."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import sqlalchemy as sa
from msgspec import Struct
from sqlalchemy import exc

from tierwise.core.errors import UsageError
from tierwise.core.files.atomic_files import open_atomic_writer
from tierwise.core.files.table_files import open_text_file
from tierwise.store.engine.database import Database
from tierwise.store.engine.tables import (
    claims,
    excerpts,
    facts,
    fingerprints,
    keys,
    metadata,
    texts,
)
from tierwise.store.text import tombstones
from tierwise.store.text.texts import redact_row

FORMAT_VERSION = 2
# Key digests, and the budgets held under them, belong to one installation. Fingerprints and
# excerpts come from users' text, and new requests replace them.
_EXCLUDED_TABLES = (keys, claims, fingerprints, excerpts)
_BATCH_SIZE = 1000


class ExportHeader(Struct, tag="tierwise-ledger"):
    format: int


class ExportTableHeader(Struct, tag="table"):
    name: str
    columns: list[str]


class ExportTrailer(Struct, tag="end"):
    rows: int


ExportRecord = ExportHeader | ExportTableHeader | ExportTrailer | list[Any]


def _get_exported_tables() -> list[sa.Table]:
    return [table for table in metadata.sorted_tables if table not in _EXCLUDED_TABLES]


def export_ledger(database: Database, path: Path, with_text: bool) -> Counter[str]:
    """Export a consistent snapshot, and return its row counts by table."""
    if path.exists():
        raise UsageError(f"{path} exists; name another file, or remove it")
    counts: Counter[str] = Counter()
    with database.open_connection() as connection, open_atomic_writer(path) as write:
        if database.is_sqlite:
            connection.exec_driver_sql("BEGIN")
        else:
            connection.execution_options(isolation_level="REPEATABLE READ")
        lines = msgspec.json.Encoder().encode_lines
        write(lines([ExportHeader(FORMAT_VERSION)]))
        for table in _get_exported_tables():
            if with_text or table is not texts:
                write(
                    lines(
                        [ExportTableHeader(str(table.name), [str(c.name) for c in table.columns])]
                    )
                )
                query = table.select()
                if table is facts:
                    query = query.where(tombstones.build_export_condition(with_text))
                rows = connection.execute(query.execution_options(yield_per=_BATCH_SIZE))
                for batch in rows.partitions():
                    write(lines(map(_redact_text if table is texts else tuple, batch)))
                    counts[table.name] += len(batch)
        write(lines([ExportTrailer(counts.total())]))
    return counts


def _redact_text(row: Sequence[Any]) -> tuple[Any, ...]:
    request_id, encoded_request, review = row
    return request_id, *redact_row(encoded_request, review)


def import_ledger(database: Database, path: Path) -> Counter[str]:
    """Import `path` atomically into an empty database, and return the row counts by table."""
    try:
        with open_text_file(path) as file, database.begin_transaction() as connection:
            _require_empty_ledger(connection, database)
            counts = _insert_records(connection, _decode_records(file, path), path)
            if not database.is_sqlite:
                _advance_sequences(connection)
            return counts
    except exc.StatementError as error:
        cause = str(error.orig).partition("\n")[0]
        raise UsageError(f"{path} has a damaged row, so nothing was imported: {cause}") from None


def _require_empty_ledger(connection: sa.Connection, database: Database) -> None:
    for table in _get_exported_tables():
        if connection.execute(table.select().limit(1)).first():
            raise UsageError(
                f"{database} already holds a ledger, and two cannot be merged; "
                "import into a new database before `tierwise serve` first uses it"
            )


def _decode_records(file: Iterable[str], path: Path) -> Iterator[ExportRecord]:
    decode = msgspec.json.Decoder(ExportRecord).decode
    for line_number, line in enumerate(file, 1):
        try:
            if not line.isspace():
                yield decode(line)
        except (msgspec.DecodeError, RecursionError) as error:
            raise UsageError(
                f"{path}:{line_number}: not a line of `tierwise export`: {error}"
            ) from None


def _insert_records(
    connection: sa.Connection, lines: Iterator[ExportRecord], path: Path
) -> Counter[str]:
    if next(lines, None) not in [ExportHeader(n) for n in range(1, FORMAT_VERSION + 1)]:
        raise UsageError(
            f"{path} is not an export in format 1 to {FORMAT_VERSION}, which this version reads"
        )
    counts: Counter[str] = Counter()
    table, columns = None, list[str]()
    batch: list[dict[str, Any]] = []
    for line in lines:
        if (
            table is not None
            and batch
            and (len(batch) == _BATCH_SIZE or not isinstance(line, list))
        ):
            connection.execute(table.insert(), batch)
            counts[table.name] += len(batch)
            batch = []
        if isinstance(line, ExportTableHeader):
            table, columns = _find_table(line, path), line.columns
        elif isinstance(line, list) and len(line) == len(columns):
            batch.append(dict(zip(columns, line, strict=True)))
        elif line == ExportTrailer(counts.total()) and next(lines, None) is None:
            return counts
        else:
            break
    raise UsageError(f"{path} is cut short or was edited, so nothing was imported")


def _find_table(start: ExportTableHeader, path: Path) -> sa.Table:
    for table in _get_exported_tables():
        if table.name == start.name and set(start.columns) <= set(table.columns.keys()):
            return table
    raise UsageError(f"{path} has a table, {start.name!r}, from a newer tierwise; upgrade this one")


def _advance_sequences(connection: sa.Connection) -> None:
    """Inserting explicit ids does not advance PostgreSQL's sequences."""
    for table in _get_exported_tables():
        if (column := table.autoincrement_column) is not None:
            counter = sa.func.pg_get_serial_sequence(table.name, column.name)
            connection.execute(sa.select(sa.func.setval(counter, sa.func.max(column))))
