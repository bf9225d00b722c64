"""Reads the traffic and audit queue figures that a route's step takes as input."""

import sqlalchemy as sa
from msgspec.structs import replace

from tierwise.autopilot.state import (
    RequestTotals,
    TrafficSnapshot,
)
from tierwise.core.decision import AttemptReason
from tierwise.routing.cascade import REJECTION_REASONS
from tierwise.runtime.runtime_config import CompiledRoute
from tierwise.store import audit_queue, audit_results, baselines, tallies
from tierwise.store.ledger import CACHED_REASON
from tierwise.store.routes import TrafficCounters
from tierwise.store.tallies import Measure, TallySums
from tierwise.store.workloads import RouteRecord


def compute_counters(sums: TallySums) -> TrafficCounters:
    served, failed, cancelled, cheap, serving_usd = (
        sum(sums[measure].values())
        for measure in (
            Measure.SERVED,
            Measure.FAILED,
            Measure.CANCELLED,
            Measure.CHEAP,
            Measure.SERVING_USD,
        )
    )
    return TrafficCounters(
        # Cache hits are neither scored nor sampled.
        requests=round(served - sums[Measure.REASON][CACHED_REASON]),
        cheap=round(cheap),
        serving_usd=serving_usd,
        top_tier_only_usd=baselines.estimate_baseline(sums).usd,
        rejected=round(sum(sums[Measure.REASON][reason] for reason in REJECTION_REASONS)),
        row_count=round(served + failed + cancelled),
    )


def build_snapshot(
    sums: TallySums, counters: TrafficCounters, before: TrafficCounters, now: float
) -> TrafficSnapshot:
    # A cancelled request has no tier if none had begun to respond.
    failed = sum(sums[Measure.FAILED].values()) + sums[Measure.CANCELLED][""]
    return TrafficSnapshot(
        now,
        requests=counters.requests - before.requests,
        cheap=counters.cheap - before.cheap,
        serving_usd=counters.serving_usd - before.serving_usd,
        top_tier_only_usd=counters.top_tier_only_usd - before.top_tier_only_usd,
        rejected=counters.rejected - before.rejected,
        totals=RequestTotals(round(sums[Measure.REASON][AttemptReason.ABSTAINED]), round(failed)),
    )


def read_workload_traffic(
    connection: sa.Connection, route: str, record: RouteRecord, now: float
) -> tuple[dict[str, TrafficSnapshot], dict[str, TrafficCounters]]:
    """Return the snapshot and the counters of each workload that has new ledger rows."""
    before = record.workload_counters
    row_counts = tallies.read_request_counts(connection, route) if before else {}
    changed_ids = [key for key in before if row_counts.get(key, 0) != before[key].row_count]
    traffic, counters = {}, {}
    for key, sums in tallies.read_workload_totals(connection, route, changed_ids).items():
        counters[key] = compute_counters(sums)
        traffic[key] = build_snapshot(sums, counters[key], before[key], now)
    return traffic, counters


def add_queue_figures(
    connection: sa.Connection, compiled_route: CompiledRoute, snapshot: TrafficSnapshot
) -> TrafficSnapshot:
    name, now = compiled_route.name, snapshot.now
    pending, oldest_s = audit_results.read_backlog(connection, name, now)
    leased = audit_results.count_leased(connection, name, now)
    snapshot = replace(snapshot, pending=pending, oldest_pending_s=oldest_s, leased=leased)
    if compiled_route.route.audit.daily_usd is None:
        return snapshot
    return replace(
        snapshot,
        audit_usd_today=audit_queue.read_daily_spend(connection, name, now),
        typical_audit_usd=audit_queue.read_typical_cost(connection, name, now) or 0.0,
    )
