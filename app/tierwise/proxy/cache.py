"""The response cache: the bytes that a client received, replayed for an identical request."""

import hashlib
import time
from collections.abc import Iterable

import msgspec
from cachetools import TLRUCache
from msgspec import Struct

from tierwise.config.schema import CacheSettings
from tierwise.core.commands import Call
from tierwise.core.decision import AttemptReason, Decision
from tierwise.features.validity import get_invalid_reason
from tierwise.proxy.context import RequestContext
from tierwise.runtime.redis_client import RedisClient
from tierwise.store.ledger import CacheHitRecord
from tierwise.store.text import tombstones

KEY_PREFIX = "tierwise:cache:"
MAX_BODY_BYTES = 2**20
_ENTRY_OVERHEAD_BYTES = 900  # memory per entry, excluding `body`


class CacheEntry(Struct, frozen=True, array_like=True, gc=False):
    request_id: str
    at: float
    tier: str
    cost_usd: float
    body: bytes
    subjects: tuple[str, ...] = ()  # see `store.tombstones`; empty if an earlier version wrote it

    def is_erased(self, cutoffs: tombstones.Tombstones) -> bool:
        """An entry with no `subjects` may belong to any subject."""
        return tombstones.is_erased(cutoffs, self.request_id, self.subjects or cutoffs)

    def to_record(self) -> CacheHitRecord:
        return CacheHitRecord(self.request_id, self.cost_usd)


def parse_cache_control(headers: Iterable[tuple[bytes, bytes]]) -> tuple[bool, bool]:
    """Return whether the request may read the cache, and whether it may use it at all."""
    directives = b",".join(value for name, value in headers if name == b"cache-control").lower()
    return b"no-cache" not in directives, b"no-store" not in directives


def compute_cache_key(context: RequestContext) -> str | None:
    """Hash the client, the request and the routing state. Return None if it is uncacheable."""
    request, compiled_route = context.request, context.compiled_route
    if not context.client.store_text or request.constraints.effect:
        return None
    plan, version = context.compiled_plan.plan, context.compiled_plan.version
    suspension = compiled_route.route.mode, plan.alarm, plan.is_suspended
    routing = compiled_route.binding, suspension, plan.stamp, version
    content = request.dialect, request.fields, request.extension, dict(request.headers)
    encoded = msgspec.json.encode((context.client.id, routing, content), order="sorted")
    return KEY_PREFIX + hashlib.sha256(encoded).hexdigest()


def build_cache_entry(
    context: RequestContext, decision: Decision, body: bytes | None
) -> CacheEntry | None:
    """Return None unless the response is valid and, if cheap, accepted on a healthy route."""
    served, route = decision.served, context.compiled_route.route
    if body is None or len(body) > MAX_BODY_BYTES or not (response := served.response):
        return None
    is_healthy = not context.compiled_plan.plan.alarm and route.mode == "serve"
    if served.tier != route.last_model and not (
        is_healthy and served.reason == AttemptReason.ACCEPTED
    ):
        return None
    call, choices = Call(served.tier, context.request), (response, *response.others)
    if response.dialect != "embeddings" and any(
        get_invalid_reason(choice, call) for choice in choices
    ):
        return None
    subjects = tombstones.list_subjects(context.id, context.client.name, context.end_user)
    cost_usd = context.executor.cost_usd
    return CacheEntry(context.id, time.time(), served.tier, cost_usd, body, subjects)


class ResponseCache:
    """An LRU cache in this process, in front of Redis if that is configured."""

    def __init__(self, redis: RedisClient | None) -> None:
        self._redis = redis
        self._entries = _create_local_cache(0, 0)
        self._limits = (0.0, 0.0)
        self._tombstones: tombstones.Tombstones = {}

    def apply_tombstones(self, cutoffs: tombstones.Tombstones) -> None:
        """Delete erased entries from memory, and reject them from now on."""
        self._tombstones = cutoffs
        self._entries.expire()
        for key in list(self._entries):
            if (entry := self._entries.get(key)) is None or entry.is_erased(cutoffs):
                self._entries.pop(key, None)

    async def read_entry(self, key: str, settings: CacheSettings) -> CacheEntry | None:
        self._apply_settings(settings)
        if (entry := self._entries.get(key)) and _is_fresh(entry, settings):
            return entry
        if not (self._redis and (encoded := await self._redis.execute_command("GET", key))):
            return None
        try:
            entry = msgspec.msgpack.decode(encoded, type=CacheEntry)
        except msgspec.DecodeError:
            return None
        if not _is_fresh(entry, settings) or entry.is_erased(self._tombstones):
            return None
        self._store_entry(key, entry)
        return entry

    async def write_entry(self, key: str, entry: CacheEntry, settings: CacheSettings) -> None:
        if entry.is_erased(self._tombstones):
            return
        self._apply_settings(settings)
        self._store_entry(key, entry)
        if self._redis:
            encoded, ttl_ms = msgspec.msgpack.encode(entry), 1 + int(settings.ttl_s * 1000)
            await self._redis.execute_command("SET", key, encoded, "PX", ttl_ms)

    def _apply_settings(self, settings: CacheSettings) -> None:
        """A `TLRUCache` has fixed limits, so a reload that changes them copies the entries."""
        if (limits := (settings.memory_mb, settings.ttl_s)) != self._limits:
            previous, self._limits = self._entries, limits
            self._entries = _create_local_cache(*limits)
            for key in list(previous):
                if entry := previous.get(key):
                    self._store_entry(key, entry)

    def _store_entry(self, key: str, entry: CacheEntry) -> None:
        if _get_entry_size(entry) <= self._entries.maxsize:
            self._entries[key] = entry
        else:
            self._entries.pop(key, None)


def _create_local_cache(memory_mb: float, ttl_s: float) -> TLRUCache[str, CacheEntry]:
    # Expiry counts from `at`, not from insertion, since an entry from Redis is already old.
    return TLRUCache(
        memory_mb * 2**20,
        ttu=lambda key, entry, now: entry.at + ttl_s,
        timer=time.time,
        getsizeof=_get_entry_size,
    )


def _get_entry_size(entry: CacheEntry) -> int:
    return len(entry.body) + _ENTRY_OVERHEAD_BYTES


def _is_fresh(entry: CacheEntry, settings: CacheSettings) -> bool:
    """The absolute value also rejects an entry from a replica whose clock is far ahead."""
    return abs(time.time() - entry.at) < settings.ttl_s
