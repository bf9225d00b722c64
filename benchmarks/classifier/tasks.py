"""What the 11 classification tasks save, as workloads of one route with no logprobs."""

import json
import random
from collections.abc import Iterator

from benchmarks.autopilot.simulation import JUDGE, SimulatedCase
from benchmarks.classifier.simulation import TrainingSimulation
from benchmarks.company_mix.prompts import render_prompt
from benchmarks.company_mix.traffic import (
    RAG_TASKS,
    REFERENCE_TIER,
    TIERS,
    MixRequest,
    Row,
    build_messages,
    load_rows,
)
from benchmarks.scenarios.figures import BenchmarkResult, report_median
from tierwise.core.commands import Outcome
from tierwise.core.request import Request
from tierwise.core.response import ModelResponse
from tierwise.routing.route import Route

_REQUESTS_PER_TASK, _FINAL_WINDOW_SIZE = 2500, 500
_DISAGREEMENT = ModelResponse(json.dumps({"verdict": "disagree"}))


def measure_saving(shuffle_count: int) -> Iterator[BenchmarkResult]:
    """Each task has a few hundred rows, drawn with replacement, and its workload is given."""
    tasks = sorted({row.task for row in load_rows()} - {*RAG_TASKS})
    savings: dict[str, list[float]] = {"all requests": [], "the last fifth": []}
    for seed in range(shuffle_count):
        simulations = [_simulate_task(task, seed) for task in tasks]
        for name, start in zip(savings, (0, _REQUESTS_PER_TASK - _FINAL_WINDOW_SIZE), strict=True):
            windows = [simulation.get_window(start) for simulation in simulations]
            baselines = [sum(r.baseline_usd for r in window.responses) for window in windows]
            costs = [w.cost_ratio * usd for w, usd in zip(windows, baselines, strict=True)]
            savings[name].append(1 - sum(costs) / sum(baselines))
    for name, values in savings.items():
        yield report_median(f"net saving on {name}", values)


def _simulate_task(task: str, seed: int) -> TrainingSimulation:
    generator, rows = random.Random(seed), [row for row in load_rows() if row.task == task]
    simulation = TrainingSimulation(Route(tiers=TIERS), seed)
    sample = generator.choices(rows, k=_REQUESTS_PER_TASK)
    simulation.serve_cases(_build_case(row, generator) for row in sample)
    return simulation


def _build_case(row: Row, generator: random.Random) -> SimulatedCase:
    messages = build_messages(render_prompt(1, row.task, generator), row.prompt, "system")
    compute_cost = MixRequest(row, messages).compute_cost
    outcomes = {
        tier: Outcome(ModelResponse(row.answers[tier]), cost_usd=compute_cost(tier))
        for tier in TIERS
    }
    outcomes[JUDGE] = Outcome(_DISAGREEMENT, cost_usd=compute_cost(REFERENCE_TIER))
    disagreeing = frozenset(tier for tier in TIERS if row.compute_loss(row.answers[tier]))
    return SimulatedCase(Request.from_messages(messages), outcomes, disagreeing)
