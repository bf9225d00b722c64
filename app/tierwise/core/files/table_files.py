"""Streams user-supplied tables: JSON Lines, a JSON array or CSV, plain or gzipped."""

import csv
import gzip
import io
import re
import zlib
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

import msgspec

from tierwise.core.errors import UsageError
from tierwise.core.files.json_text import JsonStreamError, decode_json, split_json_values

MAX_LINE_LENGTH = 2**25  # characters
MAX_HEADER_LINE = 50  # lines
_SNIFF_LENGTH = 2**16  # characters; a JSON array may be one line of any length
_MAX_COLUMN_NAME_LENGTH = 200
# An array, or an object that spans lines.
_JSON_STREAM_START = re.compile(r"\s*(?:\[\s*(?:[{\]]|$)|\{\s*$)")
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"
_TRUE_VALUES, _FALSE_VALUES = ("true", "yes", "y", "1", "1.0"), ("false", "no", "n", "0", "0.0")


class TableRow(msgspec.Struct, frozen=True):
    line: int
    values: dict[str, Any]  # by lower-case column name; an empty CSV cell is absent
    item: int | None = None  # the position in a JSON array, from 1
    number: int | None = None  # of a CSV record, as a spreadsheet numbers its rows


class InvalidRow(msgspec.Struct, frozen=True):
    line: int
    reason: str
    item: int | None = None
    number: int | None = None


def format_location(path: Path, row: TableRow | InvalidRow) -> str:
    return f"{path}:{row.line}" + (f" (item {row.item})" if row.item else "")


def read_table(path: Path, columns: Collection[str]) -> Iterator[TableRow | InvalidRow]:
    """Yield the rows of `path`. A CSV header is the first line that names all of `columns`.

    A column may be written `a|b` to accept either name.
    """
    with open_text_file(path) as file:
        yield from _parse_rows(file, str(path), columns)


