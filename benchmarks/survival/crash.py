"""Kills a busy proxy, and measures the age of the oldest response missing from its ledger."""

import asyncio
import random
from contextlib import suppress
from time import perf_counter

import aiohttp
import sqlalchemy as sa

from benchmarks.hop.summary import TargetCheck
from benchmarks.hop.workloads import WORKLOADS
from benchmarks.survival.cluster import Cluster, run_cluster

CONNECTIONS = 8


async def measure_crash_loss(kills: int) -> list[TargetCheck]:
    async with run_cluster(audit_rate=0.05) as cluster:
        lost = [
            await _measure_lost_seconds(cluster, 3 + random.Random(n).random())
            for n in range(kills)
        ]
    print("Lost at each kill, ms:", *(f"{1e3 * seconds:.0f}" for seconds in lost), end="\n\n")
    return [TargetCheck(f"Ledger lost to kill -9, worst of {kills}, ms", 1e3 * max(lost), 250)]


async def _measure_lost_seconds(cluster: Cluster, after_seconds: float) -> float:
    proxy, prompt = await cluster.start_proxy(), WORKLOADS["small"].build_prompt()
    target, response_times = cluster.build_target(proxy), dict[str, float]()
    url = f"http://127.0.0.1:{proxy.port}/v1/chat/completions"
    body = {"model": target.model, "messages": [{"role": "user", "content": prompt}]}

    async def run_client(session: aiohttp.ClientSession) -> None:
        with suppress(aiohttp.ClientConnectionError, aiohttp.ClientPayloadError):
            while True:
                async with session.post(url, json=body, raise_for_status=True) as response:
                    await response.read()
                    response_times[response.headers["x-tierwise-id"]] = perf_counter()

    async with aiohttp.ClientSession(
        headers={**target.headers, "cache-control": "no-store"}
    ) as http:
        clients = asyncio.gather(*(run_client(http) for _ in range(CONNECTIONS)))
        await asyncio.sleep(after_seconds)
        killed_at = perf_counter()
        proxy.stop()
        await clients
    await asyncio.sleep(0.5)  # a commit that was already sent still counts
    with cluster.database.open_connection() as connection:
        recorded_ids = set(connection.scalars(sa.text("SELECT id FROM requests")))
    assert response_times.keys() & recorded_ids, (
        "no request was served and recorded before the kill"
    )
    return max(
        [
            0,
            *(
                killed_at - responded_at
                for request_id, responded_at in response_times.items()
                if request_id not in recorded_ids
            ),
        ]
    )
