"""The audit worker: leases sampled requests, runs their audits and stores the results."""

import asyncio
import random
import secrets
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from tierwise.auditing.audit import AuditOutput, AuditSample, attach_baseline, run_audit
from tierwise.auditing.baseline import measure_baseline
from tierwise.auditing.budget import apply_budget
from tierwise.auditing.examples import hash_request_content
from tierwise.auditing.flex import FLEX_TIER, apply_flex
from tierwise.core import log
from tierwise.core.commands import Call, Flow
from tierwise.core.errors import RequestError
from tierwise.core.response import Usage
from tierwise.core.units import count_text_bytes
from tierwise.quotas.cost_bound import compute_usd_bound
from tierwise.runtime.executor import CommandExecutor
from tierwise.runtime.jobs import BackgroundJob
from tierwise.runtime.runtime_config import RuntimeConfig
from tierwise.store import audit_queue
from tierwise.store.audit_queue import AuditAttempt, AuditLease
from tierwise.store.engine.database import Database
from tierwise.store.text import texts
from tierwise.upstream.catalog import find_listing
from tierwise.upstream.client import Upstream
from tierwise.upstream.rates import build_listed_table

RETRY_DELAYS_S = (1.0, 4.0)
_RENEWAL_INTERVAL_S = audit_queue.LEASE_S / 3
# An audit that runs longer frees its slot, so that hung calls cannot stop all verdicts.
_SLOW_AUDIT_S, _MAX_CONCURRENCY_FACTOR = 10, 8
_FLEX_TIMEOUT_S = 60.0
_FLEX_COOLDOWN_S = 600.0
# Of `audit.blind_after_s`, so that the flex waits of every retry together stay below it.
_FLEX_WAIT_SHARE = 0.2


@dataclass(frozen=True)
class FlexUpstreams:
    """The models that have a listed flex price, and no recent failure at that service tier."""

    upstreams: Mapping[str, Upstream]
    disabled_until: dict[str, float]  # monotonic time, by model

    def get_timeout_s(self, model: str) -> float | None:
        settings = self.upstreams[model].model
        if time.monotonic() < self.disabled_until.get(model, 0):
            return None
        if (listing := find_listing(settings, settings.model)) is None:
            return None
        flex, standard = (build_listed_table(listing, tier, "")[-1][1] for tier in (FLEX_TIER, ""))
        return _FLEX_TIMEOUT_S if flex.output < standard.output else None

    def record_failure(self, model: str) -> None:
        self.disabled_until[model] = time.monotonic() + _FLEX_COOLDOWN_S

    def compute_cost(self, model: str, usage: Usage) -> float:
        return self.upstreams[model].pricing.compute_cost(usage)


class AuditWorker:
    def __init__(
        self,
        database: Database,
        runtime_config: Callable[[], RuntimeConfig],
        on_result: Callable[[], None],
    ) -> None:
        # `rest_s` batches several results into one transaction.
        self.job = BackgroundJob("auditor", self._poll_queue, period_s=0.5, rest_s=0.02)
        self._database = database
        self._get_runtime_config = runtime_config
        self._on_result = on_result
        self._worker_id = secrets.token_hex(8)
        self._running_tasks: dict[int, asyncio.Task[None]] = {}
        self._started_at: dict[int, float] = {}
        self._leased_text_length = 0
        self._finished_attempts: list[AuditAttempt] = []
        self._renewed_at = 0.0
        self._iteration_count = 0
        self._flex_disabled_until: dict[str, float] = {}

    async def _poll_queue(self) -> None:
        runtime_config, finished = self._get_runtime_config(), self._finished_attempts[:]
        limit, slow_before = (
            runtime_config.config.limits.audits_at_once,
            time.monotonic() - _SLOW_AUDIT_S,
        )
        recent_count = sum(started_at > slow_before for started_at in self._started_at.values())
        free_slots = min(
            limit - recent_count, _MAX_CONCURRENCY_FACTOR * limit - len(self._running_tasks)
        )
        leases = await asyncio.to_thread(
            self._sync_leases, runtime_config, finished, [*self._running_tasks], free_slots
        )
        del self._finished_attempts[: len(finished)]
        if finished:
            self._on_result()
        for lease in leases:
            # After an outage, an expired lease can come back to the worker that still holds it.
            if lease.seq not in self._running_tasks:
                self._leased_text_length += count_text_bytes(lease.exchange)
                self._started_at[lease.seq] = time.monotonic()
                self._running_tasks[lease.seq] = asyncio.create_task(
                    self._process_lease(runtime_config, lease)
                )

    def _sync_leases(
        self,
        runtime_config: RuntimeConfig,
        finished: list[AuditAttempt],
        running_seqs: list[int],
        free_slots: int,
    ) -> list[AuditLease]:
        """Store `finished`, renew `running_seqs`, and lease up to `free_slots` audits."""
        now = time.time()
        renewal_seqs = running_seqs if abs(now - self._renewed_at) > _RENEWAL_INTERVAL_S else []
        # Epoch 0 means that replicas with another configuration control the route.
        routes = [
            compiled_route
            for compiled_route in runtime_config.managed_routes
            if compiled_route.compiled_plan.plan.stamp.epoch
        ]
        with (
            self._database.begin_transaction
            if finished or renewal_seqs
            else self._database.open_connection
        )() as connection:
            audit_queue.renew_leases(connection, renewal_seqs, now + audit_queue.LEASE_S)
            audit_queue.finish_attempts(connection, self._worker_id, finished, now)
            routes = [
                compiled_route
                for compiled_route in routes
                if audit_queue.has_available_audit(connection, compiled_route.name, now)
            ]
        if renewal_seqs:
            self._renewed_at = now
        self._iteration_count += 1
        leases: list[AuditLease] = []
        # Round-robin order prevents a busy route from starving the others.
        start_index = self._iteration_count % (len(routes) or 1)
        for compiled_route in routes[start_index:] + routes[:start_index]:
            text_budget = (
                audit_queue.MAX_TEXT_LENGTH
                - self._leased_text_length
                - sum(count_text_bytes(lease.exchange) for lease in leases)
            )
            if len(leases) < free_slots and text_budget > 0:
                budget, limit = compiled_route.route.audit.daily_usd, free_slots - len(leases)
                with self._database.begin_transaction() as connection:
                    leases += audit_queue.lease_audits(
                        connection, compiled_route.name, limit, budget, now, text_budget
                    )
        return leases

    async def _process_lease(self, runtime_config: RuntimeConfig, lease: AuditLease) -> None:
        executor = CommandExecutor(runtime_config.upstreams, execute=runtime_config.execute)
        flex = FlexUpstreams(runtime_config.upstreams, self._flex_disabled_until)
        try:
            attempt = await _execute_audit(runtime_config, executor, lease, flex)
        except RequestError:  # the request has content that the judge does not support
            attempt = AuditAttempt(lease, lease.fallback)
        except Exception:
            log.exception("audit_failed", id=lease.request_id, route=lease.route)
            attempt = AuditAttempt(lease, lease.fallback)
        self._finished_attempts.append(replace(attempt, calls=executor.call_records))
        del self._running_tasks[lease.seq], self._started_at[lease.seq]
        self._leased_text_length -= count_text_bytes(lease.exchange)
        self.job.wake()

    async def stop_audits(self) -> None:
        """Store the finished attempts, and release the other leases."""
        tasks = dict(self._running_tasks)
        for task in tasks.values():
            task.cancel()
        await asyncio.gather(*tasks.values(), return_exceptions=True)
        if tasks or self._finished_attempts:
            await asyncio.to_thread(self._release_leases, list(tasks))

    def _release_leases(self, running_seqs: list[int]) -> None:
        with self._database.begin_transaction() as connection:
            audit_queue.renew_leases(connection, running_seqs, 0)
            audit_queue.finish_attempts(
                connection, self._worker_id, self._finished_attempts, time.time()
            )


