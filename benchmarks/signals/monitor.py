"""The monitor signal, from each model's recorded probability that its response is correct."""

from benchmarks.signals.replayed import format_auroc, get_correctness, score_draft
from tests.support.recorded import load_recorded_rows
from tierwise.signals.monitor import Monitor

SELF_CHECK = Monitor(method="logprob")


def main() -> None:
    for name in ("triviaqa-selfcheck", "gsm8k-selfcheck"):
        rows = load_recorded_rows(f"traces/{name}")
        print(f"{name}, {len(rows)} questions")
        for model in rows[0]["answers"]:
            scores = [score_draft(SELF_CHECK, row, model) for row in rows]
            print(f"  {model:28}{format_auroc(scores, get_correctness(rows, model))}")


if __name__ == "__main__":
    main()
