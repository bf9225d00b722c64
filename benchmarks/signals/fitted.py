"""Signals that are fitted or combined, and the plain ones that they build on.

Each is fitted on a seeded half of a trace and scored on the other, against recorded correctness.
"""

from random import Random
from statistics import fmean

from sklearn.isotonic import IsotonicRegression

from benchmarks.signals.monitor import SELF_CHECK
from benchmarks.signals.replayed import (
    Row,
    build_draft,
    build_request,
    format_auroc,
    get_correctness,
    score_draft,
)
from tests.support.recorded import load_recorded_rows
from tierwise.features.extraction import extract_prompt_features, extract_response_features
from tierwise.signals.base import Signal
from tierwise.signals.calibrated import Calibrated
from tierwise.signals.combine import Combine
from tierwise.signals.logprob import Logprob
from tierwise.training.gates import GateExample, GateTrainingSet, fit_free_gate, select_router

MODEL = "gpt-4o-mini"


def load_split(name: str) -> tuple[list[Row], list[Row]]:
    rows = load_recorded_rows(f"traces/{name}")
    Random(0).shuffle(rows)
    return rows[::2], rows[1::2]


def build_examples(rows: list[Row]) -> GateTrainingSet:
    return GateTrainingSet(
        [
            GateExample(
                extract_prompt_features(build_request(row)),
                extract_response_features(build_draft(row, MODEL)),
                correctness,
            )
            for row, correctness in zip(rows, get_correctness(rows, MODEL), strict=True)
        ]
    )


def calibrate_signal(signal: Signal, rows: list[Row]) -> Calibrated:
    scores = [score_draft(signal, row, MODEL) for row in rows]
    fit = IsotonicRegression().fit(scores, get_correctness(rows, MODEL))
    return Calibrated(signal=signal, knots=zip(fit.X_thresholds_, fit.y_thresholds_, strict=True))


def print_report(name: str, rows: list[Row], **signals: Signal) -> None:
    correctness = get_correctness(rows, MODEL)
    print(
        f"{name}: {MODEL} is correct on {fmean(correctness):.1%} of {len(rows)} held-out questions"
    )
    for signal_name, signal in signals.items():
        scores = [score_draft(signal, row, MODEL) for row in rows]
        brier = fmean(
            (score - is_correct) ** 2 for score, is_correct in zip(scores, correctness, strict=True)
        )
        print(
            f"  {signal_name:11}{format_auroc(scores, correctness)}, "
            f"mean {fmean(scores):.3f}, Brier {brier:.3f}"
        )


def main() -> None:
    training_rows, held_out_rows = load_split("mmlu-logprob")
    examples = build_examples(training_rows)
    print_report(
        "mmlu-logprob",
        held_out_rows,
        logprob=Logprob(),
        calibrated=calibrate_signal(Logprob(), training_rows),
        free_gate=fit_free_gate(examples),
        router=select_router(examples).signal,
    )
    training_rows, held_out_rows = load_split("math-l5")
    examples = build_examples(training_rows)
    print_report(
        "math-l5",
        held_out_rows,
        free_gate=fit_free_gate(examples),
        router=select_router(examples).signal,
    )
    training_rows, held_out_rows = load_split("triviaqa-selfcheck")
    router = select_router(build_examples(training_rows)).signal
    combined = Combine(signals=(router, SELF_CHECK))
    print_report(
        "triviaqa-selfcheck", held_out_rows, router=router, monitor=SELF_CHECK, combine=combined
    )


if __name__ == "__main__":
    main()