def _get_cost_bound(runtime_config: RuntimeConfig, call: Call) -> tuple[float, float]:
    return compute_usd_bound(call.request, runtime_config.upstreams[call.model].pricing)


def _run_with_flex(
    flow: Flow[AuditOutput], flex: FlexUpstreams, max_wait_s: float
) -> Flow[AuditOutput]:
    output, billed_usd = yield from apply_flex(flow, flex, max_wait_s)
    return replace(output, result=replace(output.result, cost_usd=billed_usd))


async def _execute_audit(
    runtime_config: RuntimeConfig, executor: CommandExecutor, lease: AuditLease, flex: FlexUpstreams
) -> AuditAttempt:
    if lease.exchange is None:
        return AuditAttempt(lease, lease.fallback)
    compiled_route, stored = (
        runtime_config.routes[lease.route],
        texts.decode_stored_request(lease.exchange),
    )
    fallback = lease.fallback
    request = compiled_route.tier_selector.resolve_issuer(stored.to_request())
    if not compiled_route.tier_selector.is_auditable(request):
        return AuditAttempt(lease, lease.fallback)
    route, plan = compiled_route.route, compiled_route.get_plan(lease.workload)
    content_hash = None
    if fallback.selection.label:
        content_hash = hash_request_content(request, compiled_route.get_template(lease.workload))
    sample = AuditSample(
        request, stored.decision, fallback.selection, fallback.stamp, stored.group, content_hash
    )
    flow = run_audit(route, plan, sample, random.random())
    if plan.allows_flex:
        flow = _run_with_flex(flow, flex, _FLEX_WAIT_SHARE * route.audit.blind_after_s)
    if lease.budget_usd is None:
        audited, is_exceeded = await executor.run_flow(flow), False
    else:
        get_bound = partial(_get_cost_bound, runtime_config)
        audited, is_exceeded = await executor.run_flow(
            apply_budget(flow, lease.budget_usd, get_bound)
        )
    audit_result, reason = audited.result, ""
    if fallback.baseline and (reference := audited.references.get(route.last_model)):
        price = runtime_config.upstreams[route.last_model].pricing.compute_cost
        baseline = measure_baseline(fallback.baseline, reference.usage, request.choices, price)
        audit_result = attach_baseline(audit_result, baseline, lease.reference_caches)
    if audit_result.retry and lease.attempt_count < len(RETRY_DELAYS_S):
        return AuditAttempt(lease, audit_result, retry_delay_s=RETRY_DELAYS_S[lease.attempt_count])
    if audit_result.judgement:
        # A judge's reason can quote the responses, so it expires with their text.
        reason = audit_result.judgement.reason
        audit_result = replace(audit_result, judgement=replace(audit_result.judgement, reason=""))
    review = texts.encode_review(audited.drafts, audited.references, reason, audited.reasons)
    return AuditAttempt(lease, audit_result, review=review, is_over_budget=is_exceeded)
