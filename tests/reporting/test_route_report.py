import re

import pytest
from msgspec.structs import replace

from tests.labeling.test_sheet import CONFIG
from tests.support.audit_rows import build_audited_request, store_audits
from tierwise.autopilot.progress import ShadowEstimate
from tierwise.core.formatting import format_percent
from tierwise.lab.report import route_report
from tierwise.lab.report.render import ChartAxis, write_report
from tierwise.reporting.judge_reason import replace_positions
from tierwise.reporting.status import read_status
from tierwise.store.engine.migrate import open_database


@pytest.fixture
def database(tmp_path):
    return open_database(f"sqlite:///{tmp_path}/tierwise.db")


def build_metrics(database):
    report = route_report.build_route_report(database, CONFIG, "auto")
    return {metric.name: metric for metric in report.figures}


def test_report_counts_only_audits_behind_estimate(database):
    store_audits(database, [build_audited_request(epoch=epoch) for epoch in [0] * 7 + [1] * 3])
    assert build_metrics(database)["Tolerance"].note == "3 audits"


@pytest.mark.parametrize(("saving", "effect"), [(0.6, "save 60% net"), (-0.1, "cost 10% more")])
def test_observing_route_reports_effect_of_serving(database, monkeypatch, saving, effect):
    status = read_status(database, CONFIG)
    route = status.routes["auto"]
    route.mode, route.observed = "observe", ShadowEstimate(50, 0.8, saving)
    route.net_saving = replace(route.net_saving, share=-0.028)
    monkeypatch.setattr(route_report, "read_status", lambda *_: status)
    assert route_report.build_route_report(database, CONFIG, "auto").verdict.startswith(
        f"Serving would answer 80% cheaply and {effect}. Observing costs 2.8% more"
    )


def test_score_ticks_near_one_are_distinct(database, tmp_path):
    store_audits(database, [build_audited_request(score=1 - n * 1e-8) for n in range(11)])
    write_report(route_report.build_route_report(database, CONFIG, "auto"), tmp_path / "r.html")
    for chart in (tmp_path / "r.html").read_text().split("<svg")[1:3]:
        labels = re.findall(r'text-anchor="middle">([\d.]+)<', chart)
        assert len(set(labels)) == len(labels) >= 3


@pytest.mark.parametrize("format_value", [format_percent, "{:.2f}".format])
def test_ticks_are_distinct_under_rounding_formatter(format_value):
    labels = [label for _, label in ChartAxis([0.9999, 1], 300, 0).format_ticks(format_value)]
    assert len(set(labels)) == len(labels) == 6


@pytest.mark.parametrize(
    ("reason", "expected"),
    [
        ("Answer 2 omits the tax.", "The reference omits the tax."),
        (
            "answer_2 errs, unlike answer_1. (the cheap response was answer_2)",
            "The cheap response errs, unlike the reference.",
        ),
        (
            "only with the reference as answer 1: The second answer errs",
            "The cheap response errs (only when the reference was shown first)",
        ),
        ("Answer 1 gives the answer 2.", "The cheap response gives the answer 2."),
        ("They answer 1.5 and answer 12.", "They answer 1.5 and answer 12."),
    ],
)
def test_judge_positions_become_names(reason, expected):
    assert replace_positions(reason) == expected
