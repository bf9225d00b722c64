"""Reports, evaluation, export and import for a route that starts from a certificate."""

import gzip
import json
import time

import pytest
import sqlalchemy as sa

from tests.lab.simulated import build_config, simulate_rows, write_rows
from tests.support.proxy import Proxy, run_tierwise, write_config
from tests.support.scripted import LOW_LOGPROB, ScriptedResponse
from tierwise.reporting.scores import GateDescription, read_scores
from tierwise.store.engine import tables
from tierwise.store.engine.migrate import open_database
from tierwise.store.saved_tiers import open_configured_database

SECRET = "my private question"
UNEXPORTED_TABLES = "keys", "claims", "fingerprints", "excerpts"


@pytest.fixture(scope="module")
def live_route(upstream, tmp_path_factory):
    directory = tmp_path_factory.mktemp("live")
    route = {"tiers": ["small", "large"], "learning_cap": 9}
    write_config(directory, build_config(upstream.url, {"auto": route}))
    traces = write_rows(directory / "traces.jsonl", simulate_rows(900, gold=False))
    assert (
        "starts certified"
        in run_tierwise("certify", traces, "-c", "tierwise.yaml", cwd=directory).stdout
    )
    upstream.set_script(
        "small",
        ScriptedResponse(logprob=LOW_LOGPROB),
        ScriptedResponse("5", 0),
        ScriptedResponse(logprob=0),
    )
    config = build_config(
        upstream.url, {"auto": route | {"certificate": "certificate.json", "audit": {"rate": 1}}}
    )
    with Proxy(directory, config) as proxy:
        responses = [proxy.post(f"How many? {SECRET} {n}", stream=n == 3) for n in range(12)]
        status = proxy.wait_for_audits(12)
    return directory / "tierwise.yaml", [a.headers["x-tierwise-tier"] for a in responses], status


def read_all_rows(url):
    database = open_database(url)
    with database.open_connection() as connection:
        result = {
            table.name: sorted(map(tuple, connection.execute(table.select())), key=repr)
            for table in tables.metadata.sorted_tables
        }
    database.close()
    return result


def test_certificate_skips_cold_start_and_audits_continue(live_route):
    _, tiers, status = live_route
    assert tiers == ["large"] + ["small"] * 11
    assert (status["state"], status["audits"]["done"]) == ("ok", 11)


def test_report_includes_live_route_audits(live_route, run_cli, tmp_path):
    run_cli("report", "-c", live_route[0])
    page = (tmp_path / "report.html").read_text()
    assert "12 simulated requests" in page and "9.09%" in page
    assert page.count("<svg") == 4 and SECRET not in page


def test_scores_name_certificate_version_and_gate(live_route):
    database, config = open_configured_database(live_route[0])
    with database.open_connection() as connection:
        [scores] = read_scores(connection, "auto", config.routes["auto"], time.time())
    certificate = config.routes["auto"].certificate
    [certified] = certificate.groups.values()
    assert scores.gate == GateDescription(
        1, certificate.gates["small"].signal["type"], certified.thresholds["small"]
    )


def test_eval_loads_tasks_from_stored_traffic(live_route, run_cli, tmp_path):
    assert "easier than the route's traffic" in run_cli("eval", "-c", live_route[0], "--traffic")
    traces = [json.loads(line) for line in (tmp_path / "traces.jsonl").read_text().splitlines()]
    assert len(traces) == 11 and all(trace["chat"].keys() == {"messages"} for trace in traces)
    assert all(trace["answers"]["small"]["agrees"] for trace in traces)


def test_export_round_trip_preserves_ledger_and_omits_keys(
    live_route, run_cli, tmp_path, postgres, monkeypatch
):
    source = f"sqlite:///{live_route[0].parent}/tierwise.db"
    with open_database(source).begin_transaction() as connection:
        key = {"name": "team", "digest": "d1gest", "hint": "", "terms": "{}"}
        connection.execute(tables.keys.insert(), key | {"created_at": 0, "revision": 1})
    before = read_all_rows(source)
    run_cli("export", "plain.jsonl", "-c", live_route[0])
    assert SECRET not in (tmp_path / "plain.jsonl").read_text()
    run_cli("export", "0.jsonl.gz", "-c", live_route[0], "--with-text")
    assert b"d1gest" not in gzip.decompress((tmp_path / "0.jsonl.gz").read_bytes())
    for hop, url in enumerate([postgres.create_database(), f"sqlite:///{tmp_path}/back.db"]):
        monkeypatch.setenv("TIERWISE_DATABASE", url)
        assert "12 requests" in run_cli("import", f"{hop}.jsonl.gz")
        assert read_all_rows(url) == before | {table: [] for table in UNEXPORTED_TABLES}
        assert "already holds a ledger" in run_cli("import", f"{hop}.jsonl.gz", status=2)
        run_cli("export", f"{hop + 1}.jsonl.gz", "--with-text")
        with open_database(url).begin_transaction() as connection:
            event = {"at": 0, "route": "auto", "kind": "", "message": "", "evidence": "{}"}
            event_id = connection.scalar(
                sa.insert(tables.events).returning(tables.events.c.id), event
            )
        assert event_id > max(row[0] for row in before["events"])


@pytest.mark.parametrize(
    ("corrupt_lines", "message"),
    [
        (lambda lines: lines[:-1], "cut short"),
        (lambda lines: lines[:3] + lines[4:], "cut short"),
        (lambda lines: lines[:3] + lines[2:], "damaged row"),
        (lambda lines: [lines[0].replace("2", "3"), *lines[1:]], "format 1 to 2"),
        (lambda lines: [*lines[:4], "{", *lines[4:]], "ledger.jsonl:5"),
    ],
)
def test_import_of_corrupt_export_writes_no_rows(
    live_route, run_cli, tmp_path, corrupt_lines, message
):
    run_cli("export", file := tmp_path / "ledger.jsonl", "-c", live_route[0])
    file.write_text("\n".join(corrupt_lines(file.read_text().splitlines())))
    assert message in run_cli("import", file, status=2)
    assert not any(read_all_rows(f"sqlite:///{tmp_path}/tierwise.db").values())
