"""Runs the statistical scenarios on simulated traffic. Exits 1 if a figure misses its target."""

import argparse
import sys
from random import Random

from benchmarks.scenarios import estimation, paging, voting, windows
from benchmarks.scenarios.figures import print_results

SCENARIOS = {
    "A1": paging.run_a1_false_pages,
    "A2": paging.run_a2_large_step,
    "A3": paging.run_a3_small_step,
    "A4": paging.run_a4_high_tolerance,
    "A5": paging.run_a5_lagged_results,
    "A6": paging.run_a6_varying_rates,
    "A7": paging.run_a7_unweighted,
    "A8": paging.run_a8_result_order,
    "A9": paging.run_a9_resolution,
    "A10": estimation.run_a10_surge_coverage,
    "A11": estimation.run_a11_missing_verdicts,
    "A12": estimation.run_a12_paced_budget,
    "A13": estimation.run_a13_certification,
    "A14": estimation.run_a14_true_error,
    "A15": voting.run_a15_lead_rule,
    "windows": windows.compare_detectors,
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scenarios", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument("--runs", type=int, default=1000, help="the least number per figure")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.runs < 1:
        parser.error("--runs must be at least 1")

    print("Simulated. Means pass within 10% of the target, chances within three standard errors.")
    return print_results(
        (name, SCENARIOS[name](options.runs, Random(f"{name} {options.seed}")))
        for name in options.only
    )


if __name__ == "__main__":
    sys.exit(main())
