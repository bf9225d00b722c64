import time

import pytest

from tests.support.audit_rows import build_audited_request, store_audits
from tests.support.proxy import build_gated_route
from tierwise.core.units import DAY_S
from tierwise.reporting import disagreements, scores, timeline
from tierwise.routing.route import Route
from tierwise.store import ledger, verdicts
from tierwise.store.audit_results import read_verdict_counts
from tierwise.store.engine import tables
from tierwise.store.engine.migrate import open_database

NOW = time.time() // DAY_S * DAY_S + 43_200


@pytest.fixture
def database(database_url):
    return open_database(database_url)


def build_audits(agreeing, disagreeing, **settings):
    return [
        build_audited_request(v, **settings)
        for v in ["agree"] * agreeing + ["disagree"] * disagreeing
    ]


def store_events(database, *events):
    rows = [{"at": at, "kind": kind} for at, kind in events]
    with database.begin_transaction() as connection:
        connection.execute(
            tables.events.insert().values(route="auto", message="", evidence="{}"), rows
        )


def read_timeline(database, seconds=None):
    with database.open_connection() as connection:
        return timeline.read_timeline(connection, "auto", 0.15, seconds, NOW)


def test_timeline_step_scales_with_time_range(database):
    assert read_timeline(database).periods == []
    store_audits(database, [build_audited_request(at=NOW - 90 + 5 * n) for n in range(12)])
    minute = read_timeline(database)
    assert (minute.start, minute.end, minute.step_s) == (NOW - 90, NOW - 30, 10)
    assert [period.served_by for period in minute.periods] == [{"small": 2}] * 6
    store_audits(database, [build_audited_request(at=NOW - day * DAY_S) for day in range(1, 61)])
    months = read_timeline(database)
    assert (months.step_s, len(months.periods)) == (DAY_S, 61)
    saved = sum(period.top_tier_only_usd - period.serving_usd for period in months.periods)
    assert saved == pytest.approx(72 * 0.009)
    assert sum(period.served_by["small"] for period in read_timeline(database, 3600).periods) == 12


def test_timeline_pools_weighted_audits_within_incident_boundaries(database):
    healthy = [audit for n in range(4) for audit in build_audits(10, 0, at=NOW - 100 + 10 * n)]
    surge = build_audits(10, 0, at=NOW - 60) + build_audits(0, 10, at=NOW - 60, probability=0.2)
    after = build_audits(4, 0, at=NOW - 12, epoch=2) + build_audits(0, 9, at=NOW - 12, epoch=0)
    store_audits(database, healthy + surge + after)
    store_events(database, (NOW - 55, "breach"), (NOW - 15, "resolved"), (NOW - 5, "blind"))
    result = read_timeline(database)
    assert [(p.start - NOW, p.end - NOW, p.disagreement.n) for p in result.pools] == [
        (-100, -80, 20),
        (-80, -60, 20),
        (-60, -50, 20),
        (-20, -10, 4),
    ]
    assert [pool.disagreement.value for pool in result.pools] == pytest.approx([0, 0, 0.2, 0])
    assert result.spells == [
        timeline.IncidentInterval("breach", NOW - 55, NOW - 15),
        timeline.IncidentInterval("blind", NOW - 5),
    ]


def test_timeline_sums_the_verdicts_of_all_workloads(database):
    counts = {"": (3, 0), "w-a": (4, 1), "w-b": (0, 2)}
    for workload, (agree_count, disagree_count) in counts.items():
        audits = build_audits(agree_count, disagree_count, at=NOW - 60)
        for _, sample in audits:
            sample.workload = workload
        store_audits(database, audits)
    [pool] = read_timeline(database).pools
    assert (pool.disagreement.n, pool.disagreement.value) == (10, pytest.approx(0.3))
    with database.open_connection() as connection:
        actual = read_verdict_counts(connection, "auto", dict.fromkeys(counts, 1), NOW - 3600)
    assert {key: (c.agree.count, c.disagree.count) for key, c in actual.items()} == counts


def test_score_bands_group_ties_and_separate_versions(database):
    old = build_audits(0, 5, at=NOW - 100, score=0.95)
    low = [
        build_audited_request("disagree" if n < 10 else "agree", at=NOW, score=0.8 + n / 1000)
        for n in range(40)
    ]
    store_audits(database, old + low + build_audits(80, 0, at=NOW, score=1.0, probability=0.1))
    store_events(database, (NOW - 50, "certified"))
    with database.open_connection() as connection:
        gates = scores.read_scores(
            connection, "auto", Route.model_validate(build_gated_route()), NOW + 9
        )
    assert [(gate.present, gate.last) for gate in gates] == [(True, NOW), (False, NOW - 100)]
    bands = [(b.lowest, b.highest, b.share, b.disagreement.value) for b in gates[0].bands]
    assert bands == [
        pytest.approx((0.8, 0.829, 0.375, 1 / 3)),
        pytest.approx((0.83, 0.839, 0.125, 0)),
        pytest.approx((1, 1, 0.5, 0)),
    ]


def test_better_responses_offset_worse_ones_in_charts_and_are_not_listed(database):
    kinds = ["agree"] * 6 + ["disagree"] + ["better"] * 3
    store_audits(database, [build_audited_request(kind, at=NOW - 20) for kind in kinds])
    route = Route.model_validate(build_gated_route())
    with database.open_connection() as connection:
        [gate] = scores.read_scores(connection, "auto", route, NOW)
        assert len(disagreements.read_disagreements(connection, "auto", None).cases) == 1
    for [sample] in (read_timeline(database).pools, gate.bands):
        regression = sample.regression
        assert (regression.estimate, regression.worse, regression.better) == pytest.approx(
            (-0.2, 0.1, 0.3)
        )


def test_score_bands_exclude_unscored_fallback_responses(database):
    store_audits(
        database, build_audits(1, 1, at=NOW, score=None) + build_audits(3, 0, at=NOW, score=0.9)
    )
    with database.open_connection() as connection:
        [gate] = scores.read_scores(
            connection, "auto", Route.model_validate(build_gated_route()), NOW + 9
        )
    assert [(band.lowest, band.share, band.disagreement.n) for band in gate.bands] == [(0.9, 1, 3)]


def test_latest_verdicts_include_every_kind(database):
    kinds = ["agree", "agree", "disagree", "agree", "missing"]
    store_audits(database, [build_audited_request(kind) for kind in kinds * 4])
    with database.open_connection() as connection:
        latest = verdicts.read_latest(connection, "auto", 0, 10)
    assert [audit.verdict for audit in reversed(latest)] == kinds * 2


def test_lists_sort_newest_first_and_truncate_long_text(database):
    long_request = build_audited_request("disagree", "q" * 10**6, "a" * 10**6, at=NOW)
    store_audits(
        database,
        [
            build_audited_request("disagree", at=NOW - 1),
            build_audited_request(route="other", at=NOW + 1),
            long_request,
        ],
    )
    with database.open_connection() as connection:
        page = disagreements.read_disagreements(connection, "auto", None)
        assert [entry.at for entry in ledger.read_latest_entries(connection, "auto", 5, 3)] == [
            NOW,
            NOW - 1,
        ]
        assert ledger.read_latest_entries(connection, "auto", 5, 1) == []
    assert ([case.request.at for case in page.cases], page.older) == ([NOW, NOW - 1], None)
    texts = page.cases[0].texts
    for text in (texts.question, texts.conversation[0].text, texts.answers["small"]):
        assert len(text) < 50_000 and "characters left out" in text
