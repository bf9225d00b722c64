"""Measures workload discovery: python -m benchmarks.company_mix.discovery [--prompt-sets 1]"""

import argparse
import random
import statistics
import string
import time
import tracemalloc
from collections import Counter, defaultdict

import msgspec

from benchmarks.company_mix.prompts import PROMPT_SETS, render_prompt
from benchmarks.company_mix.traffic import build_messages, generate_requests
from tests.support.recorded import load_recorded_rows
from tierwise.core.request import Request
from tierwise.workloads.discovery import discover_templates
from tierwise.workloads.fingerprint import compute_fingerprint
from tierwise.workloads.matcher import Matcher, is_catch_all

SAMPLE_SIZE = 2000
UNTEMPLATED_DATASETS = (
    "traces/mmlu-reasoning",
    "traces/chat-alpaca",
    "extras/banking77",
    "traces/tools-bfcl",
)


def discover_incrementally(requests, interval=50):
    """Return the matcher, and the request count at which each template was found."""
    matcher, samples, request_counts = Matcher(), [], {}
    for request_count, request in enumerate(requests, 1):
        if is_catch_all(matcher.assign_request(request)):
            samples.append(compute_fingerprint(request))
        if request_count % interval == 0:
            found = discover_templates(samples[-SAMPLE_SIZE:], matcher.templates.values())
            if found:
                matcher = Matcher([*matcher.templates.values(), *found])
                request_counts |= {template.id: request_count for template in found}
    return matcher, request_counts


def load_mix(request_count, seed, **options):
    mix = list(generate_requests(request_count, seed, **options))
    return [Request.from_messages(item.messages) for item in mix], [item.row.task for item in mix]


def score_assignments(matcher, requests, tasks):
    """Return the purity, the assigned share and each task's most frequent workload id."""
    by_workload, by_task = defaultdict(Counter), defaultdict(Counter)
    for request, task in zip(requests, tasks, strict=True):
        if not is_catch_all(workload_id := matcher.assign_request(request)):
            by_workload[workload_id][task] += 1
            by_task[task][workload_id] += 1
    assigned_count = sum(counts.total() for counts in by_workload.values())
    pure_count = sum(max(counts.values()) for counts in by_workload.values())
    main_ids = {task: counts.most_common(1)[0][0] for task, counts in by_task.items()}
    return pure_count / max(assigned_count, 1), assigned_count / len(requests), main_ids


def load_untemplated(name, request_count):
    rows = load_recorded_rows(name)
    return [
        Request.from_messages(
            [{"role": "user", "content": row["prompt"]}],
            tools=[{"type": "function", "function": f} for f in row.get("functions", ())],
        )
        for row in random.Random(0).choices(rows, k=request_count)
    ]


def time_assignment(matcher, requests):
    """Return the mean CPU microseconds per request, whose messages a proxy has already decoded."""
    for request in requests:
        _ = request.messages
    start = time.process_time()
    for request in requests:
        matcher.assign_request(request)
    return (time.process_time() - start) / len(requests) * 1e6


def report_mix(prompt_set, placement, seed_count):
    options = {"prompt_set": prompt_set, "placement": placement}
    results = []
    for seed in range(seed_count):
        requests, _ = load_mix(SAMPLE_SIZE, seed, **options)
        matcher, request_counts = discover_incrementally(requests)
        purity, assigned, main_ids = score_assignments(
            matcher, *load_mix(1000, seed, held_out=True, **options)
        )
        counts = [request_counts[workload_id] for workload_id in main_ids.values()] or [0]
        results.append(
            (purity, assigned, len(matcher.templates), statistics.median(counts), max(counts))
        )
    purities, shares, template_counts, medians, maximums = zip(*results, strict=True)
    fingerprints = [compute_fingerprint(request) for request in requests]
    start = time.process_time()
    discover_templates(fingerprints)
    discovery_seconds = time.process_time() - start
    fresh, _ = load_mix(1000, seed_count, **options)
    print(
        f"set {prompt_set}, {placement}: purity {min(purities):.1%}, assigned {min(shares):.1%} "
        f"(worst seed, held-out rows), templates {template_counts}\n"
        f"  requests needed: {statistics.median(medians):.0f} for the median task, "
        f"{statistics.median(maximums):.0f} for the last\n"
        f"  assignment: {time_assignment(matcher, fresh):.1f} µs with new values, "
        f"{time_assignment(matcher, fresh[:100] * 10):.1f} µs repeated; "
        f"discovery on {SAMPLE_SIZE}: {discovery_seconds:.2f} s; "
        f"fingerprint: {len(msgspec.json.encode(fingerprints)) // SAMPLE_SIZE} bytes"
    )


def report_scaling():
    rng = random.Random(0)

    def generate_sentence():
        return " ".join("".join(rng.choices(string.ascii_lowercase, k=6)) for _ in range(8)) + "."

    def build_request(text):
        return Request.from_messages(build_messages(text, "Hello", "system"))

    sentences = [generate_sentence() for _ in range(200)]
    for label, layout in (("distinct", "{0} {1}"), ("identical", "{1} {0}")):
        requests = [
            build_request(layout.format(sentence, render_prompt(1, "qa", rng)))
            for sentence in sentences * 30
        ]
        matcher = Matcher(discover_templates(map(compute_fingerprint, requests[:4000])))
        time_assignment(matcher, requests[:200])
        print(
            f"{len(matcher.templates)} templates with {label} starts: "
            f"{time_assignment(matcher, requests[4000:]):.1f} µs with new values, "
            f"{time_assignment(matcher, requests[4000:]):.1f} µs repeated"
        )
    unmatched = [build_request(f"{generate_sentence()} " * 4) for _ in range(500)]
    print(f"unmatched prompt of 230 characters: {time_assignment(matcher, unmatched):.0f} µs")
    long_request = build_request(f"{generate_sentence()} " * 3600)
    print(
        f"prompt of 200 KB: {time_assignment(matcher, [long_request]):.0f} µs, "
        f"{time_assignment(matcher, [long_request] * 100):.0f} µs repeated"
    )
    matcher = Matcher(list(matcher.templates.values())[:1])
    tracemalloc.start()
    for index in range(1, 100_001):
        matcher.assign_request(build_request(f"Tenant {index}"))
        if index in (10_000, 100_000):
            peak_bytes = tracemalloc.get_traced_memory()[1]
            print(f"peak memory after {index} distinct prompts: {peak_bytes // 1024} KiB")
    tracemalloc.stop()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompt-sets", type=int, nargs="+", choices=PROMPT_SETS, default=[1, 2])
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    print("Recorded inputs under simulated prompts. Set 2 was not used for tuning.")
    for prompt_set in arguments.prompt_sets:
        for placement in ("system", "user"):
            report_mix(prompt_set, placement, arguments.seeds)
    for name in UNTEMPLATED_DATASETS:
        requests = load_untemplated(name, SAMPLE_SIZE)
        matcher, _ = discover_incrementally(requests, interval=500)
        share = statistics.mean(is_catch_all(matcher.assign_request(r)) for r in requests)
        print(f"{name}: {len(matcher.templates)} templates, {share:.1%} in a catch-all")
    report_scaling()


if __name__ == "__main__":
    main()
