"""The durable audit queue. Workers lease rows, and each row gets exactly one result."""

from collections.abc import Collection, Sequence
from statistics import fmean

import sqlalchemy as sa
from msgspec import Struct
from msgspec.structs import replace

from tierwise.auditing.budget import compute_reservation, has_budget
from tierwise.autopilot.state import WHOLE_ROUTE
from tierwise.core.audit_records import AuditResult
from tierwise.core.units import DAY_S, count_text_bytes
from tierwise.store import audit_results, baselines, failures, tallies
from tierwise.store.engine.database import encode_json
from tierwise.store.engine.tables import AuditState, audits, routes, texts
from tierwise.store.tallies import Measure, TallyIncrements
lazy from tierwise.store.ledger import CallRecord

LEASE_S = 15.0  # renewed while the worker runs
_ERASED = "erased"  # in `audits.tried_by`, for a leased audit whose text has been erased
MAX_TEXT_LENGTH = 32 * 2**20  # held by one worker, whose audits each make several copies


class SampledRequest(Struct):
    request_id: str
    at: float
    route: str
    fallback: AuditResult  # the result if the audit cannot be completed
    exchange: str | None
    workload: str = WHOLE_ROUTE  # the owner of the plan that sampled it
    client: str | None = None
    end_user: str | None = None


class AuditLease(Struct, frozen=True):
    seq: int
    request_id: str
    at: float
    route: str
    attempt_count: int
    cost_usd: float  # of the earlier attempts
    fallback: AuditResult
    exchange: str | None  # None once the text has expired
    budget_usd: float | None = None  # the spending limit of this attempt, under `daily_usd`
    reference_caches: bool = False
    workload: str = WHOLE_ROUTE
    client: str | None = None


class AuditAttempt(Struct, frozen=True):
    lease: AuditLease
    result: AuditResult
    calls: Sequence[CallRecord] = ()
    review: str | None = None
    retry_delay_s: float | None = None  # None makes `result` final
    is_over_budget: bool = False


def enqueue_audits(connection: sa.Connection, samples: Sequence[SampledRequest]) -> None:
    rows = [
        {
            "request_id": sample.request_id,
            "at": sample.at,
            "route": sample.route,
            "workload": sample.workload,
            "client": sample.client,
            "end_user": sample.end_user,
            "state": AuditState.PENDING,
            "available_at": 0.0,
            "tries": 0,
            "reserve_usd": 0.0,
            "cost_usd": 0.0,
            "finding": encode_json(sample.fallback),
            "epoch": sample.fallback.stamp.epoch,
            "probability": sample.fallback.selection.probability,
        }
        for sample in samples
    ]
    if rows:
        connection.execute(_INSERT_AUDIT, rows)
    if text_rows := [
        {"request_id": sample.request_id, "exchange": sample.exchange}
        for sample in samples
        if sample.exchange
    ]:
        connection.execute(_INSERT_TEXT, text_rows)


def read_daily_spend(connection: sa.Connection, route: str, now: float) -> float:
    spent = tallies.read_sums_since(connection, route, [Measure.AUDIT_USD], now - now % DAY_S)
    return sum(spent[Measure.AUDIT_USD].values())


def has_available_audit(connection: sa.Connection, route: str, now: float) -> bool:
    """Check for an unleased audit without taking a lock."""
    return connection.scalar(_SELECT_ANY, {"name": route, "now": now}) is not None


def lease_audits(
    connection: sa.Connection,
    route: str,
    limit: int,
    daily_usd: float | None,
    now: float,
    text_budget: int = MAX_TEXT_LENGTH,
) -> list[AuditLease]:
    """Lease the oldest available audits, up to `limit` and within `daily_usd`.

    It stops after the one that uses up `text_budget`, in bytes.
    """
    values = {"name": route, "now": now, "limit": limit}
    if daily_usd is not None:
        connection.execute(sa.select(routes.c.name).where(routes.c.name == route).with_for_update())
    rows = connection.execute(_SELECT_OLDEST, values).all()
    budgets: Sequence[float | None] = [None] * len(rows)
    if daily_usd is not None:
        retries = [row.tries > 0 for row in rows]
        budgets = _reserve_budgets(connection, route, retries, daily_usd, now)
    leases = []
    for row, budget_usd in zip(rows, budgets, strict=False):
        if text_budget <= 0:
            break
        exchange = connection.scalar(_SELECT_TEXT, {"id": row.request_id})
        columns = row.seq, row.request_id, row.at, row.route, row.tries, row.cost_usd
        fallback = audit_results.decode_result(row.finding)
        leases.append(
            AuditLease(*columns, fallback, exchange, budget_usd, False, row.workload, row.client)
        )
        text_budget -= count_text_bytes(exchange)
    if leases:
        claim = {"available_at": now + LEASE_S}
        changes = [
            {"id": lease.seq, "reserve_usd": lease.budget_usd or 0.0, **claim} for lease in leases
        ]
        connection.execute(_UPDATE_AUDIT, changes)
    if any(lease.fallback.baseline and lease.fallback.baseline.cache for lease in leases):
        caches = baselines.fit_model(tallies.read_totals(connection, route)).reference_caches
        leases = [replace(lease, reference_caches=caches) for lease in leases]
    return leases


