"""The latest results of each route's requests and each model's calls, and the latest errors.

A window is a count of results, not a duration: a quiet route still has one, and a busy route's
earlier successes cannot hide an outage. Each is one row of `facts`, a timestamp followed by one
character per result, newest first, which one upsert updates atomically.
"""

import math
import re
import time
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from functools import cache
from typing import Literal

import msgspec
import sqlalchemy as sa
from msgspec import Struct

from tierwise.core import log
from tierwise.core.commands import CallPurpose, FailureKind
from tierwise.store.engine.database import Database, build_upsert, encode_json
from tierwise.store.engine.tables import facts
lazy from tierwise.store.ledger import CallRecord, LedgerEntry

WINDOW_SIZE = 50  # results, not counting rejected ones
MIN_FAILURE_COUNT = 5
RECOVERY_SUCCESS_COUNT = 10  # consecutive
# A window with no result for this long is discarded. Background calls can be hours apart.
REQUEST_IDLE_TIMEOUT_S, CALL_IDLE_TIMEOUT_S = 3600, 86400
LOG_INTERVAL_S = 60

CallResult = Literal["ok", "failed", "rejected", "cancelled", "skipped"]

_STORED_RESULT_COUNT = 4 * WINDOW_SIZE
_TIMESTAMP_WIDTH = 12
_WINDOW_PREFIX, _ERROR_PREFIX = "results:", "error:"
_RESULT_CODES = {"ok": "o", "failed": "f", "rejected": "r"}
_RESULTS_BY_FAILURE: dict[str | None, CallResult] = {
    None: "ok",
    FailureKind.CANCELLED: "cancelled",
    FailureKind.OVERDUE: "cancelled",
    FailureKind.CIRCUIT_OPEN: "skipped",
    FailureKind.UNSUPPORTED: "skipped",
    "400": "rejected",
    "413": "rejected",
    "422": "rejected",
}
# Some providers return 400 for an account or model name error, which no client can fix.
_ACCOUNT_ERROR = re.compile(
    r"api.key|credit balance|billing|quota|(invalid|unknown) model|not a valid model"
    r"|model\b.{0,80}(not found|not exist|decommissioned)",
    re.IGNORECASE,
)

# Route, model and purpose. The last two are empty for the route's own requests.
_WindowKey = tuple[str, str, str]
_last_logged: dict[_WindowKey, tuple[float, bool]] = {}


class UpstreamError(Struct, frozen=True):
    at: float
    model: str
    code: str  # an HTTP status, or a kind such as `timeout`
    message: str | None  # sanitized; None if the client's key stores no text


class FailureRate(Struct, frozen=True):
    """The latest `count` requests or calls, which exclude those rejected as invalid."""

    count: int = 0
    failed: int = 0
    rejected: int = 0
    rate: float | None = None
    failing: bool = False
    last_error: UpstreamError | None = None


class RecentFailures(Struct, frozen=True):
    requests: FailureRate
    calls: dict[str, dict[str, FailureRate]]  # by model, then by purpose


def classify_call(call: CallRecord) -> CallResult:
    result = _RESULTS_BY_FAILURE.get(call.failure, "failed")
    if result == "rejected" and _ACCOUNT_ERROR.search(call.error_message or ""):
        return "failed"
    return result


def classify_request(entry: LedgerEntry) -> tuple[CallResult, CallRecord | None]:
    """Return the request's result, and the call that made it fail."""
    if entry.ending != "failed":
        return "ok" if entry.ending == "served" else "cancelled", None
    calls = [call for call in entry.story.calls if call.model == entry.tier]  # not its fallbacks
    if not (calls and calls[-1].failure):
        return "rejected", None  # it was unsupported, or over its key's budget
    return "failed" if classify_call(calls[-1]) == "failed" else "rejected", calls[-1]


def record_request_results(connection: sa.Connection, entries: Sequence[LedgerEntry]) -> None:
    """Record client requests and their calls. Call it once per transaction."""
    batch = _ResultBatch()
    for entry in entries:
        calls, private, now = entry.story.calls, entry.story.private, entry.at + entry.latency_s
        result, cause = classify_request(entry)
        batch.add_result((entry.route, "", ""), result, now, cause, private)
        for call in calls:
            call_result = classify_call(call)
            if call_result == "rejected" and result == "ok":
                call_result = "failed"  # another model accepted the same request
            batch.add_result(
                (entry.route, call.model, call.purpose), call_result, now, call, private
            )
    batch.write_results(connection)


