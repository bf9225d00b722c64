"""Samples a blind sheet from a route's audits, reads its rows and stores their labels."""

import re
import time
from collections import defaultdict
from collections.abc import Mapping
from random import Random

import sqlalchemy as sa
from msgspec import Struct

from tierwise.config.schema import Config
from tierwise.core.audit_records import Verdict
from tierwise.core.errors import TierwiseError
from tierwise.core.units import DAY_S
from tierwise.reporting.request_report import TranscriptMessage, read_texts
from tierwise.stats import gold
from tierwise.store import routes, verdicts, workloads
from tierwise.store.engine.database import Database
from tierwise.store.text import sheets
from tierwise.store.text.sheets import LabelSheet, LabelUpdate, SheetRow

MAX_ROWS = 2000
_MAX_AUDITS = 20_000


class NoAuditsError(TierwiseError):
    pass


class LabelItem(Struct, frozen=True):
    """All that a labeller may see of a row."""

    row: str
    conversation: list[TranscriptMessage]
    answer: str
    correct: bool | None


class LabelingResult(Struct, frozen=True):
    unknown_ids: set[str]
    conflicts: dict[str, bool]  # the stored label, by the id of each row that was not updated
    routes: set[str]


def create_sheet(
    database: Database,
    config: Config,
    route: str,
    size: int = gold.LABEL_SAMPLE_SIZE,
    last_seen_id: int | None = None,
) -> None:
    """Sample `size` audits of the route's current epoch whose text is still stored.

    Do nothing if the route has a sheet newer than `last_seen_id`.
    """
    now = time.time()
    max_age_s = min(config.routes[route].audit.window_s, config.retention.text_days * DAY_S)
    with database.open_connection() as connection:
        epoch = routes.read_epoch(connection, route)
        epochs = workloads.read_epochs(connection, route)
        verdict_rows = verdicts.read_latest(connection, route, now - max_age_s, _MAX_AUDITS)
    verdict_rows = [row for row in verdict_rows if row.epoch == epochs.get(row.workload)]
    disagreement = verdicts.estimate_from_verdicts(verdict_rows)
    if disagreement is None:
        raise NoAuditsError(
            f"{route} has no audited cheap answer to label yet; "
            "a sheet is drawn from those since its last incident or change of settings"
        )
    tiers = {row.request_id: row.tier for row in verdict_rows}
    audited = [
        gold.LabelCandidate(row.request_id, row.verdict != Verdict.AGREE, row.probability)
        for row in verdict_rows
        if row.verdict != Verdict.MISSING
    ]
    rows = [(row, tiers[row.id]) for row in gold.draw_label_sample(audited, Random(), size)]
    period = min(row.at for row in verdict_rows), now
    with database.begin_transaction() as connection:
        routes.lock_route(connection, route)  # serializes concurrent calls
        newest = sheets.find_newest_sheet(connection, route)
        if last_seen_id is None or newest is None or newest.id <= last_seen_id:
            sheets.insert_sheet(connection, route, epoch, period, disagreement, rows)


def is_outdated(connection: sa.Connection, sheet: LabelSheet) -> bool:
    """Whether an incident has ended or the route's settings have changed since it was sampled."""
    return sheet.epoch != routes.read_epoch(connection, sheet.route)


def read_current_sheet(
    connection: sa.Connection, route: str
) -> tuple[LabelSheet | None, list[SheetRow]]:
    """The route's newest sheet, and those of its rows that can still be shown."""
    sheet = sheets.find_newest_sheet(connection, route)
    return sheet, sheets.read_rows(connection, sheet.id) if sheet else []


def read_label_item(connection: sa.Connection, row: SheetRow) -> LabelItem | None:
    """None once its text has expired."""
    request_texts = read_texts(connection, row.request_id)
    if request_texts is None:
        return None
    return LabelItem(
        row.id, request_texts.conversation, request_texts.answers[row.tier], row.correct
    )


def store_labels(database: Database, updates: Mapping[str, LabelUpdate]) -> LabelingResult:
    """Apply `updates`, which are keyed by row id."""
    by_sheet: defaultdict[int, dict[str, LabelUpdate]] = defaultdict(dict)
    with database.begin_transaction() as connection:
        ids = [row_id for row_id in updates if re.fullmatch(sheets.ROW_ID_PATTERN, row_id)]
        sheet_ids = sheets.find_sheet_ids(connection, ids)
        for row_id, sheet_id in sheet_ids.items():
            by_sheet[sheet_id][row_id] = updates[row_id]
        result = LabelingResult(updates.keys() - sheet_ids.keys(), {}, set())
        for sheet_id in sorted(by_sheet):
            route, conflicts = sheets.save_labels(connection, sheet_id, by_sheet[sheet_id])
            result.routes.add(route)
            result.conflicts.update(conflicts)
    return result
