"""Check that tierwise holds many concurrent slow streams, and has stable CPU and memory usage."""

import argparse
import asyncio
import resource
import sys
from statistics import median

import uvloop

from benchmarks.hop import BenchmarkError
from benchmarks.hop.cases import CASES
from benchmarks.hop.gateways import TierwiseGateway, run_mock_upstream, run_tierwise
from benchmarks.hop.measure import CONNECTIONS
from benchmarks.hop.report import format_number, format_table, format_target_checks
from benchmarks.hop.summary import TargetCheck
from benchmarks.hop.workloads import WORKLOADS, Workload

WINDOWS = 10
WINDOW_SECONDS = 1800
WORKLOAD_MIX = {
    ("served", "small"): 0.8,
    ("escalated", "small"): 0.1,
    ("served", "burst"): 0.07,
    ("live", "burst"): 0.03,
}


async def measure_slow_streams(
    gateway: TierwiseGateway, case: str, count: int, seconds: int
) -> list[TargetCheck]:
    target, workload = gateway.resolve_case(
        CASES[case], Workload(2000, seconds, token_interval_s=1, stream=True)
    )
    load = asyncio.create_task(gateway.apply_load(target, workload, count, 0))
    megabytes, open_count = 0.0, 0
    while not load.done():
        megabytes = max(megabytes, gateway.server.get_memory_mb())
        open_count = max(open_count, (await gateway.mock.get_json("/"))["open"])
        await asyncio.wait([load], timeout=0.2)
    await load
    await gateway.wait_until_idle()
    return [
        TargetCheck(f"Slow streams open at once, {case}", open_count, count, at_least=True),
        TargetCheck(f"Memory with them, {case}, MB", megabytes, 300),
    ]


async def measure_sustained_load(gateway: TierwiseGateway, count: int) -> list[TargetCheck]:
    cpu, memory, rows = [], [], []
    for _ in range(WINDOWS):
        before, response_count = gateway.server.get_cpu_seconds(), gateway.response_counts.total()
        for (case, name), fraction in WORKLOAD_MIX.items():
            request_count = max(1, round(count * fraction / WINDOWS))
            target, workload = gateway.resolve_case(CASES[case], WORKLOADS[name])
            timings = await gateway.apply_load(
                target, workload, CONNECTIONS, WINDOW_SECONDS, max_requests=request_count
            )
            if len(timings.total) < request_count:
                raise BenchmarkError(f"{request_count:,} requests took over {WINDOW_SECONDS} s")
        await gateway.wait_until_idle()
        cpu.append(
            (gateway.server.get_cpu_seconds() - before)
            / (gateway.response_counts.total() - response_count)
        )
        memory.append(gateway.server.get_memory_mb())
        rows.append(
            [
                format_number(gateway.response_counts.total()),
                format_number(1e6 * cpu[-1]),
                format_number(memory[-1]),
            ]
        )
        print(f"{rows[-1][0]} requests so far", file=sys.stderr)
    print(
        format_table(["Simulated requests", "CPU per request, µs", "memory, MB"], rows), end="\n\n"
    )
    return [
        TargetCheck("CPU per request, late ÷ early", _compute_growth(cpu), 1.2),
        TargetCheck("Memory, late ÷ early", _compute_growth(memory), 1.1),
    ]


def _compute_growth(windows: list[float]) -> float:
    """The last three windows against the three that follow the first, which warms up."""
    return median(windows[-3:]) / median(windows[1:4])


async def run_soak_test(streams: int, stream_seconds: int, requests: int) -> list[TargetCheck]:
    checks = []
    async with run_mock_upstream() as mock:
        for case in ("live", "served") if streams else ():
            async with run_tierwise(mock) as gateway:
                checks += await measure_slow_streams(gateway, case, streams, stream_seconds)
        if requests:
            async with run_tierwise(mock) as gateway:
                checks += await measure_sustained_load(gateway, requests)
    return checks


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.hop.soak", description=__doc__)
    add = parser.add_argument
    add("--streams", type=int, default=2000, help="default: 2000; 0 skips")
    add("--stream-seconds", type=int, default=10, help="how long each lasts (default: 10)")
    add("--requests", type=int, default=1_000_000, help="default: 1000000; 0 skips")
    options = parser.parse_args()
    # Each stream takes two descriptors in the proxy, which inherits this limit.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2 * options.streams + 500), hard))
    try:
        checks = uvloop.run(
            run_soak_test(options.streams, options.stream_seconds, options.requests)
        )
    except BenchmarkError as error:
        sys.exit(f"FAILED: {error}")
    print(format_target_checks(checks))
    return int(any(check.outcome != "met" for check in checks))


if __name__ == "__main__":
    sys.exit(main())
