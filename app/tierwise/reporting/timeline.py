"""Time series of a route's traffic, cost, regression and incidents."""

import math
from bisect import bisect
from itertools import groupby
from operator import itemgetter

import sqlalchemy as sa
from msgspec import Struct

from tierwise.autopilot.state import WHOLE_ROUTE, EventKind
from tierwise.stats.intervals import Estimate, RegressionEstimate
from tierwise.stats.verdict_counts import VerdictCounts
from tierwise.store import baselines, history, tallies
from tierwise.store.audit_results import VERDICT_MEASURES, collect_verdict_counts
from tierwise.store.tallies import FINE_SPAN_S, HOUR_SPAN_S, Measure, TallySums
from tierwise.store.text.retention import FINE_RETENTION_S

_MAX_PERIODS = 96
_STEPS_S = (
    FINE_SPAN_S,
    20,
    30,
    60,
    120,
    300,
    *(hours * HOUR_SPAN_S for hours in (1, 2, 4, 8, 12, 24, 168)),
)
_COST_MEASURES = (Measure.SERVING_USD, Measure.AUDIT_USD)
_MEASURES = (
    *(Measure.SERVED, Measure.CHEAP, Measure.TOP_TIER_USD, Measure.BASELINE, *_COST_MEASURES),
    *(part for parts in VERDICT_MEASURES.values() for part in parts),
)
_CLOSING_EVENT_KINDS = {EventKind.BREACH: EventKind.RESOLVED, EventKind.BLIND: EventKind.SIGHTED}
_MAX_EVENTS = 400
# At the tolerance, a pool of audits would hold about this many disagreements.
_POOLED_DISAGREEMENTS = 3


class TimelinePeriod(Struct, frozen=True):
    start: int
    served_by: dict[str, float]
    serving_usd: float
    audit_usd: float
    top_tier_only_usd: float


class PooledEstimate(Struct, frozen=True):
    """Adjacent periods, merged until they have enough audits for a useful interval."""

    start: int
    end: int
    disagreement: Estimate
    regression: RegressionEstimate


class IncidentInterval(Struct):
    kind: str  # `breach` or `blind`
    start: float
    end: float | None = None  # None while it is open


class Timeline(Struct, frozen=True):
    start: int
    end: float
    step_s: int
    periods: list[TimelinePeriod]  # those in which anything happened
    pools: list[PooledEstimate]
    spells: list[IncidentInterval]
    certified: list[float]


def read_timeline(
    connection: sa.Connection,
    route: str,
    tolerance: float,
    seconds: int | None,
    now: float,
    metric: str = "regression",
) -> Timeline:
    """Return the last `seconds`, or all retained traffic if it is None."""
    since, end = (now - seconds, now) if seconds else _read_traffic_range(connection, route, now)
    span = FINE_SPAN_S if since >= now - FINE_RETENTION_S else HOUR_SPAN_S
    min_step = max(span, (end - since) / _MAX_PERIODS)
    step = next((step for step in _STEPS_S if step >= min_step), _STEPS_S[-1])
    start = int(since - since % step)
    series = history.read_series(connection, route, _MEASURES, span=span, step=step, since=start)
    workload_ids = tallies.read_request_counts(connection, route)
    workload_totals = tallies.read_workload_totals(connection, route, [WHOLE_ROUTE, *workload_ids])
    totals = workload_totals.pop(WHOLE_ROUTE)
    model = baselines.fit_model(totals)
    # Periods have no sums by workload, so each cheap request gets the mean of their correction.
    correction_usd = (
        baselines.estimate_baselines(totals, workload_totals)[0].usd
        - baselines.estimate_baseline(totals, model).usd
    ) / (totals[Measure.CHEAP][""] or math.inf)
    periods = [
        TimelinePeriod(
            at,
            dict(sums[Measure.SERVED]),
            sum(sums[Measure.SERVING_USD].values(), 0.0),
            sum(sums[Measure.AUDIT_USD].values(), 0.0),
            baselines.estimate_baseline(sums, model).usd + correction_usd * sums[Measure.CHEAP][""],
        )
        for at, sums in series.items()
    ]
    incidents = [
        incident
        for incident in _read_incident_intervals(connection, route)
        if (incident.end or now) >= start
    ]
    pools = _build_pooled_estimates(
        series, step, incidents, _POOLED_DISAGREEMENTS / tolerance, is_signed=metric == "regression"
    )
    issued = history.read_event_times(connection, route, [EventKind.CERTIFIED], _MAX_EVENTS)
    certified = [at for at, _, _ in issued if at >= start]
    # Audits lag their requests, so an incident can open after the last request.
    end = max([end, *certified, *(incident.start for incident in incidents)])
    return Timeline(start, end, step, periods, pools, incidents, certified)


