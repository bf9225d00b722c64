"""The pinned gate's AUROC on real SmolLM2-1.7B responses to GSM8K. Run it again to resume.

First: python -m tests.real_models.prepare 1.7B
"""

import argparse
import json
import subprocess

import yaml

from tests.real_models.llama import run_llama_server
from tests.support.programs import CACHE
from tests.support.proxy import TIERWISE
from tests.support.recorded import load_recorded_rows
from tierwise.lab.replay import replay_draft
from tierwise.lab.traces import read_traces
from tierwise.signals.free_gate import FreeGate
from tierwise.stats.ranking import compute_auroc

MODEL = "smollm2-1.7B"
OUTPUT_DIRECTORY = CACHE / "pinned-gate"
SLOTS, MAX_TOKENS = 16, 512
INSTRUCTION = "\nSolve it step by step, and end with the final number."


def collect_traces(questions):
    OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    tasks = (
        {"id": row["id"], "prompt": row["prompt"] + INSTRUCTION, "gold": row["gold"]}
        for row in load_recorded_rows("traces/gsm8k-routellm")[:questions]
    )
    (OUTPUT_DIRECTORY / "tasks.jsonl").write_text("\n".join(map(json.dumps, tasks)))
    server_options = f"--parallel {SLOTS} --ctx-size {SLOTS * 1024} --cache-ram 0".split()
    with run_llama_server("1.7B", *server_options) as url:
        price = {"input": 0, "output": 0}
        model = {"url": url, "model": MODEL, "price": price, "timeout_s": 7200}
        compare = {"extractor": "last_number", "comparator": "numeric"}
        route = {"tiers": [MODEL], "audit": {"compare": compare}}
        config = {"models": {MODEL: model}, "routes": {"auto": route}}
        (OUTPUT_DIRECTORY / "tierwise.yaml").write_text(yaml.safe_dump(config))
        options = f"--temperature 0 --max-tokens {MAX_TOKENS} --concurrency {SLOTS}".split()
        subprocess.run(
            [*TIERWISE, "eval", "tasks.jsonl", *options], cwd=OUTPUT_DIRECTORY, check=True
        )


def print_report():
    gate = FreeGate(pin="smollm2-1.7b")
    drafts = [
        replay_draft(trace, MODEL, gate)
        for trace in read_traces(OUTPUT_DIRECTORY / "traces.jsonl").rows
    ]
    correctness = [bool(draft.response.correct) for draft in drafts]
    auroc = compute_auroc([draft.score or 0 for draft in drafts], correctness)
    print(f"{MODEL} got {sum(correctness)} of {len(correctness)} correct")
    print(f"AUROC {auroc.value:.3f} (95% interval {auroc.low:.3f} to {auroc.high:.3f})")
    print("Published on MATH-500: 0.81")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--questions", type=int, default=150, help="0 reports what is collected")
    if questions := parser.parse_args().questions:
        collect_traces(questions)
    print_report()


if __name__ == "__main__":
    main()
