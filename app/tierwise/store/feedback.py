"""Client feedback on served responses."""

import sqlalchemy as sa

from tierwise.store.engine.database import Database, build_upsert
from tierwise.store.engine.tables import feedback, requests
from tierwise.store.ledger import CompletionStatus
from tierwise.store.tallies import Measure, TallyIncrements

# Tallied by the tier that served.
MEASURES = {True: Measure.FEEDBACK_CORRECT, False: Measure.FEEDBACK_WRONG}


def record_feedback(
    database: Database, request_id: str, client: str, correct: bool
) -> CompletionStatus | None:
    """Insert or replace feedback. Return the request's status, or None if `client` has no such id.

    Only a served request takes feedback.
    """
    query = sa.select(*requests.c["at", "route", "tier", "ending"]).where(
        requests.c.id == request_id, requests.c.client == client
    )
    with database.open_connection() as connection:
        request = connection.execute(query).first()
    if request is None:
        return None
    status: CompletionStatus = request.ending
    if status != "served":
        return status
    with database.begin_transaction() as connection:
        # Locking the request's row prevents concurrent feedback from being counted twice.
        connection.execute(query.with_for_update())
        previous = find_feedback(connection, request_id)
        insert = build_upsert(connection.dialect.name, feedback).values((request_id, correct))
        connection.execute(
            insert.on_conflict_do_update(index_elements=["request_id"], set_={"correct": correct})
        )
        increments = TallyIncrements()
        amounts = increments.get_amounts(request.route, request.at)
        amounts[MEASURES[correct], request.tier] += 1
        if previous is not None:
            amounts[MEASURES[previous], request.tier] -= 1
        increments.write_tallies(connection)
    return status


def find_feedback(connection: sa.Connection, request_id: str) -> bool | None:
    query = sa.select(feedback.c.correct).where(feedback.c.request_id == request_id)
    correct: bool | None = connection.scalar(query)
    return correct
