"""Sends requests through two replicas while workers, PostgreSQL and Redis fail in turn."""

import asyncio
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace

from benchmarks.hop.load import run_load
from benchmarks.hop.process import ServerProcess
from benchmarks.hop.report import format_number, format_table
from benchmarks.hop.summary import TargetCheck, compute_percentile
from benchmarks.hop.workloads import CHEAP, STRONG, WORKLOADS
from benchmarks.survival.cluster import Cluster, run_cluster, wait_until

STAGES = 10
CONNECTIONS = 4  # to each replica, for each kind of request
STAGE_SECONDS = 1800
_SMALL = WORKLOADS["small"]
# The audits of the first are slow, so that a killed worker holds some leases.
WORKLOAD_MIX = (
    (CHEAP, replace(_SMALL, token_interval_s=0.001)),
    (CHEAP, replace(_SMALL, stream=True)),
    (STRONG, replace(_SMALL, low_confidence=True)),
    (STRONG, replace(_SMALL, low_confidence=True, stream=True)),
)


class FaultInjectionRun:
    def __init__(self, cluster: Cluster, proxies: list[ServerProcess], requests: int) -> None:
        self.cluster, self.proxies = cluster, proxies
        self.workers: list[ServerProcess] = []
        self.response_count = self.orphaned_count = 0
        self.rows: list[list[str]] = []
        self._requests_per_load = -(-requests // (STAGES * len(proxies) * len(WORKLOAD_MIX)))

    async def run_stage(self, name: str) -> None:
        """A wrong or missing response ends the benchmark."""
        loads = (
            run_load(
                self.cluster.build_target(proxy, tier),
                load,
                CONNECTIONS,
                STAGE_SECONDS,
                self._requests_per_load,
            )
            for proxy in self.proxies
            for tier, load in WORKLOAD_MIX
        )
        times = [seconds for timings in await asyncio.gather(*loads) for seconds in timings.total]
        self.response_count += len(times)
        latencies = (
            format_number(1e3 * seconds) for seconds in (compute_percentile(times, 50), max(times))
        )
        self.rows.append(
            [name, format_number(len(times)), *latencies, *map(format_number, self.get_memory_mb())]
        )
        print(*self.rows[-1], sep=" | ", file=sys.stderr)

    def get_memory_mb(self) -> list[float]:
        return [proxy.get_memory_mb() for proxy in self.proxies]

    async def run_worker_kill_stage(self) -> None:
        load = asyncio.create_task(self.run_stage("workers killed"))
        leased_count_query = (
            "SELECT count(*) FROM audits WHERE state = 'pending' AND available_at > 0"
        )
        await wait_until(
            lambda: load.done() or self.cluster.query_scalar(leased_count_query), interval_s=0.02
        )
        for worker in self.workers:
            worker.stop()
        self.orphaned_count += self.cluster.query_scalar(leased_count_query)
        await load
        self.workers = [await self.cluster.start_worker() for _ in self.workers]

    @asynccontextmanager
    async def stop_postgres(self) -> AsyncIterator[None]:
        """It stops once the stage has begun, so that writes are cut off."""
        stopping = asyncio.create_task(asyncio.to_thread(self.cluster.postgres.stop))
        yield
        await stopping
        await asyncio.to_thread(self.cluster.postgres.start)

    async def wait_until_idle(self) -> None:
        def count_recorded() -> float:
            return sum(map(self.cluster.read_tally, ("served", "dropped")))

        await wait_until(
            lambda: (
                count_recorded() >= self.response_count and not self.cluster.count_pending_audits()
            ),
            interval_s=0.5,
        )


async def inject_faults(requests: int) -> list[TargetCheck]:
    async with run_cluster(audit_rate=0.05) as cluster:
        run = FaultInjectionRun(cluster, [await cluster.start_proxy() for _ in range(2)], requests)
        run.workers = [await cluster.start_worker() for _ in range(2)]
        await run.run_stage("warming up")
        await run.wait_until_idle()
        warm_mb = run.get_memory_mb()
        await run.run_worker_kill_stage()
        async with run.stop_postgres():
            await run.run_stage("PostgreSQL stopped")
        with cluster.redis.suspend_server():
            await run.run_stage("Redis frozen")
        async with run.stop_postgres():
            with cluster.redis.suspend_server():
                await run.run_stage("both unavailable")
        await run.run_worker_kill_stage()
        with cluster.postgres.suspend_server():
            await run.run_stage("PostgreSQL frozen")
        async with run.stop_postgres():
            await run.run_stage("PostgreSQL stopped")
        for _ in range(2):
            await run.run_stage("healthy")
        await run.wait_until_idle()
        growth = max(late / early for late, early in zip(run.get_memory_mb(), warm_mb, strict=True))
        header = ["Simulated stage", "requests", "median, ms", "slowest, ms", "A, MB", "B, MB"]
        print(format_table(header, run.rows), end="\n\n")
        return [*await _check_ledger(run, requests), TargetCheck("Memory, end ÷ warm", growth, 1.1)]


async def _check_ledger(run: FaultInjectionRun, requests: int) -> list[TargetCheck]:
    cluster = run.cluster
    audits = cluster.query_scalar("SELECT count(*) FROM audits")
    agreed = cluster.query_scalar("SELECT count(*) FROM audits WHERE verdict = 'agree'")
    rows = cluster.query_scalar("SELECT count(*) FROM requests")
    await asyncio.sleep(2)  # budgets are recorded twice a second
    budget_usd = (
        float(cluster.query_scalar("SELECT sum(used) FROM claims WHERE meter LIKE '%ever%'")) / 1e9
    )
    ledger_usd = cluster.query_scalar("SELECT sum(cost_usd) FROM requests")
    return [
        TargetCheck("Correct responses", run.response_count, requests, at_least=True),
        TargetCheck("Ledger rows missing or extra", abs(rows - run.response_count), 0),
        TargetCheck("Audits committed", audits, 1, at_least=True),
        TargetCheck("Audits leased by a killed worker", run.orphaned_count, 1, at_least=True),
        TargetCheck("Audits without the expected verdict", audits - agreed, 0),
        TargetCheck(
            "Verdicts counted twice or not at all", abs(cluster.read_tally("verdict") - audits), 0
        ),
        TargetCheck(
            "Budget's error against the ledger, %", 100 * abs(budget_usd / ledger_usd - 1), 0.01
        ),
    ]
