"""Times the reading commands and endpoints, on a ledger of simulated rows in 200 workloads.

python -m benchmarks.views sqlite --requests 10000000 --directory ledger
python -m benchmarks.views postgresql --requests 10000000
"""

import argparse
import os
import random
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import sqlalchemy as sa
from msgspec.structs import replace

from tests.support.audit_rows import build_audited_request, store_audits
from tests.support.postgres import Postgres
from tests.support.proxy import Proxy, build_gated_route, wait_until
from tests.support.scripted import ScriptedUpstream
from tierwise.auditing.baseline import get_request_terms, get_sample_terms
from tierwise.autopilot.route_step import RouteTransition
from tierwise.autopilot.workload_discovery import MAX_WORKLOADS
from tierwise.config.schema import Config
from tierwise.core.audit_records import BaselineCost, BaselineRecord, BaselineSample
from tierwise.core.units import DAY_S
from tierwise.store import audit_results, workloads
from tierwise.store.engine import tables
from tierwise.store.engine.migrate import open_database
from tierwise.store.tallies import FINE_SPAN_S, HOUR_SPAN_S, TOTAL_SPAN, TallyIncrements
from tierwise.store.text.retention import FINE_RETENTION_S
from tierwise.workloads.fingerprint import Partition
from tierwise.workloads.shingles import hash_shingles, tokenize_text
from tierwise.workloads.template import build_template

TARGET_MS = 300
# Just inside the retention, so that the proxy spends the run serving and not deleting.
HISTORY_S = 90 * DAY_S - 4 * HOUR_SPAN_S
ROUTE_SHARES = {"auto": 0.8, "second": 0.1, "third": 0.1}
# Of each route. Equal shares of its traffic give the most rows of tallies.
WORKLOAD_COUNTS = {"auto": MAX_WORKLOADS, "second": 1, "third": 1}
FIRST_WORKLOAD_NUMBER = 10**11
AUDITED_ONE_IN, DISAGREEING_ONE_IN = 20, 29
BATCH_SIZE = 500_000
REPEATS, COMMAND_REPEATS = 7, 3


def generate_text(words):
    rng = random.Random(words)
    return " ".join("".join(rng.choices("etaoinshrdlu", k=5)) for _ in range(words))


