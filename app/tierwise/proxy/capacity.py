"""Concurrency limits, so that a process sheds load before it exhausts memory or sockets."""

import asyncio
import resource
from contextlib import suppress

from tierwise.config.schema import LimitSettings
from tierwise.core.errors import RequestError

_RESERVED_FILE_COUNT = 100  # for the database, audits and idle connections
_TARGET_FILE_LIMIT = 2**16


def configure_file_limit() -> int:
    """Raise `RLIMIT_NOFILE`, and return how many requests fit it at two sockets each."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    target = _TARGET_FILE_LIMIT if hard == resource.RLIM_INFINITY else min(hard, _TARGET_FILE_LIMIT)
    if soft == resource.RLIM_INFINITY:
        return _TARGET_FILE_LIMIT
    if soft < target:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (target, hard))
            soft = target
    return max(1, (soft - _RESERVED_FILE_COUNT) // 2)


class CapacityLimiter:
    def __init__(self, limits: LimitSettings) -> None:
        self._max_requests_by_files = configure_file_limit()
        self._reserved_bytes = 0
        self.apply_limits(limits)

    def apply_limits(self, limits: LimitSettings) -> None:
        self.max_requests = min(limits.in_flight, self._max_requests_by_files)
        # The largest body must fit, both raw and decoded.
        self._max_mb = max(limits.in_flight_mb, 2 * limits.body_mb)

    def reserve_memory(self, size: int) -> None:
        """Reserve `size` bytes until the calling task, which serves one request, ends."""
        if self._reserved_bytes + size > self._max_mb * 2**20:
            raise build_overload_error(f"{self._max_mb:g} MB of large bodies")
        task = asyncio.current_task()
        assert task
        self._reserved_bytes += size
        task.add_done_callback(lambda _: self._release_memory(size))

    def _release_memory(self, size: int) -> None:
        self._reserved_bytes -= size


def build_overload_error(limit: str) -> RequestError:
    message = f"The proxy is at its limit of {limit} at once."
    return RequestError(message, status=503, code="overloaded", headers={"retry-after": "1"})
