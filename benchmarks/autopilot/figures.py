"""Autopilot's results on recorded responses. Each figure is a median over shuffles."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from random import Random
from statistics import fmean

from msgspec.structs import replace

from benchmarks.autopilot.cases import load_recorded_cases
from benchmarks.autopilot.simulation import RequestWindow, ServedResponse, SimulatedCase, Simulation
from benchmarks.scenarios.figures import (
    BenchmarkResult,
    check_maximum,
    check_minimum,
    report_median,
)
from tierwise.autopilot.learning.fit_job import TRAINING_STRIDE
from tierwise.core.commands import run_flow
from tierwise.features.extraction import extract_prompt_features, extract_response_features
from tierwise.routing.cascade import Policy, run_cascade
from tierwise.routing.certificate import UNGROUPED, Certificate
from tierwise.routing.plan import build_gates
from tierwise.routing.route import Route
from tierwise.stats.ranking import compute_auroc
from tierwise.training.gates import GateExample, GateTrainingSet, select_router

ROUTE = Route(tiers=["small", "large"], tolerance=0.05)
DIRECT_DATASET = ("mmlu-reasoning", "gpt-4o-mini:direct", "gpt-4o:direct")
FINAL_WINDOW_SIZE = 2000
_MAX_WAIT_REQUESTS = 30_000  # requests to wait for an event

type CaseSampler = Callable[[int], Iterator[SimulatedCase]]


def shuffle_cases(cases: Sequence[SimulatedCase], seed: int) -> list[SimulatedCase]:
    return Random(f"shuffle {seed}").sample(cases, len(cases))


def measure_single_pass(shuffles: int) -> Iterator[BenchmarkResult]:
    cases = load_recorded_cases(*DIRECT_DATASET)
    first_savings, final_windows, cost_ratios, learning_ratios, violation_count = [], [], [], [], 0
    for seed in range(shuffles):
        simulation = Simulation(ROUTE, seed)
        full_window = simulation.serve_cases(shuffle_cases(cases, seed))
        first = find_first_saving(full_window.responses)
        first_savings.append(first)
        learning_ratios.append(simulation.get_window(0, first).cost_ratio)
        cost_ratios.append(full_window.cost_ratio)
        final_windows.append(simulation.get_window(len(cases) - FINAL_WINDOW_SIZE))
        violation_count += any(
            _compute_true_rate(version, cases) > ROUTE.tolerance for version in simulation.versions
        )
    yield check_maximum("requests before the first saving", first_savings, 500, ",.0f")
    yield check_maximum(
        "cost until then, times the baseline", learning_ratios, ROUTE.learning_cap, ".3f"
    )
    yield from measure_final_window(final_windows)
    yield report_median("whole pass: net saving", [1 - cost_ratio for cost_ratio in cost_ratios])
    yield check_maximum(
        "shuffles that certify above 5%", [violation_count], math.ceil(shuffles / 10), "d"
    )


def find_first_saving(responses: Sequence[ServedResponse]) -> int:
    return next(
        (count for count, response in enumerate(responses, 1) if response.cheap), len(responses)
    )


def measure_final_window(final_windows: Sequence[RequestWindow]) -> Iterator[BenchmarkResult]:
    yield check_minimum(
        "last 2,000: served cheaply", [window.cheap_share for window in final_windows], 0.5
    )
    yield check_maximum(
        "last 2,000: disagreement", [window.disagreement for window in final_windows], 0.05
    )
    yield check_minimum(
        "last 2,000: of the last tier's accuracy",
        [*map(_compute_relative_accuracy, final_windows)],
        0.98,
    )
    yield check_minimum(
        "last 2,000: net saving", [1 - window.cost_ratio for window in final_windows], 0.4
    )


def measure_without_logprobs(shuffles: int) -> Iterator[BenchmarkResult]:
    cases = load_recorded_cases("mmlu-reasoning", "gpt-4o-mini", "gpt-4o", logprobs=False)
    examples = [
        GateExample(
            extract_prompt_features(case.request),
            extract_response_features(case.outcomes["small"].response),
            good=not case.disagreeing,
        )
        for case in cases
    ]
    aurocs_by_stride: dict[int, list[float]] = {1: [], TRAINING_STRIDE: []}
    for seed in range(math.ceil(shuffles / 5)):
        order = Random(f"shuffle {seed}").sample(examples, len(examples))
        training, held_out = order[:6000], order[6000:]
        for stride, values in aurocs_by_stride.items():
            router = select_router(GateTrainingSet(training[::stride])).signal
            scores = [
                router.predict_probability(example.prompt, example.response) for example in held_out
            ]
            values.append(compute_auroc(scores, [example.good for example in held_out]).value)
    yield check_minimum("AUROC, fitted on 6,000 examples", aurocs_by_stride[1], 0.75, ".3f")
    yield check_minimum(
        "AUROC, fitted on a third of them",
        aurocs_by_stride[TRAINING_STRIDE],
        0.75,
        ".3f",
    )


def measure_model_swap(shuffles: int) -> Iterator[BenchmarkResult]:
    good = load_recorded_cases("mmlu-logprob", "gpt-4o-mini", "gpt-4o")
    weak = load_recorded_cases("mmlu-logprob", "llama3.2-1b", "gpt-4o")
    yield from _measure_acceptance_drop(good, weak, shuffles)
    yield from _measure_breach(
        good, list(map(_replace_logprobs, weak, good, strict=False)), shuffles
    )


def measure_infeasible_tier(shuffles: int) -> Iterator[BenchmarkResult]:
    cases = load_recorded_cases("mmlu-logprob", "llama3.2-1b", "gpt-4o")
    bypass_delays, cost_ratios, served = [], [], 0
    for seed in range(math.ceil(shuffles / 5)):
        simulation, traffic = Simulation(ROUTE, seed), _build_case_sampler(cases, seed)
        bypass_delays.append(
            len(simulation.serve_cases(traffic(_MAX_WAIT_REQUESTS), until="bypassed").responses)
        )
        cost_ratios.append(simulation.serve_cases(traffic(10_000)).cost_ratio)
        served += sum(response.cheap for response in simulation.responses)
    yield report_median("requests until it is bypassed", bypass_delays, ",.0f")
    yield check_maximum("cost of the next 10,000, times the baseline", cost_ratios, 1.02, ".3f")
    yield check_maximum("the same, in the worst shuffle", [max(cost_ratios)], 1.02, ".3f")
    yield check_maximum("responses served cheaply, in total", [served], 0, "d")


def _run_until_certified(traffic: CaseSampler, seed: int) -> Simulation:
    simulation = Simulation(ROUTE, seed)
    simulation.serve_cases(traffic(_MAX_WAIT_REQUESTS), until="certified")
    simulation.serve_cases(traffic(1000))
    return simulation


def _measure_acceptance_drop(
    good: Sequence[SimulatedCase], weak: Sequence[SimulatedCase], shuffles: int
) -> Iterator[BenchmarkResult]:
    """The weak model keeps its own logprobs, so the gate rejects its drafts."""
    delays, reported = [], []
    for seed in range(math.ceil(shuffles / 2)):
        simulation = _run_until_certified(_build_case_sampler(good, seed), seed)
        swap_index, during = len(simulation.responses), _build_case_sampler(weak, seed)
        delays.append(
            simulation.serve_cases(during(_MAX_WAIT_REQUESTS), until="acceptance_dropped")
        )
        reported.append(
            any(i > swap_index for i in simulation.find_event_indices("acceptance_dropped"))
        )
    yield check_minimum("own scores: reports acceptance_dropped", [fmean(reported)], 1, ".0%")
    yield check_maximum(
        "own scores: disagreements until then", [d.disagreement_count for d in delays], 100, ",.0f"
    )
    yield report_median(
        "own scores: requests until then", [len(d.responses) for d in delays], ",.0f"
    )


def _measure_breach(
    good: Sequence[SimulatedCase], weak: Sequence[SimulatedCase], shuffles: int
) -> Iterator[BenchmarkResult]:
    """The weak model's scores pass the gate, so only audits can detect the swap."""
    name = "scores unchanged: "
    delays, recoveries, paged, recovered = [], [], [], []
    for seed in range(math.ceil(shuffles / 2)):
        before, during = _build_case_sampler(good, seed), _build_case_sampler(weak, seed)
        simulation = _run_until_certified(before, seed)
        delays.append(simulation.serve_cases(during(_MAX_WAIT_REQUESTS), until="breach"))
        paged.append(
            simulation.status == "breach" and not simulation.serve_cases(during(2000)).cheap_share
        )
        recoveries.append(
            len(simulation.serve_cases(before(_MAX_WAIT_REQUESTS), until="certified").responses)
        )
        recovered.append(simulation.status == "ok")
    yield check_minimum(f"{name}pages and retreats", [sum(paged) / len(paged)], 1, ".0%")
    yield check_maximum(
        f"{name}disagreements until then", [d.disagreement_count for d in delays], 100, ",.0f"
    )
    yield report_median(f"{name}requests until then", [len(d.responses) for d in delays], ",.0f")
    yield check_minimum(
        f"{name}certifies once swapped back", [sum(recovered) / len(paged)], 1, ".0%"
    )
    yield report_median(f"{name}requests until then", recoveries, ",.0f")


