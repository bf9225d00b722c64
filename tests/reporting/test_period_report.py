import csv
import gzip
import io
import json
from datetime import UTC, date, datetime

import pytest
import sqlalchemy as sa
from msgspec.structs import replace

from tests.store.test_erasure import RELEASED_DATABASE
from tests.support.audit_rows import build_audited_request
from tests.support.proxy import Proxy, build_gated_route
from tests.support.scripted import ScriptedResponse
from tierwise.core.client import ApiClient
from tierwise.core.errors import UsageError
from tierwise.core.periods import parse_period
from tierwise.reporting.period_formats import encode_csv
from tierwise.reporting.period_report import read_period_report
from tierwise.store import keys, ledger, tallies
from tierwise.store.engine import tables
from tierwise.store.engine.migrate import open_database

TODAY, MARCH_START = date(2026, 1, 15), datetime(2026, 3, 1, tzinfo=UTC).timestamp()
MARCH, ALL_TIME = (date(2026, 3, 1), date(2026, 3, 31)), (date(1970, 1, 1), date(9999, 12, 31))


@pytest.fixture
def database(database_url):
    database = open_database(database_url)
    yield database
    database.close()


def record_request(database, at, client="", workload=None):
    entry = replace(build_audited_request(at=at)[0], client=client, workload=workload)
    ledger.record_entries(database, [entry], [], {})


def read_rows(database, by, period=MARCH):
    return {row.name: row for row in read_period_report(database, period, by, False).rows}


@pytest.mark.parametrize(
    ("text", "first", "last"),
    [
        *(
            (text, "2025-12-31", "2025-12-31")
            for text in (
                *("2025-12-31", " 2025/12/31 ", "20251231", "31.12.2025", "12/31/2025"),
                *("31 Dec 2025", "December 31st, 2025", "2025-12-31T00:00:00Z"),
            )
        ),
        ("2024-2", "2024-02-01", "2024-02-29"),
        ("Sept 2025", "2025-09-01", "2025-09-30"),
        ("last-month", "2025-12-01", "2025-12-31"),
        ("Yesterday", "2026-01-14", "2026-01-14"),
    ],
)
def test_dates_are_parsed(text, first, last):
    assert tuple(map(str, parse_period(text, text, TODAY))) == (first, last)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("01/02/2025", "ambiguous; write 2025-01-02 or 2025-02-01"),
        ("2025-02-30", "not a valid"),
        ("25-01-02", "not a valid"),
        ("2025-01-02T09:30", "not a valid"),
        ("", "not a valid"),
        ("2026-01-16", "is after"),
    ],
)
def test_invalid_date_is_rejected(text, message):
    with pytest.raises(UsageError, match=message):
        parse_period(text, None, TODAY)


def test_period_includes_both_days_in_utc(database):
    for offset_s in (-1, 0, 31 * 86400 - 1, 31 * 86400):
        record_request(database, MARCH_START + offset_s)
    assert read_rows(database, "route")["auto"].requests == 2


def test_audit_cost_is_divided_by_baseline(database):
    for client, workload in (("a", "w1"), ("b", "w1"), ("b", "w1"), ("b", "w2")):
        record_request(database, MARCH_START, client, workload)
    increments = tallies.TallyIncrements()
    for workload, cost_usd in (("w1", 3), ("", 8)):
        increments.get_daily_usage("auto", MARCH_START, workload, "a").audit_usd += cost_usd
    with database.begin_transaction() as connection:
        increments.write_tallies(connection)
    for by, expected in (("key", {"a": 3, "b": 8}), ("workload", {"w1": 9, "w2": 2})):
        costs = {name: row.audit_usd for name, row in read_rows(database, by).items()}
        assert costs == pytest.approx(expected)


def test_day_of_an_upgrade_counts_each_request_once(database):
    for client in ("a", "a", ""):
        record_request(database, MARCH_START, client)
    with database.begin_transaction() as connection:
        connection.execute(tables.daily_usage.delete())
    record_request(database, MARCH_START + 1, "a", "w1")
    counts = {n: (r.requests, r.legacy_requests) for n, r in read_rows(database, "key").items()}
    assert counts == {"a": (3, 2), "(unnamed key)": (1, 1)}
    assert read_rows(database, "workload").keys() == {"w1", "(before upgrade)"}
    with database.begin_transaction() as connection:
        connection.execute(tables.tallies.delete().where(tables.tallies.c.span > 0))
    report = read_period_report(database, MARCH, "route", False)
    assert report.total.requests == 1
    assert "3 older requests" in report.notes[0]


