"""One shuffle of banking77 through the real proxy, with its worker in a process of its own."""

import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from itertools import batched
from pathlib import Path

from benchmarks.classifier.intents import (
    FINAL_WINDOW_SIZE,
    LocalCounts,
    build_messages,
    check_final_windows,
    load_intents,
)
from benchmarks.live_client import send_requests, wait_for_worker
from benchmarks.scenarios.figures import BenchmarkResult, check_maximum
from tests.support.proxy import Process, Proxy
from tests.support.scripted import ScriptedResponse, ScriptedUpstream

_USAGE = {"prompt_tokens": 500, "completion_tokens": 4}
# Autopilot steps once a second, so this is the number of requests in a step.
_BATCH_SIZE, _BATCH_INTERVAL_S = 200, 1.0


def measure_single_pass(_: int) -> Iterator[BenchmarkResult]:
    system_prompt, rows = load_intents(0)
    names = dict(rows)
    with tempfile.TemporaryDirectory() as name, ScriptedUpstream() as upstream:
        upstream.set_script(
            "large",
            lambda received: ScriptedResponse(
                names.get(received.question, '{"verdict": "disagree"}'), usage=_USAGE
            ),
        )
        directory = Path(name)
        config = {
            "models": {"large": upstream.build_model("large", 2)},
            "routes": {"auto": {"tiers": ["decider", "large"], "tolerance": 0.05}},
        }
        with Proxy(directory, config, "--no-worker") as proxy, Process(directory, "worker"):
            responses = _send_paced(proxy, system_prompt, rows)
            final = list(zip(rows, responses, strict=True))[-FINAL_WINDOW_SIZE:]
            local = [(row, text) for row, text in final if text is not None]
            wrong_count = sum(text != expected for (_, expected), text in local)
            yield from check_final_windows([LocalCounts(len(final), len(local), wrong_count)])
            started_s = _read_cpu_time(proxy)
            timed = _send_rows(proxy, system_prompt, [row for row, _ in local])
            # Include the ledger's writes. Polling status for them would itself cost CPU time.
            time.sleep(2 * _BATCH_INTERVAL_S)
            cpu_ms = 1000 * (_read_cpu_time(proxy) - started_s) / max(len(timed), 1)
            yield check_maximum("proxy CPU for a local response, in ms", [cpu_ms], 1, ".2f")


def _send_rows(
    proxy: Proxy, system_prompt: str, rows: Sequence[tuple[str, str]]
) -> list[str | None]:
    """Return the decider's responses, with None for each request that escalated."""
    responses = send_requests(proxy, [build_messages(system_prompt, text) for text, _ in rows])
    return [response.text if response.tier == "decider" else None for response in responses]


def _send_paced(
    proxy: Proxy, system_prompt: str, rows: Sequence[tuple[str, str]]
) -> list[str | None]:
    responses = []
    for batch in batched(rows, _BATCH_SIZE, strict=False):
        responses += _send_rows(proxy, system_prompt, batch)
        time.sleep(_BATCH_INTERVAL_S)
        wait_for_worker(proxy, len(responses))
    return responses


def _read_cpu_time(proxy: Proxy) -> float:
    fields = Path(f"/proc/{proxy.process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
