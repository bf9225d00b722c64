"""Retrains each workload's decider and classifier as its stored requests accumulate."""

import asyncio
import time
from collections import defaultdict

from tierwise.autopilot.learning.local_training import TrainingSchedule, install_signals
from tierwise.autopilot.state import RouteState
from tierwise.config.load import get_database_url
from tierwise.config.schema import Config
from tierwise.runtime.child_process import run_in_subprocess
from tierwise.runtime.runtime_config import CompiledRoute
from tierwise.store.engine.database import Database
from tierwise.workers.supervisor import change_current_state


class DeciderTrainer:
    def __init__(self, database: Database) -> None:
        self._database = database
        # By route and workload.
        self._schedules: dict[tuple[str, str], TrainingSchedule] = defaultdict(TrainingSchedule)

    def is_training_due(self, compiled_route: CompiledRoute, state: RouteState) -> bool:
        schedule = self._schedules[compiled_route.name, state.workload]
        return schedule.is_due(compiled_route.route, state)

    async def train_decider(
        self, config: Config, compiled_route: CompiledRoute, state: RouteState
    ) -> None:
        """The caller holds the route's training claim."""
        route = compiled_route.route
        job = self._schedules[compiled_route.name, state.workload].start_job(route, state)
        signals = await run_in_subprocess(
            "tierwise.workers.decider_fit:fit_stored_texts",
            get_database_url(config),
            compiled_route.name,
            state.workload,
            job,
        )
        if signals:
            await asyncio.to_thread(
                change_current_state,
                self._database,
                compiled_route,
                state.workload,
                lambda current: install_signals(route, current, signals, time.time()),
                job.is_current,
            )
