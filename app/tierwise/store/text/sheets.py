"""Blind labelling sheets, their labels, and the estimate of true error that follows from each."""

import secrets
from collections.abc import Mapping, Sequence

import msgspec
import sqlalchemy as sa
from msgspec import Struct

from tierwise.stats import gold
from tierwise.stats.intervals import Estimate
from tierwise.store.engine.database import encode_json
from tierwise.store.engine.tables import sheet_rows, sheets, texts

ROW_ID_PATTERN = r"row_[0-9a-f]{16}"


class LabelSheet(Struct, frozen=True):
    """A sample of the cheap responses served from `since` to `at`."""

    id: int
    at: float
    route: str
    epoch: int
    since: float
    disagreement: Estimate  # of those responses
    size: int
    labelled: int
    error: Estimate | None


class SheetRow(Struct, frozen=True):
    """A row whose text is still stored. It omits the verdict, so that labelling is blind."""

    id: str
    request_id: str
    tier: str
    correct: bool | None


class LabelUpdate(Struct, frozen=True):
    """A compare-and-set of one row's label."""

    correct: bool
    # The stored labels that it may replace. None stands for an unlabelled row.
    expected: tuple[bool | None, ...] = (None, True, False)


def insert_sheet(
    connection: sa.Connection,
    route: str,
    epoch: int,
    period: tuple[float, float],
    disagreement: Estimate,
    rows: Sequence[tuple[gold.LabelSampleRow, str]],
) -> None:
    """`rows` pairs each sample with the tier whose response is to be labelled."""
    insert = sheets.insert().values(
        route=route,
        epoch=epoch,
        since=period[0],
        at=period[1],
        disagreement=encode_json(disagreement),
        size=len(rows),
        labelled=0,
    )
    sheet_id = connection.scalar(insert.returning(sheets.c.id))
    # A request id reveals its time and verdict, so each row gets a random id.
    values = [
        {"id": f"row_{secrets.token_hex(8)}", "sheet": sheet_id, "request_id": row.id, "tier": tier}
        | {"disagreed": row.disagreed, "weight": row.weight}
        for row, tier in rows
    ]
    connection.execute(sheet_rows.insert(), values)


def find_newest_sheet(connection: sa.Connection, route: str) -> LabelSheet | None:
    return _fetch_first_sheet(connection, sheets.select().where(sheets.c.route == route))


def find_estimated_sheet(connection: sa.Connection, route: str) -> LabelSheet | None:
    """Return the newest sheet with an estimate, preferring those at least half labelled."""
    query = sheets.select().where(sheets.c.route == route, sheets.c.error.is_not(None))
    half_done = 2 * sheets.c.labelled >= sheets.c.size
    return _fetch_first_sheet(connection, query.order_by(sheets.c.epoch.desc(), half_done.desc()))


def _fetch_first_sheet(
    connection: sa.Connection, query: sa.Select[*tuple[object, ...]]
) -> LabelSheet | None:
    row = connection.execute(query.order_by(sheets.c.id.desc()).limit(1)).first()
    if row is None:
        return None
    estimates = {
        "disagreement": _decode_estimate(row.disagreement),
        "error": row.error and _decode_estimate(row.error),
    }
    return LabelSheet(**{**row._mapping, **estimates})


def read_rows(connection: sa.Connection, sheet: int) -> list[SheetRow]:
    """In the order of their ids, which is random."""
    stored = sa.exists().where(texts.c.request_id == sheet_rows.c.request_id)
    query = sa.select(*sheet_rows.c[SheetRow.__struct_fields__])
    query = query.where(sheet_rows.c.sheet == sheet, stored).order_by(sheet_rows.c.id)
    return [SheetRow(*row) for row in connection.execute(query)]


def find_sheet_ids(connection: sa.Connection, row_ids: Sequence[str]) -> dict[str, int]:
    """Return the sheet id of each of `row_ids` that exists."""
    query = sa.select(sheet_rows.c.id, sheet_rows.c.sheet).where(sheet_rows.c.id.in_(row_ids))
    return {row.id: row.sheet for row in connection.execute(query)}


def save_labels(
    connection: sa.Connection, sheet: int, updates: Mapping[str, LabelUpdate]
) -> tuple[str, dict[str, bool]]:
    """Apply `updates` by row id, and update the sheet's estimate.

    Return its route, and the stored label of each row whose update was rejected.
    """
    matches_sheet = sheets.c.id == sheet
    sheet_row = connection.execute(sheets.select().where(matches_sheet).with_for_update()).one()
    stored = sa.select(sheet_rows.c.id, sheet_rows.c.correct).where(sheet_rows.c.sheet == sheet)
    conflicts = {
        row.id: row.correct
        for row in connection.execute(stored.where(sheet_rows.c.correct.is_not(None)))
        if row.id in updates and row.correct not in updates[row.id].expected
    }
    if accepted_ids := updates.keys() - conflicts.keys():
        connection.execute(
            sheet_rows.update().where(sheet_rows.c.id == sa.bindparam("row")),
            [{"row": row_id, "correct": updates[row_id].correct} for row_id in accepted_ids],
        )
    query = sheet_rows.select().where(sheet_rows.c.sheet == sheet)
    human_labels = [
        gold.HumanLabel(row.disagreed, not row.correct, row.weight)
        for row in connection.execute(query.where(sheet_rows.c.correct.is_not(None)))
    ]
    error = gold.estimate_true_error(_decode_estimate(sheet_row.disagreement), human_labels)
    values = {"labelled": len(human_labels), "error": error and encode_json(error)}
    connection.execute(sheets.update().where(matches_sheet).values(values))
    return sheet_row.route, conflicts


_decode_estimate = msgspec.json.Decoder(Estimate).decode
