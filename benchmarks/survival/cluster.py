"""Real proxies and workers on one PostgreSQL and one Redis, in front of the simulated upstream."""

import asyncio
import sys
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, closing
from typing import Any

import sqlalchemy as sa
import yaml

from benchmarks.hop import BenchmarkError
from benchmarks.hop.gateways import ROOT, run_mock_upstream
from benchmarks.hop.load import LoadTarget, build_auth_headers
from benchmarks.hop.process import LaunchSpec, ServerProcess, run_server
from benchmarks.hop.workloads import CHEAP, STRONG
from tests.support.postgres import Postgres
from tests.support.programs import find_free_port
from tests.support.redis_server import RedisServer
from tierwise.core.client import ApiClient
from tierwise.store import keys
from tierwise.store.engine.migrate import open_database

TIMEOUT_S = 300


class Cluster:
    def __init__(self, stack: AsyncExitStack, mock: ServerProcess, audit_rate: float) -> None:
        self.mock, self._stack = mock, stack
        self.postgres = stack.enter_context(Postgres(durable=True))
        self.redis = stack.enter_context(RedisServer())
        url = self.postgres.create_database()
        self.database = stack.enter_context(closing(open_database(url)))
        # Limits that are never reached, so that every request goes through quota accounting.
        client = ApiClient(
            "load", budget_usd=1e6, requests_per_minute=10**7, tokens_per_minute=10**9
        )
        self._key = keys.create_key(self.database, client, time.time())
        configuration = _build_config(mock.port, audit_rate)
        self._config_text = yaml.safe_dump(
            configuration | {"database": url, "redis": self.redis.url}
        )

    def _build_launch_spec(self, port: int | None, *arguments: str) -> LaunchSpec:
        command = [sys.executable, "-m", "tierwise", *arguments]
        return LaunchSpec(
            command, port, {"tierwise.yaml": self._config_text}, {"PYTHONPATH": f"{ROOT}/app"}
        )

    async def start_proxy(self) -> ServerProcess:
        port = find_free_port()
        launch = self._build_launch_spec(port, "serve", "--no-worker", "--port", str(port))
        server = await self._stack.enter_async_context(run_server(launch))
        await server.get_json("/readyz")
        return server

    async def start_worker(self) -> ServerProcess:
        server = await self._stack.enter_async_context(
            run_server(self._build_launch_spec(None, "worker"), False)
        )
        await wait_until(
            lambda: server.get_cpu_seconds() >= 0 and "auditing" in server.log.read_text()
        )
        return server

    def build_target(self, proxy: ServerProcess, tier: str = CHEAP) -> LoadTarget:
        return LoadTarget(proxy.port, "auto", headers=build_auth_headers(self._key), tier=tier)

    def query_scalar(self, query: str) -> Any:
        with self.database.open_connection() as connection:
            return connection.scalar(sa.text(query)) or 0

    def read_tally(self, measure: str) -> float:
        # A workload's totals repeat its route's, under a name with a unit separator.
        condition = f"span = 0 AND measure = '{measure}' AND strpos(route, chr(31)) = 0"
        query = f"SELECT sum(value) FROM tallies WHERE {condition}"
        return float(self.query_scalar(query))

    def count_pending_audits(self) -> int:
        return int(self.query_scalar("SELECT count(*) FROM audits WHERE state = 'pending'"))


def _build_config(mock_port: int, audit_rate: float) -> dict[str, Any]:
    url = f"http://127.0.0.1:{mock_port}/v1"
    models = {
        name: {"url": url, "model": name, "price": {"input": price, "output": 4 * price}}
        for name, price in ((CHEAP, 0.1), (STRONG, 2.0))
    }
    tiers = [{"model": CHEAP, "signal": "logprob", "threshold": 0.8}, STRONG]
    # The `blind` state would change the serving tier, which the load generator counts as an error.
    audit = {"rate": audit_rate, "blind_after_s": 3600}
    return {
        "models": models,
        "routes": {"auto": {"tiers": tiers, "audit": audit}},
        "cache": {"routes": ["auto"], "memory_mb": 1},
    }


@asynccontextmanager
async def run_cluster(audit_rate: float) -> AsyncIterator[Cluster]:
    async with run_mock_upstream() as mock, AsyncExitStack() as stack:
        yield Cluster(stack, mock, audit_rate)


async def wait_until(predicate: Callable[[], object], interval_s: float = 0.1) -> None:
    deadline = time.monotonic() + TIMEOUT_S
    while not predicate():
        if time.monotonic() > deadline:
            raise BenchmarkError(f"the cluster did not settle within {TIMEOUT_S} s")
        await asyncio.sleep(interval_s)
