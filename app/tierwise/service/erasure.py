"""Runs one erasure across the database, Redis and the memory of every proxy process."""

import time
from itertools import batched

import msgspec
from msgspec import Struct
from msgspec.structs import astuple
lazy import redis

from tierwise.core.end_user import hash_user_id
from tierwise.core.errors import TierwiseError, UsageError
from tierwise.core.ids import get_first_id_at, is_id
from tierwise.proxy.cache import KEY_PREFIX, CacheEntry
from tierwise.proxy.erasure_listener import HEARTBEAT_INTERVAL_S
from tierwise.store import ledger
from tierwise.store.engine.database import Database
from tierwise.store.text import erasure, tombstones
from tierwise.store.text.erasure import ErasureTarget

_ACKNOWLEDGEMENT_TIMEOUT_S = 15.0
_HEARTBEAT_EXPIRY_S = 3 * HEARTBEAT_INTERVAL_S
_LEDGER_TIMEOUT_S = 2.0  # a response reaches its client before its row is written
_POLL_INTERVAL_S = 0.05
_REDIS_TIMEOUT_S, _REDIS_BATCH_SIZE = 5.0, 50


class ErasureRequest(Struct, forbid_unknown_fields=True):
    """Exactly one field must be set."""

    user: str | None = None
    key: str | None = None
    id: str | None = None


class ErasureResult(Struct):
    """Counts of what was deleted."""

    texts: int
    pending_audits: int
    workload_samples: int
    redis_entries: int


class UnknownSubjectError(UsageError):
    pass


class IncompleteErasureError(TierwiseError):
    pass


def erase_text(database: Database, redis_url: str | None, request: ErasureRequest) -> ErasureResult:
    """Idempotent. It blocks until the text is deleted, and raises if some may remain."""
    target = _resolve_target(database, request)
    # The next millisecond, since an id has that resolution. A replica's clock may be ahead.
    cutoff = get_first_id_at(time.time() + 0.001)
    inserted = {
        tombstones.format_subject(target.kind, value): (
            max(cutoff, f"{value}0") if target.kind == "id" else cutoff
        )
        for value in target.values
    }
    revision = tombstones.insert_tombstones(database, inserted)
    counts = erasure.delete_text(database, target)
    problems, redis_count = [], 0
    if lagging_count := _wait_for_processes(database, revision):
        problems.append(
            f"{lagging_count} proxy process(es) did not confirm the deletion from their response "
            f"cache within {_ACKNOWLEDGEMENT_TIMEOUT_S:g} s"
        )
    if redis_url:
        try:
            redis_count = _delete_redis_entries(redis_url, inserted)
        except (redis.RedisError, OSError, ValueError) as error:
            problems.append(f"the response cache in Redis cannot be reached ({error})")
    if database.is_sqlite:
        erasure.purge_sqlite_file(database)
    if problems:
        raise IncompleteErasureError(
            f"the text is deleted from the database, but {', and '.join(problems)}; erase again"
        )
    if target.kind == "id" and _find_entry(database, target.values[0], 0) is None:
        raise UnknownSubjectError(
            f"the ledger has no request {target.values[0]}; "
            "if it is still in flight, its text will not be stored"
        )
    return ErasureResult(counts.texts, counts.pending_audits, counts.workload_samples, redis_count)


def _resolve_target(database: Database, request: ErasureRequest) -> ErasureTarget:
    values = [value.strip() for value in astuple(request) if value is not None]
    if len(values) != 1 or not values[0]:
        raise UsageError("give exactly one of `user`, `key` and `id`, with a non-empty value")
    (value,) = values
    if request.user is not None:
        return ErasureTarget(
            "user", (hash_user_id(tombstones.load_secret(database), value),), value
        )
    if request.key is not None:
        with database.open_connection() as connection:
            if not (value.isprintable() and erasure.has_key(connection, value)):
                raise UnknownSubjectError(
                    "no key has that name; `tierwise keys list` shows the names"
                )
        return ErasureTarget("key", (value,))
    if not is_id(request_id := value.lower()):
        raise UsageError(f"{value[:100]!r} is not a request id; use the x-tierwise-id header")
    entry = _find_entry(database, request_id, _LEDGER_TIMEOUT_S)
    # A cache hit's text is stored under the identical request that filled the cache.
    if entry and entry.story.repeats:
        return ErasureTarget("id", (request_id, entry.story.repeats.request_id))
    return ErasureTarget("id", (request_id,))


def _find_entry(database: Database, request_id: str, timeout_s: float) -> ledger.LedgerEntry | None:
    deadline = time.monotonic() + timeout_s
    while True:
        with database.open_connection() as connection:
            entry = ledger.find_entry(connection, request_id)
        if entry or time.monotonic() >= deadline:
            return entry
        time.sleep(_POLL_INTERVAL_S)


def _wait_for_processes(database: Database, revision: int) -> int:
    """Return the count of live processes that have not acknowledged `revision` by the timeout."""
    deadline = time.monotonic() + _ACKNOWLEDGEMENT_TIMEOUT_S
    while True:
        since = time.time() - _HEARTBEAT_EXPIRY_S
        lagging_count = tombstones.count_lagging_processes(database, revision, since)
        if not lagging_count or time.monotonic() >= deadline:
            return lagging_count
        time.sleep(_POLL_INTERVAL_S)


def _delete_redis_entries(url: str, inserted: tombstones.Tombstones) -> int:
    deleted_count = 0
    with redis.Redis.from_url(url, protocol=2, socket_timeout=_REDIS_TIMEOUT_S) as client:
        names = client.scan_iter(f"{KEY_PREFIX}*", count=1000)
        for batch in batched(names, _REDIS_BATCH_SIZE, strict=False):
            pairs = zip(batch, client.mget(batch), strict=True)
            if erased := [name for name, value in pairs if value and _is_erased(value, inserted)]:
                deleted_count += client.delete(*erased)
    return deleted_count


def _is_erased(encoded_entry: bytes | str, inserted: tombstones.Tombstones) -> bool:
    assert isinstance(encoded_entry, bytes)
    try:
        return msgspec.msgpack.decode(encoded_entry, type=CacheEntry).is_erased(inserted)
    except msgspec.DecodeError:
        return True  # its owner is unknown
