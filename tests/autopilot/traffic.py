"""Simulated models with configurable confidence and error rates."""

import math
from functools import cache
from random import Random
from typing import NamedTuple

from benchmarks.autopilot.simulation import SimulatedCase, Simulation
from tierwise.core.commands import Failure, Outcome
from tierwise.core.request import Request, RequestExtension
from tierwise.core.response import ModelResponse, Usage
from tierwise.routing.route import Route

TOLERANCE = 0.2
CONNECTION_FAILURE = Outcome(failure=Failure("connection", "refused"))


class SimulatedModel(NamedTuple):
    confident_share: float = 0.6  # the share of its responses that have a high logprob
    confident_error_rate: float = 0.02
    unconfident_error_rate: float = 0.7
    cost: float = 0.05
    max_unconfident_probability: float = 0.5

    def generate_outcome(self, random):
        is_confident = random.random() < self.confident_share
        wrong = random.random() < (
            self.confident_error_rate if is_confident else self.unconfident_error_rate
        )
        bounds = (0.9, 1) if is_confident else (0.2, self.max_unconfident_probability)
        logprob = math.log(random.uniform(*bounds))
        return build_outcome("Answer: 5" if wrong else "Answer: 4", self.cost, logprob)


ACCURATE = SimulatedModel()
OVERCONFIDENT = SimulatedModel(confident_error_rate=0.7)
UNCONFIDENT = SimulatedModel(confident_share=0.0)
LARGE = SimulatedModel(1.0, 0.0, 0.0, cost=1.0)


def build_outcome(text, cost=0.0, logprob=None, **fields):
    logprobs = None if logprob is None else (logprob,)
    response = ModelResponse(text, logprobs=logprobs, usage=Usage(completion=3), **fields)
    return Outcome(response, cost_usd=cost)


@cache
def build_request(question="What is 2 + 2?", group=None):
    request = Request.from_messages([{"role": "user", "content": question}])
    request.extension = RequestExtension(group=group)
    return request


def generate_traffic(count, request=None, seed=0, **models):
    """Each of `models` is a `SimulatedModel` or a constant `Outcome`."""
    random, models = Random(f"{count} {seed}"), {"small": ACCURATE, "large": LARGE} | models
    for _ in range(count):
        outcomes = {
            name: model.generate_outcome(random) if isinstance(model, SimulatedModel) else model
            for name, model in models.items()
        }
        wrong = (
            name
            for name, outcome in outcomes.items()
            if outcome.response and "4" not in outcome.response.text
        )
        yield SimulatedCase(request or build_request(), outcomes, frozenset(wrong))


def build_route(tiers=("small", "large"), tolerance=TOLERANCE, **settings):
    return Route(tiers=tiers, tolerance=tolerance, **settings)


def build_fixed_route(**settings):
    return build_route(
        [{"model": "small", "signal": "logprob", "threshold": 0.8}, "large"], **settings
    )


def run_until_certified(**settings):
    """Return a simulation at its first certificate. `logprob` needs no training, so it is fast."""
    simulation = Simulation(
        build_route([{"model": "small", "signal": "logprob"}, "large"], **settings)
    )
    # The step that certifies then has enough examples for a threshold that will not be loosened.
    simulation.serve_cases(generate_traffic(100))
    batch, simulation.batch = simulation.batch, 600
    simulation.serve_cases(generate_traffic(2000), until="certified")
    simulation.batch = batch
    assert simulation.versions
    return simulation


def get_event_kinds(simulation):
    return [event.kind for _, event in simulation.events]


def get_last_event(simulation, kind):
    return next(event for _, event in reversed(simulation.events) if event.kind == kind)
