"""Runs autopilot over recorded responses. Exits 1 if a figure misses its target."""

import argparse
import sys

from benchmarks.autopilot import figures, live, speed
from benchmarks.recorded_runner import run_scenarios

SCENARIOS = {
    "pass": figures.measure_single_pass,
    "router": figures.measure_without_logprobs,
    "swap": figures.measure_model_swap,
    "hopeless": figures.measure_infeasible_tier,
    "live": live.measure_single_pass,
    "speed": speed.measure_router,
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.autopilot", description=__doc__)
    parser.add_argument(
        "--shuffles", dest="count", type=int, default=100, help="of `pass`; the rest use fewer"
    )
    heading = "Recorded responses in simulated order. Medians over shuffles."
    return run_scenarios(parser, SCENARIOS, heading)


if __name__ == "__main__":
    sys.exit(main())
