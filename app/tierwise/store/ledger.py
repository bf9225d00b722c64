"""One row for each request, written in batches in one transaction with their queued audits."""

import time
from collections.abc import Mapping, Sequence
from typing import Literal

import msgspec
import sqlalchemy as sa
from msgspec import Struct
from msgspec.structs import astuple, replace

from tierwise.auditing.baseline import get_request_terms
from tierwise.core.audit_records import BaselineRecord
from tierwise.core.decision import AttemptReason
from tierwise.core.response import Usage
from tierwise.store import audit_queue, baselines, failures
from tierwise.store.engine.batches import insert_rows
from tierwise.store.engine.database import Database, encode_json
from tierwise.store.engine.tables import requests
from tierwise.store.tallies import Measure, TallyIncrements
from tierwise.store.text import tombstones

CompletionStatus = Literal["served", "failed", "cancelled"]

CACHED_REASON = AttemptReason.CACHED  # the reason code of a cache hit
KEY_TALLY_SCOPE = ""  # in place of a route, for the tallies of each key


class CallRecord(Struct, frozen=True, omit_defaults=True, gc=False):
    """One call to a model."""

    model: str
    purpose: str
    usage: Usage
    cost_usd: float
    latency_s: float
    failure: str | None = None  # an HTTP status, or a `Failure.kind`
    error_message: str | None = None  # sanitized, for `store.failures`; never in a ledger row
    retried: tuple[str, ...] = ()  # the `failure` of each earlier attempt


class AttemptRecord(Struct, frozen=True, omit_defaults=True, gc=False):
    """One tier's attempt, without its text."""

    tier: str
    reason: str
    score: float | None = None
    threshold: float | None = None
    reasons: tuple[str, ...] = ()


class CacheHitRecord(Struct, frozen=True, gc=False):
    """The request whose response was served from the cache."""

    request_id: str
    cost_usd: float


class RequestDetails(Struct, frozen=True, omit_defaults=True):
    attempts: list[AttemptRecord]
    calls: list[CallRecord]
    version: int | None = None  # of the certificate in force
    private: bool = False  # its client opted out of stored text, so it was not sampled
    repeats: CacheHitRecord | None = None
    baseline: BaselineRecord | None = None  # absent where `top_tier_usd` is exact


class LedgerEntry(Struct):
    """A row of `requests`, with its fields in the table's order."""

    id: str
    at: float
    route: str
    api: str
    client: str
    request_group: str
    ending: CompletionStatus
    tier: str | None
    reason: str | None
    cheap: bool
    score: float | None
    prompt_tokens: int  # these three cover all of its calls
    completion_tokens: int
    estimated: bool
    cost_usd: float
    top_tier_usd: float  # the baseline cost; provisional if `story.baseline` is set
    latency_s: float
    audit_probability: float
    story: RequestDetails
    workload: str | None = None  # None if the route has one tier
    end_user: str | None = None  # keyed hashes, separated by spaces


def record_entries(
    database: Database,
    entries: Sequence[LedgerEntry],
    samples: Sequence[audit_queue.SampledRequest],
    dropped: Mapping[str, int],
) -> None:
    """Atomic and idempotent. `dropped` counts the rows lost before `entries`, by route."""
    increments = TallyIncrements()
    for entry in entries:
        _count_entry(increments, entry)
    for route, count in dropped.items():
        increments.get_amounts(route, time.time())[Measure.DROPPED, ""] += count
    rows = [
        (*astuple(entry)[:-3], _encode_details(entry.story), entry.workload, entry.end_user)
        for entry in entries
    ]
    try:
        with database.begin_transaction() as connection:
            entries, samples = _omit_erased_text(connection, entries, samples)
            insert_rows(connection, requests, LedgerEntry.__struct_fields__, rows)
            audit_queue.enqueue_audits(connection, samples)
            increments.write_tallies(connection)
            failures.record_request_results(connection, entries)
    except sa.exc.IntegrityError:
        # An earlier attempt was committed, and only its acknowledgement was lost.
        with database.open_connection() as connection:
            if find_entry(connection, entries[0].id) is None:
                raise


