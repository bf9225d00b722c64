"""CSV export and import of a labelling sheet."""

import csv
import io
import re
from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

import sqlalchemy as sa
from msgspec import Struct

from tierwise.comparison.transcript import truncate_text
from tierwise.core.errors import UsageError
from tierwise.core.files.table_files import InvalidRow, TableRow, parse_boolean
from tierwise.labeling import labeler
from tierwise.store.engine.database import Database
from tierwise.store.text.sheets import ROW_ID_PATTERN, LabelUpdate, SheetRow

IMPORT_COLUMNS = ("row_id", "correct")  # those that an import requires
_LABEL_CELLS = {True: "yes", False: "no", None: ""}
_BUTTON_LABELS = {"correct": True, "wrong": False, "incorrect": False}
# The label at the time of export, which is the base of a three-way merge on import.
_BASE_COLUMN = "at_export"
_BASE_CELLS = {True: "was correct", False: "was wrong", None: "was blank"}
_BASE_LABELS = {cell: label for label, cell in _BASE_CELLS.items()}
_MAX_ROWS = 10 * labeler.MAX_ROWS
# Excel's cells hold 32,767 UTF-16 units, and a character takes up to two.
_MAX_CELL_LENGTH = 16_000
_CONTROL_PICTURES = {code: 0x2400 + code for code in range(32) if chr(code) not in "\t\n"}
# Opened under the wrong separator, a cell breaks at these, and each piece could be a formula.
_FORMULA_AFTER_BREAK = re.compile(r"""(?<=[,;|\t\n])(?=[ "]*[=+\-@])""")
_WORD_JOINER = "\u2060"


class ImportResult(Struct, frozen=True):
    labelled: int
    blank: int
    bad: list[InvalidRow]
    routes: list[str]
    superseded: int  # rows unedited in the file, whose stored label has changed since the export
    conflicts: int  # rows in `bad` that were edited both in the file and in the database


class _FileLabel(NamedTuple):
    source: TableRow
    update: LabelUpdate
    is_edited: bool


def export_csv(connection: sa.Connection, rows: Iterable[SheetRow]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_ALL)
    writer.writerow(("row_id", "conversation", "answer", "correct", _BASE_COLUMN))
    for row in rows:
        if item := labeler.read_label_item(connection, row):
            # A role prefix stops spreadsheets from parsing a cell as a formula, number or date.
            conversation = "\n\n".join(
                f"[{message.role}] {message.text}" for message in item.conversation
            )
            writer.writerow(
                (
                    item.row,
                    _sanitize_cell(conversation),
                    _sanitize_cell(f"[assistant] {item.answer}"),
                    _LABEL_CELLS[item.correct],
                    _BASE_CELLS[item.correct],
                )
            )
    # Excel detects UTF-8 only by its byte order mark.
    return text.getvalue().encode("utf-8-sig")


def _sanitize_cell(text: str) -> str:
    text = truncate_text(text, _MAX_CELL_LENGTH).replace("\r\n", "\n").translate(_CONTROL_PICTURES)
    return _FORMULA_AFTER_BREAK.sub(_WORD_JOINER, text)


def import_labels(
    database: Database, rows: Iterable[TableRow | InvalidRow], overwrite: bool = False
) -> ImportResult:
    """Store the labels of the valid `rows`. A blank cell leaves its label unchanged.

    A label stored since the export is kept, unless its row is edited and `overwrite` is set.
    """
    rows = list(islice(rows, _MAX_ROWS + 1))
    if len(rows) > _MAX_ROWS:
        raise UsageError(f"a file of over {_MAX_ROWS:,} rows must be imported in parts")
    labels, blank_count, invalid_rows = _parse_labels(rows, overwrite)
    result = labeler.store_labels(database, {key: label.update for key, label in labels.items()})
    for row_id in result.unknown_ids:
        reason = f"no sheet in this database has the row {row_id[:40]!r}"
        invalid_rows.append(_reject_row(labels[row_id].source, reason))
    conflict_ids = [row_id for row_id in result.conflicts if labels[row_id].is_edited]
    for row_id in conflict_ids:
        stored = _LABEL_CELLS[result.conflicts[row_id]]
        reason = f"it was labelled `{stored}` after this file was exported, and keeps that label"
        invalid_rows.append(_reject_row(labels[row_id].source, reason))
    return ImportResult(
        labelled=len(labels) - len(result.unknown_ids) - len(result.conflicts),
        blank=blank_count,
        bad=sorted(invalid_rows, key=lambda row: row.line),
        routes=sorted(result.routes),
        superseded=len(result.conflicts) - len(conflict_ids),
        conflicts=len(conflict_ids),
    )


def _parse_labels(
    rows: list[TableRow | InvalidRow], overwrite: bool
) -> tuple[dict[str, _FileLabel], int, list[InvalidRow]]:
    """Return the labels by row id, the number of blank labels, and the invalid rows."""
    invalid_rows = [row for row in rows if isinstance(row, InvalidRow)]
    candidates: dict[str, dict[bool, _FileLabel]] = {}  # by row id and label
    blank_count = 0
    for row in (row for row in rows if isinstance(row, TableRow)):
        row_id, cell = (row.values.get(column) for column in IMPORT_COLUMNS)
        if cell in (None, ""):
            blank_count += bool(re.fullmatch(ROW_ID_PATTERN, str(row_id).lower()))
        elif row_id is None:
            invalid_rows.append(_reject_row(row, "`row_id` is empty"))
        else:
            try:
                label = _parse_label(row, overwrite)
            except ValueError as error:
                invalid_rows.append(_reject_row(row, f"`correct`: {error}"))
            else:
                duplicates = candidates.setdefault(str(row_id).lower(), {})
                duplicates.setdefault(label.update.correct, label)
    labels = {}
    for row_id, duplicates in candidates.items():
        first, *others = duplicates.values()
        if others:
            number = first.source.number or first.source.line
            reason = f"it contradicts row {number}, so neither is taken"
            invalid_rows.append(_reject_row(others[0].source, reason))
        else:
            labels[row_id] = first
    return labels, blank_count, invalid_rows


def _parse_label(row: TableRow, overwrite: bool) -> _FileLabel:
    cell = row.values["correct"]
    correct = _BUTTON_LABELS.get(str(cell).strip().casefold())
    if correct is None:
        correct = parse_boolean(cell)
    base_cell = str(row.values.get(_BASE_COLUMN)).casefold()
    base = _BASE_LABELS.get(base_cell)
    is_edited = correct != base
    if base_cell not in _BASE_LABELS or (overwrite and is_edited):
        return _FileLabel(row, LabelUpdate(correct), is_edited)
    return _FileLabel(row, LabelUpdate(correct, (base, correct)), is_edited)


def _reject_row(row: TableRow, reason: str) -> InvalidRow:
    return InvalidRow(row.line, reason, number=row.number)
