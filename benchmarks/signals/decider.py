"""Measures the decider on simulated tool traffic: `python -m benchmarks.signals.decider`."""

import time
from collections import Counter
from statistics import quantiles

from benchmarks.signals.tool_traffic import FOLDS, ToolTraffic, load_domains
from tierwise.comparison.structures import compare_tool_calls
from tierwise.core.commands import run_flow
from tierwise.routing.cascade import Gate, try_tier
from tierwise.signals.base import DECIDER
from tierwise.tiers.decider import Decider
from tierwise.training.decider import fit_decider

TRAINING_COUNT, TEST_COUNT = 1000, 500


def measure_decider(domain, folds=FOLDS):
    """Return counts for training and held-out phrasings, and each request's CPU seconds."""
    counts, seconds = {False: Counter(), True: Counter()}, []
    for fold in range(folds):
        traffic = ToolTraffic(domain, fold, seed=fold)
        gate = Gate(
            DECIDER,
            fit_decider(Decider(), [traffic.generate_example() for _ in range(TRAINING_COUNT)]),
            0.0,
        )
        for held_out in (False, True) * TEST_COUNT:
            request, expected = traffic.generate_example(held_out)
            started_at = time.thread_time()
            attempt = run_flow(try_tier(gate, request), perform=None)
            seconds.append(time.thread_time() - started_at)
            calls = attempt.outcome.response.tool_calls
            counts[held_out].update(
                supported=bool(expected.tool_calls),
                answered=bool(calls and expected.tool_calls),
                calls=bool(calls),
                exact=bool(calls and compare_tool_calls(request, calls, expected.tool_calls)),
            )
    return counts, seconds


def main():
    for name, domain in load_domains().items():
        counts, seconds = measure_decider(domain)
        for held_out, count in counts.items():
            print(
                f"{name} (simulated), {'held-out' if held_out else 'training'} phrasings: answered "
                f"{count['answered'] / count['supported']:.1%} of {count['supported']} supported; "
                f"{count['exact'] / (count['calls'] or 1):.1%} of {count['calls']} calls exact"
            )
        percentiles = quantiles(seconds, n=100)
        print(
            f"  CPU: median {percentiles[49] * 1e6:.0f} µs, "
            f"99th percentile {percentiles[98] * 1e6:.0f} µs"
        )


if __name__ == "__main__":
    main()
