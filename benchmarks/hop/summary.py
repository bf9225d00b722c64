"""Aggregates samples and checks the results against the targets."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import geometric_mean, median

from benchmarks.hop.cases import CASES
from benchmarks.hop.measure import DIRECT, BenchmarkResults
from benchmarks.hop.peers import format_gateway_name
from benchmarks.hop.workloads import WORKLOADS

SERVED, LIVE, UNGATED_LIVE = "tierwise served", "tierwise live", "tierwise ungated-live"
_MIN_MEAN_RATIOS = {"tensorzero": 2, "smg": 2, "portkey": 3, "litellm": 25}

# Every figure here is NaN where it was not measured, and so is anything computed from one.
UNKNOWN = math.nan


@dataclass(frozen=True)
class TargetCheck:
    description: str
    value: float
    limit: float
    at_least: bool = False

    @property
    def outcome(self) -> str:
        if math.isnan(self.value):
            return "not measured"
        met = self.value >= self.limit if self.at_least else self.value <= self.limit
        return "met" if met else "MISSED"


def get_median_cpu(results: BenchmarkResults, row: str, workload: str) -> float:
    measurements = results.measurements.get((row, workload))
    # Zero means that the load was too short for the kernel's clock resolution.
    return (
        (median(measurements.cpu_seconds) or UNKNOWN)
        if measurements and measurements.cpu_seconds
        else UNKNOWN
    )


def compute_percentile(samples: Sequence[float], percent: int) -> float:
    """By nearest rank; unknown unless at least one sample lies above that rank."""
    rank = math.ceil(len(samples) * percent / 100)
    return sorted(samples)[rank - 1] if rank < len(samples) else UNKNOWN


def compute_added_latency(
    results: BenchmarkResults, row: str, workload: str, percent: int, first_token: bool = False
) -> float:
    """Seconds beyond the same percentile with no gateway, to the last byte or the first token."""

    def get_percentile(name: str) -> float:
        measurements = results.measurements.get((name, workload))
        if measurements is None:
            return UNKNOWN
        return compute_percentile(
            measurements.timings.first_token if first_token else measurements.timings.total, percent
        )

    return get_percentile(row) - get_percentile(DIRECT)


def compute_cpu_ratios(
    results: BenchmarkResults, row: str, other: str, workloads: Iterable[str]
) -> list[float]:
    return [
        get_median_cpu(results, row, workload) / get_median_cpu(results, other, workload)
        for workload in workloads
    ]


def compute_maximum(values: Sequence[float]) -> float:
    return UNKNOWN if any(map(math.isnan, values)) else max(values)


def compute_geometric_mean(values: Sequence[float]) -> float:
    return UNKNOWN if any(map(math.isnan, values)) else geometric_mean(values)


def check_targets(results: BenchmarkResults) -> Iterator[TargetCheck]:
    for peer, limit in _MIN_MEAN_RATIOS.items():
        ratio = compute_geometric_mean(compute_cpu_ratios(results, peer, SERVED, WORKLOADS))
        description = f"CPU, {format_gateway_name(peer)} ÷ served, geometric mean"
        yield TargetCheck(description, ratio, limit, at_least=True)
    for row in (SERVED, LIVE, UNGATED_LIVE):
        yield _check_worst_ratio(results, row, "tensorzero", 1.25)
    measured_rows = {row for row, _ in results.measurements}
    for name, case in CASES.items():
        if case.baseline and (row := f"tierwise {name}") in measured_rows:
            yield _check_worst_ratio(results, row, f"tierwise {case.baseline}", 1.5)
    yield TargetCheck("Memory, MB", results.megabytes.get("tierwise", UNKNOWN), 130)
    yield TargetCheck("Start-up, s", results.start_seconds.get("tierwise", UNKNOWN), 1.5)


def _check_worst_ratio(
    results: BenchmarkResults, row: str, baseline_row: str, limit: float
) -> TargetCheck:
    case_name = row.removeprefix("tierwise ")
    baseline_name = format_gateway_name(baseline_row).removeprefix("tierwise ")
    ratios = compute_cpu_ratios(results, row, baseline_row, CASES[case_name].workloads)
    description = f"CPU, {case_name} ÷ {baseline_name}, worst workload"
    return TargetCheck(description, compute_maximum(ratios), limit)
