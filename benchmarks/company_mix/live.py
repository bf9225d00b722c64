"""Runs the company mix through `tierwise serve`. Exits 1 if a figure misses its target.

The responses are recorded. Their order, the system prompts and the judge are simulated.
"""

import argparse
import json
import random
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import batched
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory
from typing import NamedTuple

import httpx

from benchmarks.company_mix.estimate import write_mix_config
from benchmarks.company_mix.figures import TOLERANCE
from benchmarks.company_mix.live_upstream import UNRECORDED_QUESTION, BilledModels
from benchmarks.company_mix.prompts import render_prompt
from benchmarks.company_mix.traffic import (
    REFERENCE_TIER,
    TIERS,
    MixRequest,
    build_messages,
    generate_requests,
)
from benchmarks.live_client import CompletedRequest, send_requests, wait_for_worker
from benchmarks.scenarios.figures import (
    BenchmarkResult,
    check_maximum,
    check_minimum,
    print_results,
    report_median,
)
from tests.support.proxy import Proxy
from tests.support.scripted import ScriptedUpstream
from tierwise.autopilot.learning.trial import is_ungated
from tierwise.store import routes

# Autopilot steps once a second, so this is the number of requests in a step.
_BATCH_SIZE, _BATCH_INTERVAL_S = 100, 1.0
_FINAL_SHARE, _HELD_OUT_SHARE = 0.2, 0.1
_NEW_PROMPT_REQUEST_COUNT, _STREAM_COUNT, _MEMORY_SAMPLE_COUNT = 100, 20, 5


class ServedRequest(NamedTuple):
    item: MixRequest
    response: CompletedRequest


def _compute_regression(served: Sequence[ServedRequest]) -> float:
    losses = [i.row.compute_loss(r.text) for i, r in served if r.tier != REFERENCE_TIER]
    return fmean(losses or [0])


def _compute_baseline(served: Sequence[ServedRequest]) -> float:
    return sum(item.compute_cost(REFERENCE_TIER) for item, _ in served)


