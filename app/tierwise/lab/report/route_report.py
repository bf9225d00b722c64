"""Builds a live route's report. Curves use the latest audits, each weighted by 1/π."""

import time
from collections.abc import Iterator, Sequence
from itertools import groupby

from tierwise.config.schema import Config
from tierwise.core.formatting import format_percent, format_timestamp, format_usd
from tierwise.lab.report.document import (
    ChartPoint,
    ChartSeries,
    ReportBar,
    ReportChart,
    ReportDocument,
    ReportMetric,
    ReportSection,
    ReportSeverity,
    to_chart_point,
)
from tierwise.reporting import summary
from tierwise.reporting.status import RouteStatus, read_status
from tierwise.store import verdicts, workloads
from tierwise.store.engine.database import Database
from tierwise.store.verdicts import VerdictRow, get_score

_MAX_AUDITS = 20_000
_BIN_COUNT, _MAX_CURVE_POINTS = 8, 60
_SEVERITY_BY_STATE: dict[str, ReportSeverity] = {
    "ok": ReportSeverity.GOOD,
    "breach": ReportSeverity.BAD,
    "blind": ReportSeverity.BAD,
    "failing": ReportSeverity.BAD,
    "over tolerance": ReportSeverity.BAD,
}


def build_route_report(database: Database, config: Config, name: str) -> ReportDocument:
    route, status = config.routes[name], read_status(database, config).routes[name]
    audits = _load_audits(database, name, time.time() - route.audit.window_s)
    events = [
        ["Event", "When"],
        *([event.message, format_timestamp(event.at)] for event in status.events),
    ]
    sections = [
        *_build_curve_sections(audits, status),
        _build_savings_section(status, route.last_model),
    ]
    sections += [ReportSection("Latest events", table=events)] * bool(status.events)
    state = summary.get_display_state(status)
    severity = _SEVERITY_BY_STATE.get(state, ReportSeverity.WARN)
    if severity == ReportSeverity.GOOD and (status.net_saving.share or 0) < 0:
        severity = ReportSeverity.WARN
    tiers = " → ".join(tier.model for tier in route.tiers)
    return ReportDocument(
        f"{name}: {tiers}",
        f"{status.requests:,} {'simulated ' * config.simulated}requests, "
        f"to {format_timestamp(time.time())}",
        severity,
        " ".join([*_describe_saving(status, route.last_model), f"The route's state is {state}."]),
        summary.format_headline(status, route.audit.metric),
        _build_metrics(status),
        sections,
        [
            "Disagreement is not error: both models can be wrong together.",
            "Only answers that were served cheaply are audited, so no curve shows a looser gate.",
            *(f"{note[0].upper()}{note[1:]}." for note in summary.format_notes(status)),
        ],
    )


def _describe_saving(status: RouteStatus, last_model: str) -> Iterator[str]:
    if (observed := status.observed) and observed.saving is not None:
        effect = (
            f"save {format_percent(observed.saving)} net"
            if observed.saving >= 0
            else f"cost {format_percent(-observed.saving)} more"
        )
        yield f"Serving would answer {format_percent(observed.cheap_share)} cheaply and {effect}."
    if (share := status.net_saving.share) is None:
        return
    if share >= 0:
        yield f"Saves {format_percent(share)} net."
    else:
        subject = "Observing costs" if status.mode == "observe" else "Costs"
        yield f"{subject} {format_percent(-share)} more than {last_model} alone."


def _load_audits(database: Database, name: str, since: float) -> list[VerdictRow]:
    """Return the scored audits of the current epoch, by descending score."""
    with database.open_connection() as connection:
        epochs = workloads.read_epochs(connection, name)
        rows = verdicts.read_latest(connection, name, since, _MAX_AUDITS)
    scored = (
        audit
        for audit in rows
        if audit.epoch == epochs.get(audit.workload) and audit.score is not None
    )
    return sorted(
        (audit for audit in scored if audit.verdict != "missing"), key=get_score, reverse=True
    )


