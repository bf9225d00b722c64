"""Fits a route's gates when a fit is due. A lease limits this to one process per route."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from tierwise.autopilot.learning.fit_job import FitJob, FitResult
from tierwise.autopilot.learning.gate_trials import get_due_fit_job
from tierwise.autopilot.state import RouteState
from tierwise.autopilot.step import finish_fit
from tierwise.core import log
from tierwise.core.audit_records import TrainingExample
from tierwise.core.errors import StoreUnavailableError
from tierwise.runtime.child_process import run_in_subprocess
from tierwise.runtime.jobs import BackgroundJob
from tierwise.runtime.runtime_config import CompiledRoute, RuntimeConfig
from tierwise.store import audit_results, routes
from tierwise.store.engine.database import Database
from tierwise.workers.decider_trainer import DeciderTrainer
from tierwise.workers.supervisor import RouteSupervisor, change_current_state

_LEASE_S = 15.0


class GateTrainer:
    def __init__(
        self,
        database: Database,
        runtime_config: Callable[[], RuntimeConfig],
        supervisor: RouteSupervisor,
    ) -> None:
        self.job = BackgroundJob("trainer", self._train_routes, period_s=0.25)
        self._database = database
        self._get_runtime_config = runtime_config
        self._supervisor = supervisor
        self._decider_trainer = DeciderTrainer(database)
        self._retry_at: dict[str, float] = {}
        # By route and owner, states that had no job due. They are replaced when they change.
        self._idle_states: dict[str, dict[str, RouteState]] = {}

    async def _train_routes(self) -> None:
        """Train every route, isolating failures."""
        store_error = None
        for compiled_route in self._get_runtime_config().managed_routes:
            if time.monotonic() < self._retry_at.get(compiled_route.name, 0):
                continue
            try:
                await self._train_route(compiled_route)
            except StoreUnavailableError as error:
                store_error = error
            except Exception:
                self._retry_at[compiled_route.name] = time.monotonic() + _LEASE_S
                log.exception("job_failed", job="trainer", route=compiled_route.name)
        if store_error:
            raise store_error

    async def _train_route(self, compiled_route: CompiledRoute) -> None:
        """Run at most one job, for the workload with most spend among those that have one due."""
        managed = self._supervisor.states.get(compiled_route.name)
        if not (managed and managed.state and managed.state.binding == compiled_route.binding):
            return
        states, now = managed.get_learning_states(), time.time()
        idle_states = self._idle_states.get(compiled_route.name, {})
        idle_states = {key: state for key, state in states.items() if idle_states.get(key) is state}
        self._idle_states[compiled_route.name] = idle_states
        for owner in sorted(
            states.keys() - idle_states.keys(),
            key=lambda key: -managed.workloads[key].get_spend_rate(now) if key else 0,
        ):
            state = states[owner]
            job = get_due_fit_job(compiled_route.route, state)
            if job is not None and await asyncio.to_thread(
                self._claim_fit, compiled_route.name, owner, job
            ):
                await self._run_fit(compiled_route, owner, job)
                return
            if self._decider_trainer.is_training_due(compiled_route, state):
                await self._train_decider(compiled_route, state)
                return
            if job is None:
                idle_states[owner] = state

    async def _run_fit(self, compiled_route: CompiledRoute, owner: str, job: FitJob) -> None:
        async with self._keep_lease(compiled_route.name):
            examples = await asyncio.to_thread(self._read_examples, compiled_route.name, owner, job)
            result = await run_in_subprocess(
                "tierwise.training.campaign:run_fit_job", job, examples
            )
            await asyncio.to_thread(self._apply_fit_result, compiled_route, owner, result)
        await self._supervisor.job.run_iteration()
        self.job.wake()  # another workload may be waiting

    def _claim_fit(self, route: str, owner: str, job: FitJob) -> bool:
        with self._database.open_connection() as connection:
            if audit_results.has_unapplied_example(
                connection, route, job.campaign, job.labels, owner
            ):
                return False
        return self._acquire_lease(route)

    async def _train_decider(self, compiled_route: CompiledRoute, state: RouteState) -> None:
        if await asyncio.to_thread(self._acquire_lease, compiled_route.name):
            async with self._keep_lease(compiled_route.name):
                await self._decider_trainer.train_decider(
                    self._get_runtime_config().config, compiled_route, state
                )
            await self._supervisor.job.run_iteration()

    @asynccontextmanager
    async def _keep_lease(self, route: str) -> AsyncIterator[None]:
        """Renew the lease while the block runs. On failure, its expiry delays the retry."""

        async def renew_lease() -> None:
            await asyncio.to_thread(self._set_lease_expiry, route, time.time() + _LEASE_S)

        renewal = asyncio.create_task(BackgroundJob("trainer", renew_lease, _LEASE_S / 3).run())
        try:
            yield
        finally:
            renewal.cancel()
        await asyncio.to_thread(self._set_lease_expiry, route, 0)

    def _acquire_lease(self, route: str) -> bool:
        with self._database.begin_transaction() as connection:
            return routes.claim_training(connection, route, time.time(), time.time() + _LEASE_S)

    def _set_lease_expiry(self, route: str, until: float) -> None:
        with self._database.begin_transaction() as connection:
            routes.set_training_lease(connection, route, until)

    def _read_examples(self, route: str, owner: str, job: FitJob) -> list[TrainingExample]:
        with self._database.open_connection() as connection:
            return audit_results.read_examples(connection, route, job.campaign, job.labels, owner)

    def _apply_fit_result(
        self, compiled_route: CompiledRoute, owner: str, result: FitResult
    ) -> None:
        change_current_state(
            self._database,
            compiled_route,
            owner,
            lambda state: finish_fit(compiled_route.route, state, result, time.time()),
        )