def record_call_results(
    connection: sa.Connection, route_calls: Iterable[tuple[str, Sequence[CallRecord]]], now: float
) -> None:
    """Record background calls, given as (route, calls) pairs. Call it once per transaction."""
    batch = _ResultBatch()
    for route, calls in route_calls:
        for call in calls:
            result = classify_call(call)
            purpose = call.purpose
            if purpose not in (CallPurpose.REFERENCE, CallPurpose.JUDGE):
                purpose = "shadow_check" if purpose == CallPurpose.CHECK else "shadow_draft"
            # Only served requests are audited, so a rejection is not the client's fault.
            result = "failed" if result == "rejected" else result
            batch.add_result((route, call.model, purpose), result, now, call, private=False)
    batch.write_results(connection)


def read_recent_failures(
    connection: sa.Connection,
    route: str,
    models: Container[str],
    now: float,
    text_retention_s: float,
) -> RecentFailures:
    """Return the windows of `route`, omitting the calls of models that are not in `models`."""
    prefixes = [
        prefix + encode_json([route])[:-1] + "," for prefix in (_WINDOW_PREFIX, _ERROR_PREFIX)
    ]
    # LIKE ignores case in SQLite, and route names do not.
    matches = (sa.func.substr(facts.c.name, 1, len(prefix)) == prefix for prefix in prefixes)
    query = sa.select(facts.c.name, facts.c.value).where(sa.or_(*matches))
    rows = {row.name: row.value for row in connection.execute(query)}
    requests, calls = FailureRate(), defaultdict[str, dict[str, FailureRate]](dict)
    for name, value in sorted(rows.items()):
        if not name.startswith(_WINDOW_PREFIX):
            continue
        key = msgspec.json.decode(name.removeprefix(_WINDOW_PREFIX), type=_WindowKey)
        if value[:_TIMESTAMP_WIDTH] < _get_idle_cutoff(key, now):
            continue
        rate = _compute_failure_rate(value)
        stored = rows.get(_get_error_name(key, "failed" if rate.failed else "rejected"))
        if stored and (rate.failed or rate.rejected):
            error = msgspec.json.decode(stored[_TIMESTAMP_WIDTH:], type=UpstreamError)
            if error.at < now - text_retention_s:
                error = msgspec.structs.replace(error, message=None)
            rate = msgspec.structs.replace(rate, last_error=error)
        _, model, purpose = key
        if not model:
            requests = rate
        elif model in models:
            calls[model][purpose] = rate
    return RecentFailures(requests, dict(calls))


def build_expiry_condition(before: float) -> sa.ColumnElement[bool]:
    """Match the rows of `facts` that hold an error recorded earlier than `before`."""
    timestamp = sa.func.substr(facts.c.value, 1, _TIMESTAMP_WIDTH)
    return facts.c.name.startswith(_ERROR_PREFIX) & (timestamp < _format_timestamp(before))


def delete_error_messages(database: Database) -> None:
    """Delete the message of every stored error, since an error does not name its request."""
    with database.open_connection() as connection:
        rows = connection.execute(facts.select().where(facts.c.name.startswith(_ERROR_PREFIX)))
        stored = rows.all()
    for name, value in stored:
        error = msgspec.json.decode(value[_TIMESTAMP_WIDTH:], type=UpstreamError)
        redacted = encode_json(msgspec.structs.replace(error, message=None))
        update = facts.update().where(facts.c.name == name, facts.c.value == value)
        # One row per transaction cannot deadlock with a batch of results.
        with database.begin_transaction() as connection:
            connection.execute(update.values(value=value[:_TIMESTAMP_WIDTH] + redacted))


