"""The `classifier` gate's held-out AUROC on the 11 classification tasks."""

import random
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

from benchmarks.company_mix.prompts import render_prompt
from benchmarks.company_mix.traffic import (
    PRICES,
    RAG_TASKS,
    REFERENCE_TIER,
    TIERS,
    Row,
    build_messages,
    load_rows,
)
from benchmarks.scenarios.figures import BenchmarkResult, check_minimum, report_median
from tierwise.core.commands import Outcome, run_flow
from tierwise.core.request import Request
from tierwise.core.response import ModelResponse
from tierwise.routing.cascade import Gate, try_tier
from tierwise.signals.classifier import Classifier
from tierwise.stats.ranking import compute_auroc
from tierwise.training.classifier import fit_classifier
from tierwise.training.classifier_gate import StoredExample, fit_classifier_gate

_FOLD_COUNT = 4
_TIER, _PEER = TIERS[:2]


def measure_auroc(shuffle_count: int) -> Iterator[BenchmarkResult]:
    tasks = sorted({row.task for row in load_rows()} - {*RAG_TASKS})
    peer_cost = PRICES[_PEER][0] / PRICES[REFERENCE_TIER][0]

    def compute_means(peer_costs: Mapping[str, float]) -> list[float]:
        return [
            fmean(_cross_validate(_build_examples(task, seed), peer_costs) for task in tasks)
            for seed in range(shuffle_count)
        ]

    yield check_minimum("mean AUROC of the classifier gate", compute_means({}), 0.8, ".3f")
    yield report_median("with a peer where it pays", compute_means({_PEER: peer_cost}), ".3f")


def _build_examples(task: str, seed: int) -> list[StoredExample]:
    generator = random.Random(seed)
    rows = [row for row in load_rows() if row.task == task]
    generator.shuffle(rows)
    return [_build_example(row, render_prompt(1, task, generator)) for row in rows]


def _build_example(row: Row, instructions: str) -> StoredExample:
    responses = {tier: ModelResponse(text) for tier, text in row.answers.items()}
    request = Request.from_messages(build_messages(instructions, row.prompt, "system"))
    return StoredExample(request, responses.pop(REFERENCE_TIER), responses)


def _cross_validate(examples: Sequence[StoredExample], peer_costs: Mapping[str, float]) -> float:
    scores, agreements = [], []
    for fold in range(_FOLD_COUNT):
        training = [e for index, e in enumerate(examples) if index % _FOLD_COUNT != fold]
        classifier = fit_classifier([(e.request, e.reference) for e in training])
        gate = fit_classifier_gate(classifier, training, _TIER, peer_costs, 0.05)
        for example in examples[fold::_FOLD_COUNT]:
            scores.append(_score_draft(gate, example))
            agreements.append(example.drafts[_TIER].text == example.reference.text)
    return compute_auroc(scores, agreements).value


def _score_draft(gate: Classifier, example: StoredExample) -> float:
    flow = try_tier(Gate(_TIER, gate, None), example.request)
    score = run_flow(flow, lambda call: Outcome(example.drafts[call.model])).score
    return score.value if score and score.value else 0.0