class LedgerSeeder:
    """Copies rows that the product wrote, changing their ids, times, routes and verdicts."""

    def __init__(self, database, requests):
        self.database, self.requests, self.now = database, requests, time.time()
        store_audits(
            database,
            [
                build_audited_request(
                    "disagree", generate_text(150), generate_text(100), route="model"
                )
            ],
        )
        at = f"({self.now - HISTORY_S} + n * {HISTORY_S / requests})"
        ms = f"CAST({at} * 1000 AS BIGINT)"
        self.id = (
            f"printf('tw_%011x%016x', {ms}, n)"
            if database.is_sqlite
            else f"'tw_' || lpad(to_hex({ms}), 11, '0') || lpad(to_hex(n), 16, '0')"
        )
        share = f"(n / {AUDITED_ONE_IN}) % 10"
        route = f"CASE {share} WHEN 1 THEN 'second' WHEN 2 THEN 'third' ELSE 'auto' END"
        shuffled = "n * 104729 % 1000003"
        index = f"CASE WHEN {share} IN (1, 2) THEN 0 ELSE {shuffled} % {MAX_WORKLOADS} END"
        self.column_overrides = {
            "workload": f"'w-' || ({FIRST_WORKLOAD_NUMBER} + {index})",
            "at": at,
            "route": route,
            "score": "0.8 + (n * 7919 % 9973) / 49865.0",
        }

    def seed_tables(self):
        verdict = f"CASE n % {DISAGREEING_ONE_IN} WHEN 0 THEN 'disagree' ELSE 'agree' END"
        audit = {"seq": "n + 2", "request_id": self.id, "verdict": verdict, "state": "'applied'"}
        self._copy_rows(tables.requests, 1, {"id": self.id, **self.column_overrides})
        self._copy_rows(tables.audits, AUDITED_ONE_IN, {**audit, **self.column_overrides})
        self._copy_rows(tables.texts, AUDITED_ONE_IN, {"request_id": self.id})
        with self.database.begin_transaction() as connection:
            if not self.database.is_sqlite:
                connection.exec_driver_sql("SET LOCAL statement_timeout = 0")
            self._insert_totals(connection)
            for span, length_s in ((HOUR_SPAN_S, HISTORY_S), (FINE_SPAN_S, FINE_RETENTION_S)):
                self._insert_tallies(connection, span, length_s)
                self._insert_verdict_tallies(connection, span, length_s)
            if not self.database.is_sqlite:
                connection.exec_driver_sql("ANALYZE")  # as autovacuum would have by now

    def _build_series_sql(self, first, last, step):
        if not self.database.is_sqlite:
            return f"(SELECT generate_series({first}::bigint, {last}, {step}) AS n) AS numbers"
        next_row = f"SELECT n + {step} FROM up WHERE n + {step} <= {last}"
        return f"(WITH RECURSIVE up(n) AS (SELECT {first} UNION ALL {next_row}) SELECT n FROM up)"

    def _copy_rows(self, table, step, changes):
        with self.database.open_connection() as connection:
            model = connection.execute(table.select()).one()._asdict()
        values = ", ".join(changes.get(name, f":{name}") for name in model)
        for first in range(0, self.requests, BATCH_SIZE):
            numbers = self._build_series_sql(
                first, min(first + BATCH_SIZE, self.requests) - 1, step
            )
            with self.database.begin_transaction() as connection:
                if not self.database.is_sqlite:
                    connection.exec_driver_sql("SET LOCAL statement_timeout = 0")
                insert = f"INSERT INTO {table.name} SELECT {values} FROM {numbers}"
                connection.execute(sa.text(insert), model)

    def _insert_totals(self, connection):
        increments = TallyIncrements()
        for route, share in ROUTE_SHARES.items():
            request_count = self.requests * share / WORKLOAD_COUNTS[route]
            for workload_id in list_workload_ids(route):
                increments.get_daily_usage(route, self.now, workload_id, "").requests = round(
                    request_count
                )
                amounts = increments.get_amounts(route, self.now, workload_id)
                for key, amount in compute_tally_amounts().items():
                    amounts[key] = amount * request_count
        increments.write_tallies(connection)
        connection.execute(tables.tallies.delete().where(tables.tallies.c.span != TOTAL_SPAN))

    def _insert_tallies(self, connection, span, length_s):
        """Every period of every route holds every measure, which is the most there can be."""
        first, last = (int(at - at % span) for at in (self.now - length_s, self.now))
        numbers = self._build_series_sql(first, last, span)
        insert = f"INSERT INTO tallies SELECT {span}, :route, :measure, n, :label, :value FROM "
        requests = self.requests * span / HISTORY_S
        rows = [
            {"route": route, "measure": measure, "label": label, "value": amount * share * requests}
            for route, share in ROUTE_SHARES.items()
            for (measure, label), amount in compute_tally_amounts().items()
        ]
        connection.execute(sa.text(insert + numbers), rows)

    def _insert_verdict_tallies(self, connection, span, length_s):
        insert = f"""
            INSERT INTO tallies
            SELECT {span}, route, :measure, CAST(at AS BIGINT) / {span} * {span} AS period,
                {{label}} AS label, count(*) * :weight
            FROM audits WHERE verdict = :verdict AND at > {self.now - length_s} AND route <> 'model'
            GROUP BY route, period, label
        """
        for measures, label in (
            (audit_results.WORKLOAD_MEASURES, "'1:' || workload"),
            (audit_results.VERDICT_MEASURES, f"'{audit_results.ALL_WORKLOADS}'"),
        ):
            rows = [
                {"verdict": verdict, "measure": measure, "weight": AUDITED_ONE_IN**power}
                for verdict in ("agree", "disagree")
                for power, measure in enumerate(measures[verdict])
            ]
            connection.execute(sa.text(insert.format(label=label)), rows)


