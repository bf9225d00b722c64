"""A bounded buffer of ledger rows, written in batches off the request path."""

import asyncio
import pickle
import time
import zlib
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field

from tierwise.core.errors import StoreUnavailableError
from tierwise.core.units import count_text_bytes
from tierwise.store import ledger
from tierwise.store.audit_queue import SampledRequest
from tierwise.store.engine.database import Database
from tierwise.store.ledger import LedgerEntry
from tierwise.telemetry.metrics import ProcessMetrics

# Including write time, a killed process loses under 0.25 s of rows.
FLUSH_INTERVAL_S = 0.1
MAX_ROWS = 20_000
MAX_TEXT_BYTES = 64 * 2**20
_BATCH_ROWS = 1000


@dataclass
class _LedgerBatch:
    dropped: Counter[str]
    entries: list[LedgerEntry] = field(default_factory=list)
    sampled_requests: list[SampledRequest] = field(default_factory=list)
    compressed_entries: bytes = b""
    text_bytes: int = 0

    def compress_entries(self) -> None:
        """Compress a backlog, since the allocator would not return the memory of its objects."""
        self.compressed_entries, self.entries = zlib.compress(pickle.dumps(self.entries), 1), []

    def decompress_entries(self) -> None:
        if self.compressed_entries:
            self.entries = pickle.loads(zlib.decompress(self.compressed_entries))
            self.compressed_entries = b""


class LedgerRecorder:
    def __init__(self, database: Database, metrics: ProcessMetrics) -> None:
        self.on_written: Callable[[bool], None] = lambda has_samples: None
        self._database = database
        self._metrics = metrics
        # A batch is immutable from its first write attempt, so that a retry is idempotent.
        self._closed_batches: deque[_LedgerBatch] = deque()
        self._open_batch = _LedgerBatch(Counter())
        self._row_count = self._text_bytes = 0

    @property
    def buffered_row_count(self) -> int:
        return self._row_count

    def count_unstored_rows(self) -> int:
        """Buffered rows, and dropped rows that the database has not yet counted."""
        return self._row_count + sum(
            batch.dropped.total() for batch in (*self._closed_batches, self._open_batch)
        )

    def add_entry(self, entry: LedgerEntry, sampled: SampledRequest | None) -> None:
        batch = self._open_batch
        # Dropping ignores `sampled`, or the remaining audits would be a biased sample.
        if self._row_count >= MAX_ROWS:
            batch.dropped[entry.route] += 1
            self._metrics.dropped.labels("row").inc()
            return
        self._row_count += 1
        batch.entries.append(entry)
        if sampled:
            if self._text_bytes > MAX_TEXT_BYTES:
                sampled.exchange = None  # it will count as a missing verdict
                self._metrics.dropped.labels("audit_text").inc()
            text_bytes = count_text_bytes(sampled.exchange)
            self._text_bytes += text_bytes
            batch.text_bytes += text_bytes
            batch.sampled_requests.append(sampled)
        if len(batch.entries) >= _BATCH_ROWS:
            self._close_batch()

    def _close_batch(self) -> None:
        if self._closed_batches:
            self._open_batch.compress_entries()
        self._closed_batches.append(self._open_batch)
        self._open_batch = _LedgerBatch(Counter())

    async def flush_and_sleep(self) -> None:
        """The interval starts with the write, so that a slow write does not delay the next."""
        next_flush_at = time.monotonic() + FLUSH_INTERVAL_S
        await self.flush_entries()
        await asyncio.sleep(next_flush_at - time.monotonic())

    async def flush_entries(self) -> None:
        await self._write_closed_batches()
        if self._open_batch.entries or self._open_batch.dropped:
            self._close_batch()
            await self._write_closed_batches()

    async def _write_closed_batches(self) -> None:
        while self._closed_batches:
            batch = self._closed_batches[0]
            batch.decompress_entries()
            try:
                await asyncio.to_thread(
                    ledger.record_entries,
                    self._database,
                    batch.entries,
                    batch.sampled_requests,
                    batch.dropped,
                )
            except StoreUnavailableError:
                raise
            except Exception:
                # A retry cannot succeed, and would block every later row.
                self._open_batch.dropped += batch.dropped + Counter(e.route for e in batch.entries)
                self._metrics.dropped.labels("row").inc(len(batch.entries))
                self._release_batch()
                raise
            self._release_batch()
            self.on_written(bool(batch.sampled_requests))

    def _release_batch(self) -> None:
        batch = self._closed_batches.popleft()
        self._row_count -= len(batch.entries)
        self._text_bytes -= batch.text_bytes
