"""A simulated figure beside its target, and the rule that accepts it."""

import math
import time
from collections.abc import Iterable, Sequence
from statistics import fmean, median
from typing import NamedTuple


class BenchmarkResult(NamedTuple):
    name: str
    measured: str
    target: str
    passed: bool


def check_mean(
    name: str, samples: Sequence[float], target: float, digits: int = 0
) -> BenchmarkResult:
    """Accepted within 10% of the target."""
    value = fmean(samples)
    passed = abs(value - target) <= target / 10
    return BenchmarkResult(name, f"{value:,.{digits}f}", f"{target:,.{digits}f}", passed)


def check_probability(name: str, outcomes: Sequence[bool], target: float) -> BenchmarkResult:
    """Accepted within three standard errors of the target."""
    runs, value = len(outcomes), fmean(outcomes)
    # A target of 0% or 100% is itself rounded, so it is given the error of a single run.
    minority_rate = max(min(target, 1 - target), 1 / runs)
    passed = abs(value - target) <= 3 * math.sqrt(minority_rate * (1 - minority_rate) / runs)
    return BenchmarkResult(name, f"{value:.2%}", f"{target:.2%}", passed)


def check_minimum(
    name: str, values: Sequence[float], minimum: float, format_spec: str = ".1%"
) -> BenchmarkResult:
    value = median(values)
    return BenchmarkResult(
        name, f"{value:{format_spec}}", f"≥ {minimum:{format_spec}}", value >= minimum
    )


def check_maximum(
    name: str, values: Sequence[float], maximum: float, format_spec: str = ".1%"
) -> BenchmarkResult:
    value = median(values)
    return BenchmarkResult(
        name, f"{value:{format_spec}}", f"≤ {maximum:{format_spec}}", value <= maximum
    )


def report_median(name: str, values: Sequence[float], format_spec: str = ".1%") -> BenchmarkResult:
    return BenchmarkResult(name, f"{median(values):{format_spec}}", "", True)


def print_results(scenarios: Iterable[tuple[str, Iterable[BenchmarkResult]]]) -> int:
    """Print each figure once it is measured, and return the exit status."""
    print(f"{'':9}{'':48}{'measured':>10}{'target':>11}")
    failures = 0
    for name, figures in scenarios:
        for figure in figures:
            result = ("pass" if figure.passed else "FAIL") if figure.target else ""
            row = f"{name:9}{figure.name:48}{figure.measured:>10}{figure.target:>11}  {result}"
            print(row.rstrip(), flush=True)
            failures += not figure.passed
    print(f"{failures} missed, in {time.process_time():.0f} CPU-seconds")
    return int(failures > 0)