class LiveRun:
    """The measurements share one server, and each depends on `measure_saving` having run."""

    def __init__(self, proxy: Proxy, upstream: ScriptedUpstream, models: BilledModels) -> None:
        self._proxy, self._upstream, self._models = proxy, upstream, models
        self._request_count = 0
        self._final_window: list[ServedRequest] = []

    def measure_saving(self, items: Sequence[MixRequest]) -> Iterator[BenchmarkResult]:
        final_count = int(_FINAL_SHARE * len(items))
        served = self._serve_items(items[:-final_count])
        initial_usd = self._models.bill_usd
        self._final_window = self._serve_items(items[-final_count:])
        served += self._final_window
        bill_usd = self._models.bill_usd
        status = json.loads(self._proxy.run("status", "--json").stdout)["routes"]["auto"]
        self._print_workloads(status, served)
        saving = 1 - bill_usd / _compute_baseline(served)
        final_saving = 1 - (bill_usd - initial_usd) / _compute_baseline(self._final_window)
        yield check_minimum(f"all {len(items):,}: net saving", [saving], 0.25)
        yield report_median("the same, by `tierwise status`", [status["net_saving"]["share"]])
        yield check_minimum(f"last {final_count:,}: net saving", [final_saving], 0.38)
        yield report_median("the upstream's bill, in USD", [bill_usd], ".4f")
        ledger_usd = status["cost_usd"]["serving"] + status["cost_usd"]["audit"]
        yield check_maximum("the ledger's error", [abs(ledger_usd / bill_usd - 1)], 0.001, ".3%")
        yield check_maximum("audits without a verdict", [status["audits"]["missing"]], 0, "d")
        yield check_maximum("cheap responses: regression", [_compute_regression(served)], TOLERANCE)
        ungated_tasks = {item.row.task for item, _ in self._select_ungated(served)}
        policy_count = sum(task.startswith("policy_") for task in ungated_tasks)
        yield check_maximum("policy_* tasks served ungated", [policy_count], 0, "d")

    def measure_held_out(self, items: Sequence[MixRequest]) -> Iterator[BenchmarkResult]:
        regression = _compute_regression(self._serve_items(items))
        yield check_maximum("held-out rows: regression", [regression], TOLERANCE)

    def measure_new_prompt(self) -> Iterator[BenchmarkResult]:
        """Reword the system prompt of the task with the most cheap responses."""
        items = [item for item, response in self._final_window if response.tier != REFERENCE_TIER]
        if not items:
            yield check_minimum("cheap responses before the new prompt", [0], 1, "d")
            return
        [(task, _)] = Counter(item.row.task for item in items).most_common(1)
        generator, rows = random.Random(0), [item.row for item in items if item.row.task == task]
        conversations = [
            build_messages(
                f"{render_prompt(2, task, generator)}\n{UNRECORDED_QUESTION}", row.prompt, "system"
            )
            for row in generator.choices(rows, k=_NEW_PROMPT_REQUEST_COUNT)
        ]
        responses = self._send_paced(conversations, batch_size=10)
        cheap_count = sum(response.tier != REFERENCE_TIER for response in responses)
        yield check_maximum(f"cheap responses to {len(responses)} requests", [cheap_count], 0, "d")

    def measure_first_token(self) -> Iterator[BenchmarkResult]:
        served = self._select_ungated(self._final_window)[-_STREAM_COUNT:]
        if not served:
            yield check_minimum("ungated responses in the final window", [0], 1, "d")
            return
        direct_ms, proxied_ms = [], []
        with httpx.Client(trust_env=False) as client:
            for item, response in served:
                direct_ms.append(_time_first_token(client, self._upstream.url, response.tier, item))
                proxied_ms.append(_time_first_token(client, f"{self._proxy.url}/v1", "auto", item))
        self._request_count += len(served)
        yield report_median("first token of a direct call, in ms", direct_ms, ".1f")
        delay_ms = median(proxied_ms) - median(direct_ms)
        yield check_maximum("added by the proxy when ungated, in ms", [delay_ms], 10, ".1f")

    def measure_distinct_prompts(self, prompt_count: int) -> Iterator[BenchmarkResult]:
        generator, step_count = random.Random(0), prompt_count // _MEMORY_SAMPLE_COUNT
        yield from self._measure_footprint("before")
        for index in range(1, _MEMORY_SAMPLE_COUNT + 1):
            conversations = [
                build_messages(_generate_words(generator), UNRECORDED_QUESTION, "system")
                for _ in range(step_count)
            ]
            self._send_paced(conversations, batch_size=2000)
            yield from self._measure_footprint(f"after {index * step_count:,}")

    def _measure_footprint(self, label: str) -> Iterator[BenchmarkResult]:
        responses = [self._proxy.admin.get("/admin/status").raise_for_status() for _ in range(9)]
        process_status = Path(f"/proc/{self._proxy.process.pid}/status").read_text()
        rss_kb = int(process_status.partition("VmRSS:")[2].split()[0])
        elapsed_ms = [1000 * response.elapsed.total_seconds() for response in responses]
        yield report_median(f"{label}: RSS in MB", [rss_kb / 1024], ".0f")
        yield report_median(f"{label}: status in ms", elapsed_ms, ".0f")
        yield report_median(f"{label}: status in KB", [len(responses[-1].content) / 1024], ".1f")

    def _serve_items(self, items: Sequence[MixRequest]) -> list[ServedRequest]:
        responses = self._send_paced([item.messages for item in items], _BATCH_SIZE)
        return list(map(ServedRequest, items, responses, strict=True))

    def _send_paced(self, conversations: Sequence[list], batch_size: int) -> list[CompletedRequest]:
        responses = []
        for batch in batched(conversations, batch_size, strict=False):
            next_batch_at = time.monotonic() + _BATCH_INTERVAL_S
            responses += send_requests(self._proxy, batch)
            self._request_count += len(batch)
            time.sleep(max(next_batch_at - time.monotonic(), 0))
            wait_for_worker(self._proxy, self._request_count)
            self._upstream.received.clear()
        return responses

    def _select_ungated(self, served: Sequence[ServedRequest]) -> list[ServedRequest]:
        """Return the requests whose tier any certificate of their workload has left ungated."""
        with self._proxy.database.open_connection() as connection:
            ungated = {
                (certificate.workload, tier)
                for _, certificate in routes.read_versions(connection, "auto")
                for tier, gate in certificate.gates.items()
                if is_ungated(gate)
            }
        return [s for s in served if (s.response.workload, s.response.tier) in ungated]

    def _print_workloads(self, status: dict, served: Sequence[ServedRequest]) -> None:
        for workload_id, workload in status["workloads"].items():
            tasks = sorted({i.row.task for i, r in served if r.workload == workload_id})
            final = [s for s in self._final_window if s.response.workload == workload_id]
            tiers = dict(Counter(response.tier for _, response in final))
            print(
                f"{workload_id:16}{workload['requests']:6} {workload['state']:12}"
                f"{workload['net_saving']['share'] or 0:7.1%}  {', '.join(tasks)}; "
                f"final window: {tiers}, {len(self._select_ungated(final))} ungated"
            )


def _generate_words(generator: random.Random) -> str:
    return " ".join("".join(generator.choices("abcdefghiklmnoprstu", k=6)) for _ in range(25))


def _time_first_token(client: httpx.Client, base_url: str, model: str, item: MixRequest) -> float:
    """Return the milliseconds until the first content delta, after reading the whole stream."""
    body, delays_s = {"model": model, "messages": item.messages, "stream": True}, []
    started_at = time.perf_counter()
    with client.stream("POST", f"{base_url}/chat/completions", json=body) as response:
        for line in response.raise_for_status().iter_lines():
            if '"content"' in line:
                delays_s.append(time.perf_counter() - started_at)
    return 1000 * delays_s[0]


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.company_mix.live", description=__doc__
    )
    parser.add_argument("--requests", type=int, default=20_000)
    parser.add_argument("--distinct-prompts", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if min(options.requests, options.distinct_prompts) < _BATCH_SIZE:
        parser.error(f"--requests and --distinct-prompts must be at least {_BATCH_SIZE}")
    items = list(generate_requests(options.requests, options.seed))
    held_out_count = int(_HELD_OUT_SHARE * options.requests)
    held_out = list(generate_requests(held_out_count, options.seed, held_out=True))
    models = BilledModels([*held_out, *items])
    with TemporaryDirectory() as name, ScriptedUpstream() as upstream:
        for tier in TIERS:
            upstream.set_script(tier, models)
        write_mix_config(Path(name), upstream.url)
        with Proxy(Path(name), None) as proxy:
            run = LiveRun(proxy, upstream, models)
            scenarios = {
                "mix": run.measure_saving(items),
                "held out": run.measure_held_out(held_out),
                "new": run.measure_new_prompt(),
                "stream": run.measure_first_token(),
                "distinct": run.measure_distinct_prompts(options.distinct_prompts),
            }
            return print_results(scenarios.items())


if __name__ == "__main__":
    sys.exit(main())