def test_released_database_is_reported_with_a_note(tmp_path):
    (tmp_path / "t.db").write_bytes(gzip.decompress(RELEASED_DATABASE.read_bytes()))
    database, requests = open_database(f"sqlite:///{tmp_path}/t.db"), tables.requests
    for by, column in (("route", requests.c.route), ("key", requests.c.client)):
        query = sa.select(column, sa.func.count(), sa.func.sum(requests.c.cost_usd))
        with database.open_connection() as connection:
            expected = connection.execute(query.group_by(column)).all()
        rows = read_rows(database, by, ALL_TIME)
        assert len(rows) == len(expected)
        for name, count, cost_usd in expected:
            row = rows[name or "(unnamed key)"]
            assert (row.requests, row.serving_usd) == (count, pytest.approx(cost_usd))
    [note] = read_period_report(database, ALL_TIME, "key", False).notes
    assert "earlier version" in note


def test_csv_escapes_formulas_but_not_numbers(database):
    for client in ("=1+1", " @x", "a;-2", "\t+3", "東京"):
        record_request(database, MARCH_START, client)
    report = read_period_report(database, MARCH, "key", False)
    report.rows[0].net_saving_usd = -1e-7
    content = encode_csv(report)
    assert content.startswith(b"\xef\xbb\xbf")
    rows = list(csv.DictReader(io.StringIO(content.decode("utf-8-sig"))))
    assert {row["key"] for row in rows} == {"'=1+1", "' @x", "a;'-2", "\\t+3", "東京"}
    assert rows[0]["net_saving_usd"] == "-0.0000001"


def test_reports_agree_with_the_audited_baseline_in_status(upstream, database, tmp_path):
    for name, token_count in (("small", 10), ("large", 50)):
        usage = {"prompt_tokens": 20, "completion_tokens": token_count}
        upstream.set_script(name, ScriptedResponse(usage=usage))
    config = {
        "database": database.url.set(drivername=database.url.get_backend_name()).render_as_string(
            hide_password=False
        ),
        "models": {
            "small": upstream.build_model("small"),
            "large": upstream.build_model("large", 9),
        },
        "routes": {"auto": build_gated_route(audit={"rate": 0.9})},
    }
    secrets = [keys.create_key(database, ApiClient(name), 0) for name in ("a", "b", "c")]
    with Proxy(tmp_path, config, TIERWISE_ADMIN_KEY="admin") as proxy:
        clients = [proxy.create_client(secret) for secret in secrets]
        for index in range(60):
            messages = [{"role": "user", "content": f"What is {index} squared?"}]
            body = {"model": "auto", "messages": messages}
            clients[index % 3].post("/v1/chat/completions", json=body).raise_for_status()
        status = proxy.wait_for_audits(60)
        assert status["cost_usd"]["top_tier_only"] == pytest.approx(60 * 9 * (20 + 4 * 50) / 1e6)
        expected = {
            "requests": 60,
            "baseline_usd": status["cost_usd"]["top_tier_only"],
            "audit_usd": status["cost_usd"]["audit"],
            "net_saving_usd": status["net_saving"]["usd"],
        }
        for by in ("route", "workload", "key"):
            query = {"from": "yesterday", "by": by}
            report = proxy.admin.get("/admin/report", params=query).json()
            for rows in (report["rows"], [report["total"]]):
                sums = {name: sum(row[name] for row in rows) for name in expected}
                assert sums == pytest.approx(expected)
        result = proxy.run("report", "--from", "yesterday", "--by", "key", "-o", "r.csv", "--json")
        assert json.loads(result.stdout) == report
        content = proxy.admin.get("/admin/report.csv", params=query).content
        assert (tmp_path / "r.csv").read_bytes() == content
        assert "Net saving" in proxy.run("report", "--from", "yesterday").stdout
        assert "must end in .csv" in proxy.run("report", "--by", "key", "-o", "r.html").stderr
        assert proxy.admin.get("/admin/report?by=team").status_code == 400
        assert clients[0].get("/admin/report").status_code == 401
