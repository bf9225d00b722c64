"""Prints the lab's figures on recorded traces. `benchmarks.lab.pinned_gate` runs a real model."""

import argparse
import json
import os
import subprocess
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean

from msgspec.structs import replace

from benchmarks.lab.choice import evaluate_splits
from tests.support.proxy import TIERWISE
from tests.support.recorded import get_recorded_path, load_recorded_rows
from tierwise.lab.experiment import load_dataset
from tierwise.lab.sweeping.sweep import run_sweep

PAIRS = (("gpt-4o-mini", "gpt-4o"), ("llama3.1-8b", "llama3.1-405b"))
ROUTELLM = ("mixtral-8x7b-instruct", "gpt-4-1106-preview")


def measure_threshold_selection():
    for pair in PAIRS:
        for splits in (100, 1000):
            success_count, saving = evaluate_splits(
                get_recorded_path("traces/mmlu-logprob"), pair, splits
            )
            print(
                f"{' to '.join(pair)}: held in {success_count} of {splits}, "
                f"mean saving {saving:.1%}"
            )


def measure_apgr():
    for name, grouped in (("gsm8k", False), ("mmlu", True), ("mmlu", False)):
        dataset = load_dataset(get_recorded_path(f"traces/{name}-routellm"), ROUTELLM, ["router"])
        if not grouped:
            dataset.traces[:] = [replace(trace, group=None) for trace in dataset.traces]
        apgr_values = [run_sweep(dataset, seed=seed).gates[0].apgr for seed in range(5)]
        print(
            f"{name}-routellm{', with subjects as groups' * grouped}: "
            f"APGR {fmean(apgr_values):.3f} "
            f"({min(apgr_values):.3f} to {max(apgr_values):.3f} over 5 seeds)"
        )


def measure_speed():
    rows, pair = load_recorded_rows("traces/mmlu-logprob"), f"--tiers {','.join(PAIRS[0])}"
    for count in (10_000, 100_000):
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "traces.jsonl")
            with path.open("w") as file:
                for index, row in enumerate(islice(cycle(rows), count)):
                    print(json.dumps(row | {"id": str(index)}), file=file)
            for options in (pair, "", f"{pair} --signal router"):
                print(f"{count:,} rows, {options or 'every pair'}: {time_sweep(path, options)}")


def time_sweep(path, options):
    command, started_at = [*TIERWISE, "sweep", path, *options.split()], time.monotonic()
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    assert status == 0
    return (
        f"{usage.ru_utime + usage.ru_stime:.1f} s of CPU, "
        f"{time.monotonic() - started_at:.1f} s in all, {usage.ru_maxrss / 1024:.0f} MB"
    )


if __name__ == "__main__":
    parts = {"speed": measure_speed, "choice": measure_threshold_selection, "apgr": measure_apgr}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.lab", description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    for name in [only] if only else parts:
        parts[name]()
