"""One run: start every gateway, then alternate between them on each workload."""

import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field

from benchmarks.hop import BenchmarkError
from benchmarks.hop.cases import CASES
from benchmarks.hop.gateways import (
    RunningGateway,
    TierwiseGateway,
    run_mock_upstream,
    run_peer,
    run_tierwise,
)
from benchmarks.hop.load import LoadTarget, Timings
from benchmarks.hop.peers import PEERS
from benchmarks.hop.process import ServerProcess
from benchmarks.hop.workloads import STRONG, Workload

CONNECTIONS = 32
DIRECT = "no gateway"
TIERWISE_WITH_MODELS = "tierwise with local models"


@dataclass(frozen=True)
class BenchmarkPlan:
    gateways: Sequence[str]
    cases: Sequence[str]
    workloads: Mapping[str, Workload]
    rounds: int
    seconds: float


@dataclass
class Measurements:
    """The samples of one gateway, or one case of tierwise, on one workload."""

    cpu_seconds: list[float] = field(default_factory=list)  # per request, one for each round
    timings: Timings = field(default_factory=Timings)


@dataclass
class BenchmarkResults:
    # By row and workload.
    measurements: dict[tuple[str, str], Measurements] = field(default_factory=dict)
    megabytes: dict[str, float] = field(default_factory=dict)
    start_seconds: dict[str, float] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    # By tierwise process.
    recorded_counts: dict[str, int] = field(default_factory=dict)
    audit_counts: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class BenchmarkCell:
    key: tuple[str, str]
    name: str
    gateway: RunningGateway
    target: LoadTarget
    workload: Workload


class BenchmarkRun:
    def __init__(self, plan: BenchmarkPlan) -> None:
        self.plan, self.results = plan, BenchmarkResults()
        self.cells: list[BenchmarkCell] = []

    async def start_peer(self, name: str, mock: ServerProcess, stack: AsyncExitStack) -> None:
        gateway, target = await stack.enter_async_context(run_peer(name, mock))
        self.add_passthrough(name, gateway, target)
        self.record_start(name, gateway)

    async def start_tierwise(self, name: str, mock: ServerProcess, stack: AsyncExitStack) -> None:
        has_local_model = name == TIERWISE_WITH_MODELS
        cases = [case for case in self.plan.cases if CASES[case].has_local_model == has_local_model]
        if not cases:
            return
        gateway = await stack.enter_async_context(run_tierwise(mock, cases, self.plan.workloads))
        self.cells += [
            BenchmarkCell(
                (f"tierwise {case}", column),
                name,
                gateway,
                *gateway.resolve_case(CASES[case], workload),
            )
            for case in cases
            for column, workload in self.plan.workloads.items()
            if column in CASES[case].workloads
        ]
        self.record_start(name, gateway)

    def record_start(self, name: str, gateway: RunningGateway) -> None:
        self.results.start_seconds[name] = gateway.start_seconds
        _print_progress(f"Started {name}, process {gateway.server.root.pid}")

    def add_passthrough(self, name: str, gateway: RunningGateway, target: LoadTarget) -> None:
        workloads = self.plan.workloads.items()
        self.cells += [
            BenchmarkCell((name, column), name, gateway, target, w) for column, w in workloads
        ]

    async def run_rounds(self) -> None:
        self.results.measurements = {cell.key: Measurements() for cell in self.cells}
        _print_progress("Warming up")
        await self.run_step(self.warm_up_cell, 0)
        for round_index in range(self.plan.rounds):
            _print_progress(f"Round {round_index + 1} of {self.plan.rounds}")
            await self.run_step(self.measure_cpu, round_index)
            await self.run_step(self.measure_latency, round_index)

    async def run_step(
        self, step: Callable[[BenchmarkCell], Awaitable[None]], round_index: int
    ) -> None:
        """Take one step in every cell that has not failed, in the opposite order on odd rounds."""
        columns = list(self.plan.workloads)
        cells = sorted(self.cells, key=lambda cell: columns.index(cell.key[1]))
        for cell in reversed(cells) if round_index % 2 else cells:
            async with self.record_failures(" on ".join(cell.key), [cell]):
                await step(cell)
        for name, gateway in {cell.name: cell.gateway for cell in self.cells}.items():
            async with self.record_failures(name, [c for c in self.cells if c.name == name]):
                await gateway.wait_until_idle()
                if isinstance(gateway, TierwiseGateway):
                    self.results.recorded_counts[name] = gateway.response_counts.total()
                    self.results.audit_counts[name] = gateway.audit_count

    @asynccontextmanager
    async def record_failures(
        self, description: str, cells: Sequence[BenchmarkCell] = ()
    ) -> AsyncIterator[None]:
        try:
            yield
        except BenchmarkError as error:
            _print_progress(f"Failed: {description}: {error}")
            self.results.failures[description] = str(error)
            for cell in cells:
                self.cells.remove(cell)
                del self.results.measurements[cell.key]

    async def warm_up_cell(self, cell: BenchmarkCell) -> None:
        if not cell.workload.token_interval_s and cell.name != DIRECT:
            await cell.gateway.apply_load(cell.target, cell.workload, 8, self.plan.seconds / 2)

    async def measure_cpu(self, cell: BenchmarkCell) -> None:
        if cell.name == DIRECT and not cell.workload.token_interval_s:
            return
        gateway, measurements = cell.gateway, self.results.measurements[cell.key]
        before = gateway.server.get_cpu_seconds()
        timings = await gateway.apply_load(
            cell.target, cell.workload, CONNECTIONS, self.plan.seconds
        )
        megabytes = gateway.server.get_memory_mb()
        await gateway.wait_until_idle()
        if cell.name != DIRECT:
            measurements.cpu_seconds.append(
                (gateway.server.get_cpu_seconds() - before) / len(timings.total)
            )
            peak_mb = self.results.megabytes
            peak_mb[cell.name] = max(
                peak_mb.get(cell.name, 0), megabytes, gateway.server.get_memory_mb()
            )
        if cell.workload.token_interval_s:  # one such stream at a time would give too few timings
            _append_timings(measurements, timings)

    async def measure_latency(self, cell: BenchmarkCell) -> None:
        """One request at a time, so that none waits behind another."""
        if not cell.workload.token_interval_s:
            seconds = self.plan.seconds * 2 / 3
            timings = await cell.gateway.apply_load(
                cell.target, cell.workload, 1, seconds, max_requests=500
            )
            _append_timings(self.results.measurements[cell.key], timings)


def _append_timings(measurements: Measurements, timings: Timings) -> None:
    measurements.timings.total += timings.total
    measurements.timings.first_token += timings.first_token


def _print_progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


async def run_benchmark(plan: BenchmarkPlan) -> BenchmarkResults:
    run = BenchmarkRun(plan)
    async with AsyncExitStack() as stack:
        mock = await stack.enter_async_context(run_mock_upstream())
        run.add_passthrough(DIRECT, RunningGateway(mock, mock), LoadTarget(mock.port, STRONG))
        for name in plan.gateways:
            start_gateway = run.start_peer if name in PEERS else run.start_tierwise
            for process_name in (name,) if name in PEERS else (name, TIERWISE_WITH_MODELS):
                async with run.record_failures(process_name):
                    await start_gateway(process_name, mock, stack)
        await run.run_rounds()
    return run.results
