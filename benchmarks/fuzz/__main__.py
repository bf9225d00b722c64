"""Coverage-guided fuzzing of the parsers: `python -m benchmarks.fuzz [TARGET ...]`.

Each distinct fault is printed once, with its input.
"""

import argparse
import random
import re
import sys
import time
import traceback
from pathlib import Path

from benchmarks.fuzz.targets import SEEDS

TARGETS = {target.__name__.removeprefix("fuzz_"): target for target in SEEDS}
MAX_INPUT_BYTES = 16_000
JSON_VALUE_PATTERN = re.compile(
    rb'"(?:[^"\\]|\\.)*"|-?\d[\d.e]*|true|false|null|\[[^][]*\]|\{[^{}]*\}'
)
EDGE_CASE_VALUES = [
    b"1e999",
    b"-1",
    b"0",
    b"9" * 30,
    b"9" * 5000,
    b"1.5",
    b"NaN",
    b"null",
    b"true",
    b"[]",
    b"{}",
]
EDGE_CASE_VALUES += [
    b'""',
    b'"\\ud800"',
    b'"\\u0000"',
    b"[null]",
    b"[{}]",
    b"[" * 50 + b"]" * 50,
    b"[" * 100,
]
EDGE_CASE_VALUES += [
    b"!!bool x",
    b"!!timestamp x",
    b"!!binary eA==",
    b"!!set {a}",
    b"&a [*a]",
    b"{[a]: b}",
]
SOURCE = b"".join(file.read_bytes() for file in sorted(Path("app").rglob("*.py")))
SOURCE_TOKENS = sorted(
    {b'"%b"' % word for word in re.findall(rb'(?:"|\n    )([a-z_.$]{2,40})[":]', SOURCE)}
)


def mutate_bytes(data, rng):
    """Replace a short range with nothing, a random byte, or copies of another range."""
    start, source = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1)
    copies = data[source : source + rng.randrange(1, 40)] * rng.choice([1, 1, 50])
    replacement = rng.choice([b"", rng.randbytes(1), copies])
    return data[:start] + replacement + data[start + rng.randrange(8) :]


def mutate_input(data, rng):
    """Random bytes seldom stay JSON, so most changes swap or add whole values."""
    values = list(JSON_VALUE_PATTERN.finditer(data))
    if not values or rng.random() < 0.35:
        return mutate_bytes(data, rng)
    match, other = rng.choice(values), rng.choice(values)[0]
    new = rng.choice([rng.choice(EDGE_CASE_VALUES), rng.choice(SOURCE_TOKENS), other])
    if data[match.end() : match.end() + 1] == b":" and rng.random() < 0.8:
        new = b"%b: %b, %b" % (rng.choice(SOURCE_TOKENS), new, match[0])
    return data[: match.start()] + new + data[match.end() :]


class BranchCounter:
    """Counts the distinct branches taken in tierwise. Each reports only once."""

    def __init__(self):
        self.count = 0
        monitoring, events = sys.monitoring, sys.monitoring.events
        monitoring.use_tool_id(monitoring.COVERAGE_ID, "fuzz")
        for event in (events.BRANCH_LEFT, events.BRANCH_RIGHT):
            monitoring.register_callback(monitoring.COVERAGE_ID, event, self._record_branch)
        monitoring.set_events(monitoring.COVERAGE_ID, events.BRANCH_LEFT | events.BRANCH_RIGHT)

    def _record_branch(self, code, _offset, _destination):
        self.count += "tierwise" in code.co_filename
        return sys.monitoring.DISABLE


def run_target(name, cpu_seconds, branches, rng):
    """Return the number of distinct faults. An input that takes a new branch joins the corpus."""
    target, deadline = TARGETS[name], time.process_time() + cpu_seconds
    corpus = [(v, seed.encode()) for v, seeds in enumerate(SEEDS[target]) for seed in seeds]
    input_count, fault_locations = 0, set()
    while time.process_time() < deadline:
        variant, data = rng.choice(corpus)
        for _ in range(rng.randint(1, 3)):
            data = mutate_input(data, rng)[:MAX_INPUT_BYTES]
        input_count, branch_count = input_count + 1, branches.count
        try:
            target(variant, data)
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)[-2:]
            location = tuple((frame.filename, frame.lineno) for frame in frames)
            if location not in fault_locations:
                fault_locations.add(location)
                print(f"FAULT {variant} {data[:3000]!r}\n{traceback.format_exc(-4)}", flush=True)
        else:
            if branches.count > branch_count:
                corpus.append((variant, data))
    print(f"{name}: {input_count:,} inputs, {len(fault_locations)} faults", flush=True)
    return len(fault_locations)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", choices=TARGETS)
    parser.add_argument("--cpu-seconds", type=float, default=30, help="for each target")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    branches, rng = BranchCounter(), random.Random(options.seed)
    names = options.targets or TARGETS
    return int(sum(run_target(name, options.cpu_seconds, branches, rng) for name in names) > 0)


sys.exit(main())
