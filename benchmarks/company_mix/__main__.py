"""Runs workloads over recorded responses. Exits 1 if a figure misses its target."""

import argparse
import sys

from threadpoolctl import threadpool_limits

from benchmarks.company_mix import figures
from benchmarks.recorded_runner import run_scenarios

SCENARIOS = {
    "mix": figures.measure_tuned_mix,
    "mix2": figures.measure_untuned_mix,
    "rag": figures.measure_rag,
    "tools": figures.measure_tools,
    "chat": figures.measure_chat,
    "mmlu": figures.measure_mmlu,
    "marginal": figures.measure_marginal_tier,
    "judges": figures.measure_useless_judges,
    "rare": figures.measure_rare_class,
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.company_mix", description=__doc__)
    parser.add_argument("--seeds", dest="count", type=int, default=20)
    heading = "Recorded responses; simulated order, prompts and judge. Medians of {count} seeds."
    with threadpool_limits(1):
        return run_scenarios(parser, SCENARIOS, heading)


if __name__ == "__main__":
    sys.exit(main())
