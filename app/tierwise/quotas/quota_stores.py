"""The stores of quota claims. Each returns None on a failure or timeout."""

import asyncio
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from tierwise.core import log
from tierwise.core.errors import StoreUnavailableError
from tierwise.core.units import DAY_S
from tierwise.runtime.redis_client import RedisClient
from tierwise.store import claims
from tierwise.store.claims import QuotaClaim, QuotaUsage
from tierwise.store.engine.database import Database

DATABASE_TIMEOUT_S = 2.0
_PROBE_INTERVAL_S = 0.5
_MAX_REDIS_TTL_S = 62 * DAY_S

# `store.claims.sync_reservations`, over one hash for each meter, whose fields are the holders.
_SYNC_SCRIPT = """
local me, replies = ARGV[1], {}
for i, meter in ipairs(KEYS) do
  local limit, used, least, most, seconds = unpack(ARGV, 5 * i - 3, 5 * i + 1)
  local fields, others_claimed, others_used = redis.call('HGETALL', meter), 0, 0
  for j = 1, #fields, 2 do
    if fields[j] ~= me then
      local their_claim, their_use = string.match(fields[j + 1], '(%d+) (%d+)')
      others_claimed, others_used = others_claimed + their_claim, others_used + their_use
    end
  end
  local granted = math.max(tonumber(least), math.min(tonumber(most), limit - others_claimed))
  redis.call('HSET', meter, me, string.format('%.0f %s', granted, used))
  redis.call('EXPIRE', meter, seconds)
  replies[i] = {others_claimed, others_used}
end
return replies
"""


class RedisQuotaStore:
    def __init__(self, redis: RedisClient, holder: str) -> None:
        self._redis = redis
        self._holder = holder

    async def sync_reservations(self, requested: Sequence[QuotaClaim]) -> list[QuotaUsage] | None:
        now, arguments = time.time(), list[int]()
        for claim in requested:
            seconds = round(min(max(claim.ends_at - now, 0), _MAX_REDIS_TTL_S)) + 60
            arguments += claim.limit, claim.used, claim.min_amount, claim.max_amount, seconds
        names = [f"tierwise:meter:{claim.meter}" for claim in requested]
        responses = await self._redis.execute_command(
            "EVAL", _SYNC_SCRIPT, len(names), *names, self._holder, *arguments
        )
        return None if responses is None else [QuotaUsage(*response) for response in responses]


class DatabaseQuotaStore:
    def __init__(self, database: Database, holder: str) -> None:
        self._database = database
        self._holder = holder
        # A dedicated thread, so that long queries cannot delay claims.
        self._executor = ThreadPoolExecutor(1)
        self._is_available = True
        self._is_writing = False
        self._attempted_at = 0.0

    async def sync_reservations(self, requested: Sequence[QuotaClaim]) -> list[QuotaUsage] | None:
        """After a failure, writes run in the background and are awaited again once one succeeds."""
        now = time.monotonic()
        if self._is_writing or not (
            self._is_available or now - self._attempted_at > _PROBE_INTERVAL_S
        ):
            return None
        self._is_writing, self._attempted_at = True, now
        write = asyncio.wrap_future(
            self._executor.submit(claims.sync_reservations, self._database, self._holder, requested)
        )
        write.add_done_callback(self._handle_write_result)
        if not self._is_available:
            return None
        await asyncio.wait([write], timeout=DATABASE_TIMEOUT_S)
        self._is_available = write.done() and not write.exception()
        return write.result() if self._is_available else None

    def _handle_write_result(self, write: asyncio.Future[list[QuotaUsage]]) -> None:
        is_within_timeout = time.monotonic() - self._attempted_at < DATABASE_TIMEOUT_S
        error = write.exception()
        self._is_writing, self._is_available = False, is_within_timeout and not error
        if error and not isinstance(error, StoreUnavailableError):
            log.error("claims_not_recorded", exc_info=error)
