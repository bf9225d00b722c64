"""Enforces a key's quotas across processes.

A claim must fit in each store that responds, Redis first and then the database, so quotas are exact
while either is available. With neither, a process is limited to the last known unspent amount.
"""

import asyncio
import secrets
import time

from msgspec.structs import replace

from tierwise.core import log
from tierwise.core.client import ApiClient
from tierwise.quotas.meter import (
    QuotaKind,
    QuotaMeter,
    QuotaReservation,
    QuotaWaiter,
    resolve_meter,
)
from tierwise.quotas.quota_stores import DatabaseQuotaStore, RedisQuotaStore
from tierwise.runtime.jobs import BackgroundJob
from tierwise.runtime.redis_client import RedisClient
from tierwise.store import claims
from tierwise.store.claims import QuotaClaim, QuotaUsage
from tierwise.store.engine.database import Database

_SYNC_INTERVAL_S = 0.5
# Long enough for other processes to release their prefetched quota.
TIMEOUT_S = 1.25
_RETRY_INTERVAL_S = 0.05


class QuotaManager:
    def __init__(self, database: Database, redis: RedisClient | None) -> None:
        self.job = BackgroundJob(
            "meters", self._sync_due_meters, period_s=_SYNC_INTERVAL_S, rest_s=0.002
        )
        self.refresh_job = BackgroundJob("meter survey", self._refresh_usage, period_s=5.0)
        self.is_shared = True  # a store responded to the last sync
        self._database = database
        self._holder = secrets.token_hex(8)
        self._quota_stores: list[RedisQuotaStore | DatabaseQuotaStore] = [
            DatabaseQuotaStore(database, self._holder)
        ]
        if redis:
            self._quota_stores.insert(0, RedisQuotaStore(redis, self._holder))
        self._meters: dict[str, QuotaMeter] = {}
        self._pending_meters: set[QuotaMeter] = set()
        self._stored_usage: dict[str, QuotaUsage] = {}
        self._synced_at = 0.0
        self._retry_timer: asyncio.TimerHandle | None = None

    def create_reservation(
        self, client: ApiClient, kind: QuotaKind, limit: int
    ) -> QuotaReservation:
        name, ends_at = resolve_meter(client, kind, time.time())
        if (meter := self._meters.get(name)) is None:
            meter = self._meters[name] = QuotaMeter(name, client.name, kind, ends_at)
            meter.remote_usage = self._stored_usage.get(name, meter.remote_usage)
        meter.limit = limit
        return QuotaReservation(meter)

    async def reserve_amount(
        self, reservation: QuotaReservation, min_amount: int, max_amount: int
    ) -> bool:
        """Reserve `max_amount`, or the remainder if that reaches `min_amount`."""
        meter, now = reservation.meter, time.monotonic()
        if meter.unspent < min_amount:
            return False
        if min(meter.available, meter.unspent - meter.reserved) >= max_amount:
            meter.grant_amount(reservation, max_amount, now)
            if meter.available < meter.compute_prefetch(now) // 2:
                self._schedule_sync(meter)
            return True
        future = asyncio.get_running_loop().create_future()
        meter.waiters.append(
            QuotaWaiter(reservation, min_amount, max_amount, now + TIMEOUT_S, future)
        )
        self._schedule_sync(meter)
        return bool(await future)

    def commit_usage(self, reservation: QuotaReservation, used: int) -> None:
        meter = reservation.meter
        meter.commit_usage(reservation, used)
        # Near the limit, another process may be waiting for the unused amount.
        if meter.available and not meter.compute_prefetch(time.monotonic()):
            self._schedule_sync(meter)

    def _schedule_sync(self, meter: QuotaMeter) -> None:
        self._pending_meters.add(meter)
        self.job.wake()

    async def _sync_due_meters(self) -> None:
        now, due_meters, self._pending_meters = time.monotonic(), self._pending_meters, set()
        if now - self._synced_at > 0.9 * _SYNC_INTERVAL_S:
            self._synced_at = now
            self._evict_expired_meters(time.time())
            due_meters.update(meter for meter in self._meters.values() if not meter.is_idle)
        await self._sync_reservations(list(due_meters), now)
        if still_waiting := [meter for meter in due_meters if meter.waiters]:
            self._pending_meters.update(still_waiting)
            if self._retry_timer:
                self._retry_timer.cancel()
            self._retry_timer = asyncio.get_running_loop().call_later(
                _RETRY_INTERVAL_S, self.job.wake
            )

    def _evict_expired_meters(self, now: float) -> None:
        for meter in [meter for meter in self._meters.values() if meter.ends_at < now]:
            if not (meter.reserved or meter.waiters):
                del self._meters[meter.name]

    async def _sync_reservations(self, meters: list[QuotaMeter], now: float) -> None:
        if not meters:
            return
        requested, waiters = [m.build_claim(now) for m in meters], [m.waiters[:] for m in meters]
        remote_usages, response_count = (
            [QuotaUsage(m.remote_usage.used, m.remote_usage.used) for m in meters],
            0,
        )
        first_granted: list[QuotaClaim] = []
        for store in self._quota_stores:
            if (usages := await store.sync_reservations(requested)) is not None:
                requested = [
                    replace(c, max_amount=c.compute_grant(t))
                    for c, t in zip(requested, usages, strict=True)
                ]
                remote_usages = [*map(_merge_usage, remote_usages, usages, strict=False)]
                first_granted = first_granted or requested
                response_count += 1
        self._update_shared_state(shared=response_count > 0)
        for index, (meter, claim) in enumerate(zip(meters, requested, strict=True)):
            meter.claimed, meter.remote_usage = claim.max_amount, remote_usages[index]
            is_confirmed = (
                response_count == len(self._quota_stores) and first_granted[index] == claim
            )
            meter.confirmed_usage = (
                QuotaUsage(claim.max_amount, claim.used) if is_confirmed else QuotaUsage(-1)
            )
            meter.resolve_waiters(now, waiters[index], time.monotonic())

    def _update_shared_state(self, shared: bool) -> None:
        if shared != self.is_shared:
            self.is_shared = shared
            (log.info if shared else log.warning)("limits_shared" if shared else "limits_alone")

    async def _refresh_usage(self) -> None:
        """Read every key's usage, in case the stores are unavailable at its next request."""
        self._stored_usage = await asyncio.to_thread(self._read_stored_usage)
        for name, meter in self._meters.items():
            used = self._stored_usage.get(name, meter.remote_usage).used
            meter.remote_usage = _merge_usage(meter.remote_usage, QuotaUsage(used, used))

    def _read_stored_usage(self) -> dict[str, QuotaUsage]:
        with self._database.open_connection() as connection:
            return claims.read_quota_usage(connection, time.time(), self._holder)

    async def close(self) -> None:
        """Store the usage, and release the rest of each claim."""
        await self._sync_reservations(
            [m for m in self._meters.values() if not m.is_idle], float("inf")
        )


def _merge_usage(first: QuotaUsage, second: QuotaUsage) -> QuotaUsage:
    return QuotaUsage(max(first.claimed, second.claimed), max(first.used, second.used))
