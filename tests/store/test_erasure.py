"""Erasure of queued, released and imported text, with no proxy."""

import gzip
import json
import random
import time
from pathlib import Path

import pytest
import sqlalchemy as sa
from msgspec.structs import replace

from tests.support.audit_rows import build_audited_request, store_audits
from tierwise.core.end_user import hash_user_id
from tierwise.service import erasure
from tierwise.service.erasure import ErasureRequest, IncompleteErasureError, erase_text
from tierwise.store import audit_queue, audit_results, ledger, tallies, transfer
from tierwise.store.audit_queue import AuditAttempt
from tierwise.store.engine.migrate import open_database
from tierwise.store.engine.tables import facts, requests, texts
from tierwise.store.ledger import CallRecord
from tierwise.store.text import tombstones

RELEASED_DATABASE = Path(__file__).parents[1] / "stored_formats" / "fixtures" / "sqlite.db.gz"


@pytest.fixture
def database(database_url):
    database = open_database(database_url)
    yield database
    database.close()


def build_user_request(database, user, question="secret", verdict="missing"):
    entry, sample = build_audited_request(verdict, question)
    end_user = hash_user_id(tombstones.load_secret(database), user)
    return replace(entry, end_user=end_user), replace(sample, client="", end_user=end_user)


def record_requests(database, pairs):
    ledger.record_entries(database, *zip(*pairs, strict=True), {})


def dump_table(database, table):
    with database.open_connection() as connection:
        return repr(connection.execute(table.select()).all())


def test_erased_pending_audits_give_no_verdict(database):
    record_requests(database, [build_user_request(database, "ann") for _ in range(30)])
    with database.begin_transaction() as connection:
        retried, abandoned = audit_queue.lease_audits(connection, "auto", 2, None, time.time())

    assert erase_text(database, None, ErasureRequest(user="ann")).pending_audits == 30

    call = CallRecord("large", "reference", ledger.Usage(1, 1), 0.5, 0.1, "500", "quotes secret")
    attempts = [
        AuditAttempt(retried, retried.fallback, [call], retry_delay_s=1),
        AuditAttempt(abandoned, abandoned.fallback),
    ]
    with database.begin_transaction() as connection:
        audit_queue.finish_attempts(connection, "worker", attempts, time.time())
        rows = audit_results.take_completed(connection, "auto")
        totals = tallies.read_totals(connection, "auto")
    assert [row.result.verdicts for row in rows] == [[]] * 30
    assert (totals["verdict"], totals["audit_usd"]) == ({}, {"large": 0.5})
    assert "secret" not in dump_table(database, facts).replace("end_user_secret", "")


def test_buffered_rows_are_written_without_the_erased_text(database):
    buffered = [build_user_request(database, user, f"from {user}") for user in ("ann", "bob")]
    erase_text(database, None, ErasureRequest(user="ann"))
    record_requests(database, buffered)
    assert "from ann" not in dump_table(database, texts)
    assert "from bob" in dump_table(database, texts)
    assert all(entry.id in dump_table(database, requests) for entry, _ in buffered)


@pytest.mark.parametrize(
    "fields", [{"user": "ann"}, {"safety_identifier": "ann"}, {"metadata": {"user_id": "ann"}}]
)
def test_text_without_a_hash_is_matched_by_its_stored_fields(database, fields):
    entry, sample = build_audited_request(question="secret")
    stored = json.loads(sample.exchange)
    stored["fields"] |= fields
    other = build_audited_request(question='The user "ann" is only mentioned')
    store_audits(database, [(entry, replace(sample, exchange=json.dumps(stored))), other])
    assert erase_text(database, None, ErasureRequest(user="ann")).texts == 1
    assert "secret" not in dump_table(database, texts)


def test_key_is_erased_from_the_released_database(tmp_path):
    (tmp_path / "t.db").write_bytes(gzip.decompress(RELEASED_DATABASE.read_bytes()))
    database = open_database(f"sqlite:///{tmp_path}/t.db")
    query = sa.select(requests.c.client).join(texts, texts.c.request_id == requests.c.id)
    with database.open_connection() as connection:
        owners = connection.scalars(query).all()
    result = erase_text(database, None, ErasureRequest(key="unlimited"))
    assert result.texts == owners.count("unlimited") > 0
    with database.open_connection() as connection:
        assert "unlimited" not in connection.scalars(query).all()


def test_only_an_export_with_text_carries_the_secret(database, tmp_path):
    store_audits(database, [build_user_request(database, "ann")])
    transfer.export_ledger(database, tmp_path / "totals.jsonl", with_text=False)
    assert tombstones.load_secret(database).hex() not in (tmp_path / "totals.jsonl").read_text()
    transfer.export_ledger(database, tmp_path / "full.jsonl", with_text=True)
    imported = open_database(f"sqlite:///{tmp_path}/imported.db")
    transfer.import_ledger(imported, tmp_path / "full.jsonl")
    assert erase_text(imported, None, ErasureRequest(user="ann")).texts == 1


def test_unresponsive_process_makes_the_erasure_incomplete(database, monkeypatch):
    monkeypatch.setattr(erasure, "_ACKNOWLEDGEMENT_TIMEOUT_S", 0)
    tombstones.acknowledge_revision(database, "killed", 0, time.time() - 3600)
    tombstones.acknowledge_revision(database, "suspended", 0, time.time())
    with pytest.raises(IncompleteErasureError, match="1 proxy process"):
        erase_text(database, None, ErasureRequest(user="ann"))


def test_sqlite_file_keeps_no_copy_from_page_splits(tmp_path):
    database, generator = open_database(f"sqlite:///{tmp_path}/t.db"), random.Random(1)
    users = [f"user-{index}-" for index in range(5)]
    owners = generator.choices(users, k=1500)
    pairs = [build_user_request(database, user, user * generator.randint(1, 40)) for user in owners]
    record_requests(database, pairs)
    with database.begin_transaction() as connection:
        for entry, _ in generator.sample(pairs, len(pairs)):
            update = texts.update().where(texts.c.request_id == entry.id)
            connection.execute(update.values(review="r" * generator.randint(1, 900)))
    for user in users:
        erase_text(database, None, ErasureRequest(user=user))
        assert not any(user.encode() in path.read_bytes() for path in tmp_path.iterdir())
