"""Autopilot certifies each signal, alone and as a router's feature, on simulated traffic."""

import json
from functools import partial
from itertools import count, islice

import pytest

from benchmarks.autopilot import simulation
from tests.signals.drafts import build_request
from tierwise.core.commands import ExecutionResult, Outcome, run_flow
from tierwise.core.request import RequestExtension
from tierwise.core.response import ModelResponse
from tierwise.routing.route import Route
from tierwise.signals.verbal import INSTRUCTION


class Question:
    """The small model is correct on easy questions and guesses, detectably, on hard ones."""

    def __init__(self, number):
        self.easy = number % 5 > 0
        self.request = build_request()
        self.request.extension = RequestExtension(tests="assert answer == 42")
        self.outcomes = {"large": Outcome(ModelResponse("42"), cost_usd=1.0)}
        self._guesses = count(50)

    def perform_call(self, call):
        if call.model == "large":
            return self.outcomes["large"]
        chance = 0.9 if self.easy else 0.4
        text = "42" if self.easy else str(next(self._guesses))
        if call.purpose == "check":
            text = json.dumps({"probability": chance})
        elif INSTRUCTION in call.request.question:
            text += f"\nCONFIDENCE: {chance}"
        return Outcome(ModelResponse(text), cost_usd=0.005)


def execute_code(job):
    return ExecutionResult("passed" if job.code == "42" else "failed")


VOTE = {"type": "vote", "max_samples": 4}
SIGNALS = [
    {"type": "execution"},
    VOTE,
    {"type": "verbal"},
    {"type": "monitor"},
    {"type": "combine", "signals": ["verbal", "monitor"]},
    {"type": "calibrated", "signal": "verbal", "knots": [[0, 0], [1, 0.9]]},
    {"type": "router", "signals": ["verbal", VOTE, "monitor", "execution"]},
]


@pytest.mark.parametrize("signal", SIGNALS, ids=lambda signal: signal["type"])
def test_certified_signal_serves_only_easy_questions(signal, monkeypatch):
    monkeypatch.setattr(simulation, "run_flow", partial(run_flow, execute=execute_code))
    tiers = [{"model": "small", "signal": signal}, "large"]
    route = simulation.Simulation(Route(tiers=tiers, tolerance=0.1))
    questions = map(Question, count())
    route.serve_cases(islice(questions, 3000), until="certified")
    assert route.plan.certificate.gates["small"].signal["type"] == signal["type"]
    answers = route.serve_cases(islice(questions, 20)).responses
    assert [answer.cheap for answer in answers] == [answer.case.easy for answer in answers]
