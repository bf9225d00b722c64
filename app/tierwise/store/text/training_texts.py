"""Reads the stored requests from which a workload's decider and classifier learn."""

from collections.abc import Iterator
from typing import NamedTuple

import sqlalchemy as sa

from tierwise.core.audit_records import AuditResult
from tierwise.store.audit_results import decode_result
from tierwise.store.engine.tables import AuditState, audits, texts
from tierwise.store.text.texts import (
    AuditReview,
    StoredRequest,
    decode_review,
    decode_stored_request,
)


class TrainingText(NamedTuple):
    at: float
    stored: StoredRequest
    review: AuditReview
    result: AuditResult


def iterate_training_texts(
    connection: sa.Connection, route: str, workload: str, limit: int, max_characters: int
) -> Iterator[TrainingText]:
    """Yield the texts of up to `limit` applied audits, newest first.

    Stops before the encoded requests exceed `max_characters` in total. An empty `workload`
    selects the whole route.
    """
    query = (
        sa.select(audits.c.at, audits.c.finding, texts.c.exchange, texts.c.review)
        .join_from(texts, audits, audits.c.request_id == texts.c.request_id)
        .where(audits.c.route == route, audits.c.state == AuditState.APPLIED)
        .order_by(audits.c.seq.desc())
        .limit(limit)
    )
    if workload:
        query = query.where(audits.c.workload == workload)
    character_count = 0
    with connection.execute(query.execution_options(yield_per=20)) as rows:
        for row in rows:
            character_count += len(row.exchange)
            if character_count > max_characters:
                return
            review = decode_review(row.review) if row.review else AuditReview({}, {})
            stored = decode_stored_request(row.exchange)
            yield TrainingText(row.at, stored, review, decode_result(row.finding))
