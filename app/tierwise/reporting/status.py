"""Each route's status, read from the database so that all replicas report the same values."""

import time

import sqlalchemy as sa
from msgspec import Struct
from msgspec.structs import astuple

from tierwise.autopilot.progress import (
    LearningStatus,
    NoiseFloor,
    RouteStatusCode,
    ShadowEstimate,
)
from tierwise.autopilot.state import RouteEvent
from tierwise.config.passthrough import PASSTHROUGH_NAME
from tierwise.config.schema import Config
from tierwise.core.audit_records import Verdict
from tierwise.core.units import DAY_S
from tierwise.reporting.workload_status import (
    NetSaving,
    WorkloadStatus,
    compute_saving,
    count_requests,
    estimate_regression,
    read_workload_report,
    round_counts,
    sum_measure,
)
from tierwise.stats.intervals import RegressionEstimate
from tierwise.store import audit_queue, audit_results, feedback, routes, tallies
from tierwise.store.engine.database import Database
from tierwise.store.failures import RecentFailures, read_recent_failures
from tierwise.store.ledger import CACHED_REASON
from tierwise.store.tallies import Measure
from tierwise.store.text import sheets

_MAX_EVENTS = 10


class AuditStatistics(Struct):
    done: int
    pending: int
    missing: int
    disagreed: int  # worse or better
    better: int
    oldest_pending_s: float
    spent_today_usd: float
    daily_usd: float | None
    judged_by_reference: bool  # the judge compares its own response, blinded and in both orders


class DisagreementEstimate(Struct):
    estimate: float
    low: float
    high: float
    verdicts: int


class TrueErrorEstimate(Struct):
    """The error rate of cheap responses, estimated from a blind labelling sheet."""

    estimate: float
    low: float
    high: float
    labels: int
    since: float  # the estimate covers the responses served from `since` to `until`
    until: float
    current: bool  # no incident has ended since, and no setting has changed


class FeedbackCounts(Struct):
    """Self-selected by clients, so these counts do not estimate a rate."""

    correct: int
    wrong: int


class CostBreakdown(Struct):
    serving: float  # last-tier responses, all drafts, and their checks
    audit: float  # references, judging and learning
    top_tier_only: float


class CacheStatistics(Struct):
    """Cache hits, which are excluded from both the cost and the baseline cost."""

    hits: int
    saved_usd: float  # the sum of their original costs


class RouteStatus(Struct):
    state: RouteStatusCode
    mode: str
    on_breach: str
    tolerance: float
    requests: int
    served_by: dict[str, int]
    served_cheaply: int  # by a tier that was not the last one at the time
    audits: AuditStatistics
    regression: RegressionEstimate | None
    disagreement: DisagreementEstimate | None  # worse plus better
    true_error: TrueErrorEstimate | None
    feedback: dict[str, FeedbackCounts]  # by the tier that served
    cost_usd: CostBreakdown
    net_saving: NetSaving
    cache: CacheStatistics
    cost_usd_by_model: dict[str, dict[str, float]]  # by purpose first
    reasons: dict[str, int]
    recent_failures: RecentFailures
    failed: int
    cancelled: int
    estimated_usage: int
    unauditable: int  # from keys that opt out of stored text
    dropped: int  # ledger rows lost while the database was unavailable
    learning: LearningStatus | None
    noise_floor: NoiseFloor | None
    observed: ShadowEstimate | None
    workloads: dict[str, WorkloadStatus]  # by id, in descending order of baseline cost
    events: list[RouteEvent]


class DirectUsage(Struct):
    """Requests that named the model and took no route."""

    requests: int
    cost_usd: float


class ServiceStatus(Struct):
    routes: dict[str, RouteStatus]
    models: dict[str, DirectUsage]
    # By `passthrough/MODEL`. Models outside the price catalog share `passthrough`, at no cost.
    passthrough: dict[str, DirectUsage]
    simulated: bool


def read_status(database: Database, config: Config) -> ServiceStatus:
    now = time.time()
    with database.open_connection() as connection:
        passthrough_names = [
            name
            for name in tallies.list_routes(connection, PASSTHROUGH_NAME)
            if name.partition("/")[0] == PASSTHROUGH_NAME
            and not (name in config.routes or name in config.models)
        ]
        return ServiceStatus(
            {name: _read_route_status(connection, name, config, now) for name in config.routes},
            {name: _read_direct_usage(connection, name) for name in config.models},
            {name: _read_direct_usage(connection, name) for name in passthrough_names},
            config.simulated,
        )


