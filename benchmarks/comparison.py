"""Measures the rules' coverage, accuracy and CPU time on pairs of recorded responses."""

import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tests.support.recorded import load_recorded_rows
from tierwise.comparison.compare import compare_by_rule
from tierwise.comparison.settings import ComparisonSettings
from tierwise.core.audit_records import ComparisonResult
from tierwise.core.request import Request
from tierwise.core.response import ModelResponse

AUTO = ComparisonSettings()
FILES = (
    "traces/mmlu-logprob",
    "traces/mmlu-reasoning",
    "traces/classify-textclass",
    "traces/gsm8k-routellm",
    "traces/gsm8k-selfcheck",
    "extras/gsm8k-four-systems",
    "traces/math-l5",
    "traces/triviaqa-selfcheck",
    "extras/humaneval",
    "extras/mtbench",
)


@dataclass
class Pair:
    question: str
    a: str
    b: str
    agree: bool | None  # None where both are wrong or ungraded, so agreement is unknown

    def apply_rules(self) -> ComparisonResult | None:
        request = Request.from_messages([{"role": "user", "content": self.question}])
        return compare_by_rule(AUTO, request, ModelResponse(self.a), ModelResponse(self.b))


@dataclass
class VerdictCounts:
    pair_count: int = 0
    decided_count: int = 0
    labelled_count: int = 0
    correct_count: int = 0


def load_equivalence_pairs(*kinds: str) -> list[Pair]:
    return [
        Pair(row["question"], row["a"]["text"], row["b"]["text"], row["agree"])
        for row in load_recorded_rows("extras/equivalence-pairs")
        if row["kind"] in kinds
    ]


def generate_adjacent_pairs(rows: list[dict[str, Any]]) -> Iterator[Pair]:
    """Pair each model's response with the next model's."""
    for row in rows:
        responses = [response for response in row["answers"].values() if response.get("text")]
        for a, b in itertools.pairwise(responses):
            grades = (a.get("correct"), b.get("correct"))
            agree = all(grades) if any(grades) and None not in grades else None
            yield Pair(row["prompt"], a["text"], b["text"], agree)


def count_verdicts(pairs: list[Pair]) -> VerdictCounts:
    counts = VerdictCounts(len(pairs))
    for pair in pairs:
        if comparison := pair.apply_rules():
            counts.decided_count += 1
            counts.labelled_count += pair.agree is not None
            counts.correct_count += pair.agree == (comparison.verdict == "agree")
    return counts


def print_report(name: str, pairs: list[Pair]) -> None:
    started_at = time.process_time()
    counts = count_verdicts(pairs)
    seconds_per_pair = (time.process_time() - started_at) / counts.pair_count
    accuracy = (
        f"{counts.correct_count / counts.labelled_count:.1%} of {counts.labelled_count}"
        if counts.labelled_count
        else "-"
    )
    print(
        f"{name:38} {counts.pair_count:6} pairs"
        f"  settled {counts.decided_count / counts.pair_count:6.1%}"
        f"  correct {accuracy:16} {seconds_per_pair * 1e3:.2f} ms each"
    )


def measure_worst_case_seconds(size: int) -> float:
    """Return the maximum CPU seconds over several worst-case inputs of `size` characters."""
    fillers = ("word ", "1", "1,", "1 ", "(", "[", " ", "\\boxed{", "answer is ", "A. ", "$1.5m ")
    worst = 0.0
    for filler in fillers:
        text = filler * (size // len(filler))
        pair = Pair(text, f"{text}1", f"{text}2", None)
        started_at = time.process_time()
        pair.apply_rules()
        worst = max(worst, time.process_time() - started_at)
    return worst


def main() -> None:
    for kinds in (("choice", "number", "math"), ("choice",), ("number",), ("math",), ("short",)):
        print_report(f"equivalence-pairs {','.join(kinds)}", load_equivalence_pairs(*kinds))
    for name in FILES:
        print_report(name, list(generate_adjacent_pairs(load_recorded_rows(name)[:2000])))
    for size in (1000, 100_000, 1_000_000, 10_000_000):
        print(f"{size:>10} characters: at worst {measure_worst_case_seconds(size) * 1e3:.1f} ms")


if __name__ == "__main__":
    main()