def read_typical_cost(connection: sa.Connection, route: str, now: float) -> float | None:
    """Return the mean cost of the route's latest audits today, or None before the first."""
    costs = [
        max(row.cost_usd, row.reserve_usd)
        for state in (AuditState.DONE, AuditState.APPLIED)
        for row in connection.execute(_SELECT_LATEST_COSTS, {"name": route, "state": state})
        if row.available_at >= now - now % DAY_S
    ]
    return fmean(costs) if costs else None


def _reserve_budgets(
    connection: sa.Connection, route: str, retries: Sequence[bool], daily_usd: float, now: float
) -> list[float]:
    """Return a budget for each leading audit that fits beside those that workers hold."""
    # Read first: an audit that finishes between the two reads is then counted twice, not never.
    reserved_usd = connection.scalar(_SELECT_RESERVED_USD, {"name": route, "now": now}) or 0.0
    spent_usd = read_daily_spend(connection, route, now)
    typical_usd = read_typical_cost(connection, route, now)
    budgets: list[float] = []
    if has_budget(daily_usd, spent_usd, typical_usd or 0.0):
        for is_retry in retries:
            budget_usd = compute_reservation(daily_usd - spent_usd, typical_usd, is_retry)
            reserved_usd += budget_usd
            if reserved_usd > daily_usd - spent_usd:
                break
            budgets.append(budget_usd)
    return budgets


def renew_leases(connection: sa.Connection, seqs: Collection[int], until: float) -> None:
    if seqs:
        connection.execute(_RENEW_LEASES, {"seqs": list(seqs), "until": until})


def cancel_audits(connection: sa.Connection, request_ids: Collection[str], now: float) -> int:
    """Complete the pending audits of erased requests without a verdict, and return their count.

    A running audit keeps its verdict. Disagreements take longer to judge, so discarding running
    audits would bias the estimate.
    """
    query = (
        sa.select(audits.c.seq, audits.c.finding, _IS_AVAILABLE.label("is_available"))
        .where(audits.c.request_id.in_(request_ids), audits.c.state == AuditState.PENDING)
        .order_by(audits.c.seq)
        .with_for_update()
    )
    rows = connection.execute(query, {"now": now}).all()
    for row in rows:
        change = {"id": row.seq, "tried_by": _ERASED}
        if row.is_available:
            empty_result = _build_empty_result(audit_results.decode_result(row.finding))
            change |= {"state": AuditState.DONE, "finding": encode_json(empty_result)}
        connection.execute(_UPDATE_AUDIT, change)
    return len(rows)


def _build_empty_result(audit_result: AuditResult) -> AuditResult:
    """Return a result that is no evidence. A missing verdict, in contrast, counts as a loss."""
    selection = replace(audit_result.selection, label=False)
    return AuditResult(audit_result.stamp, selection, cost_usd=audit_result.cost_usd)


def _redact_erased_attempt(attempt: AuditAttempt) -> AuditAttempt:
    """Return a final attempt with no text, since an erased request cannot be retried."""
    calls = [replace(call, error_message=None) for call in attempt.calls]
    result = attempt.result if attempt.review else _build_empty_result(attempt.result)
    return replace(attempt, result=result, calls=calls, review=None, retry_delay_s=None)


def finish_attempts(
    connection: sa.Connection, worker: str, attempts: Sequence[AuditAttempt], now: float
) -> None:
    """Idempotent. If two workers ran one audit, the first result counts and both are billed."""
    if not attempts:
        return
    result = connection.execute(_LOCK_AUDITS, {"seqs": [attempt.lease.seq for attempt in attempts]})
    rows = {row.seq: row for row in result}
    erased_seqs = {seq for seq, row in rows.items() if row.tried_by == _ERASED}
    attempts = [_redact_erased_attempt(a) if a.lease.seq in erased_seqs else a for a in attempts]
    increments, changes, reviews = TallyIncrements(), [], []
    for attempt in attempts:
        row = rows.get(attempt.lease.seq)
        is_first = (
            row is not None
            and row.state == AuditState.PENDING
            and row.tries == attempt.lease.attempt_count
        )
        if is_first or row is None or row.tried_by != worker:
            _count_calls(increments, attempt, now)
        if is_first:
            changes.append(_build_row_update(attempt, worker, now))
            if attempt.retry_delay_s is None:
                lease = attempt.lease
                audit_results.count_result(
                    increments, lease.route, lease.workload, lease.at, attempt.result
                )
                reviews.append({"id": attempt.lease.request_id, "review": attempt.review})
    for statement, values in ((_UPDATE_AUDIT, changes), (_UPDATE_REVIEW, reviews)):
        if values:
            connection.execute(statement, values)
    increments.write_tallies(connection)
    failures.record_call_results(
        connection, ((attempt.lease.route, attempt.calls) for attempt in attempts), now
    )


