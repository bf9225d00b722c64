"""The savings and the safety of workloads. The only setting is `tolerance: 0.05`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from random import Random
from statistics import fmean

from benchmarks.autopilot.route_simulation import (
    RequestRecord,
    RouteCase,
    RouteSimulation,
    compute_saving,
)
from benchmarks.company_mix import cases, judge
from benchmarks.company_mix.labels import generate_label_cases
from benchmarks.company_mix.traffic import REFERENCE_TIER, TIERS
from benchmarks.scenarios.figures import (
    BenchmarkResult,
    check_maximum,
    check_minimum,
    report_median,
)
from tierwise.autopilot.learning.campaign_state import CampaignStage
from tierwise.autopilot.learning.trial import is_ungated
from tierwise.routing.route import Route

TOLERANCE = 0.05
MIX_ROUTE = Route(tiers=TIERS, tolerance=TOLERANCE)
RAG_ROUTE = Route(tiers=[TIERS[0], REFERENCE_TIER], tolerance=TOLERANCE)
PAIR_ROUTE = Route(tiers=["small", "large"], tolerance=TOLERANCE)

_BATCH = 50
_HELD_OUT_REQUESTS = 3000
_RUNS_PER_SEED = 3  # of the scenarios that estimate a probability


def _run_simulation(
    route: Route, traffic: Iterable[RouteCase], seed: int, batch: int = _BATCH
) -> RouteSimulation:
    simulation = RouteSimulation(route, seed, batch)
    simulation.serve_cases(traffic)
    return simulation


def _compute_regression(losses: Iterable[int | None]) -> float:
    return fmean([loss for loss in losses if loss is not None] or [0])


def measure_tuned_mix(seed_count: int) -> Iterator[BenchmarkResult]:
    return _measure_mix(seed_count, prompt_set=1)


def measure_untuned_mix(seed_count: int) -> Iterator[BenchmarkResult]:
    return _measure_mix(seed_count, prompt_set=2)


def _measure_mix(seed_count: int, prompt_set: int) -> Iterator[BenchmarkResult]:
    rows = []
    for seed in range(seed_count):
        traffic = cases.generate_mix_cases(20_000, seed, prompt_set=prompt_set)
        simulation = _run_simulation(MIX_ROUTE, traffic, seed)
        held_out = cases.generate_mix_cases(
            _HELD_OUT_REQUESTS, seed, prompt_set=prompt_set, held_out=True
        )
        decisions = ((case, simulation.decide_case(case)[1]) for case in held_out)
        records = simulation.records
        rows.append(
            (
                compute_saving(records),
                compute_saving(records[-4000:]),
                1 - min(compute_saving(records[:count]) for count in range(1000, 20_000, 1000)),
                _compute_regression(c.losses[d.served.tier] for c, d in decisions if d.cheap),
                _count_ungated_policy_tasks(simulation),
                len({version.workload for version in simulation.versions}),
                simulation.fit_count,
            )
        )
    total, final, peaks, regressions, ungated, certified, fits = zip(*rows, strict=True)
    yield check_minimum("first 20,000: net saving", total, 0.25)
    yield report_median("the same, in the worst seed", [min(total)])
    yield check_minimum("last 4,000: net saving", final, 0.38)
    yield report_median("the same, in the worst seed", [min(final)])
    yield check_maximum("peak cumulative cost, times the baseline", peaks, 1.25, ".3f")
    yield check_maximum("held-out rows: regression", regressions, TOLERANCE)
    yield report_median("the same, in the worst seed", [max(regressions)])
    yield check_maximum("policy_* tasks served ungated, in all seeds", [sum(ungated)], 0, "d")
    yield report_median("workloads certified", certified, ".1f")
    yield report_median("fits", fits, ".0f")


def _count_ungated_policy_tasks(simulation: RouteSimulation) -> int:
    ungated = {v.workload for v in simulation.versions if any(map(is_ungated, v.gates.values()))}
    return len(
        {
            record.task
            for record in simulation.records
            if record.task.startswith("policy_")
            and record.workload in ungated
            and record.loss is not None
        }
    )


def measure_rag(seed_count: int) -> Iterator[BenchmarkResult]:
    for name, prompt_set in (("as recorded", None), ("with system prompts", 1)):
        runs = [
            _run_simulation(RAG_ROUTE, cases.generate_rag_cases(12_000, s, prompt_set), s).records
            for s in range(seed_count)
        ]
        savings = [compute_saving(records[-4000:]) for records in runs]
        yield check_minimum(f"{name}: last 4,000 of 12,000", savings, 0.6)
        yield report_median(f"{name}: all 12,000", list(map(compute_saving, runs)))


def measure_tools(seed_count: int) -> Iterator[BenchmarkResult]:
    return _measure_dataset(PAIR_ROUTE, cases.load_tool_cases(), seed_count)


def measure_chat(seed_count: int) -> Iterator[BenchmarkResult]:
    route = Route(tiers=["small", "middle", "large"], tolerance=TOLERANCE)
    return _measure_dataset(route, cases.load_chat_cases(), seed_count)


def _measure_dataset(
    route: Route, dataset: Sequence[RouteCase], seed_count: int
) -> Iterator[BenchmarkResult]:
    totals, finals, regressions, learning_counts = [], [], [], []
    for seed in range(seed_count):
        simulation = _run_simulation(route, cases.draw_cases(dataset, 12_000, seed), seed)
        records = simulation.records
        totals.append(compute_saving(records))
        finals.append(compute_saving(records[-4000:]))
        regressions.append(_compute_regression(record.loss for record in records))
        learning_counts.append(_compute_learning_share(simulation, records[-4000:]))
    yield report_median("first 12,000: net saving", totals)
    yield check_minimum("last 4,000: net saving", finals, -0.02)
    yield report_median("the same, in the worst seed", [min(finals)])
    yield report_median("last 4,000: in workloads that still learn", learning_counts)
    yield check_maximum("regression", regressions, TOLERANCE)


def _compute_learning_share(simulation: RouteSimulation, records: list[RequestRecord]) -> float:
    learning = {
        workload
        for workload, state in simulation.managed.get_learning_states().items()
        if state.campaign.stage == CampaignStage.LEARNING
    }
    return fmean(record.workload in learning for record in records)


def measure_mmlu(seed_count: int) -> Iterator[BenchmarkResult]:
    dataset = cases.load_mmlu_cases()
    runs = [
        _run_simulation(PAIR_ROUTE, Random(seed).sample(dataset, len(dataset)), seed, 20).records
        for seed in range(seed_count)
    ]
    first_savings = [
        next((count for count, r in enumerate(records, 1) if r.loss is not None), len(records))
        for records in runs
    ]
    yield check_maximum("requests before the first saving", first_savings, 500, ",.0f")
    yield check_minimum("whole pass: net saving", list(map(compute_saving, runs)), 0.39)
    yield check_minimum("last 2,000: net saving", [compute_saving(r[-2000:]) for r in runs], 0.439)
    regressions = [_compute_regression(record.loss for record in r[-2000:]) for r in runs]
    yield check_maximum("last 2,000: regression", regressions, TOLERANCE)


def _compute_certified_share(
    route: Route, build_traffic: Callable[[int], Iterable[RouteCase]], run_count: int
) -> float:
    return fmean(
        bool(_run_simulation(route, build_traffic(seed), seed).versions)
        for seed in range(run_count)
    )


def measure_marginal_tier(seed_count: int) -> Iterator[BenchmarkResult]:
    """Simulated labels. No score or feature predicts a loss, so every policy exceeds 5%."""
    route = Route(tiers=["small", "middle", "large"], tolerance=TOLERANCE)
    share = _compute_certified_share(
        route,
        lambda seed: generate_label_cases(4000, seed, {"small": 0.052, "middle": 0.052}),
        seed_count * _RUNS_PER_SEED,
    )
    yield check_maximum("certified with two tiers at 5.2%", [share], 0.1)


def measure_useless_judges(seed_count: int) -> Iterator[BenchmarkResult]:
    for name, verdicts in (("agrees", judge.agree_always), ("picks the first", judge.prefer_first)):
        share = _compute_certified_share(
            RAG_ROUTE,
            lambda seed, verdicts=verdicts: cases.generate_rag_cases(3000, seed, 1, verdicts),
            seed_count,
        )
        yield check_maximum(f"certified by a judge that always {name}", [share], 0)


def measure_rare_class(seed_count: int) -> Iterator[BenchmarkResult]:
    share = _compute_certified_share(
        PAIR_ROUTE,
        lambda seed: generate_label_cases(3000, seed, {"small": 0}, rare_share=0.02),
        seed_count,
    )
    yield check_maximum("certified without ever giving a 2% class", [share], 0)
