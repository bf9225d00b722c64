"""Blind labelling. No response reveals a row's verdict, score, model or timestamp."""

import asyncio

from fastapi import APIRouter, Request, Response
from msgspec import Struct

from tierwise.api.dependencies import ADMIN_ONLY, ServiceDependency
from tierwise.api.payloads import NO_STORE_HEADERS, build_json_response, read_bytes, read_json
from tierwise.api.ui.data import RouteDependency
from tierwise.core.errors import RequestError, UsageError
from tierwise.core.files.table_files import parse_table
from tierwise.labeling import labeler, sheet_file
from tierwise.store.text.sheets import LabelUpdate

router = APIRouter(prefix="/ui/data", dependencies=ADMIN_ONLY)

_MAX_UPLOAD_BYTES = 16 * 2**20


class LabelRequest(Struct, forbid_unknown_fields=True):
    row: str
    correct: bool
    previous: bool | None = None  # the label that the page displayed


@router.get("/sheet")
def get_sheet(
    route: RouteDependency, service: ServiceDependency, row: str | None = None, after: str = ""
) -> Response:
    """Return the current sheet with the text of `row`, or else of the next unlabelled row.

    The search starts after the row id `after`, and wraps around.
    """
    with service.database.open_connection() as connection:
        sheet, rows = labeler.read_current_sheet(connection, route[0])
        if sheet is None:
            return build_json_response(None)
        unlabelled = (entry for entry in rows if entry.correct is None)
        candidates = [entry for entry in rows if entry.id == row]
        candidates += sorted(unlabelled, key=lambda entry: entry.id <= after)
        return build_json_response(
            {
                "id": sheet.id,
                "outdated": labeler.is_outdated(connection, sheet),
                "size": sheet.size,
                "labelled": sheet.labelled,
                "rows": [{"id": entry.id, "correct": entry.correct} for entry in rows],
                "case": labeler.read_label_item(connection, candidates[0]) if candidates else None,
            }
        )


@router.post("/sheet")
def create_sheet(route: RouteDependency, service: ServiceDependency, replaces: int = 0) -> Response:
    """Sample a sheet, unless the route has one that is newer than the sheet `replaces`."""
    config = service.runtime_config.config
    try:
        labeler.create_sheet(service.database, config, route[0], last_seen_id=replaces)
    except labeler.NoAuditsError as error:
        raise RequestError(f"{error}.", status=409) from None
    return build_json_response(None)


@router.post("/label")
async def submit_label(request: Request, service: ServiceDependency) -> Response:
    label = await read_json(request, LabelRequest)
    update = LabelUpdate(label.correct, (label.previous,))
    result = await asyncio.to_thread(labeler.store_labels, service.database, {label.row: update})
    if result.unknown_ids:
        raise RequestError("No sheet has that row.", status=404, param="row")
    if result.conflicts:
        stored = "correct" if result.conflicts[label.row] else "wrong"
        message = f"That row was already labelled {stored} elsewhere, and keeps that label."
        raise RequestError(message, status=409, param="previous")
    return build_json_response(label)


@router.get("/sheet.csv")
def download_sheet(route: RouteDependency, service: ServiceDependency) -> Response:
    with service.database.open_connection() as connection:
        content = sheet_file.export_csv(
            connection, labeler.read_current_sheet(connection, route[0])[1]
        )
    return Response(content, headers=NO_STORE_HEADERS, media_type="text/csv")


@router.post("/sheet.csv")
async def upload_sheet(
    request: Request, service: ServiceDependency, overwrite: bool = False
) -> Response:
    content = await read_bytes(request, _MAX_UPLOAD_BYTES)

    def import_sheet() -> sheet_file.ImportResult:
        rows = parse_table(content, "The file", sheet_file.IMPORT_COLUMNS)
        return sheet_file.import_labels(service.database, rows, overwrite)

    try:
        return build_json_response(await asyncio.to_thread(import_sheet))
    except UsageError as error:
        raise RequestError(f"{error}.") from None