def _count_calls(increments: TallyIncrements, attempt: AuditAttempt, now: float) -> None:
    route, workload, client = attempt.lease.route, attempt.lease.workload, attempt.lease.client
    for call in attempt.calls:
        increments.get_amounts(route, now, workload)[Measure.AUDIT_USD, call.model] += call.cost_usd
        increments.get_daily_usage(route, now, workload, client or "").audit_usd += call.cost_usd


def _build_row_update(attempt: AuditAttempt, worker: str, now: float) -> dict[str, object]:
    is_final, cost_usd = (
        attempt.retry_delay_s is None,
        attempt.lease.cost_usd + attempt.result.cost_usd,
    )
    audit_result = (
        replace(attempt.result, cost_usd=cost_usd) if is_final else attempt.lease.fallback
    )
    return {
        "id": attempt.lease.seq,
        "state": AuditState.DONE if is_final else AuditState.PENDING,
        "available_at": now + (attempt.retry_delay_s or 0),
        "tries": attempt.lease.attempt_count + 1,
        "tried_by": worker,
        # The full cost is unknown, so it is estimated as twice the exceeded budget.
        "reserve_usd": 2 * (attempt.lease.budget_usd or 0) * attempt.is_over_budget,
        "cost_usd": cost_usd,
        "finding": encode_json(audit_result),
        "tier": audit_result.tier,
        "score": audit_result.score,
        "verdict": audit_results.get_indexed_verdict(audit_result) if is_final else None,
        "label_campaign": audit_result.stamp.campaign if audit_result.label else None,
    }


# Statements are built once: building one costs more than running it.
_IS_PENDING = (audits.c.state == AuditState.PENDING) & (audits.c.route == sa.bindparam("name"))
_NOW = sa.bindparam("now", type_=sa.Double)
# No lease is that long: the clock has been set back since.
_IS_AVAILABLE = (audits.c.available_at <= _NOW) | (audits.c.available_at > _NOW + 4 * LEASE_S)
_MATCHES_SEQS = audits.c.seq.in_(sa.bindparam("seqs", expanding=True))
_INSERT_AUDIT, _INSERT_TEXT = audits.insert(), texts.insert()
_SELECT_ANY = sa.select(audits.c.seq).where(_IS_PENDING, _IS_AVAILABLE).limit(1)
_SELECT_OLDEST = (
    sa.select(*audits.c["seq", "request_id", "at", "route", "tries", "cost_usd", "finding"])
    .add_columns(audits.c.workload, audits.c.client)
    .where(_IS_PENDING, _IS_AVAILABLE)
    .order_by(audits.c.seq)
    .limit(sa.bindparam("limit", type_=sa.Integer))
    .with_for_update(skip_locked=True)
)
_SELECT_TEXT = sa.select(texts.c.exchange).where(texts.c.request_id == sa.bindparam("id"))
_SELECT_RESERVED_USD = sa.select(sa.func.sum(audits.c.reserve_usd)).where(
    _IS_PENDING, ~_IS_AVAILABLE
)
_SELECT_LATEST_COSTS = (
    sa.select(*audits.c["cost_usd", "reserve_usd", "available_at"])
    .where(audits.c.state == sa.bindparam("state"), audits.c.route == sa.bindparam("name"))
    .order_by(audits.c.seq.desc())
    .limit(20)
)
_RENEW_LEASES = audits.update().where(_MATCHES_SEQS).values(available_at=sa.bindparam("until"))
_LOCK_AUDITS = (
    sa.select(*audits.c["seq", "state", "tries", "tried_by"])
    .where(_MATCHES_SEQS)
    .order_by(audits.c.seq)
    .with_for_update()
)
_UPDATE_AUDIT = audits.update().where(audits.c.seq == sa.bindparam("id"))
_UPDATE_REVIEW = texts.update().where(texts.c.request_id == sa.bindparam("id"))
