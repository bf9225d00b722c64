"""The decider on banking77, whose people's labels stand in for the last tier's responses."""

import json
import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from benchmarks.autopilot.simulation import JUDGE, SimulatedCase
from benchmarks.classifier.simulation import TrainingSimulation
from benchmarks.scenarios.figures import (
    BenchmarkResult,
    check_maximum,
    check_minimum,
    report_median,
)
from tests.support.recorded import load_recorded_rows
from tierwise.core.commands import Outcome, run_flow
from tierwise.core.request import Request
from tierwise.core.response import ModelResponse
from tierwise.routing.cascade import run_cascade
from tierwise.routing.route import Route

FINAL_WINDOW_SIZE = 2000

_SHIFT_INDEX, _SHIFT_LENGTH = 6000, 2000
_NEW_CLASS_COUNT, _NEW_CLASS_SHARE = 3, 0.15
_JUDGE_OUTCOME = Outcome(ModelResponse(json.dumps({"verdict": "disagree"})), cost_usd=1.0)


class LocalCounts(NamedTuple):
    total: int
    local: int
    wrong: int

    @property
    def share(self) -> float:
        return self.local / self.total

    @property
    def disagreement(self) -> float:
        return self.wrong / max(self.local, 1)


def load_intents(seed: int) -> tuple[str, list[tuple[str, str]]]:
    """Return a system prompt, and the shuffled pairs of a question and its class."""
    rows = [(row["prompt"], row["gold"]) for row in load_recorded_rows("extras/banking77")]
    names = ", ".join(sorted({name for _, name in rows}))
    random.Random(seed).shuffle(rows)
    return f"Classify the customer's message. Reply with one of: {names}.", rows


def build_messages(system_prompt: str, question: str) -> list[dict[str, str]]:
    return [{"role": "system", "content": system_prompt}, {"role": "user", "content": question}]


def serve_rows(
    simulation: TrainingSimulation, system_prompt: str, rows: Sequence[tuple[str, str]]
) -> LocalCounts:
    local_count = wrong_count = 0
    for question, name in rows:
        request = Request.from_messages(build_messages(system_prompt, question))
        outcomes = {"large": Outcome(ModelResponse(name), cost_usd=1.0), JUDGE: _JUDGE_OUTCOME}
        case = SimulatedCase(request, outcomes)
        # The simulation does not keep the served text, so its policy is evaluated here too.
        policy = simulation.get_policy() if simulation.plan.certificate else None
        if policy and (decision := run_flow(run_cascade(policy, request), case.perform_call)).cheap:
            local_count += 1
            wrong_count += decision.served.response.text != name
        simulation.serve_cases([case])
    return LocalCounts(len(rows), local_count, wrong_count)


def _create_simulation(seed: int, tolerance: float = 0.05) -> TrainingSimulation:
    return TrainingSimulation(Route(tiers=["decider", "large"], tolerance=tolerance), seed)


def check_final_windows(windows: Sequence[LocalCounts]) -> Iterator[BenchmarkResult]:
    yield check_minimum("last 2,000 answered locally", [w.share for w in windows], 0.75)
    yield check_maximum("their disagreement", [w.disagreement for w in windows], 0.05)


def run_single_pass(seed: int, tolerance: float) -> tuple[LocalCounts, TrainingSimulation]:
    (system_prompt, rows), simulation = load_intents(seed), _create_simulation(seed, tolerance)
    serve_rows(simulation, system_prompt, rows[:-FINAL_WINDOW_SIZE])
    return serve_rows(simulation, system_prompt, rows[-FINAL_WINDOW_SIZE:]), simulation


def measure_single_pass(shuffle_count: int) -> Iterator[BenchmarkResult]:
    windows, savings = [], []
    for seed in range(shuffle_count):
        window, simulation = run_single_pass(seed, 0.05)
        windows.append(window)
        savings.append(1 - simulation.get_window(0).cost_ratio)
    yield from check_final_windows(windows)
    yield report_median("net saving over the whole pass", savings)


def measure_strict_tolerance(shuffle_count: int) -> Iterator[BenchmarkResult]:
    windows = [run_single_pass(seed, 0.01)[0] for seed in range(shuffle_count)]
    yield report_median("at 1%: last 2,000 answered locally", [w.share for w in windows])
    if disagreements := [w.disagreement for w in windows if w.local]:
        yield check_maximum("their disagreement", disagreements, 0.01, ".2%")


def measure_shifts(shuffle_count: int) -> Iterator[BenchmarkResult]:
    for name, build_rows in (("new classes", _add_new_classes), ("German", _switch_language)):
        results = []
        for seed in range(shuffle_count):
            (system_prompt, rows), simulation = load_intents(seed), _create_simulation(seed)
            before, after = build_rows(rows, random.Random(seed))
            serve_rows(simulation, system_prompt, before)
            results.append(serve_rows(simulation, system_prompt, after))
        yield report_median(f"{name}: answered locally", [r.share for r in results])
        yield report_median(f"{name}: wrong responses in 2,000", [r.wrong for r in results], ".0f")


def _add_new_classes(rows: list, generator: random.Random) -> tuple[list, list]:
    new_names = generator.sample(sorted({name for _, name in rows}), _NEW_CLASS_COUNT)
    known = [row for row in rows if row[1] not in new_names]
    after = [row for row in rows if row[1] in new_names][: int(_NEW_CLASS_SHARE * _SHIFT_LENGTH)]
    after += known[_SHIFT_INDEX:][: _SHIFT_LENGTH - len(after)]
    generator.shuffle(after)
    return known[:_SHIFT_INDEX], after


def _switch_language(rows: list, generator: random.Random) -> tuple[list, list]:
    """No translation exists, so German posts get a class that the decider has never seen."""
    records = load_recorded_rows("traces/classify-textclass")
    posts = [record["prompt"] for record in records if record["group"] == "toxicity_DE"]
    after = [(post, "other") for post in generator.choices(posts, k=_SHIFT_LENGTH)]
    return rows[:_SHIFT_INDEX], after
