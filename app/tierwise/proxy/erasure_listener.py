"""Applies erasures to this process's response cache, and holds the key of end users' hashes."""

import asyncio
import secrets
import time
from collections.abc import Callable

from tierwise.proxy.cache import ResponseCache
from tierwise.runtime.jobs import BackgroundJob
from tierwise.store.engine.database import Database
from tierwise.store.text import tombstones

HEARTBEAT_INTERVAL_S = 10.0
_POLL_INTERVAL_S = 0.5


class ErasureListener:
    def __init__(
        self, database: Database, cache: ResponseCache, is_cache_enabled: Callable[[], bool]
    ) -> None:
        self.job = BackgroundJob("erasures", self._apply_erasures, period_s=_POLL_INTERVAL_S)
        self.secret: bytes | None = None  # None until the database has been read
        self._database = database
        self._cache = cache
        self._is_cache_enabled = is_cache_enabled
        self._process_id = secrets.token_hex(8)
        self._revision = 0
        self._acknowledged_at: float | None = None

    async def _apply_erasures(self) -> None:
        self.secret = self.secret or await asyncio.to_thread(tombstones.load_secret, self._database)
        # A reload that disables the cache leaves its entries in memory.
        if self._acknowledged_at is None and not self._is_cache_enabled():
            return
        revision, changed = await asyncio.to_thread(self._read_changes)
        if changed is not None:
            self._cache.apply_tombstones(changed)
        elif abs(time.time() - (self._acknowledged_at or 0)) < HEARTBEAT_INTERVAL_S:
            return
        self._acknowledged_at = now = time.time()
        await asyncio.to_thread(
            tombstones.acknowledge_revision, self._database, self._process_id, revision, now
        )
        self._revision = revision

    def _read_changes(self) -> tuple[int, tombstones.Tombstones | None]:
        """Return the revision, and every tombstone if the revision is new."""
        with self._database.open_connection() as connection:
            if (revision := tombstones.read_revision(connection)) == self._revision:
                return revision, None
            return revision, tombstones.read_tombstones(connection)

    async def close(self) -> None:
        if self._acknowledged_at is not None:
            await asyncio.to_thread(
                tombstones.delete_acknowledgement, self._database, self._process_id
            )