def _omit_erased_text(
    connection: sa.Connection,
    entries: Sequence[LedgerEntry],
    samples: Sequence[audit_queue.SampledRequest],
) -> tuple[Sequence[LedgerEntry], Sequence[audit_queue.SampledRequest]]:
    """Remove the samples and error messages of requests that were erased before this write."""
    sampled_ids = {sample.request_id for sample in samples}
    subjects_by_id = {
        entry.id: tombstones.list_subjects(entry.id, entry.client, entry.end_user)
        for entry in entries
        if entry.id in sampled_ids or any(call.error_message for call in entry.story.calls)
    }
    if not (erased_ids := tombstones.find_erased_ids(connection, subjects_by_id)):
        return entries, samples
    return (
        [replace(e, story=_omit_messages(e.story)) if e.id in erased_ids else e for e in entries],
        [sample for sample in samples if sample.request_id not in erased_ids],
    )


def _omit_messages(details: RequestDetails) -> RequestDetails:
    return replace(details, calls=[replace(call, error_message=None) for call in details.calls])


def _encode_details(details: RequestDetails) -> str:
    """Omit error messages, because a ledger row outlives `retention.text_days`."""
    for call in details.calls:
        if call.error_message:
            return encode_json(_omit_messages(details))
    return encode_json(details)


def _count_entry(increments: TallyIncrements, entry: LedgerEntry) -> None:
    workload = entry.workload or ""
    usage = increments.get_daily_usage(entry.route, entry.at, workload, entry.client)
    usage.requests += 1
    usage.prompt_tokens += entry.prompt_tokens
    usage.completion_tokens += entry.completion_tokens
    usage.serving_usd += entry.cost_usd
    usage.baseline_usd += entry.top_tier_usd
    amounts = increments.get_amounts(entry.route, entry.at, workload)
    amounts[entry.ending, entry.tier or ""] += 1
    amounts[Measure.TOP_TIER_USD, ""] += entry.top_tier_usd
    for call in entry.story.calls:
        amounts[Measure.SERVING_USD, call.model] += call.cost_usd
    if entry.ending == "served":
        amounts[Measure.REASON, entry.reason or ""] += 1
    if entry.cheap:
        amounts[Measure.CHEAP, ""] += 1
        usage.cheap_requests += 1
        usage.cheap_baseline_usd += entry.top_tier_usd
    if entry.story.baseline:
        baselines.add_terms(amounts, get_request_terms(entry.story.baseline, entry.top_tier_usd))
    if entry.estimated:
        amounts[Measure.ESTIMATED, ""] += 1
    if entry.story.private:
        amounts[Measure.PRIVATE, ""] += 1
    if entry.story.repeats:
        amounts[Measure.CACHE_SAVED_USD, ""] += entry.story.repeats.cost_usd
    if entry.client:
        amounts = increments.get_amounts(KEY_TALLY_SCOPE, entry.at)
        amounts[Measure.KEY_REQUESTS, entry.client] += 1
        amounts[Measure.KEY_TOKENS, entry.client] += entry.prompt_tokens + entry.completion_tokens
        amounts[Measure.KEY_USD, entry.client] += entry.cost_usd


def find_entry(connection: sa.Connection, request_id: str) -> LedgerEntry | None:
    row = connection.execute(requests.select().where(requests.c.id == request_id)).first()
    return None if row is None else _decode_entry(row)


def read_latest_entries(
    connection: sa.Connection, route: str, limit: int, scan_limit: int
) -> list[LedgerEntry]:
    """Return `route`'s entries in the last `scan_limit` rows, newest first. It has no index."""
    recent = requests.select().order_by(requests.c.id.desc()).limit(scan_limit).subquery()
    query = sa.select(recent).where(recent.c.route == route).order_by(recent.c.id.desc())
    return [_decode_entry(row) for row in connection.execute(query.limit(limit))]


def _decode_entry(row: sa.Row[*tuple[object, ...]]) -> LedgerEntry:
    return LedgerEntry(
        **{**row._mapping, "story": msgspec.json.decode(row.story, type=RequestDetails)}
    )
