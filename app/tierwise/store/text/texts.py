"""The prompts and responses of sampled requests, which expire before their ledger rows.

Only a request for which `Request.is_auditable` holds is stored: one of at most
`MAX_STORED_BYTES`, with no hosted tool and no credentials. Older rows can hold credentials,
so every reader redacts them.
"""

from collections.abc import Iterator

import msgspec
import sqlalchemy as sa
from msgspec import Raw, Struct
from msgspec.structs import replace

from tierwise.core.audit_records import AuditResult
from tierwise.core.credentials import REDACTED, redact_fields
from tierwise.core.decision import Attempt, Decision
from tierwise.core.end_user import replace_user_ids
from tierwise.core.request import DialectName, Request, RequestExtension
from tierwise.core.response import ModelResponse
from tierwise.dialects import registry
from tierwise.store.audit_results import decode_result
from tierwise.store.engine.database import encode_json
from tierwise.store.engine.tables import audits, texts


class StoredRequest(Struct, frozen=True):
    dialect: DialectName
    fields: dict[str, Raw]
    headers: dict[str, str]
    extension: RequestExtension
    group: str
    decision: Decision

    def to_request(self) -> Request:
        """The request to replay. Every call that is made with it is a background call."""
        body = msgspec.json.encode({**self.fields, "tierwise": self.extension})
        headers = {name.encode(): value.encode() for name, value in self.headers.items()}
        request = registry.get_dialect(self.dialect).parse_request(body, headers)
        request.is_replay = True
        return request


class AuditReview(Struct, frozen=True):
    """The responses that an audit compared, by model, and the reason for its verdict."""

    drafts: dict[str, ModelResponse]
    references: dict[str, ModelResponse]
    reason: str = ""
    reasons: dict[str, str] = {}  # by tier, for a training example's worse and better drafts


def encode_stored_request(
    request: Request, group: str, decision: Decision, user_hashes: dict[str, str] | None = None
) -> str:
    """`user_hashes` replace the end user's ids, by field."""
    fields = replace_user_ids(request.fields, user_hashes or {})
    decision = replace(decision, attempts=tuple(map(_strip_body, decision.attempts)))
    headers = dict(request.headers)
    return encode_json(
        StoredRequest(request.dialect, fields, headers, request.extension, group, decision)
    )


def encode_review(
    drafts: dict[str, ModelResponse],
    references: dict[str, ModelResponse],
    reason: str,
    reasons: dict[str, str] | None = None,
) -> str:
    drafts, references = (
        {
            model: replace(response, body=None, logprobs=None)
            for model, response in responses.items()
        }
        for responses in (drafts, references)
    )
    return encode_json(AuditReview(drafts, references, reason, reasons or {}))


def _strip_body(attempt: Attempt) -> Attempt:
    outcome = attempt.outcome
    if outcome is None or outcome.response is None:
        return attempt
    return replace(attempt, outcome=replace(outcome, response=replace(outcome.response, body=None)))


_decode_unredacted = msgspec.json.Decoder(StoredRequest).decode
decode_review = msgspec.json.Decoder(AuditReview).decode


def decode_stored_request(text: str) -> StoredRequest:
    stored = _decode_unredacted(text)
    return _redact_request(stored) or stored


def redact_row(encoded_request: str, review: str | None) -> tuple[str, str | None]:
    """The `exchange` and `review` columns of a `texts` row, unchanged if it has no credentials."""
    redacted = _redact_request(_decode_unredacted(encoded_request))
    if redacted is None:
        return encoded_request, review
    return encode_json(redacted), review and encode_json(_redact_review(decode_review(review)))


def _redact_request(stored: StoredRequest) -> StoredRequest | None:
    """None if `stored` has nothing to redact."""
    fields = redact_fields(stored.fields)
    if fields == stored.fields:
        return None
    attempts = tuple(map(_redact_failure, stored.decision.attempts))
    return replace(stored, fields=fields, decision=replace(stored.decision, attempts=attempts))


def _redact_failure(attempt: Attempt) -> Attempt:
    """An upstream's error message can quote the credentials."""
    outcome = attempt.outcome
    if outcome is None or outcome.failure is None:
        return attempt
    failure = replace(outcome.failure, message=outcome.failure.safe_summary, body=None)
    return replace(attempt, outcome=replace(outcome, failure=failure))


def _redact_review(review: AuditReview) -> AuditReview:
    """The judge was shown the credentials, so its reason can quote them."""
    reasons = dict.fromkeys(review.reasons, REDACTED)
    return replace(review, reason=review.reason and REDACTED, reasons=reasons)


def find_texts(
    connection: sa.Connection, request_id: str
) -> tuple[StoredRequest, AuditReview | None] | None:
    row = connection.execute(texts.select().where(texts.c.request_id == request_id)).first()
    if row is None:
        return None
    encoded_request, review = redact_row(row.exchange, row.review)
    return _decode_unredacted(encoded_request), decode_review(review) if review else None


def iterate_sampled_texts(
    connection: sa.Connection, route: str
) -> Iterator[tuple[str, str, AuditResult]]:
    """Yield the id, encoded `StoredRequest` and audit result of each stored text, newest first."""
    query = (
        sa.select(texts.c.request_id, texts.c.exchange, audits.c.finding)
        .join_from(texts, audits, texts.c.request_id == audits.c.request_id)
        .where(audits.c.route == route)
        .order_by(audits.c.seq.desc())
    )
    with connection.execute(query.execution_options(yield_per=200)) as rows:
        for row in rows:
            yield row.request_id, row.exchange, decode_result(row.finding)