@contextmanager
def open_text_file(path: Path) -> Iterator[TextIO]:
    """Open a plain or gzipped text file. A read error raises `UsageError`."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            yield file
    except (OSError, EOFError, zlib.error, UnicodeDecodeError) as error:
        raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', 0) or error}") from None


def parse_table(
    content: bytes, name: str, columns: Collection[str]
) -> Iterator[TableRow | InvalidRow]:
    """Like `read_table`, for uploaded `content`. `name` identifies it in error messages."""
    return _parse_rows(io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig"), name, columns)


@lru_cache(maxsize=1024)
def normalize_column_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def parse_boolean(cell: object) -> bool:
    """Parse a boolean such as `yes`, `false` or `1`. Any other value raises `ValueError`."""
    text = str(cell).strip().casefold()
    if text not in _TRUE_VALUES and text not in _FALSE_VALUES:
        raise ValueError(f"{str(cell)[:40]!r} is neither yes nor no")
    return text in _TRUE_VALUES


def _parse_rows(
    file: TextIO, name: str, columns: Collection[str]
) -> Iterator[TableRow | InvalidRow]:
    try:
        yield from _select_parser(file, name, columns)
    except UnicodeDecodeError:
        raise UsageError(f"{name} is not UTF-8 text; save it as UTF-8 (or 'CSV UTF-8')") from None


def _select_parser(
    file: TextIO, name: str, columns: Collection[str]
) -> Iterator[TableRow | InvalidRow]:
    lines = _read_lines(file, name)
    first_lines: list[str] = []
    while len(first_lines) < MAX_HEADER_LINE and (line := file.readline(_SNIFF_LENGTH)):
        line_number = len(first_lines) + 1
        if _JSON_STREAM_START.match(line):
            values = split_json_values(line, file, line_number, MAX_LINE_LENGTH)
            return chain(_parse_json_lines(first_lines), _parse_json_stream(values, name))
        first_lines.append(line if line.endswith("\n") else line + next(lines, ""))
        if line.lstrip().startswith("{"):
            return _parse_json_lines(chain(first_lines, lines))
        if separator := _detect_separator(line, columns):
            records = _split_csv_records(chain(first_lines[-1:], lines), line_number, separator)
            return _parse_csv_rows(records, name, line_number)
    expected = " and ".join(f"`{column.partition('|')[0]}`" for column in columns)
    raise UsageError(
        f"{name} has no header that names {expected}, and is neither JSON Lines nor a JSON array"
    )


def _read_lines(file: TextIO, name: str) -> Iterator[str]:
    while line := file.readline(MAX_LINE_LENGTH + 1):
        if len(line) > MAX_LINE_LENGTH:
            raise UsageError(f"{name} has a line longer than {MAX_LINE_LENGTH} characters")
        yield line.removeprefix("\ufeff")  # each of several concatenated files may have a BOM


def _parse_json_lines(lines: Iterable[str]) -> Iterator[TableRow | InvalidRow]:
    for line_number, line in enumerate(lines, 1):
        if line and not line.isspace():
            yield _build_json_row(line_number, line)


def _parse_json_stream(
    values: Iterator[tuple[int, str]], name: str
) -> Iterator[TableRow | InvalidRow]:
    try:
        for item, (line, text) in enumerate(values, 1):
            yield _build_json_row(line, text, item)
    except JsonStreamError as error:
        if not error.is_truncated:
            # The next item cannot be located, so the number of lost rows would be unknown.
            raise UsageError(f"{name}:{error.line}: invalid JSON: {error}") from None
        yield InvalidRow(error.line, f"{error}, so it is truncated")


def _build_json_row(line: int, text: str, item: int | None = None) -> TableRow | InvalidRow:
    try:
        values = decode_json(text)
    except (ValueError, RecursionError) as error:
        return InvalidRow(line, f"not one JSON object: {getattr(error, 'msg', error)}", item)
    if not isinstance(values, dict):
        return InvalidRow(line, "not one JSON object", item)
    return TableRow(line, {normalize_column_name(k): value for k, value in values.items()}, item)


def _detect_separator(line: str, columns: Collection[str]) -> str | None:
    """Return the separator with which `line` is a valid header, or None."""
    for separator in _SEPARATORS:
        names = [normalize_column_name(cell.strip().strip('"')) for cell in line.split(separator)]
        if all(any(name in names for name in column.split("|")) for column in columns):
            # With a single column, a comma or a semicolon is part of the text.
            return separator if len(names) > 1 else _NO_SEPARATOR
    return None


def _split_csv_records(
    lines: Iterator[str], line_number: int, separator: str
) -> Iterator[tuple[int, list[str] | None]]:
    """Yield the first line and the cells of each record; None if it has an unclosed quote."""
    csv.field_size_limit(MAX_LINE_LENGTH)
    pending_lines: deque[str] = deque()
    record_lines: list[str] = []

    def read_line() -> str:
        record_lines.append(pending_lines.popleft() if pending_lines else next(lines))
        return record_lines[-1]

    while True:
        reader = csv.reader(
            iter(read_line, None), delimiter=separator, skipinitialspace=True, strict=True
        )
        try:
            for cells in reader:
                yield line_number, [cell.strip() for cell in cells]
                line_number += len(record_lines)
                record_lines.clear()
            return
        except csv.Error:
            # An unclosed quote would consume later rows, so parsing resumes on the next line.
            yield line_number, None
            line_number += 1
            pending_lines.extendleft(reversed(record_lines[1:]))
            record_lines.clear()


def _parse_csv_rows(
    records: Iterator[tuple[int, list[str] | None]], name: str, header_line: int
) -> Iterator[TableRow | InvalidRow]:
    header: list[str] | None = None
    for number, (line, cells) in enumerate(records, header_line):
        if cells is None:
            reason = "a quoted cell is not closed; double each quote inside a cell"
            yield InvalidRow(line, reason, number=number)
        elif header is None or _is_repeated_header(cells, header):
            header = _parse_header(cells, f"{name}:{line}")
        elif any(cells):
            yield _build_csv_row(line, number, header, cells)


def _is_repeated_header(cells: list[str], header: list[str]) -> bool:
    """Return whether `cells` has the names of `header`, in any order and spelling."""
    if any(len(cell) > _MAX_COLUMN_NAME_LENGTH for cell in cells):
        return False
    names = (normalize_column_name(cell) for cell in cells if cell)
    return all(name in header for name in names) and (
        {normalize_column_name(cell) for cell in cells if cell} == set(filter(None, header))
    )


def _parse_header(cells: list[str], location: str) -> list[str]:
    names = list(map(normalize_column_name, cells))
    if duplicate := next((name for name in names if name and names.count(name) > 1), None):
        raise UsageError(f"{location}: two columns are called `{duplicate}`; rename one")
    return names


def _build_csv_row(
    line: int, number: int, header: list[str], cells: list[str]
) -> TableRow | InvalidRow:
    if any(cells[len(header) :]):
        reason = f"{len(cells)} cells under {len(header)} columns; quote text that has a separator"
        return InvalidRow(line, reason, number=number)
    values = {key: cell for key, cell in zip(header, cells, strict=False) if key and cell}
    return TableRow(line, values, number=number)
