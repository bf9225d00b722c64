"""A10 to A14: the dashboard's interval, the certificate and the error against human labels."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from random import Random
from statistics import fmean

import numpy as np
from scipy.special import ndtr, ndtri

from benchmarks.scenarios.figures import (
    BenchmarkResult,
    check_maximum,
    check_mean,
    check_probability,
)
from benchmarks.scenarios.traffic import (
    TOLERANCE,
    Audit,
    AuditSampler,
    SimulatedRoute,
    build_uniform_traffic,
)
from tierwise.routing.sampling import SamplingFactors
from tierwise.stats import betting, certificates, gold
from tierwise.stats.intervals import (
    Estimate,
    WeightedCount,
    compute_clopper_pearson,
    estimate_disagreement,
)

Population = Callable[[int], tuple[np.ndarray, np.ndarray]]  # scores, and which disagree


def run_a10_surge_coverage(runs: int, random: Random) -> Iterator[BenchmarkResult]:
    covered = []
    for _ in range(runs):
        route = SimulatedRoute(random)
        route.serve_through_pages(build_uniform_traffic(0.045), 31_250)
        covered.append(_is_covered(_estimate_disagreement(route.audits), 0.045))
    yield check_probability("covers 4.5% under surge", covered, 0.957)


def run_a11_missing_verdicts(runs: int, random: Random) -> Iterator[BenchmarkResult]:
    sampler, missing_rates = (
        AuditSampler(build_uniform_traffic(0.07), SamplingFactors(), random),
        {"disagree": 0.3, "agree": 0.02},
    )
    bounded, dropped = [], []
    for _ in range(runs):
        audits: list[Audit] = [
            (selection, "missing" if random.random() < missing_rates[verdict] else verdict)
            for selection, verdict in sampler.draw_audits(2000)
        ]
        bounded.append(_is_covered(_estimate_disagreement(audits), 0.07))
        dropped.append(
            _is_covered(_estimate_disagreement(a for a in audits if a[1] != "missing"), 0.07)
        )
    yield check_probability("covers 7% with verdicts missing", bounded, 1.0)
    yield check_probability("covers 7% if they are dropped", dropped, 0.067)


def run_a12_paced_budget(runs: int, random: Random) -> Iterator[BenchmarkResult]:
    early = AuditSampler(build_uniform_traffic(0.03), SamplingFactors(), random)
    late = AuditSampler(
        build_uniform_traffic(0.13), SamplingFactors(pace=(320 / 0.4) / (1680 / 0.6)), random
    )
    weighted, unweighted = [], []
    for _ in range(runs):
        audits = early.draw_audits(1680) + late.draw_audits(320)
        weighted.append(_is_covered(_estimate_disagreement(audits), 0.07))
        count = sum(verdict == "disagree" for _, verdict in audits)
        unweighted.append(_is_covered(compute_clopper_pearson(count, len(audits)), 0.07))
    yield check_probability("covers 7% under a paced budget", weighted, 0.955)
    yield check_probability("covers 7% if audits are not weighted", unweighted, 0.005)


def run_a13_certification(runs: int, random: Random) -> Iterator[BenchmarkResult]:
    generator = np.random.default_rng(random.getrandbits(64))
    gap = 2**0.5 * ndtri(0.85)  # between two unit normals, for an AUROC of 0.85

    def sample_binormal(count: int) -> tuple[np.ndarray, np.ndarray]:
        disagrees = generator.random(count) < 0.15
        return generator.normal(size=count) - gap * disagrees, disagrees

    def sample_uninformative(count: int) -> tuple[np.ndarray, np.ndarray]:
        return generator.random(count), generator.random(count) < 0.052

    def compute_risk(threshold: float) -> float:
        bad, good = 0.15 * ndtr(-threshold - gap), 0.85 * ndtr(-threshold)
        return bad / (bad + good)

    campaigns = [_simulate_campaign(sample_binormal) for _ in range(runs)]
    violations = [
        any(compute_risk(c.threshold) > TOLERANCE for c in served) for served in campaigns
    ]
    yield check_maximum("certifies above 5%, gate AUROC 0.85", [fmean(violations)], 0.1)
    shares = [100 * served[-1].share if served else 0 for served in campaigns]
    yield check_mean("percent served, of a possible 68", shares, 62)
    yield check_maximum(
        "certifies a flat 5.2%",
        [fmean(bool(_simulate_campaign(sample_uninformative)) for _ in range(runs))],
        0.1,
    )


def run_a14_true_error(runs: int, random: Random) -> Iterator[BenchmarkResult]:
    error = 0.093
    for rate, shared, coverage, width in ((0.061, 0.44, 0.959, 6.4), (0.045, 0.61, 0.955, 7.2)):
        sampler = AuditSampler(build_uniform_traffic(rate), SamplingFactors(), random)
        error_rates = {True: error * (1 - shared) / rate, False: error * shared / (1 - rate)}
        covered, widths, audit_only = [], [], []
        for _ in range(runs):
            audits = sampler.draw_audits(2000)
            audited = [
                gold.LabelCandidate(str(index), verdict == "disagree", selection.probability)
                for index, (selection, verdict) in enumerate(audits)
            ]
            labels = [
                gold.HumanLabel(
                    row.disagreed, random.random() < error_rates[row.disagreed], row.weight
                )
                for row in gold.draw_label_sample(audited, random)
            ]
            disagreement = _estimate_disagreement(audits)
            estimate = gold.estimate_true_error(disagreement, labels)
            covered.append(_is_covered(estimate, error))
            widths.append(100 * (estimate.high - estimate.low))
            audit_only.append(_is_covered(disagreement, error))
        name = f"{shared:.0%} of errors shared"
        yield check_probability(f"{name}: covers 9.3% error", covered, coverage)
        yield check_mean(f"{name}: width in points", widths, width, digits=1)
        yield check_probability(f"{name}: audits alone cover it", audit_only, 0.0)


def _simulate_campaign(population: Population) -> list[certificates.ThresholdHypothesis]:
    """Return the loosest certified threshold at each test that has one, over 8,000 examples."""
    grid = certificates.build_threshold_grid(population(1000)[0].tolist())
    deltas = [certificates.DELTA * candidate.delta_share for candidate in grid]
    scores, disagrees = population(8000)
    is_served = scores[:, None] >= [candidate.threshold for candidate in grid]
    totals = is_served.cumsum(axis=0)[199::200].tolist()
    worse_counts = (is_served & disagrees[:, None]).cumsum(axis=0)[199::200].tolist()
    p_values, served = [1.0] * len(grid), []
    for counts in map(zip, totals, worse_counts, strict=True):
        p_values = [
            min(p_value, betting.compute_p_value(betting.Losses(*pair), TOLERANCE))
            for p_value, pair in zip(p_values, counts, strict=True)
        ]
        if indices := list(certificates.iter_certified_indices(p_values, deltas)):
            served.append(grid[indices[-1]])
    return served


def _estimate_disagreement(audits: Iterable[Audit]) -> Estimate:
    weighted_counts = dict.fromkeys(("agree", "disagree", "missing"), WeightedCount())
    counts = Counter((selection.probability, verdict) for selection, verdict in audits)
    for (probability, verdict), count in counts.items():
        weighted_counts[verdict] += WeightedCount.from_probability(probability, count)
    return estimate_disagreement(**weighted_counts)


def _is_covered(estimate: Estimate, true_value: float) -> bool:
    return estimate.low <= true_value <= estimate.high
