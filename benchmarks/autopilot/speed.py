"""What the learned router costs to serve and to fit, in CPU time."""

import time
from collections.abc import Iterator
from itertools import cycle, islice

from msgspec.structs import replace

from benchmarks.autopilot.cases import load_recorded_cases
from benchmarks.autopilot.figures import ROUTE
from benchmarks.scenarios.figures import BenchmarkResult, check_maximum, report_median
from tierwise.autopilot.learning.fit_job import FitJob, compute_fit_schedule
from tierwise.core.audit_records import DraftExample, TrainingExample
from tierwise.core.request import Request
from tierwise.features.extraction import extract_prompt_features, extract_response_features
from tierwise.training.campaign import run_fit_job
from tierwise.training.gates import GateExample, GateTrainingSet, fit_router
from tierwise.training.logistic import RegressionConfig


def measure_router(_: int) -> Iterator[BenchmarkResult]:
    cases = load_recorded_cases("mmlu-reasoning", "gpt-4o-mini", "gpt-4o")
    responses = [case.outcomes["small"].response for case in cases]
    examples = [
        GateExample(
            extract_prompt_features(case.request),
            extract_response_features(response),
            not case.disagreeing,
        )
        for case, response in zip(cases, responses, strict=True)
    ]
    training_set = GateTrainingSet(examples[:1000])
    gate = fit_router(
        training_set, RegressionConfig(training_set.get_available_features(), words=0.35)
    )
    for length_factor in (1, 10, 100):
        durations_us = []
        for case, response in zip(cases[:500], responses, strict=False):
            question = {"role": "user", "content": case.request.question * length_factor}
            request, long_response = (
                Request.from_messages([question]),
                replace(response, text=response.text * length_factor),
            )
            start = time.process_time()
            gate.score_response(request, long_response)
            durations_us.append((time.process_time() - start) * 1e6)
        yield check_maximum(
            f"µs to score, texts {length_factor} times as long", durations_us, 100, ".0f"
        )

    training_examples = [
        TrainingExample(
            e.prompt,
            (DraftExample("agree" if e.good else "disagree", None, (e.response,), 0.06),),
            "",
            1,
        )
        for e in examples
    ]
    for fit_index in (1, 4):
        count = compute_fit_schedule(ROUTE.tolerance)[fit_index]
        job, start = (
            FitJob(ROUTE.model_dump(mode="json"), "", 1, fit_index, count),
            time.process_time(),
        )
        run_fit_job(job, list(islice(cycle(training_examples), count)))
        yield report_median(
            f"seconds for a fit on {count:,} examples", [time.process_time() - start], ".1f"
        )
