"""The detector against the usual rule: page when a window's lower bound passes the tolerance.

Each window's confidence level is tuned to give the detector's own false-page rate.
"""

from collections.abc import Iterator
from random import Random
from statistics import fmean

import numpy as np
from scipy.special import betainc

from benchmarks.scenarios.figures import BenchmarkResult, check_probability
from benchmarks.scenarios.paging import measure_delay, simulate_false_pages
from benchmarks.scenarios.traffic import (
    BASE_RATE,
    LONG_RUN_REQUESTS,
    TOLERANCE,
    AuditSampler,
    SimulatedRoute,
    build_stratified_traffic,
)
from tierwise.routing.sampling import SamplingFactors

WINDOWS = (50, 100, 150, 200, 300, 500, 1000)
HEALTHY_RISK, DEGRADED_RISK = 0.033, 0.123


def compare_detectors(runs: int, random: Random) -> Iterator[BenchmarkResult]:
    pages = simulate_false_pages(build_stratified_traffic(TOLERANCE), runs, random)
    yield check_probability("detector: pages at a constant 5%", pages, 0.076)
    delay = measure_delay(
        SimulatedRoute(random),
        build_stratified_traffic(HEALTHY_RISK),
        build_stratified_traffic(DEGRADED_RISK),
        LONG_RUN_REQUESTS,
        4 * runs,
    )
    # Charged for its surges in healthy traffic, as the windows could have audited more for that.
    detector_count = fmean(delay.disagreements) * delay.healthy_spend
    yield BenchmarkResult(
        "detector: disagreements, at equal spend", f"{detector_count:,.0f}", "", True
    )

    streams = _AuditStreams(random)
    window_counts = _estimate_disagreements(
        streams, _calibrate_levels(streams, fmean(pages), runs), 2 * runs
    )
    for window, disagreement_count in zip(WINDOWS, window_counts, strict=True):
        yield BenchmarkResult(
            f"window of {window:,}: disagreements", f"{disagreement_count:,.0f}", "", True
        )
    gain = min(window_counts) / detector_count
    yield BenchmarkResult("times fewer than the best window", f"{gain:.2f}", "3 or more", gain >= 3)


def compute_running_sums(weights: np.ndarray, disagrees: np.ndarray) -> np.ndarray:
    terms = [weights, weights * disagrees, weights**2, weights**2 * disagrees]
    return np.cumsum(terms, axis=1)


def compute_paging_levels(sums: np.ndarray, window: int) -> np.ndarray:
    """After each audit, the one-sided level at which the dashboard's `low` meets the tolerance.

    A window whose estimate is under a standard error above the tolerance reads 1, unevaluated.
    """
    windowed = sums.copy()
    windowed[:, window:] -= sums[:, :-window]
    weight, disagreeing_weight, squares, _ = windowed
    error = np.sqrt(TOLERANCE * (1 - TOLERANCE) * squares)
    suspect = np.flatnonzero(disagreeing_weight - TOLERANCE * weight > error)
    weight, disagreeing_weight, squares, disagreeing_squares = windowed[:, suspect]
    rate = disagreeing_weight / weight
    spread = disagreeing_squares * (1 - rate) ** 2 + (squares - disagreeing_squares) * rate**2
    with np.errstate(invalid="ignore"):  # 0/0 when all disagree, which fmin ignores
        size = np.fmin(
            weight**2 / squares, disagreeing_weight * (weight - disagreeing_weight) / spread
        )
    levels = np.ones(sums.shape[1])
    levels[suspect] = betainc(size * rate, size * (1 - rate) + 1, TOLERANCE)
    return levels


class _AuditStreams:
    """Audits at the base rates. The windows do not steer sampling, so numpy can make them."""

    def __init__(self, random: Random) -> None:
        self.random = random
        self.generator = np.random.default_rng(random.getrandbits(64))

    def draw_audits(self, risk: float, count: int) -> np.ndarray:
        """Two rows: each audit's 1/π, and whether it disagreed."""
        sampler = AuditSampler(build_stratified_traffic(risk), SamplingFactors(), self.random)
        is_low_score = self.generator.random((count, 1)) < sampler.low_score_share
        _, risks, probabilities = np.where(
            is_low_score, sampler.low_score_stratum, sampler.high_score_stratum
        ).T
        return np.array([1 / probabilities, self.generator.random(count) < risks])


def _calibrate_levels(streams: _AuditStreams, false_page_rate: float, runs: int) -> np.ndarray:
    min_levels = []
    for _ in range(runs):
        sums = compute_running_sums(
            *streams.draw_audits(TOLERANCE, round(LONG_RUN_REQUESTS * BASE_RATE))
        )
        min_levels.append([compute_paging_levels(sums, window).min() for window in WINDOWS])
    return np.quantile(min_levels, false_page_rate, axis=0)


def _estimate_disagreements(streams: _AuditStreams, levels: np.ndarray, runs: int) -> np.ndarray:
    step, delays = max(WINDOWS), np.zeros(len(WINDOWS))
    for _ in range(runs):
        audits, pending_indices = streams.draw_audits(HEALTHY_RISK, step), set(range(len(WINDOWS)))
        while pending_indices:
            audits = np.hstack([audits, streams.draw_audits(DEGRADED_RISK, audits.shape[1] // 2)])
            sums = compute_running_sums(*audits)
            for index in sorted(pending_indices):
                paged = compute_paging_levels(sums, WINDOWS[index])[step:] <= levels[index]
                if paged.any():
                    delays[index] += paged.argmax() + 1
                    pending_indices.remove(index)
    return delays / runs / BASE_RATE * DEGRADED_RISK
