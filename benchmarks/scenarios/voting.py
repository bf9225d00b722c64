"""The lead rule's sample count and accuracy, against a fixed number of samples."""

from collections import Counter
from collections.abc import Iterator
from random import Random

from benchmarks.scenarios.figures import BenchmarkResult, check_mean, check_probability
from tierwise.core.response import VoteTally
from tierwise.signals.vote.stopping import StoppingRule

QUESTIONS_PER_RUN = 60
INCORRECT_SHARES = (0.40, 0.25, 0.15, 0.10, 0.10)
CORRECT_INDEX = 0


def simulate_vote(stopping: StoppingRule, pool: list[int]) -> tuple[int, int, bool]:
    """Return a vote's sample count and batch count, and whether the correct answer leads."""
    tally, batch_count = VoteTally(), 0
    while batch_size := stopping.get_next_batch_size(tally):
        counts = Counter(pool[: tally.drawn + batch_size]).most_common()
        tally, batch_count = (
            VoteTally(tuple(n for _, n in counts), tally.drawn + batch_size),
            batch_count + 1,
        )
    return tally.drawn, batch_count, counts[0][0] == CORRECT_INDEX


def run_a15_lead_rule(runs: int, random: Random) -> Iterator[BenchmarkResult]:
    pools = []
    for _ in range(runs * QUESTIONS_PER_RUN):
        accuracy = random.betavariate(1.5, 0.7)
        weights = [accuracy, *((1 - accuracy) * share for share in INCORRECT_SHARES)]
        pools.append(random.choices(range(len(weights)), weights, k=16))
    lead, fixed = StoppingRule(), StoppingRule(rule="fixed")
    samples, batch_counts, correctness = zip(
        *(simulate_vote(lead, pool) for pool in pools), strict=True
    )
    yield check_mean("samples under the lead rule", samples, 6.5, 1)
    yield check_mean("batches", batch_counts, 2.7, 1)
    yield check_probability("correct", correctness, 0.868)
    yield check_probability(
        "correct with 16 samples", [simulate_vote(fixed, pool)[2] for pool in pools], 0.871
    )
