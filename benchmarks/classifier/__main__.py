"""Runs the local classifier over recorded responses. Exits 1 if a figure misses its target."""

import argparse
import sys

from benchmarks.classifier import gate, intents, live, speed, tasks
from benchmarks.recorded_runner import run_scenarios

SCENARIOS = {
    "pass": intents.measure_single_pass,
    "strict": intents.measure_strict_tolerance,
    "shift": intents.measure_shifts,
    "gate": gate.measure_auroc,
    "tasks": tasks.measure_saving,
    "speed": speed.measure_fit,
    "live": live.measure_single_pass,
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.classifier", description=__doc__)
    parser.add_argument(
        "--shuffles", dest="count", type=int, default=10, help="`speed` and `live` run once"
    )
    heading = "Recorded responses in simulated order. Medians over shuffles."
    return run_scenarios(parser, SCENARIOS, heading)


if __name__ == "__main__":
    sys.exit(main())
