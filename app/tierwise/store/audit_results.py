"""Audit results: the monitor's input, training examples and the disagreement estimate."""

from collections.abc import Collection, Mapping

import msgspec
import sqlalchemy as sa

from tierwise.auditing.baseline import get_sample_terms
from tierwise.autopilot.state import WHOLE_ROUTE, AuditRow
from tierwise.core.audit_records import AuditResult, TrainingExample, Verdict
from tierwise.stats.intervals import WeightedCount
from tierwise.stats.verdict_counts import VerdictCounts
from tierwise.store import baselines, tallies
from tierwise.store.engine.tables import AuditState, audits
from tierwise.store.tallies import Measure, TallyIncrements, TallySums

# In `audits.verdict`, for a training example with a worse draft that was not served.
DRAFT_DISAGREEMENT = "draft_disagree"
# Each verdict's `WeightedCount` is tallied as three measures, labelled by the route's epoch, or by
# `ALL_WORKLOADS`. A workload's own sums have other measures, so that a timeline does not scan them.
VERDICT_MEASURES = {v: [f"{v}_{part}" for part in WeightedCount.__struct_fields__] for v in Verdict}
WORKLOAD_MEASURES = {v: [f"workload_{name}" for name in VERDICT_MEASURES[v]] for v in Verdict}
ALL_WORKLOADS = "workloads"

_MAX_BATCH_SIZE = 2000

decode_result = msgspec.json.Decoder(AuditResult).decode


def count_result(
    increments: TallyIncrements, route: str, workload: str, at: float, audit_result: AuditResult
) -> None:
    amounts = increments.get_amounts(route, at, workload)
    if audit_result.baseline:
        terms = get_sample_terms(audit_result.baseline, audit_result.selection.probability)
        baselines.add_terms(amounts, terms)
    if audit_result.judgement:
        verdict = audit_result.judgement.verdict
        amounts[Measure.VERDICT, verdict] += 1
        weighted_count = msgspec.structs.astuple(
            WeightedCount.from_probability(audit_result.selection.probability)
        )
        measures, label = _get_tally_key(workload, audit_result.stamp.epoch)
        keys = [(measures, label)]
        if measures is WORKLOAD_MEASURES:
            keys.append((VERDICT_MEASURES, ALL_WORKLOADS))
        for measures, label in keys:
            for measure, amount in zip(measures[verdict], weighted_count, strict=True):
                increments.get_amounts(route, at)[measure, label] += amount


def _get_tally_key(workload: str, epoch: int) -> tuple[Mapping[Verdict, list[str]], str]:
    if workload and epoch:
        return WORKLOAD_MEASURES, f"{epoch}:{workload}"
    return VERDICT_MEASURES, str(epoch)


def read_verdict_counts(
    connection: sa.Connection, route: str, epochs: Mapping[str, int], since: float
) -> dict[str, VerdictCounts]:
    """Return the verdicts of each workload in `epochs`, during that epoch and from `since` on."""
    names = [name for v in Verdict for name in (*VERDICT_MEASURES[v], *WORKLOAD_MEASURES[v])]
    sums = tallies.read_sums_since(connection, route, names, since)
    keys = {workload: _get_tally_key(workload, epoch) for workload, epoch in epochs.items()}
    return {
        workload: collect_verdict_counts(sums, [label], measures)
        for workload, (measures, label) in keys.items()
    }


def collect_verdict_counts(
    sums: TallySums,
    labels: Collection[str],
    measures: Mapping[Verdict, list[str]] = VERDICT_MEASURES,
) -> VerdictCounts:
    def sum_verdict(verdict: str) -> WeightedCount:
        count, weight, squared = (
            sum((sums[measure].get(label, 0.0) for label in labels), 0.0)
            for measure in measures[Verdict(verdict)]
        )
        return WeightedCount(round(count), weight, squared)

    return VerdictCounts(*map(sum_verdict, VerdictCounts.__struct_fields__))


def read_backlog(connection: sa.Connection, route: str, now: float) -> tuple[int, float]:
    """Return the count of pending audits, and the age of the oldest in seconds."""
    pending, oldest = connection.execute(_SELECT_BACKLOG, {"name": route}).one()
    return pending, max(now - oldest, 0.0) if pending else 0.0


def count_leased(connection: sa.Connection, route: str, now: float) -> int:
    """Count the pending audits that a worker holds or has scheduled for a retry."""
    return connection.scalar(_LEASED_COUNT, {"name": route, "now": now}) or 0


