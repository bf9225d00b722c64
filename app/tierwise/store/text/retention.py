"""Deletes expired rows in small batches, so that writers are not blocked for long."""

import sqlalchemy as sa

from tierwise.autopilot.state import WHOLE_ROUTE
from tierwise.config.schema import Config
from tierwise.core.ids import get_first_id_at
from tierwise.core.units import DAY_S
from tierwise.store import failures
from tierwise.store.engine.database import Database
from tierwise.store.engine.tables import (
    audits,
    claims,
    daily_usage,
    events,
    excerpts,
    facts,
    feedback,
    fingerprints,
    requests,
    routes,
    sheet_rows,
    sheets,
    tallies,
    texts,
    workloads,
)
from tierwise.store.tallies import FINE_SPAN_S, HOUR_SPAN_S
from tierwise.store.text import tombstones
from tierwise.store.uptime import Uptime, record_uptime

FINE_RETENTION_S = 3 * HOUR_SPAN_S
_DAILY_USAGE_RETENTION_S = 730 * DAY_S  # beyond that of the requests
_BATCH_SIZE = 2000


def apply_retention(database: Database, config: Config, now: float) -> bool:
    """Like `prune_expired_rows`, but safe with a `now` that has jumped forward."""
    uptime = record_uptime(database, now, config.retention.request_days * DAY_S)
    return prune_expired_rows(database, config, now, uptime)


def prune_expired_rows(
    database: Database, config: Config, now: float, uptime: Uptime | None = None
) -> bool:
    """Delete one batch from each table, and return whether expired rows may remain.

    Text expires by the wall clock, since its retention is a privacy limit. Other rows expire by
    `uptime`, which by default has no gaps.
    """
    retention, compute_cutoff = config.retention, (uptime or Uptime(now)).compute_cutoff
    text_before = now - min(retention.text_days, retention.request_days) * DAY_S
    before = compute_cutoff(retention.request_days * DAY_S)
    window_s = max((r.audit.window_s for r in config.routes.values()), default=0)
    # A low-traffic route's campaign can last longer than the retention period.
    is_needed = sa.exists().where(
        routes.c.name == audits.c.route,
        routes.c.campaign == audits.c.label_campaign,
        audits.c.workload == WHOLE_ROUTE,
    ) | sa.exists().where(
        workloads.c.route == audits.c.route,
        workloads.c.id == audits.c.workload,
        workloads.c.campaign == audits.c.label_campaign,
    )
    hours_before = min(before, compute_cutoff(window_s + DAY_S))
    expired = [
        (texts, texts.c.request_id < get_first_id_at(text_before)),
        (fingerprints, fingerprints.c.request_id < get_first_id_at(text_before)),
        (excerpts, excerpts.c.request_id < get_first_id_at(text_before)),
        (daily_usage, daily_usage.c.day < before - _DAILY_USAGE_RETENTION_S),
        (requests, requests.c.id < get_first_id_at(before)),
        (audits, (audits.c.request_id < get_first_id_at(before)) & ~is_needed),
        (feedback, feedback.c.request_id < get_first_id_at(before)),
        (sheet_rows, sheet_rows.c.sheet.in_(sa.select(sheets.c.id).where(sheets.c.at < before))),
        (sheets, (sheets.c.at < before) & ~sa.exists().where(sheet_rows.c.sheet == sheets.c.id)),
        (claims, claims.c.ends_at < compute_cutoff(60)),
        (events, events.c.at < before),
        (facts, failures.build_expiry_condition(text_before)),
        (facts, tombstones.build_expiry_condition(text_before)),
        (
            tallies,
            (tallies.c.span == FINE_SPAN_S) & (tallies.c.start < compute_cutoff(FINE_RETENTION_S)),
        ),
        (tallies, (tallies.c.span == HOUR_SPAN_S) & (tallies.c.start < hours_before)),
    ]
    has_more = False
    for table, condition in expired:
        key = table.primary_key.columns
        batch = (
            sa.select(*key).where(condition).limit(_BATCH_SIZE).with_for_update(skip_locked=True)
        )
        with database.begin_transaction() as connection:
            deleted = connection.execute(table.delete().where(sa.tuple_(*key).in_(batch)))
            has_more |= deleted.rowcount == _BATCH_SIZE
    return has_more
