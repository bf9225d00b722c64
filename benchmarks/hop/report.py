"""A run's results as Markdown tables."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from benchmarks.hop.measure import DIRECT, BenchmarkPlan, BenchmarkResults
from benchmarks.hop.peers import PEERS, format_gateway_name
from benchmarks.hop.summary import (
    TargetCheck,
    compute_added_latency,
    compute_cpu_ratios,
    compute_geometric_mean,
    get_median_cpu,
)


def format_number(value: float, decimals: int = 0) -> str:
    return "–" if math.isnan(value) else f"{value:,.{decimals}f}"


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, *rows]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    padded = (
        [x[0].ljust(widths[0]), *map(str.rjust, x[1:], widths[1:], strict=False)] for x in lines
    )
    return "\n".join(f"| {' | '.join(cells)} |" for cells in padded)


def format_target_checks(checks: Iterable[TargetCheck]) -> str:
    rows = (
        [
            check.description,
            format_number(check.value, 2),
            f"{'≥' if check.at_least else '≤'} {check.limit:g}",
            check.outcome,
        ]
        for check in checks
    )
    return format_table(["Target", "measured", "limit", "outcome"], rows)


def format_sections(plan: BenchmarkPlan, results: BenchmarkResults) -> Iterator[str]:
    columns = list(plan.workloads)
    rows = [row for row in dict.fromkeys(row for row, _ in results.measurements) if row != DIRECT]

    def format_grid(
        title: str, format_cell: Callable[[str, str], str], workloads: Sequence[str] = columns
    ) -> str:
        return format_table(
            [title, *workloads],
            ([format_gateway_name(row), *(format_cell(row, w) for w in workloads)] for row in rows),
        )

    def build_latency_formatter(
        percent: int, first_token: bool = False
    ) -> Callable[[str, str], str]:
        return lambda row, w: format_number(
            1e3 * compute_added_latency(results, row, w, percent, first_token), 2
        )

    def format_cpu_range(row: str, workload: str) -> str:
        rounds = results.measurements.get((row, workload))
        width = max(rounds.cpu_seconds) - min(rounds.cpu_seconds) if rounds else math.nan
        return format_number(100 * width / get_median_cpu(results, row, workload))

    yield format_table(
        ["Simulated workload", *columns],
        [
            ["prompt bytes", *(format_number(w.prompt_bytes) for w in plan.workloads.values())],
            ["completion tokens", *(format_number(w.tokens) for w in plan.workloads.values())],
        ],
    )
    yield format_grid(
        "CPU per request, µs", lambda row, w: format_number(1e6 * get_median_cpu(results, row, w))
    )
    if plan.rounds > 1:
        yield format_grid("Range of CPU over rounds, %", format_cpu_range)
    if comparisons := list(_build_comparison_rows(results, rows, columns)):
        yield format_table(
            ["CPU ratio (under 1, the peer wins)", *columns, "geometric mean"], comparisons
        )
    yield format_grid("Added latency at p50, ms", build_latency_formatter(50))
    yield format_grid("Added latency at p99, ms", build_latency_formatter(99))
    if streams := [name for name, workload in plan.workloads.items() if workload.stream]:
        yield format_grid(
            "First-token delay at p50, ms", build_latency_formatter(50, first_token=True), streams
        )
    yield format_table(["Gateway", "memory, MB", "start-up, s"], _build_resource_rows(results))
    if request_count := sum(results.recorded_counts.values()):
        audit_count = sum(results.audit_counts.values())
        yield f"The ledger holds {request_count:,} requests and {audit_count:,} audits."
    for description, message in results.failures.items():
        yield f"FAILED: {description}: {message}"


def _build_comparison_rows(
    results: BenchmarkResults, rows: list[str], columns: list[str]
) -> Iterator[list[str]]:
    for peer in (row for row in rows if row in PEERS):
        for tierwise_row in (row for row in rows if row not in PEERS):
            ratios = compute_cpu_ratios(results, peer, tierwise_row, columns)
            yield [
                f"{format_gateway_name(peer)} ÷ {tierwise_row}",
                *(format_number(x, 2) for x in (*ratios, compute_geometric_mean(ratios))),
            ]


def _build_resource_rows(results: BenchmarkResults) -> Iterator[list[str]]:
    for name, seconds in results.start_seconds.items():
        megabytes = results.megabytes.get(name, math.nan)
        yield [
            format_gateway_name(name),
            format_number(megabytes),
            format_number(seconds, 2),
        ]