def compute_tally_amounts():
    """Return what the mean request adds to each measure and label."""
    amounts = {
        ("served", "small"): 0.6,
        ("served", "large"): 0.4,
        ("cheap", ""): 0.6,
        ("reason", "accepted"): 0.6,
        ("reason", "low_score"): 0.4,
        ("serving_usd", "small"): 0.001,
        ("serving_usd", "large"): 0.004,
        ("audit_usd", "large"): 0.0005,
        ("top_tier_usd", ""): 0.01,
        ("verdict", "agree"): (1 - 1 / DISAGREEING_ONE_IN) / AUDITED_ONE_IN,
        ("verdict", "disagree"): 1 / DISAGREEING_ONE_IN / AUDITED_ONE_IN,
    }
    cost = BaselineCost(0.005, 0.005, 0.005, 0.005)
    sample = replace(BaselineSample(cost, None), measured=cost)
    for share, terms in (
        (0.6, get_request_terms(BaselineRecord(cost, is_measured=False), 0.01)),
        (0.6 / AUDITED_ONE_IN, get_sample_terms(sample, 1 / AUDITED_ONE_IN)),
    ):
        amounts |= {("baseline", name): share * value for name, value in terms}
    return amounts


def list_workload_ids(route):
    return [f"w-{FIRST_WORKLOAD_NUMBER + index}" for index in range(WORKLOAD_COUNTS[route])]


def add_workloads(database, name, route):
    """Add the workloads that the seeded rows name, once the proxy has stepped the route."""

    def build_update(managed):
        transition = RouteTransition(route, managed, time.time())
        for index, workload_id in enumerate(list_workload_ids(name)):
            if workload_id not in managed.workloads:
                shingles = hash_shingles(tokenize_text(generate_text(100 + index)))
                template = build_template(Partition("system"), [shingles], [])
                transition.add_workload(workload_id, replace(template, id=workload_id))
                transition.refresh_plan(workload_id)
        return transition.build_update()

    def has_state():
        with database.open_connection() as connection:
            return workloads.read_record(connection, name).managed.state

    wait_until(has_state)
    workloads.change_route(database, name, build_update)


def generate_endpoints(proxy, requests):
    """Yield each path with a predicate that its response contains data."""
    data, route = "/ui/data/", "?route=auto"

    def has_every_workload(response):
        statuses = response.json()["routes"]["auto"]["workloads"].values()
        return sum(bool(status["regression"]) for status in statuses) == MAX_WORKLOADS

    yield "/admin/status", has_every_workload
    yield "/metrics", lambda response: "tierwise_disagreement_ratio{" in response.text
    yield f"{data}routes", lambda response: response.json()["routes"]
    for seconds in ("&seconds=3600", "&seconds=604800", "&seconds=2592000", ""):
        yield f"{data}timeline{route}{seconds}", lambda response: response.json()["periods"]
    yield f"{data}scores{route}", lambda response: response.json()[0]["bands"]
    for query in ("", f"&before={requests // 2}", f"&workload={list_workload_ids('auto')[-1]}"):
        yield (
            f"{data}disagreements{route}{query}",
            lambda response: response.json()["cases"][0]["texts"],
        )
    yield f"{data}requests{route}", lambda response: response.json()
    case = proxy.admin.get(f"{data}disagreements{route}").json()["cases"][0]
    yield f"{data}request?id={case['request']['id']}", lambda response: response.json()["texts"]
    yield f"{data}sheet{route}", lambda response: response.json()["case"]


def get_cpu_ms(servers):
    seconds = 0
    for process in [member for server in servers for member in (server, *server.children())]:
        with suppress(psutil.NoSuchProcess):
            seconds += sum(process.cpu_times()[:4])
    return 1000 * seconds


def find_postmaster(database):
    with database.open_connection() as connection:
        return psutil.Process(connection.scalar(sa.text("SELECT pg_backend_pid()"))).parent()


