"""Background loops, which continue after an exception in an iteration."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from tierwise.core import log
from tierwise.core.errors import StoreUnavailableError

_ERROR_LOG_INTERVAL_S = 30


class BackgroundJob:
    """Runs `callback` every `period_s` or when woken, at least `rest_s` apart."""

    def __init__(
        self,
        name: str,
        callback: Callable[[], Awaitable[None]],
        period_s: float,
        rest_s: float = 0.0,
    ) -> None:
        self._name = name
        self._callback = callback
        self._period_s = period_s
        self._min_interval_s = rest_s
        self._wake_event = asyncio.Event()
        self._is_stopping = False
        self._next_log_at = 0.0
        self.wake = self._wake_event.set

    async def run(self) -> None:
        while not self._is_stopping:
            self._wake_event.clear()
            succeeded = await self.run_iteration()
            await asyncio.sleep(
                self._min_interval_s if succeeded else max(self._min_interval_s, 0.5)
            )
            if succeeded and not self._wake_event.is_set():
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._period_s - self._min_interval_s):
                        await self._wake_event.wait()

    def request_stop(self) -> None:
        """Stop after the current iteration, whose thread cannot be interrupted."""
        self._is_stopping = True
        self.wake()

    async def run_iteration(self) -> bool:
        try:
            await self._callback()
        except Exception as error:
            if time.monotonic() > self._next_log_at:
                self._next_log_at = time.monotonic() + _ERROR_LOG_INTERVAL_S
                if isinstance(error, StoreUnavailableError):
                    log.error("database_unavailable", job=self._name, cause=str(error))
                else:
                    log.exception("job_failed", job=self._name)
            return False
        return True
