"""Runs `tierwise estimate` on a log of the company mix, and compares it with simulated autopilot.

    python -m benchmarks.company_mix.estimate [REQUESTS] [SEED]
    python -m benchmarks.company_mix.estimate --gigabyte    # time and memory, with no model call

The responses are recorded. Their order, the system prompts and the judge are simulated.
"""

import json
import resource
import sys
import time
from collections import Counter
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.autopilot.route_simulation import RouteSimulation, compute_saving
from benchmarks.company_mix.cases import build_mix_case
from benchmarks.company_mix.traffic import (
    PRICES,
    REFERENCE_TIER,
    TIERS,
    MixRequest,
    count_tokens,
    generate_requests,
)
from tests.support.proxy import run_tierwise, write_config
from tests.support.scripted import ReceivedRequest, ScriptedResponse, ScriptedUpstream
from tierwise.core.commands import Call
from tierwise.core.request import Request
from tierwise.routing.route import Route
from tierwise.store import workloads
from tierwise.store.engine.database import Database
from tierwise.workloads.matcher import Matcher

_STEADY_SHARE = 0.2  # the last requests, over which the live saving is measured


def format_prompt(messages: list[dict]) -> str:
    return "".join(message["content"] for message in messages)


def build_response(messages: list[dict], text: str) -> ScriptedResponse:
    prompt_tokens = count_tokens(format_prompt(messages))
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": count_tokens(text)}
    return ScriptedResponse(text, logprob=None, usage=usage)


def format_log_line(item: MixRequest) -> str:
    request = {"model": REFERENCE_TIER, "messages": item.messages}
    response = build_response(item.messages, item.row.answers[REFERENCE_TIER])
    body = response.build_body(ReceivedRequest(request, None))
    return json.dumps({"request": request, "response": body}) + "\n"


def write_mix_config(directory: Path, url: str) -> None:
    models = {
        tier: {"url": url, "model": tier, "price": {"input": price[0], "output": price[1]}}
        for tier, price in PRICES.items()
    }
    write_config(directory, {"models": models, "routes": {"auto": {"tiers": list(TIERS)}}})


class MixModels:
    """Responds with the recorded answers, and counts the calls by model and purpose."""

    def __init__(self, items: list[MixRequest]) -> None:
        self.call_counts = Counter()
        # Several tasks classify the same texts, so the key includes the system prompt.
        self._items_by_prompt = {format_prompt(item.messages): item for item in items}
        self._items_by_answer = {item.row.answers[REFERENCE_TIER].strip(): item for item in items}

    def __call__(self, received: ReceivedRequest) -> ScriptedResponse:
        messages = received.body["messages"]
        if item := self._items_by_prompt.get(format_prompt(messages)):
            self.call_counts[received.model] += 1
            return build_response(messages, item.row.answers[received.model])
        self.call_counts["judge"] += 1
        case = json.loads(received.question)
        texts = (case[name]["text"].strip() for name in ("answer_1", "answer_2"))
        item = next(filter(None, map(self._items_by_answer.get, texts)))
        outcome = build_mix_case(item).judge(Call(received.model, Request.from_messages(messages)))
        return build_response(messages, outcome.response.text)


def run_estimate(items: list[MixRequest], directory: Path) -> tuple[dict, Matcher]:
    (directory / "log.jsonl").write_text("".join(map(format_log_line, items)))
    models = MixModels(items)
    with ScriptedUpstream() as upstream:
        for tier in TIERS:
            upstream.set_script(tier, models)
        write_mix_config(directory, upstream.url)
        options = ("--json", "--apply", "--max-usd", 50, "-o", "report.html")
        result = run_tierwise("estimate", "log.jsonl", *options, cwd=directory)
    print(result.stderr, f"Calls received: {dict(models.call_counts)}", sep="")
    result.check_returncode()
    with Database(f"sqlite:///{directory}/tierwise.db").open_connection() as connection:
        templates = workloads.read_record(connection, "auto").managed.templates
    return json.loads(result.stdout), Matcher(templates)


def compare_with_autopilot(request_count: int, seed: int, directory: Path) -> None:
    items = list(generate_requests(request_count, seed))
    estimate, matcher = run_estimate(items, directory)
    simulation = RouteSimulation(Route.model_validate({"tiers": TIERS}), seed)
    records = simulation.serve_cases(map(build_mix_case, items))
    steady_records = records[-int(_STEADY_SHARE * request_count) :]
    rows = {row["id"]: row for row in estimate["workloads"]}
    for task, item in sorted({item.row.task: item for item in items}.items()):
        request = Request.from_messages(item.messages)
        row, live_id = (
            rows[matcher.assign_request(request)],
            simulation.matcher.assign_request(request),
        )
        certificate = simulation.managed.get_plan(live_id).certificate
        live_saving = compute_saving(record for record in steady_records if record.task == task)
        print(
            f"{task:20} same id: {row['id'] == live_id!s:5}  "
            f"estimate {row['saving']:6.1%} {', '.join(row['tiers']):42}"
            f"live {live_saving:6.1%} {', '.join(certificate.gates) if certificate else 'none'}"
        )
    print(
        f"Workloads: {len(rows)} estimated, {len(simulation.managed.templates)} live. Saving: "
        f"{estimate['saving']:.1%} estimated, {compute_saving(steady_records):.1%} live over the "
        f"last {len(steady_records):,} requests, {compute_saving(records):.1%} over all."
    )


def measure_gigabyte(directory: Path) -> None:
    lines = cycle(map(format_log_line, generate_requests(20_000)))
    with (directory / "log.jsonl").open("wb") as file:
        while file.tell() < 10**9:
            file.write(next(lines).encode())
    with ScriptedUpstream() as upstream:
        write_mix_config(directory, upstream.url)
        started_at = time.monotonic()
        result = run_tierwise("estimate", "log.jsonl", "--dry-run", cwd=directory)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(
        f"{result.stderr.splitlines()[-1]}\n{time.monotonic() - started_at:.0f} s elapsed, "
        f"{usage.ru_utime + usage.ru_stime:.0f} s of CPU, {usage.ru_maxrss / 1024:.0f} MB"
    )


if __name__ == "__main__":
    with TemporaryDirectory() as name:
        if sys.argv[1:] == ["--gigabyte"]:
            measure_gigabyte(Path(name))
        else:
            arguments = [*map(int, sys.argv[1:])]
            compare_with_autopilot(*arguments, *(20_000, 0)[len(arguments) :], Path(name))