def measure_endpoints(proxy, servers, requests):
    """Print a table and return the slowest median. CPU time is that of the proxy and database."""
    started_at = time.perf_counter()
    proxy.admin.post("/ui/data/sheet?route=auto").raise_for_status()
    print(f"drawing a sheet took {1000 * (time.perf_counter() - started_at):.0f} ms\n")
    print(f"{'first':>7}{'median':>8}{'slowest':>9}{'CPU':>6}  ms, of {REPEATS} requests")
    medians = []
    for path, has_data in generate_endpoints(proxy, requests):
        times, initial_cpu_ms = [], get_cpu_ms(servers)
        for _ in range(REPEATS):
            started_at = time.perf_counter()
            response = proxy.admin.get(path).raise_for_status()
            times.append(1000 * (time.perf_counter() - started_at))
        cpu_ms = (get_cpu_ms(servers) - initial_cpu_ms) / REPEATS
        assert has_data(response), path
        medians.append(statistics.median(times))
        print(
            f"{times[0]:7.0f}{medians[-1]:8.0f}{max(times):9.0f}{cpu_ms:6.0f}  {path}", flush=True
        )
    return max(medians)


def measure_commands(proxy):
    """Print a table. Each time includes the start of the interpreter."""
    workload_id = list_workload_ids("auto")[-1]
    request_id = proxy.admin.get("/ui/data/requests?route=auto").json()[0]["id"]
    print(f"\n{'median':>15}{'CPU':>15}  ms, of {COMMAND_REPEATS} runs")
    for command, expected_text in (
        ("status", "auto: "),
        ("workloads list", workload_id),
        ("report --route auto", "Wrote"),
        (f"explain {request_id}", "small"),
    ):
        times, initial_cpu_s = [], sum(os.times()[2:4])
        for _ in range(COMMAND_REPEATS):
            started_at = time.perf_counter()
            result = proxy.run(*command.split())
            times.append(1000 * (time.perf_counter() - started_at))
        cpu_ms = 1000 * (sum(os.times()[2:4]) - initial_cpu_s) / COMMAND_REPEATS
        assert expected_text in result.stdout, result.stderr
        print(f"{statistics.median(times):15.0f}{cpu_ms:15.0f}  tierwise {command}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("database", choices=["sqlite", "postgresql"])
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--directory", type=Path, help="keeps a SQLite ledger for the next run")
    options = parser.parse_args()
    with ExitStack() as stack:
        upstream = stack.enter_context(ScriptedUpstream())
        config = {
            "simulated": True,
            "models": {name: upstream.build_model(name) for name in ("small", "large")},
            "routes": {name: build_gated_route() for name in ROUTE_SHARES},
            "retention": {"text_days": 90},
        }
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tierwise-views-")))
        ledger_file = (options.directory or directory).resolve() / "tierwise.db"
        ledger_file.parent.mkdir(parents=True, exist_ok=True)
        url, is_seeded = f"sqlite:///{ledger_file}", ledger_file.exists()
        if options.database == "postgresql":
            url, is_seeded = stack.enter_context(Postgres()).create_database(), False
        database = open_database(url)
        if is_seeded:
            # The upstream's new port would otherwise start a new epoch, which has no audits.
            with database.begin_transaction() as connection:
                for table in (tables.routes, tables.workloads):
                    connection.execute(table.delete())
        else:
            LedgerSeeder(database, options.requests).seed_tables()
        servers = [] if database.is_sqlite else [find_postmaster(database)]
        print(f"{options.requests:,} simulated requests in {options.database}", flush=True)
        proxy = stack.enter_context(Proxy(directory, config, TIERWISE_DATABASE=url))
        for name, route in Config.model_validate(config).routes.items():
            add_workloads(database, name, route)
        database.close()
        slowest = measure_endpoints(
            proxy, [psutil.Process(proxy.process.pid), *servers], options.requests
        )
        measure_commands(proxy)
    print(f"\nThe slowest endpoint's median is {slowest:.0f} ms, against a target of {TARGET_MS}.")
    print(f"The machine's load average was {psutil.getloadavg()[0]:.1f}.")
    sys.exit(slowest >= TARGET_MS)


if __name__ == "__main__":
    main()
