"""Training on stored text through autopilot's own decisions, on simulated traffic."""

import json
import random

import pytest
from pydantic import ValidationError

from benchmarks.autopilot.simulation import JUDGE, SimulatedCase
from benchmarks.classifier.simulation import TrainingSimulation
from tests.tiers.classification_traffic import (
    CLASSES,
    build_request,
    build_response,
    generate_tickets,
)
from tierwise.autopilot.learning.local_training import install_signals
from tierwise.core.commands import Outcome
from tierwise.core.response import ModelResponse
from tierwise.routing.route import Route
from tierwise.tiers.decider import Decider
from tierwise.training.classifier import fit_classifier

DISAGREEMENT = Outcome(ModelResponse(json.dumps({"verdict": "disagree"})), cost_usd=1.0)


def get_wrong_class(name):
    return CLASSES[CLASSES.index(name) - 1]


def build_cases(tickets):
    """`small` is wrong on 30% of them."""
    generator = random.Random(0)
    for text, name in tickets:
        is_wrong = generator.random() < 0.3
        draft = build_response(get_wrong_class(name) if is_wrong else name)
        outcomes = {
            "small": Outcome(draft, cost_usd=0.05),
            "large": Outcome(build_response(name), cost_usd=1.0),
            JUDGE: DISAGREEMENT,
        }
        yield SimulatedCase(build_request(text), outcomes, frozenset(["small"] * is_wrong))


def certify_route(tiers):
    simulation = TrainingSimulation(Route(tiers=tiers))
    simulation.serve_cases(build_cases(generate_tickets(2000)), until="certified")
    assert simulation.state.certificate
    return simulation


def test_certified_decider_serves_while_refit_is_tested_on_its_own_responses():
    simulation = certify_route(["decider", "large"])
    certificate = simulation.state.certificate
    pairs = [
        (build_request(text), build_response(get_wrong_class(name)))
        for text, name in generate_tickets(300, seed=1)
    ]
    signals = {"decider": Decider(classifier=fit_classifier(pairs)).model_dump(mode="json")}
    simulation.apply_step(
        install_signals(simulation.route, simulation.state, signals, simulation.now)
    )
    window = simulation.serve_cases(build_cases(generate_tickets(100, seed=2)))
    assert window.cheap_share >= 0.8 * certificate.share
    assert simulation.state.certificate.gates == certificate.gates
    counts = simulation.state.campaign.race.tiers["decider"].counts
    assert counts.worse == counts.total > 0


def test_decider_stores_every_escalation_and_learns_new_language():
    simulation = certify_route(["decider", "large"])
    stored_count, tickets = len(simulation.audited), generate_tickets(2200, "han", seed=1)
    assert simulation.serve_cases(build_cases(tickets[:100])).cheap_share == 0
    assert len(simulation.audited) == stored_count + 100
    simulation.serve_cases(build_cases(tickets[100:-200]))
    assert simulation.serve_cases(build_cases(tickets[-200:])).cheap_share > 0.7


def test_classifier_gates_model_tier_by_default():
    simulation = certify_route(["small", "large"])
    window = simulation.serve_cases(build_cases(generate_tickets(500, seed=1)))
    assert simulation.state.certificate.gates["small"].signal["type"] == "classifier"
    assert window.cheap_share > 0.5 and window.disagreement <= 0.05


def test_copies_of_training_inputs_place_no_bets():
    simulation = TrainingSimulation(Route(tiers=["decider", "large"]))
    simulation.serve_cases(build_cases(generate_tickets(150) * 6))
    (trial,) = simulation.state.campaign.race.gate_trials
    assert (simulation.state.certificate, trial.tested_count) == (None, 0)
    assert trial.copy_count > 100
    assert len(trial.gates) < 1000  # the state is stored at every step


def test_unfitted_classifier_signal_is_rejected():
    with pytest.raises(ValidationError, match="remove `signal`"):
        Route(tiers=[{"model": "small", "signal": "classifier"}, "large"])
