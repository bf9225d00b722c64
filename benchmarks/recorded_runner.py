"""The command line of the benchmarks that replay recorded responses."""

import argparse
from collections.abc import Callable, Iterable, Mapping

from benchmarks.scenarios.figures import BenchmarkResult, print_results
from tests.support.recorded import DATA_DIRECTORY


def run_scenarios(
    parser: argparse.ArgumentParser,
    scenarios: Mapping[str, Callable[[int], Iterable[BenchmarkResult]]],
    heading: str,
) -> int:
    """Return the exit status. `parser` stores an option as `count`, for `heading` too."""
    parser.add_argument("--only", nargs="+", choices=scenarios, default=list(scenarios))
    options = parser.parse_args()
    if options.count < 1:
        parser.error("the number of shuffles or seeds must be at least 1")
    if not (DATA_DIRECTORY / "traces").is_dir():
        parser.error("set TIERWISE_TEST_DATA to the directory that holds the recorded `traces`")
    print(heading.format(count=options.count))
    return print_results((name, scenarios[name](options.count)) for name in options.only)
