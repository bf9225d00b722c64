"""Fits from stored text in a child process, so that the proxy loads none of it."""

import os
from contextlib import closing
from typing import Any

from tierwise.autopilot.learning.local_training import LocalFitJob
from tierwise.store.engine.database import Database
from tierwise.store.text.training_texts import iterate_training_texts
from tierwise.training.local_signals import AuditedRequest, fit_local_signals

# Together with the fit's own bounds, these keep the process under 1 GB.
_MAX_REQUESTS = 50_000
_MAX_CHARACTERS = 64 * 2**20
_NICENESS = 10  # serving takes precedence


def fit_stored_texts(
    url: str, route_name: str, workload: str, job: LocalFitJob
) -> dict[str, dict[str, Any]]:
    """Return, by tier, the serialized signals that outperform the workload's current ones."""
    os.nice(_NICENESS)
    with closing(Database(url)) as database, database.open_connection() as connection:
        audited = [
            AuditedRequest(
                at, stored.to_request(), stored.decision, result, review.drafts, review.references
            )
            for at, stored, review, result in iterate_training_texts(
                connection, route_name, workload, _MAX_REQUESTS, _MAX_CHARACTERS
            )
        ]
    return fit_local_signals(job, audited[::-1])
