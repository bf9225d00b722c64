"""An optional Redis client. After one timeout it is bypassed until a probe succeeds."""

import asyncio
from collections.abc import Callable
from typing import Any

lazy from redis import asyncio as redis
lazy from redis import exceptions

from tierwise.core import log
from tierwise.core.errors import UsageError
from tierwise.runtime.jobs import BackgroundJob

TIMEOUT_S = 0.5
_PROBE_TIMEOUT_S = 2.0  # long enough to connect; no request waits for a probe
_CHANNEL = "tierwise:audits"


class RedisClient:
    def __init__(self, url: str) -> None:
        try:
            # Its default protocol needs Redis 6, and negotiates unused features.
            self._redis = redis.from_url(url, protocol=2, socket_timeout=_PROBE_TIMEOUT_S)
            # This validates the URL's options without opening a socket.
            self._redis.connection_pool.make_connection()  # type: ignore[no-untyped-call]
        except ValueError, TypeError, redis.RedisError:
            raise UsageError("redis: write a URL such as redis://:PASSWORD@HOST:6379/0") from None
        self._error_types = (redis.RedisError, OSError)
        self._pool_exhausted_error = exceptions.MaxConnectionsError
        self.error_message: str | None = None
        self.job = BackgroundJob("redis", self._publish_or_probe, period_s=1.0)
        self._has_new_audits = False

    async def execute_command(self, *command: str | bytes | int) -> Any:
        """Return the reply, or None on an error or timeout."""
        return None if self.error_message else await self._send_command(command, TIMEOUT_S)

    async def _send_command(self, command: tuple[str | bytes | int, ...], timeout_s: float) -> Any:
        try:
            async with asyncio.timeout(timeout_s):
                return await self._redis.execute_command(*command)  # type: ignore[no-untyped-call]
        except self._pool_exhausted_error:
            return None
        except self._error_types as error:
            cause = str(error) or f"no reply within {timeout_s:g} s"
            if not self.error_message:
                log.warning("redis_unavailable", cause=cause)
            self.error_message = cause
            return None

    async def probe_connection(self) -> None:
        """Run a script that writes, which fails on a replica or for a restricted user."""
        script = "return redis.call('SET', KEYS[1], 1, 'EX', 10)"
        if (
            await self._send_command(("EVAL", script, 1, "tierwise:probe"), _PROBE_TIMEOUT_S)
            and self.error_message
        ):
            self.error_message = None
            log.info("redis_available")

    def wake_workers(self) -> None:
        self._has_new_audits = True
        self.job.wake()

    async def _publish_or_probe(self) -> None:
        has_new_audits, self._has_new_audits = self._has_new_audits, False
        if has_new_audits and not self.error_message:
            await self.execute_command("PUBLISH", _CHANNEL, "")
        else:
            await self.probe_connection()

    def create_listener_job(self, wake: Callable[[], None]) -> BackgroundJob:
        """Workers also poll the queue, so a lost wake-up only adds latency."""

        async def listen_for_audits() -> None:
            try:
                async with self._redis.pubsub(ignore_subscribe_messages=True) as channel:
                    await channel.subscribe(_CHANNEL)
                    while not self.error_message:
                        if await channel.get_message(timeout=1.0):
                            wake()
            except self._error_types:
                pass  # the probe reports it

        return BackgroundJob("wake-ups", listen_for_audits, period_s=1.0)

    async def close(self) -> None:
        await self._redis.aclose()