def take_completed(connection: sa.Connection, route: str) -> list[AuditRow]:
    """Mark completed audits as applied, and return them with the pending ones before them."""
    rows = connection.execute(_SELECT_UNAPPLIED, {"name": route}).all()
    if seqs := [row.seq for row in rows if row.state == AuditState.DONE]:
        connection.execute(_MARK_APPLIED, {"seqs": seqs})
    return [
        AuditRow(
            row.seq,
            decode_result(row.finding) if row.state == AuditState.DONE else None,
            row.workload,
        )
        for row in rows
    ]


def has_unapplied_example(
    connection: sa.Connection, route: str, campaign: int, count: int, workload: str = WHOLE_ROUTE
) -> bool:
    """Return whether an unapplied audit may be among the campaign's first `count` labels.

    Disagreements take longer to judge, so a fit that omitted such audits would be optimistic.
    """
    last_seq = (
        sa.select(audits.c.seq)
        .where(_is_example(workload, campaign))
        .order_by(audits.c.seq)
        .offset(count - 1)
        .limit(1)
        .correlate(None)
    )
    query = sa.select(audits.c.finding).where(
        _IS_UNAPPLIED, audits.c.workload == workload, audits.c.seq < last_seq.scalar_subquery()
    )
    results = map(decode_result, connection.scalars(query, {"name": route}).all())
    return any(result.selection.label and result.stamp.campaign == campaign for result in results)


def _is_example(workload: str, campaign: int) -> sa.ColumnElement[bool]:
    return sa.and_(
        _MATCHES_ROUTE,
        audits.c.workload == workload,
        audits.c.label_campaign == campaign,
        audits.c.state == AuditState.APPLIED,
    )


def move_audits(
    connection: sa.Connection, source: str, target: str, campaigns: Mapping[str, int]
) -> None:
    """Give `target` the unapplied audits of `source`, and the labels of `campaigns`."""
    is_current = sa.tuple_(audits.c.workload, audits.c.label_campaign).in_(list(campaigns.items()))
    needed = (audits.c.state != AuditState.APPLIED) | is_current
    connection.execute(audits.update().where(audits.c.route == source, needed).values(route=target))


def get_indexed_verdict(audit_result: AuditResult) -> str | None:
    """Return the value of `audits.verdict`."""
    if audit_result.judgement:
        return audit_result.judgement.verdict
    return DRAFT_DISAGREEMENT if Verdict.DISAGREE in audit_result.verdicts else None


def read_examples(
    connection: sa.Connection, route: str, campaign: int, limit: int, workload: str = WHOLE_ROUTE
) -> list[TrainingExample]:
    query = (
        sa.select(audits.c.finding)
        .where(_is_example(workload, campaign))
        .order_by(audits.c.seq)
        .limit(limit)
    )
    encoded_results = connection.scalars(query, {"name": route})
    return [label for text in encoded_results if (label := decode_result(text).label)]


def find_result(connection: sa.Connection, request_id: str) -> AuditResult | AuditState | None:
    """Return the audit result, `PENDING` before it exists, or None if it was not sampled."""
    query = sa.select(audits.c.state, audits.c.finding).where(audits.c.request_id == request_id)
    row = connection.execute(query).first()
    return row and (
        AuditState.PENDING if row.state == AuditState.PENDING else decode_result(row.finding)
    )


_MATCHES_ROUTE = audits.c.route == sa.bindparam("name")
_IS_PENDING = _MATCHES_ROUTE & (audits.c.state == AuditState.PENDING)
_SELECT_BACKLOG = sa.select(sa.func.count(), sa.func.min(audits.c.at)).where(_IS_PENDING)
_LEASED_COUNT = sa.select(sa.func.count()).where(
    _IS_PENDING, audits.c.available_at > sa.bindparam("now", type_=sa.Double)
)
_IS_UNAPPLIED = _MATCHES_ROUTE & audits.c.state.in_([AuditState.PENDING, AuditState.DONE])
_DONE_BATCH = (
    sa.select(audits.c.seq)
    .where(_MATCHES_ROUTE, audits.c.state == AuditState.DONE)
    .order_by(audits.c.seq)
    .limit(_MAX_BATCH_SIZE)
    .subquery()
)
# One statement, so that an audit that completes meanwhile appears in exactly one state.
_SELECT_UNAPPLIED = (
    sa.select(audits.c.seq, audits.c.state, audits.c.finding, audits.c.workload)
    .where(
        _IS_UNAPPLIED, audits.c.seq <= sa.select(sa.func.max(_DONE_BATCH.c.seq)).scalar_subquery()
    )
    .order_by(audits.c.seq)
)
_MARK_APPLIED = (
    audits.update()
    .where(audits.c.seq.in_(sa.bindparam("seqs", expanding=True)))
    .values(state=AuditState.APPLIED)
)
