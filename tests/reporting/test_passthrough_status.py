import pytest
from msgspec.structs import replace

from tests.labeling.test_sheet import CONFIG
from tests.support.audit_rows import build_audited_request
from tierwise.reporting.status import DirectUsage, read_status
from tierwise.store.engine.migrate import open_database
from tierwise.store.ledger import record_entries


@pytest.fixture
def database(tmp_path):
    return open_database(f"sqlite:///{tmp_path}/tierwise.db")


def record_request(database, route, **changes):
    entry, _ = build_audited_request(route=route)
    record_entries(database, [replace(entry, **changes)], [], {})


def test_status_counts_passthrough_requests_and_spend(database):
    assert read_status(database, CONFIG).passthrough == {}
    for route in ("auto", "passthrough", "passthrough/gpt-4o", "passthrough-old", "Passthrough"):
        record_request(database, route)
    record_request(database, "passthrough/gpt-4o", ending="failed")
    assert read_status(database, CONFIG).passthrough == {
        "passthrough": DirectUsage(1, 0.001),
        "passthrough/gpt-4o": DirectUsage(2, 0.002),
    }


def test_configured_route_with_passthrough_prefix_is_counted_once(database):
    name = "passthrough/own"
    config = CONFIG.model_copy(update={"routes": {name: CONFIG.routes["auto"]}})
    record_request(database, name, workload="unmatched")
    status = read_status(database, config)
    assert (status.routes[name].requests, status.passthrough) == (1, {})
