"""Wires a process together: its configuration, request pipeline and background jobs."""

import asyncio
import signal
import time
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tierwise.config.load import ConfigSource, get_database_url
from tierwise.config.schema import Config
from tierwise.core import log
from tierwise.core.errors import StoreUnavailableError, TierwiseError
from tierwise.proxy.cache import ResponseCache
from tierwise.proxy.capacity import CapacityLimiter
from tierwise.proxy.erasure_listener import ErasureListener
from tierwise.proxy.pipeline import RequestPipeline
from tierwise.proxy.recorder import LedgerRecorder
from tierwise.quotas.keyring import Keyring
from tierwise.quotas.meter_pool import QuotaManager
from tierwise.runtime.executor import SandboxExecutor
from tierwise.runtime.jobs import BackgroundJob
from tierwise.runtime.redis_client import RedisClient
from tierwise.runtime.runtime_config import RuntimeConfig
from tierwise.service.exporters import create_tracer
from tierwise.service.reloader import ConfigReloader
from tierwise.store.engine.database import Database
from tierwise.store.text.retention import apply_retention
from tierwise.telemetry.metrics import ProcessMetrics
from tierwise.upstream.http import open_session
from tierwise.workers.auditor import AuditWorker
from tierwise.workers.discovery import WorkloadDiscoverer
from tierwise.workers.notifier import WebhookNotifier
from tierwise.workers.supervisor import RouteSupervisor
from tierwise.workers.trainer import GateTrainer
lazy from tierwise.sandbox import Sandbox

_SHUTDOWN_TIMEOUT_S = 10
_RELOAD_TIMEOUT_S = 2


@dataclass(frozen=True)
class ServiceOptions:
    """The start-up options of a process. The database must already be migrated."""

    source: ConfigSource
    config: Config
    worker: bool = True
    log_level: str = "info"
    public: bool = False  # it listens beyond loopback, so it never serves without a key
    shared_directory: Path | None = None  # private to this instance's workers


class RowsLostError(TierwiseError):
    def __init__(self) -> None:
        super().__init__("rows were not stored before exit; see `rows_lost_at_exit` in the log")


async def _run_shutdown_step(step: Awaitable[object], deadline: float) -> bool:
    """Return whether `step` succeeded by `deadline`. A failure does not prevent later steps."""
    try:
        async with asyncio.timeout_at(deadline):
            await step
    except TimeoutError, StoreUnavailableError:
        return False
    except Exception:
        log.exception("shutdown_step_failed")
        return False
    return True


