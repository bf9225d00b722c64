import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from msgspec.structs import replace

from tierwise.config.schema import Config
from tierwise.core.audit_records import AuditResult, AuditSelection, ComparisonResult, PlanVersion
from tierwise.core.errors import StoreUnavailableError, UsageError
from tierwise.core.ids import generate_id
from tierwise.core.response import Usage
from tierwise.core.units import DAY_S
from tierwise.proxy import recorder
from tierwise.store import audit_queue, audit_results, ledger, tallies
from tierwise.store.engine import tables
from tierwise.store.engine.database import Database
from tierwise.store.engine.migrate import open_database, upgrade_schema
from tierwise.store.ledger import LedgerEntry, RequestDetails
from tierwise.store.text.retention import prune_expired_rows
from tierwise.telemetry.metrics import ProcessMetrics

UNAUDITED = AuditResult(
    PlanVersion(1, 1), AuditSelection(0.5), ComparisonResult("missing", "abandoned"), "small", 0.9
)
AGREED = replace(UNAUDITED, judgement=ComparisonResult("agree", "identical"), cost_usd=1.0)


@pytest.fixture
def database(database_url):
    opened = open_database(database_url)
    yield opened
    opened.close()


def build_sampled_request(at=None):
    """A served request, and its audit."""
    at = at or time.time()
    fields = dict.fromkeys(LedgerEntry.__struct_fields__, 0) | {
        "id": generate_id(at),
        "at": at,
        "route": "auto",
    }
    fields |= dict.fromkeys(("api", "client", "request_group", "reason"), "")
    fields |= {"ending": "served", "tier": "small", "cheap": True, "estimated": False}
    entry = LedgerEntry(**fields | {"story": RequestDetails([], [])})
    return entry, audit_queue.SampledRequest(entry.id, at, "auto", UNAUDITED, exchange="{}")


def record_requests(database, *requests):
    ledger.record_entries(database, *zip(*requests, strict=True), {})


def lease_audits(database, limit=10, daily_usd=None, later_s=0):
    with database.begin_transaction() as connection:
        return audit_queue.lease_audits(connection, "auto", limit, daily_usd, time.time() + later_s)


def finish_audits(database, worker, leases):
    call = ledger.CallRecord("large", "reference", Usage(), cost_usd=1.0, latency_s=0)
    attempts = [
        audit_queue.AuditAttempt(one, replace(AGREED, cost_usd=1.0), [call]) for one in leases
    ]
    with database.begin_transaction() as connection:
        audit_queue.finish_attempts(connection, worker, attempts, time.time())


def read_totals(database):
    with database.open_connection() as connection:
        return tallies.read_totals(connection, "auto")


def count_rows(database, table):
    with database.open_connection() as connection:
        return connection.scalar(sa.select(sa.func.count()).select_from(table))


def test_migrations_build_declared_schema(database_url):
    with Database(database_url).begin_transaction() as connection:
        upgrade_schema(connection)
        assert compare_metadata(MigrationContext.configure(connection), tables.metadata) == []


def test_new_database_needs_no_migration(database):
    with database.begin_transaction() as connection:
        upgrade_schema(connection)
        assert MigrationContext.configure(connection).get_current_revision() == "0002"


def test_database_with_foreign_tables_is_rejected(database_url):
    with Database(database_url).begin_transaction() as connection:
        connection.exec_driver_sql("CREATE TABLE events (name TEXT)")
    with pytest.raises(UsageError, match="`events` of another program"):
        open_database(database_url)


def test_database_of_newer_release_is_rejected(database, database_url):
    with database.begin_transaction() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(UsageError, match="newer tierwise"):
        open_database(database_url)


def test_batch_written_twice_counts_once(database):
    batch = [build_sampled_request(), build_sampled_request()]
    record_requests(database, *batch)
    record_requests(database, *batch)
    assert (read_totals(database)["served"]["small"], count_rows(database, tables.audits)) == (2, 2)


