import argparse
import sys

import uvloop

from benchmarks import survival
from benchmarks.hop import BenchmarkError
from benchmarks.hop.report import format_target_checks
from benchmarks.survival.audits import measure_audit_throughput
from benchmarks.survival.crash import measure_crash_loss
from benchmarks.survival.faults import inject_faults


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.survival", description=survival.__doc__)
    add = parser.add_argument
    add("--requests", type=int, default=100_000, help="through the faults (default: 100000)")
    add("--kills", type=int, default=5, help="of a busy proxy (default: 5)")
    add("--audited", type=int, default=10_000, help="requests that fill a queue (default: 10000)")
    options, checks = parser.parse_args(), []
    benchmarks = (
        (inject_faults, options.requests),
        (measure_crash_loss, options.kills),
        (measure_audit_throughput, options.audited),
    )
    try:
        for benchmark, size in benchmarks:
            if size:
                checks += (new_checks := uvloop.run(benchmark(size)))
                print(format_target_checks(new_checks), end="\n\n", flush=True)
    except BenchmarkError as error:
        sys.exit(f"FAILED: {error}")
    return int(any(check.outcome != "met" for check in checks))


if __name__ == "__main__":
    sys.exit(main())
