"""Running gateways, tierwise among them, behind one interface."""

import asyncio
import secrets
import sys
from collections import Counter
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path
from time import perf_counter

import yaml

from benchmarks.hop import BenchmarkError
from benchmarks.hop.cases import CASES, RoutingCase, build_config
from benchmarks.hop.load import LoadTarget, Timings, build_auth_headers, run_load
from benchmarks.hop.peers import PEERS
from benchmarks.hop.process import LaunchSpec, ServerProcess, run_server
from benchmarks.hop.workloads import WORKLOADS, Workload
from tests.support.programs import find_free_port
from tierwise.config.passthrough import PASSTHROUGH_NAME
from tierwise.signals.base import DECIDER

ROOT = Path(__file__).resolve().parents[2]
DRAIN_TIMEOUT_S = 120
_ADOPTION_TIMEOUT_S = 30
_PASSTHROUGH_KEY = (PASSTHROUGH_NAME, PASSTHROUGH_NAME)  # a route and a tier
CLIENT_KEY, ADMIN_KEY = secrets.token_hex(), secrets.token_hex()


class RunningGateway:
    def __init__(self, server: ServerProcess, mock: ServerProcess) -> None:
        self.server, self.mock = server, mock
        self.start_seconds = 0.0

    async def apply_load(
        self, target: LoadTarget, workload: Workload, connections: int, seconds: float, **limit: int
    ) -> Timings:
        before = (await self.mock.get_json("/"))["calls"]
        timings = await run_load(target, workload, connections, seconds, **limit)
        calls = (await self.mock.get_json("/"))["calls"] - before
        if calls < len(timings.total) and target.tier != DECIDER:
            raise BenchmarkError(f"{len(timings.total)} responses came from {calls} upstream calls")
        return timings

    async def measure_startup(self, target: LoadTarget) -> None:
        """Measure until the first correct response, so that lazy loading is included."""
        await self.apply_load(target, WORKLOADS["small"], 1, 0)
        self.start_seconds = perf_counter() - self.server.launched_at

    async def wait_until_idle(self) -> None:
        """Wait for background work to finish."""


class TierwiseGateway(RunningGateway):
    def __init__(self, server: ServerProcess, mock: ServerProcess) -> None:
        super().__init__(server, mock)
        self.response_counts: Counter[tuple[str, str | None]] = Counter()
        self.audit_count = 0

    def resolve_case(self, case: RoutingCase, workload: Workload) -> tuple[LoadTarget, Workload]:
        target = LoadTarget(
            self.server.port,
            case.route,
            case.api,
            headers=build_auth_headers(CLIENT_KEY),
            tier=case.tier,
        )
        return target, replace(workload, low_confidence=case.low_confidence)

    async def apply_load(
        self, target: LoadTarget, workload: Workload, connections: int, seconds: float, **limit: int
    ) -> Timings:
        timings = await super().apply_load(target, workload, connections, seconds, **limit)
        self.response_counts[target.model, target.tier] += len(timings.total)
        return timings

    async def wait_for_certificate(self, workload: Workload) -> None:
        """The `local` route serves from its last tier until the worker adopts its certificate."""
        deadline = perf_counter() + _ADOPTION_TIMEOUT_S
        while True:
            try:
                await self.apply_load(*self.resolve_case(CASES["local"], workload), 1, 0)
                return
            except BenchmarkError:
                if perf_counter() > deadline:
                    return  # the warm-up then reports the failure of this case alone
            await asyncio.sleep(0.25)

    async def verify_failover(self) -> None:
        target, workload = self.resolve_case(CASES["failover"], WORKLOADS["small"])
        await self.apply_load(target, workload, 8, 0)
        if not (await self.mock.get_json("/"))["unavailable"]:
            raise BenchmarkError("the `failover` case never called its unavailable deployment")

    async def wait_until_idle(self) -> None:
        """Wait until the ledger holds every request and every audit has its verdict."""
        deadline = perf_counter() + DRAIN_TIMEOUT_S
        while True:
            await asyncio.sleep(0.25)
            status = await self.server.get_json("/admin/status", build_auth_headers(ADMIN_KEY))
            routes = status["routes"]
            recorded = Counter(
                {(name, t): n for name, r in routes.items() for t, n in r["served_by"].items()}
            )
            recorded[_PASSTHROUGH_KEY] = sum(u["requests"] for u in status["passthrough"].values())
            kinds = ("done", "pending", "missing")
            audits = {kind: sum(r["audits"][kind] for r in routes.values()) for kind in kinds}
            if audits["missing"]:
                raise BenchmarkError(f"{audits['missing']} audits got no verdict")
            if recorded >= self.response_counts and not audits["pending"]:
                self.audit_count = audits["done"]
                return
            if perf_counter() > deadline:
                unrecorded = (self.response_counts - recorded).total()
                raise BenchmarkError(f"{unrecorded} unrecorded, {audits['pending']} audits pending")


@asynccontextmanager
async def run_mock_upstream() -> AsyncIterator[ServerProcess]:
    port = find_free_port()
    command = [sys.executable, "-m", "benchmarks.hop.mock", str(port)]
    async with run_server(
        LaunchSpec(command, port, environment={"PYTHONPATH": str(ROOT)})
    ) as server:
        yield server


@asynccontextmanager
async def run_tierwise(
    mock: ServerProcess, cases: Collection[str] = (), workloads: Mapping[str, Workload] = WORKLOADS
) -> AsyncIterator[TierwiseGateway]:
    """This checkout's tierwise, with its defaults: SQLite, metrics, audits and their worker."""
    port = find_free_port()
    launch = LaunchSpec(
        [sys.executable, "-m", "tierwise", "serve", "-c", "tierwise.yaml", "--port", str(port)],
        port,
        {"tierwise.yaml": yaml.safe_dump(build_config(mock.port, cases, workloads))},
        {
            "PYTHONPATH": str(ROOT / "app"),
            "TIERWISE_API_KEY": CLIENT_KEY,
            "TIERWISE_ADMIN_KEY": ADMIN_KEY,
        },
    )
    async with run_server(launch) as server:
        gateway = TierwiseGateway(server, mock)
        await gateway.measure_startup(gateway.resolve_case(CASES["served"], WORKLOADS["small"])[0])
        if "failover" in cases:
            await gateway.verify_failover()
        if "local" in cases and "small" in workloads:
            await gateway.wait_for_certificate(workloads["small"])
        yield gateway


@asynccontextmanager
async def run_peer(
    name: str, mock: ServerProcess
) -> AsyncIterator[tuple[RunningGateway, LoadTarget]]:
    setup = PEERS[name](mock.port)
    async with run_server(setup.launch) as server:
        gateway, target = RunningGateway(server, mock), setup.target(server.port)
        await gateway.measure_startup(target)
        yield gateway, target
