"""Applies a changed configuration, and keeps the previous one if the new one is invalid."""

import asyncio
import os
import pickle
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from tierwise.config.load import ConfigSource
from tierwise.config.schema import Config
from tierwise.core import log
from tierwise.core.errors import UsageError
from tierwise.runtime.jobs import BackgroundJob


class ConfigReloader:
    def __init__(
        self,
        source: ConfigSource,
        config: Config,
        apply_config: Callable[[Config], Awaitable[None]],
        shared_directory: Path | None,
    ):
        self.job = BackgroundJob("reloader", self._poll_file, period_s=1.0)
        self.is_rejected = False
        self._source = source
        self._config = config
        self._apply_config = apply_config
        self._snapshot_path = shared_directory and shared_directory / "accepted.pickle"
        self._is_reload_requested = False
        self._last_fingerprint = self._loaded_fingerprint = source.get_fingerprint()
        # A dedicated thread, so that a reload works while a hung database exhausts the pool.
        self._executor = ThreadPoolExecutor(1)

    async def load_initial_config(self) -> None:
        """Read the file again, since a respawned worker inherits the start-up configuration.

        If the file is invalid, use the configuration that the other workers last accepted.
        """
        if self._snapshot_path and self._snapshot_path.exists():
            self._config = pickle.loads(self._snapshot_path.read_bytes())
        file = self._source.file  # may be a pipe, which cannot be read twice
        if not (file and file.is_file() and await self._reload_config(is_initial=True)):
            await self._apply_config(self._config)

    def request_reload(self) -> None:
        self._is_reload_requested = True
        self.job.wake()

    async def _poll_file(self) -> None:
        # The fingerprint must match in two polls, so that a partly written file is never loaded.
        previous, self._last_fingerprint = self._last_fingerprint, self._source.get_fingerprint()
        if not (
            self._is_reload_requested
            or (self._last_fingerprint == previous != self._loaded_fingerprint)
        ):
            return
        self._is_reload_requested, self._loaded_fingerprint = False, self._last_fingerprint
        await self._reload_config()

    async def _reload_config(self, is_initial: bool = False) -> bool:
        try:
            config = await asyncio.wrap_future(self._executor.submit(self._source.load_config))
            for key in ("database", "redis", "tracing"):
                if getattr(config, key) != getattr(self._config, key):
                    raise UsageError(f"`{key}` changes only with a restart")
            if is_initial or config != self._config:
                await self._apply_config(config)
                if not is_initial:
                    self._write_snapshot(config)
                    log.info("configuration_reloaded")
        except UsageError as error:
            self.is_rejected = True
            log.error("configuration_refused", cause=str(error))
        else:
            self.is_rejected, self._config = False, config
        return not self.is_rejected

    def _write_snapshot(self, config: Config) -> None:
        if self._snapshot_path:
            temporary_path = self._snapshot_path.with_suffix(f".{os.getpid()}")
            with suppress(OSError):
                temporary_path.write_bytes(pickle.dumps(config))
                temporary_path.replace(self._snapshot_path)
