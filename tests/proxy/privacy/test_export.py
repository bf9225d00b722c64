"""`tierwise export --with-text` on a released database whose rows contain credentials."""

import gzip
import json
import sqlite3
from contextlib import closing

from tests.dialects.wire import QUESTIONS
from tests.proxy.privacy.request_fields import HOSTED_WITH_CREDENTIALS, OTHER_CREDENTIALS, SECRET
from tests.stored_formats.installation import FIXTURE_DIRECTORY
from tests.support.proxy import run_tierwise


def add_credentials(database_path, cases):
    """Put each case in a row, verbatim as the release stored request fields. Return all rows."""
    with closing(sqlite3.connect(database_path)) as connection, connection:
        rows = connection.execute(
            "SELECT request_id, exchange, review FROM texts WHERE review IS NOT NULL LIMIT ?",
            (len(cases),),
        ).fetchall()
        for (request_id, exchange, review), (api, fields) in zip(rows, cases, strict=True):
            request = {"dialect": api, "fields": {"model": "auto", **QUESTIONS[api], **fields}}
            connection.execute(
                "UPDATE texts SET exchange = ?, review = ? WHERE request_id = ?",
                (
                    json.dumps(json.loads(exchange) | request),
                    json.dumps(json.loads(review) | {"reason": f"Both use {SECRET}."}),
                    request_id,
                ),
            )
        return connection.execute("SELECT request_id, exchange, review FROM texts").fetchall()


def test_export_with_text_redacts_credentials_in_released_database(tmp_path):
    database_path, export_path = tmp_path / "tierwise.db", tmp_path / "ledger.jsonl"
    database_path.write_bytes(gzip.decompress((FIXTURE_DIRECTORY / "sqlite.db.gz").read_bytes()))
    cases = HOSTED_WITH_CREDENTIALS + OTHER_CREDENTIALS
    stored_rows = add_credentials(database_path, cases)
    assert sum(SECRET in exchange for _, exchange, _ in stored_rows) == len(cases)

    result = run_tierwise("export", export_path, "--with-text", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    export_text = export_path.read_text()
    assert SECRET not in export_text + result.stdout + result.stderr

    records = map(json.loads, export_text.rstrip("\n").split("\n"))
    exported_rows = {r[0]: tuple(r) for r in records if isinstance(r, list) and len(r) == 3}
    for row in stored_rows:
        request_id, exchange, _ = row
        if SECRET in exchange:
            assert '"Hi"' in exported_rows[request_id][1]
        else:
            assert exported_rows[request_id] == row
