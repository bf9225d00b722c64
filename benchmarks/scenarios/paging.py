"""A1 to A9: false pages, the delay before a true one, and resolving."""

from collections.abc import Iterable, Iterator
from random import Random
from typing import NamedTuple

from benchmarks.scenarios.figures import BenchmarkResult, check_mean, check_probability
from benchmarks.scenarios.traffic import (
    BASE_RATE,
    LONG_RUN_REQUESTS,
    TOLERANCE,
    Audit,
    AuditSampler,
    SimulatedRoute,
    TrafficProfile,
    build_stratified_traffic,
    build_uniform_traffic,
)
from tierwise.routing.sampling import SamplingFactors
from tierwise.stats.detector import BreachDetector

_STEP_SPACING = 12_500  # served responses, or 400 base audits


class DetectionDelay(NamedTuple):
    audits: list[int]
    disagreements: list[float]  # expected disagreements served between the step and the page
    healthy_spend: float  # audits over base audits, before the step


def measure_delay(
    route: SimulatedRoute, before: TrafficProfile, after: TrafficProfile, warm_up: int, runs: int
) -> DetectionDelay:
    """Step from one rate to another, `runs` times.

    The steps branch off one long healthy stream, which costs far less than warming each up.
    """
    route.serve_through_pages(before, warm_up)
    audits, disagreements, spent = [], [], 0
    for _ in range(runs):
        branch = route.copy_state()
        branch.serve_until_page(after, 1000 * LONG_RUN_REQUESTS)
        audits.append(len(branch.audits))
        disagreements.append((branch.served - route.served) * after.risk)
        route.serve_through_pages(before, _STEP_SPACING)
        spent += len(route.audits)
        route.audits.clear()
    return DetectionDelay(audits, disagreements, spent / (route.served * BASE_RATE))


def simulate_false_pages(traffic: TrafficProfile, runs: int, random: Random) -> list[bool]:
    return [
        SimulatedRoute(random).serve_until_page(traffic, LONG_RUN_REQUESTS) for _ in range(runs)
    ]


def run_a1_false_pages(runs: int, random: Random) -> Iterator[BenchmarkResult]:
    yield check_probability(
        "pages at a constant 5%",
        simulate_false_pages(build_uniform_traffic(0.05), runs, random),
        0.076,
    )
    yield check_probability(
        "pages at a constant 4%",
        simulate_false_pages(build_uniform_traffic(0.04), runs, random),
        0.0016,
    )


def run_a2_large_step(runs: int, random: Random) -> Iterator[BenchmarkResult]:
    delay = measure_delay(
        SimulatedRoute(random),
        build_uniform_traffic(0.033),
        build_uniform_traffic(0.123),
        LONG_RUN_REQUESTS,
        2 * runs,
    )
    yield check_mean("3.3% to 12.3%: audits before the page", delay.audits, 203)
    yield check_mean("3.3% to 12.3%: disagreements", delay.disagreements, 249)
    yield check_mean("healthy spend, times the base", [delay.healthy_spend], 1.03, digits=2)


def run_a3_small_step(runs: int, random: Random) -> Iterator[BenchmarkResult]:
    delay = measure_delay(
        SimulatedRoute(random),
        build_uniform_traffic(0.033),
        build_uniform_traffic(0.07),
        LONG_RUN_REQUESTS,
        runs,
    )
    yield check_mean("3.3% to 7%: audits before the page", delay.audits, 1577)
    yield check_mean("3.3% to 7%: disagreements", delay.disagreements, 989)


def run_a4_high_tolerance(runs: int, random: Random) -> Iterator[BenchmarkResult]:
    delay = measure_delay(
        SimulatedRoute(random, tolerance=0.1),
        build_uniform_traffic(0.066),
        build_uniform_traffic(0.246),
        LONG_RUN_REQUESTS,
        2 * runs,
    )
    yield check_mean("tolerance 10%, 6.6% to 24.6%: audits", delay.audits, 102)
    yield check_mean("tolerance 10%, 6.6% to 24.6%: disagreements", delay.disagreements, 247)


def run_a5_lagged_results(runs: int, random: Random) -> Iterator[BenchmarkResult]:
    delay = measure_delay(
        SimulatedRoute(random, lag=300),
        build_stratified_traffic(0.033),
        build_stratified_traffic(0.123),
        100_000,
        2 * runs,
    )
    yield check_mean("strata and lagging results: disagreements", delay.disagreements, 266)


def run_a6_varying_rates(runs: int, random: Random) -> Iterator[BenchmarkResult]:
    def simulate_run() -> bool:
        route = SimulatedRoute(random, lag=300)
        while route.served < LONG_RUN_REQUESTS:
            traffic = build_stratified_traffic(0.05, low_score_rate=random.uniform(0.01, 0.09))
            if route.serve_until_page(traffic, min(5000, LONG_RUN_REQUESTS - route.served)):
                return True
        return False

    yield check_probability(
        "pages at 5% while audit rates move", [simulate_run() for _ in range(runs)], 0.075
    )


def run_a7_unweighted(runs: int, random: Random) -> Iterator[BenchmarkResult]:
    pages = [
        SimulatedRoute(random, weighted=False).serve_until_page(
            build_stratified_traffic(0.05), LONG_RUN_REQUESTS
        )
        for _ in range(runs)
    ]
    yield check_probability("pages at 5% if weights are left out", pages, 1.0)


def run_a8_result_order(runs: int, random: Random) -> Iterator[BenchmarkResult]:
    sampler = AuditSampler(build_stratified_traffic(0.033), SamplingFactors(), random)
    in_order, as_completed = [], []
    for _ in range(runs):
        early, block, late = (
            sampler.draw_audits(5000),
            sampler.draw_audits(500),
            sampler.draw_audits(4500),
        )
        start = _run_until_page(BreachDetector(), early)
        in_order.append(_run_until_page(start, block + late).open)
        block.sort(key=lambda audit: audit[1] == "disagree")
        as_completed.append(_run_until_page(start, block + late).open)
    yield check_probability("pages at 3.3% in request order", in_order, 0.0)
    yield check_probability("pages at 3.3% in completion order", as_completed, 0.91)


def run_a9_resolution(runs: int, random: Random) -> Iterator[BenchmarkResult]:
    # At a constant rate all selections are equal, so the runs share them and differ in verdicts.
    selections = [
        audit[0]
        for audit in AuditSampler(build_uniform_traffic(0), SamplingFactors(), random).draw_audits(
            10_000
        )
    ]

    def count_audits_to_resolve(risk: float) -> int | None:
        detector = BreachDetector(open=True)
        for count, selection in enumerate(selections, 1):
            verdict = "disagree" if random.random() < risk else "agree"
            detector = detector.apply_audit(verdict, selection.weight, selection.surge, TOLERANCE)
            if not detector.open:
                return count
        return None

    counts = [count_audits_to_resolve(0.033) or len(selections) for _ in range(runs)]
    yield check_mean("audits to resolve at 3.3%", counts, 925)
    for risk, target in ((0.06, 0.12), (0.07, 0.018)):
        resolved = [count_audits_to_resolve(risk) is not None for _ in range(runs)]
        yield check_probability(f"resolves falsely at {risk:.0%}", resolved, target)


def _run_until_page(detector: BreachDetector, audits: Iterable[Audit]) -> BreachDetector:
    for selection, verdict in audits:
        if detector.open:
            break
        detector = detector.apply_audit(verdict, selection.weight, selection.surge, TOLERANCE)
    return detector