def test_workers_never_hold_same_audit(database):
    record_requests(database, *(build_sampled_request() for _ in range(200)))
    with ThreadPoolExecutor(4) as workers:
        taken = [one.seq for some in workers.map(lease_audits, [database] * 40) for one in some]
    assert len(taken) == len(set(taken)) == 200


def test_expired_lease_yields_one_verdict_and_bills_every_call(database):
    record_requests(database, build_sampled_request())
    stalled = lease_audits(database)
    assert not lease_audits(database)
    reassigned = lease_audits(database, later_s=audit_queue.LEASE_S + 1)
    for worker, leases in (("second", reassigned), ("second", reassigned), ("first", stalled)):
        finish_audits(database, worker, leases)
    sums = read_totals(database)
    assert (sums["verdict"], sums["audit_usd"]) == ({"agree": 1}, {"large": 2})


def test_leases_stop_at_text_budget(database):
    record_requests(database, *(build_sampled_request() for _ in range(5)))
    with database.begin_transaction() as connection:
        assert (
            len(audit_queue.lease_audits(connection, "auto", 10, None, time.time(), text_budget=3))
            == 2
        )
    assert len(lease_audits(database)) == 3


def test_backward_clock_jump_leaves_audits_available(database):
    record_requests(database, build_sampled_request())
    assert lease_audits(database, later_s=3600)
    assert lease_audits(database)
    assert not lease_audits(database, later_s=-5)


def test_results_are_taken_once_with_preceding_pending_audits(database):
    def take_completed():
        with database.begin_transaction() as connection:
            return [
                (row.seq, row.result) for row in audit_results.take_completed(connection, "auto")
            ]

    record_requests(database, *(build_sampled_request() for _ in range(4)))
    first, second, third, _ = lease_audits(database)
    finish_audits(database, "worker", [first, third])
    assert take_completed() == [(first.seq, AGREED), (second.seq, None), (third.seq, AGREED)]
    assert take_completed() == []
    finish_audits(database, "worker", [second])
    assert take_completed() == [(second.seq, AGREED)]


def test_leases_stop_at_daily_cap(database):
    record_requests(database, *(build_sampled_request() for _ in range(30)))
    while leases := lease_audits(database, daily_usd=10):
        assert not lease_audits(database, daily_usd=10)
        finish_audits(database, "worker", leases)
    assert read_totals(database)["audit_usd"]["large"] == 10


def test_text_expires_first_and_totals_never_do(database):
    now = time.time()
    record_requests(database, *(build_sampled_request(now - days * DAY_S) for days in (100, 8, 6)))
    config = Config(models={"m": {"url": "http://localhost/v1", "model": "m"}})
    assert not prune_expired_rows(database, config, now)
    assert [count_rows(database, t) for t in (tables.texts, tables.audits, tables.requests)] == [
        1,
        2,
        2,
    ]
    assert read_totals(database)["served"]["small"] == 3
    assert [one.exchange for one in lease_audits(database)] == [None, "{}"]


def test_database_outage_bounds_memory_and_counts_dropped_rows(database, monkeypatch):
    def raise_unavailable():
        raise StoreUnavailableError

    monkeypatch.setattr(recorder, "MAX_ROWS", 5)
    monkeypatch.setattr(recorder, "MAX_TEXT_BYTES", 5)
    monkeypatch.setattr(recorder, "_BATCH_ROWS", 2)  # so that a batch waits behind another
    buffer = recorder.LedgerRecorder(database, ProcessMetrics())
    with monkeypatch.context() as outage:
        outage.setattr(database, "begin_transaction", raise_unavailable)
        for _ in range(8):
            buffer.add_entry(*build_sampled_request())
            with pytest.raises(StoreUnavailableError):
                asyncio.run(buffer.flush_entries())
    asyncio.run(buffer.flush_entries())
    sums = read_totals(database)
    assert (sums["served"]["small"], sums["dropped"][""], buffer.buffered_row_count) == (5, 3, 0)
    assert (count_rows(database, tables.audits), count_rows(database, tables.texts)) == (5, 3)