def _read_direct_usage(connection: sa.Connection, name: str) -> DirectUsage:
    sums = tallies.read_totals(connection, name)
    return DirectUsage(count_requests(sums), sum_measure(sums, Measure.SERVING_USD))


def _read_route_status(
    connection: sa.Connection, name: str, config: Config, now: float
) -> RouteStatus:
    route, text_retention_s = config.routes[name], config.retention.text_days * DAY_S
    recent = read_recent_failures(connection, name, config.models, now, text_retention_s)
    # Read before the tallies, so that no audit is seen neither as pending nor as done.
    pending, oldest_s = audit_results.read_backlog(connection, name, now)
    report = read_workload_report(connection, name, route, now, text_retention_s)
    sums = report.sums
    disagreement, progress = report.counts.estimate_disagreement(), report.progress
    verdicts = sums[Measure.VERDICT]
    different_count = verdicts[Verdict.DISAGREE] + verdicts[Verdict.BETTER]
    cost = CostBreakdown(
        sum_measure(sums, Measure.SERVING_USD),
        sum_measure(sums, Measure.AUDIT_USD),
        report.baseline.usd,
    )
    return RouteStatus(
        state=_get_route_state(report.state, recent),
        mode=route.mode,
        on_breach=route.on_breach,
        tolerance=route.tolerance,
        requests=count_requests(sums),
        served_by=round_counts(sums[Measure.SERVED]),
        served_cheaply=round(sum_measure(sums, Measure.CHEAP)),
        audits=AuditStatistics(
            done=round(verdicts[Verdict.AGREE] + different_count),
            pending=pending,
            missing=round(verdicts[Verdict.MISSING]),
            disagreed=round(different_count),
            better=round(verdicts[Verdict.BETTER]),
            oldest_pending_s=oldest_s,
            spent_today_usd=audit_queue.read_daily_spend(connection, name, now),
            daily_usd=route.audit.daily_usd,
            judged_by_reference=route.judge_model in route.reference_models,
        ),
        regression=estimate_regression(route, report.counts),
        disagreement=DisagreementEstimate(*astuple(disagreement)) if disagreement else None,
        true_error=read_true_error(connection, name),
        feedback=_count_feedback(sums),
        cost_usd=cost,
        net_saving=compute_saving(report.baseline, sums),
        cache=CacheStatistics(
            round(sums[Measure.REASON].get(CACHED_REASON, 0)),
            sum_measure(sums, Measure.CACHE_SAVED_USD),
        ),
        cost_usd_by_model={
            "serving": dict(sums[Measure.SERVING_USD]),
            "audit": dict(sums[Measure.AUDIT_USD]),
        },
        reasons=round_counts(sums[Measure.REASON]),
        recent_failures=recent,
        failed=round(sum_measure(sums, Measure.FAILED)),
        cancelled=round(sum_measure(sums, Measure.CANCELLED)),
        estimated_usage=round(sum_measure(sums, Measure.ESTIMATED)),
        unauditable=round(sum_measure(sums, Measure.PRIVATE)),
        dropped=round(sum_measure(sums, Measure.DROPPED)),
        learning=progress.learning,
        noise_floor=progress.noise_floor,
        observed=progress.observed,
        workloads=report.workloads,
        events=routes.read_latest_events(connection, name, _MAX_EVENTS),
    )


def _get_route_state(quality_state: RouteStatusCode, recent: RecentFailures) -> RouteStatusCode:
    """`breach` and `blind` outrank `failing`, so that an outage never resolves their alerts."""
    if recent.requests.failing and quality_state not in (
        RouteStatusCode.BREACH,
        RouteStatusCode.BLIND,
    ):
        return RouteStatusCode.FAILING
    return quality_state


def read_true_error(connection: sa.Connection, route: str) -> TrueErrorEstimate | None:
    sheet = sheets.find_estimated_sheet(connection, route)
    if sheet is None or (error := sheet.error) is None:
        return None
    current = sheet.epoch == routes.read_epoch(connection, route)
    return TrueErrorEstimate(
        error.value, error.low, error.high, error.n, sheet.since, sheet.at, current
    )


def _count_feedback(sums: tallies.TallySums) -> dict[str, FeedbackCounts]:
    correct, wrong = sums[feedback.MEASURES[True]], sums[feedback.MEASURES[False]]
    tiers = sorted({*correct, *wrong})
    return {tier: FeedbackCounts(round(correct[tier]), round(wrong[tier])) for tier in tiers}