def _replace_logprobs(weak: SimulatedCase, good: SimulatedCase) -> SimulatedCase:
    """Return the response of `weak` with the logprobs and usage of `good`."""
    outcome, good_response = weak.outcomes["small"], good.outcomes["small"].response
    response = replace(outcome.response, logprobs=good_response.logprobs, usage=good_response.usage)
    return weak._replace(outcomes={**weak.outcomes, "small": replace(outcome, response=response)})


def _build_case_sampler(cases: Sequence[SimulatedCase], seed: int) -> CaseSampler:
    """Sample with replacement, because a scenario needs more requests than `cases` holds."""
    random = Random(f"traffic {seed}")
    return lambda count: islice(iter(lambda: random.choice(cases), None), count)


def _compute_true_rate(certificate: Certificate, cases: Sequence[SimulatedCase]) -> float:
    policy = Policy(build_gates(ROUTE, certificate, UNGROUPED), ROUTE.last_model)
    served = [
        case
        for case in cases
        if run_flow(run_cascade(policy, case.request), case.perform_call).cheap
    ]
    return sum(bool(case.disagreeing) for case in served) / len(served)


def _compute_relative_accuracy(window: RequestWindow) -> float:
    correct_count = sum(response.tier in response.case.correct for response in window.responses)
    return correct_count / sum(
        ROUTE.last_model in response.case.correct for response in window.responses
    )
