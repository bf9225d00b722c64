"""Voting rules on one pool of ten recorded gpt-3.5-turbo responses to each date question."""

import time
from random import Random
from statistics import fmean
from typing import Any, NamedTuple

from tests.support.recorded import load_recorded_rows
from tierwise.core.commands import Outcome, run_flow
from tierwise.core.request import Request
from tierwise.core.response import ModelResponse
from tierwise.routing.cascade import Gate, try_tier
from tierwise.signals.vote import Vote

Row = dict[str, Any]
RULES = {rule: Vote(rule=rule, max_samples=10) for rule in ("fixed", "lead", "normal")}
SHUFFLES = 10


class VoteResult(NamedTuple):
    samples: int
    correct: bool  # the leading answer, decided or not
    score: float


def run_vote(signal: Vote, prompt: str, samples: list[Row]) -> VoteResult:
    pool = iter(samples)
    request = Request.from_messages([{"role": "user", "content": prompt}])
    flow = try_tier(Gate("small", signal, None), request)
    attempt = run_flow(flow, lambda call: Outcome(ModelResponse(next(pool)["text"])))
    response = attempt.outcome.response
    is_correct = next(sample["correct"] for sample in samples if sample["text"] == response.text)
    return VoteResult(response.tally.drawn, is_correct, attempt.score.value or 0.0)


def print_report(name: str, pools: list[tuple[str, list[Row]]]) -> None:
    print(f"{name}: one sample is correct {fmean(pool[0]['correct'] for _, pool in pools):.1%}")
    for rule, signal in RULES.items():
        started_at = time.process_time()
        votes = [run_vote(signal, *pool) for pool in pools]
        cpu_ms = 1000 * (time.process_time() - started_at) / len(votes)
        print(
            f"  {rule:7}{fmean(v.samples for v in votes):5.2f} samples, "
            f"leader correct {fmean(v.correct for v in votes):.1%}, {cpu_ms:.1f} CPU-ms"
        )
        for threshold in (0.01, 1.0):
            served = [v.correct for v in votes if v.score >= threshold]
            share = len(served) / len(votes)
            print(f"    threshold {threshold}: serves {share:.1%}, correct {fmean(served):.1%}")


def main() -> None:
    rows, random = load_recorded_rows("extras/samples-dates"), Random(0)
    print_report("recorded order", [(row["prompt"], row["samples"]) for row in rows])
    shuffled = [(row["prompt"], random.sample(row["samples"], 10)) for row in rows * SHUFFLES]
    print_report(f"{SHUFFLES} shuffles", shuffled)


if __name__ == "__main__":
    main()