class _ResultBatch:
    def __init__(self) -> None:
        self._codes: defaultdict[_WindowKey, list[str]] = defaultdict(list)
        self._errors: dict[tuple[_WindowKey, CallResult], UpstreamError] = {}
        self._now = 0.0

    def add_result(
        self,
        key: _WindowKey,
        result: CallResult,
        now: float,
        call: CallRecord | None,
        private: bool,
    ) -> None:
        if code := _RESULT_CODES.get(result):
            self._codes[key].append(code)
            self._now = max(self._now, now)
            if call and call.failure:
                message = None if private else call.error_message
                self._errors[key, result] = UpstreamError(now, call.model, call.failure, message)

    def write_results(self, connection: sa.Connection) -> None:
        if not self._codes:
            return
        prepend, overwrite = _build_statements(connection.dialect.name)
        timestamp = _format_timestamp(self._now)
        # Writers that lock rows in one order cannot deadlock.
        windows = [
            {
                "name": _get_window_name(key),
                "value": timestamp + "".join(reversed(codes[-_STORED_RESULT_COUNT:])),
                "idle_before": _get_idle_cutoff(key, self._now),
            }
            for key, codes in sorted(self._codes.items())
        ]
        connection.execute(prepend, windows)
        for (key, result), error in sorted(self._errors.items()):
            value = _format_timestamp(error.at) + encode_json(error)
            connection.execute(overwrite, {"name": _get_error_name(key, result), "value": value})
            if result == "failed":
                _log_failure(connection, key, error)


def _log_failure(connection: sa.Connection, key: _WindowKey, error: UpstreamError) -> None:
    """Log once per `LOG_INTERVAL_S`, and once more if the window becomes failing within it."""
    now = time.monotonic()
    logged_at, was_failing = _last_logged.get(key, (-math.inf, False))
    is_due = now - logged_at >= LOG_INTERVAL_S
    if was_failing and not is_due:
        return
    query = sa.select(facts.c.value).where(facts.c.name == _get_window_name(key))
    rate = _compute_failure_rate(connection.execute(query).scalar_one())
    if not (is_due or rate.failing):
        return
    _last_logged[key] = now, rate.failing
    route, model, purpose = key
    log.warning(
        "model_calls_failed" if model else "requests_failed",
        route=route,
        model=error.model,
        purpose=purpose or CallPurpose.ANSWER,
        failed=rate.failed,
        count=rate.count,
        code=error.code,
        upstream_message=error.message,
    )


def _compute_failure_rate(window: str) -> FailureRate:
    count = failed = rejected = 0
    for code in window[_TIMESTAMP_WIDTH:]:
        if count == WINDOW_SIZE:
            break
        rejected += code == _RESULT_CODES["rejected"]
        count += code != _RESULT_CODES["rejected"]
        failed += code == _RESULT_CODES["failed"]
    counted = window[_TIMESTAMP_WIDTH:].replace(_RESULT_CODES["rejected"], "")
    recovered = counted.startswith(_RESULT_CODES["ok"] * RECOVERY_SUCCESS_COUNT)
    failing = failed >= MIN_FAILURE_COUNT and 2 * failed >= count and not recovered
    return FailureRate(count, failed, rejected, failed / count if count else None, failing)


def _get_idle_cutoff(key: _WindowKey, now: float) -> str:
    return _format_timestamp(now - (CALL_IDLE_TIMEOUT_S if key[1] else REQUEST_IDLE_TIMEOUT_S))


def _format_timestamp(seconds: float) -> str:
    return f"{max(int(seconds), 0):0{_TIMESTAMP_WIDTH}d}"


def _get_window_name(key: _WindowKey) -> str:
    return _WINDOW_PREFIX + encode_json(key)


def _get_error_name(key: _WindowKey, result: CallResult) -> str:
    return _ERROR_PREFIX + encode_json((*key, result))


@cache
def _build_statements(dialect: str) -> tuple[sa.Executable, sa.Executable]:
    """Return the upserts that prepend to a window and that overwrite a value."""
    insert = build_upsert(dialect, facts)
    is_idle = sa.func.substr(facts.c.value, 1, _TIMESTAMP_WIDTH) < sa.bindparam(
        "idle_before", type_=sa.Text
    )
    joined = insert.excluded.value.concat(sa.func.substr(facts.c.value, _TIMESTAMP_WIDTH + 1))
    window = sa.case(
        (is_idle, insert.excluded.value),
        else_=sa.func.substr(joined, 1, _TIMESTAMP_WIDTH + _STORED_RESULT_COUNT),
    )
    return (
        insert.on_conflict_do_update(index_elements=["name"], set_={"value": window}),
        insert.on_conflict_do_update(
            index_elements=["name"], set_={"value": insert.excluded.value}
        ),
    )
