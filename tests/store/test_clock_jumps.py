"""Retention under a clock that jumps, and after downtime."""

import time
from contextlib import closing

import pytest
import sqlalchemy as sa

from tests.store.test_store import build_sampled_request, count_rows, record_requests
from tierwise.config.schema import Config
from tierwise.core.units import DAY_S
from tierwise.store.engine import tables
from tierwise.store.engine.migrate import open_database
from tierwise.store.text.retention import apply_retention
from tierwise.store.uptime import Uptime

CONFIG = Config(
    models={"m": {"url": "http://localhost/v1", "model": "m"}},
    retention={"text_days": 2, "request_days": 20},
)
START = time.time() - 500 * DAY_S


@pytest.fixture
def database(database_url):
    with closing(open_database(database_url)) as opened:
        yield opened


def run_retention(database, *days):
    """Returns the row counts of `requests` and `texts`."""
    for day in days:
        apply_retention(database, CONFIG, START + day * DAY_S)
    return count_rows(database, tables.requests), count_rows(database, tables.texts)


def list_half_days(first_day, last_day):
    return [half_day / 2 for half_day in range(2 * first_day, 2 * last_day + 1)]


def test_rows_expire_on_time_in_normal_running(database):
    record_requests(database, build_sampled_request(START + 100))
    assert run_retention(database, *list_half_days(0, 2)) == (1, 1)
    assert run_retention(database, 2.1) == (1, 0)
    assert run_retention(database, *list_half_days(3, 20)) == (1, 0)
    assert run_retention(database, 20.1) == (0, 0)


@pytest.mark.parametrize("has_uptime_record", [True, False])
def test_gap_expires_text_but_adds_no_age_to_ledger(database, has_uptime_record):
    record_requests(
        database, build_sampled_request(START - 5 * DAY_S), build_sampled_request(START - 100)
    )
    if has_uptime_record:
        run_retention(database, 0)
    record_requests(database, build_sampled_request(START + 91 * DAY_S))
    assert run_retention(database, 91) == (3, 1)
    with database.open_connection() as connection:
        hourly = sa.select(tables.tallies.c.start).where(tables.tallies.c.span == 3600)
        assert min(connection.scalars(hourly)) <= START - 5 * DAY_S
    assert run_retention(database, *list_half_days(91, 105)) == (3, 0)
    assert run_retention(database, *list_half_days(105, 107)) == (2, 0)


@pytest.mark.parametrize("wrong_day", [91, 400, -10_000])
def test_retention_is_on_time_again_after_clock_is_corrected(database, wrong_day):
    record_requests(database, build_sampled_request(START + 100))
    assert run_retention(database, 0, 0.5, wrong_day, wrong_day + 0.1, 1)[0] == 1
    assert run_retention(database, *list_half_days(1, 20))[0] == 1
    assert run_retention(database, 20.1)[0] == 0


@pytest.mark.parametrize(("age_s", "expected"), [(5, 105), (15, 55), (25, 5), (50, -20)])
def test_cutoff_skips_gaps_and_future_intervals(age_s, expected):
    uptime = Uptime(110, ((0, 10), (50, 60), (100, 110), (500, 900)))
    assert uptime.compute_cutoff(age_s) == expected
