"""One shuffle through the real proxy, with its audit worker in a process of its own."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.autopilot.cases import COST_RATIO, load_recorded_cases
from benchmarks.autopilot.figures import (
    DIRECT_DATASET,
    FINAL_WINDOW_SIZE,
    ROUTE,
    find_first_saving,
    measure_final_window,
    shuffle_cases,
)
from benchmarks.autopilot.simulation import RequestWindow, ServedResponse, SimulatedCase
from benchmarks.scenarios.figures import BenchmarkResult, check_maximum
from tests.support.proxy import Process, Proxy
from tests.support.scripted import ReceivedRequest, ScriptedResponse, ScriptedUpstream

# No costs were recorded, so every call is billed for the same tokens.
_USAGE = {"prompt_tokens": 1000, "completion_tokens": 0}
# The client waits for the worker this often, as a pause between real requests would let it.
_BATCH_SIZE = 100


def measure_single_pass(_: int) -> Iterator[BenchmarkResult]:
    cases = shuffle_cases(load_recorded_cases(*DIRECT_DATASET), 0)
    with tempfile.TemporaryDirectory() as name, ScriptedUpstream() as upstream:
        directory, config = Path(name), _build_config(upstream, cases)
        with Proxy(directory, config, "--no-worker") as proxy, Process(directory, "worker"):
            responses = _send_cases(proxy, cases[:-FINAL_WINDOW_SIZE], 0)
            before = proxy.wait_for_audits(len(responses))["cost_usd"]
            final_responses = _send_cases(proxy, cases[-FINAL_WINDOW_SIZE:], len(responses))
            after = proxy.wait_for_audits(len(cases))["cost_usd"]
    spent = {purpose: after[purpose] - before[purpose] for purpose in after}
    # The proxy's own ledger gives the costs, spread evenly over the responses.
    serving, baseline = (
        spent[purpose] / len(final_responses) for purpose in ("serving", "top_tier_only")
    )
    final_window = RequestWindow(
        [
            response._replace(serving_usd=serving, baseline_usd=baseline)
            for response in final_responses
        ],
        spent["audit"],
    )
    yield check_maximum(
        "requests before the first saving", [find_first_saving(responses)], 1500, ",.0f"
    )
    yield from measure_final_window([final_window])


def _build_config(upstream: ScriptedUpstream, cases: list[SimulatedCase]) -> dict:
    by_question = {case.request.question: case for case in cases}

    def respond_from_record(received: ReceivedRequest) -> ScriptedResponse:
        if case := by_question.get(received.question):
            response = case.outcomes[received.model].response
        else:
            judge_prompt = (
                received.question.replace("\\n", "\n").replace('\\"', '"').replace("\\\\", "\\")
            )
            judged = next(
                case for question, case in by_question.items() if question in judge_prompt
            )
            response = judged.get_judge_outcome(received.question).response
        return ScriptedResponse(response.text, response.mean_logprob, usage=_USAGE)

    upstream.set_script("small", respond_from_record)
    upstream.set_script("large", respond_from_record)
    models = {
        "small": upstream.build_model("small", COST_RATIO),
        "large": upstream.build_model("large", 1),
    }
    route = {"tiers": ["small", "large"], "tolerance": ROUTE.tolerance}
    return {"models": models, "routes": {"auto": route}}


def _send_cases(proxy: Proxy, cases: list[SimulatedCase], sent_count: int) -> list[ServedResponse]:
    responses = []
    for count, case in enumerate(cases, sent_count + 1):
        headers = proxy.post(case.request.question).raise_for_status().headers
        tier = headers["x-tierwise-tier"]
        responses.append(
            ServedResponse(case, tier, headers["x-tierwise-reason"], tier == "small", 0, 0)
        )
        if count % _BATCH_SIZE == 0:
            proxy.wait_for_audits(count)
    return responses
