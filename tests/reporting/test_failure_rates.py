import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from tierwise.core.ids import generate_id
from tierwise.core.response import Usage
from tierwise.core.units import DAY_S
from tierwise.store import failures, ledger
from tierwise.store.engine import tables
from tierwise.store.engine.migrate import open_database
from tierwise.store.ledger import CallRecord, LedgerEntry, RequestDetails


@pytest.fixture
def database(database_url):
    opened = open_database(database_url)
    yield opened
    opened.close()


def build_call_record(failure=None, message=None, model="large", purpose="answer"):
    return CallRecord(model, purpose, Usage(), 0.0, 0.0, failure, message)


def record_requests(database, count, *calls, private=False, route="auto", at=None):
    at = at or time.time()
    details = RequestDetails([], list(calls), private=private)
    ending = "failed" if calls[-1].failure else "served"
    entries = [
        LedgerEntry(
            *(generate_id(at), at, route, "chat", "", "", ending, "large", "only", False, None),
            *(0, 0, False, 0.0, 0.0, 0.0, 0.0, details),
        )
        for _ in range(count)
    ]
    ledger.record_entries(database, entries, [], {})


def read_failures(database, route="auto", text_retention_s=DAY_S):
    with database.open_connection() as connection:
        models = ("small", "large")
        return failures.read_recent_failures(
            connection, route, models, time.time(), text_retention_s
        )


def dump_table(database, table):
    with database.open_connection() as connection:
        return str(connection.execute(sa.select(table)).all())


def test_earlier_successes_do_not_hide_outage_and_recovery_ends_it(database):
    record_requests(database, 500, build_call_record())
    record_requests(database, 24, build_call_record("503", "Overloaded"))
    assert not read_failures(database).requests.failing
    record_requests(database, 26, build_call_record("503", "Overloaded"))
    rate = read_failures(database).requests
    assert (rate.rate, rate.failing, rate.last_error.message) == (1.0, True, "Overloaded")
    record_requests(database, 9, build_call_record())
    assert read_failures(database).requests.failing
    record_requests(database, 1, build_call_record())
    rate = read_failures(database).requests
    assert (rate.rate, rate.failing) == (0.8, False)
    assert read_failures(database, "AUTO").requests.count == 0


def test_bad_request_counts_against_model_only_if_another_served_it(database):
    draft = build_call_record("400", "Unknown field", "small", "draft")
    record_requests(database, 20, draft, build_call_record("400", "Unknown field"))
    recent = read_failures(database)
    assert (recent.requests.rate, recent.requests.rejected) == (None, 20)
    assert recent.requests.last_error.message == "Unknown field"
    assert not recent.calls["small"]["draft"].failing
    record_requests(database, 5, draft, build_call_record())
    recent = read_failures(database)
    assert (recent.requests.rate, recent.calls["small"]["draft"].failing) == (0, True)


@pytest.mark.parametrize("message", ["API key not valid", "Your credit balance is too low"])
def test_account_error_with_status_400_is_failure(database, message):
    record_requests(database, 5, build_call_record("400", message))
    assert read_failures(database).requests.failing


def test_idle_window_is_discarded(database):
    record_requests(database, 20, build_call_record("503"), at=time.time() - 3700)
    assert read_failures(database).requests.count == 0
    record_requests(database, 1, build_call_record())
    assert read_failures(database).requests.rate == 0


def test_message_is_not_in_ledger_or_kept_for_private_key(database):
    record_requests(database, 1, build_call_record("500", "Confidential"), private=True)
    record_requests(database, 1, build_call_record("500", "Overloaded"), route="other")
    assert read_failures(database).requests.last_error.code == "500"
    assert "Confidential" not in dump_table(database, tables.facts)
    assert "error_message" not in dump_table(database, tables.requests)


def test_message_expires_with_text_retention(database):
    record_requests(database, 1, build_call_record("500", "Expired"), at=time.time() - 600)
    record_requests(database, 1, build_call_record("500", "Current"), route="other")
    assert read_failures(database, text_retention_s=300).requests.last_error.message is None
    with database.begin_transaction() as connection:
        condition = failures.build_expiry_condition(time.time() - 300)
        connection.execute(tables.facts.delete().where(condition))
    stored = dump_table(database, tables.facts)
    assert ("Expired" in stored, "Current" in stored) == (False, True)
    assert read_failures(database).requests.failed == 1


def test_concurrent_workers_lose_no_background_result(database):
    call_records = [
        build_call_record("400", "Bad", "small", "draft"),
        build_call_record(purpose="judge"),
    ]

    def record_batch(index):
        pairs = [("auto", call_records), ("other", call_records)]
        with database.begin_transaction() as connection:
            failures.record_call_results(connection, pairs[:: (-1) ** index], time.time())

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(record_batch, range(20)))
    calls = read_failures(database).calls
    assert (calls["small"]["shadow_draft"].failed, calls["large"]["judge"].count) == (20, 20)
