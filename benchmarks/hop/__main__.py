"""Measure tierwise against other gateways. Exits 1 on a wrong response or a missed target."""

import argparse
import random
import sys

import uvloop

from benchmarks.hop.cases import CASES
from benchmarks.hop.measure import BenchmarkPlan, run_benchmark
from benchmarks.hop.peers import PEERS
from benchmarks.hop.report import format_sections, format_target_checks
from benchmarks.hop.summary import check_targets
from benchmarks.hop.workloads import WORKLOADS

GATEWAYS = [*PEERS, "tierwise"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.hop", description=__doc__)
    add = parser.add_argument
    add("--gateways", nargs="+", choices=GATEWAYS, default=GATEWAYS)
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add(
        "--cases",
        nargs="+",
        choices=CASES,
        default=list(CASES),
        help="paths through tierwise (default: all)",
    )
    add("--rounds", type=int, default=3, help="default: 3")
    add("--seconds", type=float, default=1.5, help="length of each load (default: 1.5)")
    add("--scale", type=float, default=1, help="multiply every prompt and response size")
    add("--seed", type=int, default=random.randrange(1, 10_000), help="of the sizes; 0 for nominal")
    options = parser.parse_args()
    if min(options.rounds, options.seconds, options.scale) <= 0:
        parser.error("--rounds, --seconds and --scale must be above 0")
    return options


def main() -> int:
    options = parse_arguments()
    rng = random.Random(options.seed) if options.seed else None
    workloads = {
        name: workload.scale_sizes(options.scale, rng) for name, workload in WORKLOADS.items()
    }
    plan = BenchmarkPlan(
        gateways=[name for name in GATEWAYS if name in options.gateways],
        cases=[*dict.fromkeys(options.cases)],
        workloads={name: workloads[name] for name in options.workloads},
        rounds=options.rounds,
        seconds=options.seconds,
    )
    results = uvloop.run(run_benchmark(plan))
    targets = list(check_targets(results))
    settings = f"--seed {options.seed} --scale {options.scale:g} --rounds {plan.rounds}"
    print(f"Measured with `{settings} --seconds {plan.seconds:g}`.", end="\n\n")
    print(*format_sections(plan, results), format_target_checks(targets), sep="\n\n")
    return int(bool(results.failures) or any(target.outcome == "MISSED" for target in targets))


if __name__ == "__main__":
    sys.exit(main())
