"""Stores finished audits through the store's own functions, with no proxy or model."""

import json
import time

from tierwise.core.audit_records import AuditResult, AuditSelection, ComparisonResult, PlanVersion
from tierwise.core.commands import Outcome
from tierwise.core.decision import Attempt, Decision, Score
from tierwise.core.ids import generate_id
from tierwise.core.response import ModelResponse, Usage
from tierwise.dialects import registry
from tierwise.store import audit_queue, ledger
from tierwise.store.ledger import AttemptRecord, CallRecord, LedgerEntry, RequestDetails
from tierwise.store.text import texts

REASON = "the reference gives another figure"


def build_audited_request(
    verdict="agree",
    question="What is 2 + 2?",
    answer="4",
    *,
    at=None,
    route="auto",
    score=0.9,
    probability=0.05,
    epoch=1,
):
    """Return the ledger entry and sampled request of one cheaply served response."""
    at = at or time.time()
    body = {"model": route, "messages": [{"role": "user", "content": question}]}
    request = registry.get_dialect("chat").parse_request(json.dumps(body).encode(), {})
    attempt = Attempt("small", "accepted", Outcome(ModelResponse(answer)), Score(score), 0.8)
    comparison = ComparisonResult(verdict, "judge")
    audit_result = AuditResult(
        PlanVersion(1, epoch), AuditSelection(probability), comparison, "small", score
    )
    call = CallRecord("small", "draft", Usage(100, 20), 0.001, 0.2)
    entry = LedgerEntry(
        *(generate_id(at), at, route, "chat", "", "", "served", "small", "accepted", True, score),
        *(100, 20, False, 0.001, 0.01, 0.2, probability),
        RequestDetails([AttemptRecord("small", "accepted", score, 0.8)], [call]),
    )
    text = texts.encode_stored_request(request, "", Decision((attempt,), cheap=True))
    return entry, audit_queue.SampledRequest(entry.id, at, route, audit_result, text)


def store_audits(database, audited_requests):
    entries, sampled_requests = zip(*audited_requests, strict=True)
    ledger.record_entries(database, entries, sampled_requests, {})
    review = texts.encode_review({}, {"large": ModelResponse("the reference's answer")}, REASON)
    with database.begin_transaction() as connection:
        for route in {entry.route for entry in entries}:
            leases = audit_queue.lease_audits(connection, route, len(entries), None, time.time())
            attempts = [
                audit_queue.AuditAttempt(lease, lease.fallback, review=review) for lease in leases
            ]
            audit_queue.finish_attempts(connection, "test", attempts, time.time())