class Service:
    runtime_config: RuntimeConfig  # set at start-up; a request keeps the one it began with

    def __init__(self, options: ServiceOptions) -> None:
        self.options = options
        self.database = Database(get_database_url(options.config))
        self.metrics = ProcessMetrics()
        self.in_flight = 0
        self.lost_rows_at_exit = False
        self.capacity = CapacityLimiter(options.config.limits)
        self.supervisor = RouteSupervisor(self.database, self._get_runtime_config)
        self._discoverer = WorkloadDiscoverer(
            self.database, self._get_runtime_config, self.supervisor
        )
        self.redis = RedisClient(options.config.redis) if options.config.redis else None
        self.keyring = Keyring(self.database, in_use=options.public)
        self.quota_manager = QuotaManager(self.database, self.redis)
        self._recorder = LedgerRecorder(self.database, self.metrics)
        self._audit_worker = AuditWorker(
            self.database, self._get_runtime_config, self.supervisor.job.wake
        )
        self._reloader = ConfigReloader(
            options.source, options.config, self._apply_config, options.shared_directory
        )
        self._retention_job = BackgroundJob(
            "retention", self._prune_database, period_s=60, rest_s=0.05
        )
        self._sandbox: Sandbox | None = None
        self._tracer = create_tracer(options.config)
        self._recorder.on_written = self._handle_batch_written
        response_cache = ResponseCache(self.redis)
        self._erasure_listener = ErasureListener(
            self.database, response_cache, lambda: self.runtime_config.config.cache is not None
        )
        self.pipeline = RequestPipeline(
            self.quota_manager,
            response_cache,
            self._erasure_listener,
            self._recorder,
            self._discoverer,
            self.metrics,
            self._tracer,
            logs_requests=options.log_level == "debug",
        )

    def _get_runtime_config(self) -> RuntimeConfig:
        return self.runtime_config

    def _handle_batch_written(self, has_samples: bool) -> None:
        if has_samples:
            self._audit_worker.job.wake()
            if self.redis:
                self.redis.wake_workers()

    @asynccontextmanager
    async def run_jobs(self, owns_signals: bool = True) -> AsyncIterator[None]:
        async with open_session() as self.session:
            self._notifier = WebhookNotifier(self.database, self.session)
            await self._reloader.load_initial_config()
            await asyncio.gather(
                self.keyring.job.run_iteration(), self._erasure_listener.job.run_iteration()
            )
            if owns_signals:
                asyncio.get_running_loop().add_signal_handler(
                    signal.SIGHUP, self._reloader.request_reload
                )
            recorder_job = BackgroundJob("recorder", self._recorder.flush_and_sleep, period_s=0)
            # Each of these holds work that must be stored before the process ends.
            durable_jobs = [
                recorder_job,
                self.quota_manager.job,
                *[self._audit_worker.job] * self.options.worker,
            ]
            cancellable_tasks = [asyncio.create_task(job.run()) for job in self._build_jobs()]
            durable_tasks = [asyncio.create_task(job.run()) for job in durable_jobs]
            try:
                yield
            finally:
                for task in cancellable_tasks:
                    task.cancel()
                for job in durable_jobs:
                    job.request_stop()
                await self._shut_down_jobs([*cancellable_tasks, *durable_tasks])

    def _build_jobs(self) -> list[BackgroundJob]:
        jobs = [self.supervisor.job, self._discoverer.job, self._reloader.job, self._retention_job]
        jobs += (
            self.keyring.job,
            self._erasure_listener.job,
            self.quota_manager.refresh_job,
            BackgroundJob("gauges", self.update_gauges, period_s=1.0),
        )
        if self.redis:
            jobs.append(self.redis.job)
            if self.options.worker:
                jobs.append(self.redis.create_listener_job(self._audit_worker.job.wake))
        if self.options.worker:
            jobs.append(GateTrainer(self.database, self._get_runtime_config, self.supervisor).job)
        return [*jobs, self._notifier.job]

    async def _shut_down_jobs(self, tasks: list[asyncio.Task[None]]) -> None:
        deadline = asyncio.get_running_loop().time() + _SHUTDOWN_TIMEOUT_S
        await _run_shutdown_step(asyncio.gather(*tasks, return_exceptions=True), deadline)
        await _run_shutdown_step(self._recorder.flush_entries(), deadline)
        await _run_shutdown_step(self.quota_manager.close(), deadline)
        audits_stored = await _run_shutdown_step(self._audit_worker.stop_audits(), deadline)
        await _run_shutdown_step(self._erasure_listener.close(), deadline)
        if self._sandbox:
            await _run_shutdown_step(self._sandbox.close(), deadline)
        if self._tracer:
            await self._tracer.close()
        if (row_count := self._recorder.count_unstored_rows()) or not audits_stored:
            self.lost_rows_at_exit = True
            log.error("rows_lost_at_exit", rows=row_count, audits_stored=audits_stored)
        self.database.close()
        if self.redis:
            await self.redis.close()

    async def _apply_config(self, config: Config) -> None:
        """Load the plans before the new `RuntimeConfig` serves. On a reload, that has a timeout."""
        runtime_config = RuntimeConfig(
            config, self.session, await self._get_sandbox_executor(config)
        )
        self._notifier.apply_config(config)
        if is_reload := hasattr(self, "runtime_config"):
            for compiled_route in runtime_config.managed_routes:
                if previous := self.runtime_config.routes.get(compiled_route.name):
                    compiled_route.inherit_state(previous)
        with suppress(StoreUnavailableError, TimeoutError):
            async with asyncio.timeout(_RELOAD_TIMEOUT_S if is_reload else None):
                await self.supervisor.update_routes(runtime_config)
        self.runtime_config = runtime_config
        self.capacity.apply_limits(config.limits)
        if self.capacity.max_requests < config.limits.in_flight:
            log.warning(
                "few_open_files", in_flight=self.capacity.max_requests, fix="raise `ulimit -n`"
            )

    async def _get_sandbox_executor(self, config: Config) -> SandboxExecutor | None:
        if not any(route.runs_code for route in config.routes.values()):
            return None
        self._sandbox = self._sandbox or Sandbox()
        probe_result = await self._sandbox.get_probe_result()
        if probe_result.backend is None:
            log.warning("no_sandbox", cause="; ".join(probe_result.problems))
        return self._sandbox.execute_job

    async def _prune_database(self) -> None:
        config = self.runtime_config.config
        if await asyncio.to_thread(apply_retention, self.database, config, time.time()):
            self._retention_job.wake()

    async def update_gauges(self) -> None:
        self.metrics.update_series(self.runtime_config)
        self.metrics.in_flight.set(self.in_flight)
        self.metrics.unwritten_rows.set(self._recorder.buffered_row_count)
        self.metrics.database_up.set(self.supervisor.is_database_up)
        self.metrics.redis_down.set(bool(self.redis and self.redis.error_message))
        self.metrics.limits_shared.set(self.quota_manager.is_shared)
        self.metrics.config_loaded.set(not self._reloader.is_rejected)