def _build_metrics(status: RouteStatus) -> list[ReportMetric]:
    estimate, saving, served = (
        status.disagreement,
        status.net_saving,
        sum(status.served_by.values()),
    )
    interval = (
        f"95% interval {format_percent(estimate.low)} to {format_percent(estimate.high)}"
        if estimate
        else ""
    )
    return [
        ReportMetric("Net saving", format_usd(saving.usd), "after drafts, audits and judging"),
        ReportMetric(
            "Disagreement", format_percent(estimate.estimate) if estimate else "unknown", interval
        ),
        ReportMetric(
            "Tolerance",
            format_percent(status.tolerance),
            f"{estimate.verdicts if estimate else 0:,} audits",
        ),
        ReportMetric(
            "Served cheaply",
            format_percent(status.served_cheaply / max(served, 1)),
            f"{status.served_cheaply:,} answers",
        ),
    ]


def _build_curve_sections(audits: Sequence[VerdictRow], status: RouteStatus) -> list[ReportSection]:
    if not audits:
        return []
    total, weight, disagreement_weight = sum(1 / audit.probability for audit in audits), 0.0, 0.0
    risks, frontier = [], []
    for threshold, tied in groupby(audits, get_score):
        for audit in tied:
            weight += 1 / audit.probability
            disagreement_weight += (audit.verdict != "agree") / audit.probability
        risks.append(ChartPoint(weight / total, disagreement_weight / weight))
        frontier.append(ChartPoint(threshold, weight / total))
    step = 1 + len(risks) // _MAX_CURVE_POINTS
    tolerance = ChartSeries(
        "Tolerance", [ChartPoint(x, status.tolerance) for x in (0, 1)], "dashed"
    )
    served_series = ChartSeries(
        "Still served", frontier[::-step], "line" if len(frontier) > 1 else "dots"
    )
    risk = ChartSeries("Audited answers", risks[::-step], served_series.style)
    return [
        ReportSection(
            "Frontier",
            "How much of what is now served cheaply a stricter threshold would keep.",
            ReportChart("Threshold", "Share of cheap answers", [served_series], "{:.12g}".format),
        ),
        ReportSection(
            "Reliability",
            "The disagreement at each score, with 95% intervals.",
            ReportChart(
                "Score",
                "Disagreement",
                [ChartSeries("Audits", _bin_audits(audits), "dots")],
                "{:.12g}".format,
            ),
            narrow=True,
        ),
        ReportSection(
            "Risk and coverage",
            "The disagreement among the cheap answers that the gate is surest of.",
            ReportChart("Share of cheap answers", "Disagreement", [risk, tolerance]),
            narrow=True,
        ),
    ]


def _bin_audits(audits: Sequence[VerdictRow]) -> list[ChartPoint]:
    high, score_range = get_score(audits[0]), get_score(audits[0]) - get_score(audits[-1]) or 1
    points = []
    for _, grouped in groupby(
        audits,
        lambda audit: min(
            int((high - get_score(audit)) / score_range * _BIN_COUNT), _BIN_COUNT - 1
        ),
    ):
        bin_audits = list(grouped)
        if estimate := verdicts.estimate_from_verdicts(bin_audits):
            points.append(
                to_chart_point(sum(map(get_score, bin_audits)) / len(bin_audits), estimate)
            )
    return points


def _build_savings_section(status: RouteStatus, last_model: str) -> ReportSection:
    cost = status.cost_usd
    amounts = {
        f"{last_model} alone": cost.top_tier_only,
        "This route in all": cost.serving + cost.audit,
        "of which serving": cost.serving,
        "of which audits and learning": cost.audit,
    }
    bars = [
        ReportBar(name, usd, format_usd(usd), name != f"{last_model} alone")
        for name, usd in amounts.items()
    ]
    return ReportSection("Savings", "Serving includes the drafts that were rejected.", bars=bars)
