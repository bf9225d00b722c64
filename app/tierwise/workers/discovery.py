"""Samples requests after their responses, and discovers each route's workloads from them."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from tierwise.autopilot.managed_route import ManagedRoute
from tierwise.autopilot.workload_discovery import (
    MAX_SAMPLE_SIZE,
    DiscoveryResult,
    apply_discovery,
    is_discovery_due,
    run_discovery,
)
from tierwise.core import log
from tierwise.core.errors import RequestError, StoreUnavailableError
from tierwise.core.request import Request
from tierwise.core.units import HOUR_S
from tierwise.runtime.child_process import run_in_subprocess
from tierwise.runtime.jobs import BackgroundJob
from tierwise.runtime.runtime_config import CompiledRoute, RuntimeConfig
from tierwise.store import routes, workloads
from tierwise.store.engine.database import Database
from tierwise.store.ledger import LedgerEntry
from tierwise.store.text import tombstones, workload_samples
from tierwise.store.text.workload_samples import WorkloadSample
from tierwise.workers.supervisor import RouteSupervisor, log_events
from tierwise.workloads.content import build_excerpt
from tierwise.workloads.fingerprint import Fingerprint

_LEASE_S = 30.0
_MAX_BUFFERED_SAMPLES = 2000
_EXCERPT_INTERVAL_S = HOUR_S
# A larger sample goes to a subprocess, since a thread would delay requests while it has the GIL.
_MAX_THREAD_SHINGLE_BYTES = 2**17
# After a run that finds nothing, no process runs another for this multiple of its duration.
_BACKOFF_FACTOR, _MAX_BACKOFF_S = 10, 20.0

type _Samples = dict[str, dict[str, Fingerprint]]  # by catch-all, then by request id


class WorkloadDiscoverer:
    """Runs in every process. A lease limits discovery to one process per route at a time."""

    def __init__(
        self,
        database: Database,
        runtime_config: Callable[[], RuntimeConfig],
        supervisor: RouteSupervisor,
    ) -> None:
        self.job = BackgroundJob("discovery", self._process_samples, period_s=0.25)
        self._database = database
        self._get_runtime_config = runtime_config
        self._supervisor = supervisor
        self._buffer: deque[WorkloadSample] = deque(maxlen=_MAX_BUFFERED_SAMPLES)
        # By route with unread fingerprints from this process, when it stored the first.
        self._waiting_since: dict[str, float] = {}

    def sample_request(
        self,
        compiled_route: CompiledRoute,
        workload_id: str,
        request: Request,
        group: str,
        entry: LedgerEntry,
    ) -> None:
        """Call after the response is sent, and only if the client's text may be stored."""
        matcher, now = compiled_route.matcher, time.monotonic()
        template = matcher.templates.get(workload_id)
        is_excerpt_due = template and now >= compiled_route.excerpt_due_at.get(workload_id, 0)
        is_sampled = matcher.needs_samples(
            workload_id
        ) and compiled_route.sample_limiter.acquire_token(workload_id, now)
        if not ((is_excerpt_due or is_sampled) and request.is_auditable):
            return
        values: list[Fingerprint | str] = []
        with suppress(RequestError):  # its messages are invalid
            if is_excerpt_due:
                compiled_route.excerpt_due_at[workload_id] = now + _EXCERPT_INTERVAL_S
                values.append(build_excerpt(request, template))
            if is_sampled:
                values.append(matcher.compute_fingerprint(request, group))
        subjects = tombstones.list_subjects(entry.id, entry.client, entry.end_user)
        self._buffer += (
            WorkloadSample(compiled_route.name, workload_id, entry.id, value, subjects)
            for value in values
        )

    async def _process_samples(self) -> None:
        if samples := list(self._buffer):
            self._buffer.clear()
            await asyncio.to_thread(self._store_samples, samples)
            for sample in samples:
                if isinstance(sample.value, Fingerprint):
                    self._waiting_since.setdefault(sample.route, time.monotonic())
        for name in list(self._waiting_since):
            compiled_route = self._get_runtime_config().routes.get(name)
            try:
                if not (compiled_route and await self._discover_workloads(compiled_route)):
                    del self._waiting_since[name]
            except StoreUnavailableError:
                raise
            except Exception:  # the lease's expiry delays the retry
                log.exception("job_failed", job="discovery", route=name)

    def _store_samples(self, samples: list[WorkloadSample]) -> None:
        with self._database.begin_transaction() as connection:
            workload_samples.insert_samples(connection, samples)
        catch_alls = {(s.route, s.workload) for s in samples if isinstance(s.value, Fingerprint)}
        for route, workload_id in catch_alls:
            with self._database.begin_transaction() as connection:
                routes.lock_route(connection, route)  # orders this with discovery's deletions
                workload_samples.trim_fingerprints(connection, route, workload_id, MAX_SAMPLE_SIZE)

    async def _discover_workloads(self, compiled_route: CompiledRoute) -> bool:
        """Run discovery if it is due. Return whether fingerprints may still be waiting for it."""
        name, started_at = compiled_route.name, time.monotonic()
        counts = await asyncio.to_thread(self._count_fingerprints, name)
        elapsed_s = started_at - self._waiting_since[name]
        due_ids = [key for key, count in counts.items() if is_discovery_due(*count, elapsed_s)]
        if not due_ids:
            return any(is_discovery_due(*count, math.inf) for count in counts.values())
        if (claimed := await asyncio.to_thread(self._claim_samples, name, due_ids)) is None:
            return True
        managed, samples = claimed
        fingerprints = {key: list(sample.values()) for key, sample in samples.items()}
        size = sum(len(f.shingles) for sample in fingerprints.values() for f in sample)
        if size <= _MAX_THREAD_SHINGLE_BYTES:
            result = await asyncio.to_thread(run_discovery, fingerprints, managed.templates)
        else:
            result = await run_in_subprocess(
                "tierwise.autopilot.workload_discovery:run_discovery",
                fingerprints,
                managed.templates,
            )
        backoff_s = min(_BACKOFF_FACTOR * (time.monotonic() - started_at), _MAX_BACKOFF_S)
        await asyncio.to_thread(
            self._apply_result, compiled_route, managed, samples, result, backoff_s
        )
        self._waiting_since[name] = time.monotonic()
        self._supervisor.job.wake()
        return True

    def _count_fingerprints(self, route: str) -> dict[str, tuple[int, int]]:
        with self._database.open_connection() as connection:
            return workload_samples.count_fingerprints(connection, route)

    def _claim_samples(
        self, route: str, catch_all_ids: list[str]
    ) -> tuple[ManagedRoute, _Samples] | None:
        with self._database.begin_transaction() as connection:
            if not routes.claim_discovery(connection, route, time.time(), time.time() + _LEASE_S):
                return None
        with self._database.open_connection() as connection:
            cached = self._supervisor.records.get(route)
            managed = workloads.read_record(connection, route, cached).managed
            return managed, workload_samples.read_fingerprints(connection, route, catch_all_ids)

    def _apply_result(
        self,
        compiled_route: CompiledRoute,
        initial: ManagedRoute,
        samples: _Samples,
        result: DiscoveryResult,
        backoff_s: float,
    ) -> None:
        name, now = compiled_route.name, time.time()
        with self._database.begin_transaction() as connection:
            record = workloads.lock_record(connection, name, self._supervisor.records.get(name))
            managed = record.managed
            is_current = managed.state and managed.state.binding == compiled_route.binding
            if not is_current or managed.workloads.keys() != initial.workloads.keys():
                routes.set_discovery_lease(connection, name, now + backoff_s * (not is_current))
                return
            update = apply_discovery(compiled_route.route, managed, result, now)
            workloads.save_update(connection, name, record, update)
            template_ids = {template.id for template in update.managed.templates}
            matched_ids = [
                request_id
                for key, sample in samples.items()
                for request_id, workload_id in zip(sample, result.assignments[key], strict=True)
                if workload_id in template_ids and workload_id != key
            ]
            workload_samples.delete_fingerprints(connection, matched_ids)
            read_ids = [request_id for sample in samples.values() for request_id in sample]
            workload_samples.mark_fingerprints_read(connection, read_ids)
            added_ids = template_ids - managed.workloads.keys()
            routes.set_discovery_lease(connection, name, 0 if added_ids else now + backoff_s)
        for workload_id in sorted(added_ids):
            log.info("workload_discovered", route=name, workload=workload_id)
        log_events(name, update.events)