def _read_traffic_range(connection: sa.Connection, route: str, now: float) -> tuple[float, float]:
    since, until = history.read_time_range(connection, route, HOUR_SPAN_S) or (now, now)
    if since >= now - FINE_RETENTION_S:
        since, until = history.read_time_range(connection, route, FINE_SPAN_S) or (now, now)
    return min(since, now), min(until, now)


def _read_incident_intervals(connection: sa.Connection, route: str) -> list[IncidentInterval]:
    incidents: list[IncidentInterval] = []
    for opening, closing in _CLOSING_EVENT_KINDS.items():
        open_interval, open_workloads = None, set[str]()
        for at, kind, workload in history.read_event_times(
            connection, route, [opening, closing], _MAX_EVENTS
        ):
            (open_workloads.add if kind == opening else open_workloads.discard)(workload)
            if open_workloads and open_interval is None:
                incidents.append(open_interval := IncidentInterval(kind, at))
            elif not open_workloads and open_interval:
                open_interval.end, open_interval = at, None
    return incidents


def _build_pooled_estimates(
    series: dict[int, TallySums],
    step: int,
    incidents: list[IncidentInterval],
    min_audit_count: float,
    *,
    is_signed: bool,
) -> list[PooledEstimate]:
    """No pool spans the start or end of an incident, which would average out the change."""
    # An incident's first period holds its evidence, and its last the recovered responses.
    edges = sorted(
        [incident.start for incident in incidents]
        + [incident.end - step for incident in incidents if incident.end]
    )
    audited = [
        (start, counts)
        for start, sums in series.items()
        if (counts := _collect_counts(sums)).audit_count
    ]
    pools = []
    for edge_index, segment in groupby(audited, lambda period: bisect(edges, period[0])):
        # Grouping backward from an incident separates its evidence from earlier periods.
        for run in _group_periods(
            sorted(segment, key=itemgetter(0), reverse=edge_index < len(edges)), min_audit_count
        ):
            starts, totals = [start for start, _ in run], sum((c for _, c in run), VerdictCounts())
            regression = totals.estimate_regression(is_signed=is_signed)
            if regression and (estimate := totals.estimate_disagreement()):
                pools.append(PooledEstimate(min(starts), max(starts) + step, estimate, regression))
    return sorted(pools, key=lambda pool: pool.start)


_AuditedPeriod = tuple[int, VerdictCounts]


def _group_periods(
    periods: list[_AuditedPeriod], min_audit_count: float
) -> list[list[_AuditedPeriod]]:
    runs: list[list[_AuditedPeriod]] = []
    count = min_audit_count
    for period in periods:
        if count >= min_audit_count:
            runs.append([])
            count = 0
        runs[-1].append(period)
        count += period[1].audit_count
    if len(runs) > 1 and count < min_audit_count / 2:
        runs[-2:] = [runs[-2] + runs[-1]]
    return runs


def _collect_counts(sums: TallySums) -> VerdictCounts:
    """Epoch 0 holds audits made under some other configuration."""
    labels = {label for parts in VERDICT_MEASURES.values() for label in sums[parts[0]]}
    return collect_verdict_counts(sums, sorted(labels - {"0"}))
