"""Inserts many rows in few statements.

SQLAlchemy's handling of each row's parameters costs more than the insert itself, and a driver
reacquires the GIL after each row, which is slow while the proxy is busy.
"""

from collections.abc import Sequence
from functools import cache
from itertools import chain

import sqlalchemy as sa

# Few sizes keep the statements in the drivers' caches.
_BATCH_SIZES = (64, 16, 4, 1)


def insert_rows(
    connection: sa.Connection,
    table: sa.Table,
    columns: tuple[str, ...],
    rows: Sequence[Sequence[object]],
    on_conflict: str = "",
) -> None:
    placeholder = "?" if connection.dialect.name == "sqlite" else "%s"
    offset = 0
    for size in _BATCH_SIZES:
        while len(rows) - offset >= size:
            values = tuple(chain.from_iterable(rows[offset : offset + size]))
            statement = _build_insert(table.name, columns, placeholder, size, on_conflict)
            connection.exec_driver_sql(statement, values)
            offset += size


@cache
def _build_insert(
    table: str, columns: tuple[str, ...], placeholder: str, rows: int, suffix: str
) -> str:
    row = f"({', '.join([placeholder] * len(columns))})"
    return f"INSERT INTO {table} ({', '.join(columns)}) VALUES {', '.join([row] * rows)} {suffix}"
