"""Learning, certification and bypass, on simulated traffic."""

import msgspec
import pytest

from benchmarks.autopilot.simulation import Simulation
from tests.autopilot.traffic import (
    CONNECTION_FAILURE,
    OVERCONFIDENT,
    TOLERANCE,
    UNCONFIDENT,
    SimulatedModel,
    build_route,
    generate_traffic,
    get_event_kinds,
    get_last_event,
    run_until_certified,
)
from tierwise.autopilot.learning.fit_job import FitResult
from tierwise.autopilot.learning.gate_trials import get_due_fit_job
from tierwise.autopilot.progress import get_progress
from tierwise.autopilot.state import TrafficSnapshot
from tierwise.autopilot.step import advance_state, finish_fit, is_superseded

SCORED = [{"model": "small", "signal": "logprob"}, "large"]


def test_route_serves_last_tier_until_certified_then_saves():
    simulation = Simulation(build_route())
    assert simulation.status == "learning"
    learning = simulation.serve_cases(generate_traffic(2000), until="certified")
    assert {response.reason for response in learning.responses} == {"learning"}
    assert simulation.status == "ok"
    serving = simulation.serve_cases(generate_traffic(2000))
    assert serving.cheap_share > 0.55
    assert serving.disagreement < TOLERANCE
    assert serving.cost_ratio < 0.55
    assert get_event_kinds(simulation)[:2] == ["learning", "certified"]


def test_measured_share_and_saving_match_certificate():
    simulation = run_until_certified(audit={"noise_rate": 0})
    simulation.serve_cases(generate_traffic(3000))
    certificate_before, totals = (
        simulation.state.certificate,
        simulation.serve_cases(generate_traffic(2000)),
    )
    assert totals.cheap_share == pytest.approx(certificate_before.share, abs=0.07)
    assert 1 - totals.cost_ratio == pytest.approx(certificate_before.saving, abs=0.07)


def test_progress_counts_labels_and_their_cost():
    simulation = Simulation(build_route())
    spent = simulation.serve_cases(generate_traffic(200)).audit_usd
    learning = get_progress(simulation.route, simulation.state).learning
    assert learning.labels == len(simulation.labels[1]) > 0
    assert learning.labels_needed > 0
    assert learning.cost_usd == pytest.approx(spent)


@pytest.mark.parametrize("cap", [1.1, 1.25, 1.5])
def test_learning_cap_limits_label_rate_with_costly_drafts(cap):
    simulation = Simulation(build_route(SCORED, tolerance=0.002, learning_cap=cap))
    cost_usd = simulation.serve_cases(
        generate_traffic(2000, small=SimulatedModel(1, 0, cost=0.6))
    ).cost_ratio
    assert simulation.status == "learning"
    assert 1 + (cap - 1) / 2 < cost_usd <= cap


@pytest.mark.parametrize(
    ("small", "reason"),
    [
        (OVERCONFIDENT, "the best tier, small, was worse on"),
        (SimulatedModel(cost=1.1), "cost more than serving them would save"),
    ],
)
def test_unprofitable_tier_is_bypassed_and_probed_within_two_percent(small, reason):
    simulation = Simulation(build_route(SCORED))
    simulation.serve_cases(generate_traffic(10_000, small=small), until="bypassed")
    assert reason in get_last_event(simulation, "bypassed").message
    after = simulation.serve_cases(generate_traffic(5000, small=small))
    assert simulation.status == "bypassed"
    assert {response.reason for response in after.responses} == {"bypassed"}
    assert 1 < after.cost_ratio <= 1.02


def test_probe_detects_improved_tier():
    simulation = Simulation(build_route(SCORED))
    simulation.serve_cases(generate_traffic(2000, small=OVERCONFIDENT), until="bypassed")
    simulation.serve_cases(generate_traffic(5000), until="certified")
    assert get_event_kinds(simulation) == ["learning", "bypassed", "learning", "certified"]


def test_probes_of_free_tier_back_off():
    simulation = Simulation(build_route(SCORED))
    simulation.serve_cases(generate_traffic(6000, small=OVERCONFIDENT._replace(cost=0)))
    assert simulation.plan.label_rate == 0.1


def test_cheap_tier_outage_yields_no_labels_and_no_bypass():
    simulation = Simulation(build_route())
    simulation.serve_cases(generate_traffic(1000, small=CONNECTION_FAILURE))
    assert (simulation.status, simulation.state.campaign.labels) == ("learning", 0)


def test_outage_leaves_certificate_in_force():
    simulation = run_until_certified()
    simulation.serve_cases(generate_traffic(6000, small=CONNECTION_FAILURE))
    assert get_event_kinds(simulation) == ["learning", "certified", "tier_failing"]
    assert simulation.serve_cases(generate_traffic(200)).cheap_share > 0.5


def test_certificate_with_negative_saving_is_withdrawn():
    simulation = run_until_certified()
    simulation.serve_cases(
        generate_traffic(12_000, small=SimulatedModel(cost=0.9)), until="bypassed"
    )
    assert simulation.status == "bypassed"
    assert "with their audits" in get_last_event(simulation, "bypassed").message


def test_acceptance_drop_keeps_certificate_and_starts_campaign():
    simulation = run_until_certified(tolerance=0.1)
    simulation.serve_cases(generate_traffic(3000))
    campaign, changed = (
        simulation.state.campaign.number,
        SimulatedModel(confident_share=0.22, unconfident_error_rate=0),
    )
    simulation.serve_cases(generate_traffic(11_000, small=changed), until="learning")
    assert (simulation.status, simulation.state.campaign.number) == ("ok", campaign + 1)
    simulation.serve_cases(generate_traffic(11_000, small=changed), until="certified")
    assert simulation.serve_cases(generate_traffic(300, small=changed)).cheap_share > 0.9


def test_observe_mode_serves_last_tier_and_estimates_saving():
    simulation = run_until_certified(mode="observe", audit={"rate": 0.2, "noise_rate": 0})
    assert {
        response.tier for response in simulation.serve_cases(generate_traffic(3000)).responses
    } == {"large"}
    observed = get_progress(simulation.route, simulation.state).observed
    simulation.configure_route(simulation.route.model_copy(update={"mode": "serve"}))
    serving = simulation.serve_cases(generate_traffic(3000))
    assert observed.cheap_share == pytest.approx(serving.cheap_share, abs=0.07)
    assert observed.saving == pytest.approx(1 - serving.cost_ratio, abs=0.07)


def test_observe_mode_emits_would_breach_instead_of_breach():
    simulation = run_until_certified(mode="observe")
    simulation.serve_cases(generate_traffic(5000, small=OVERCONFIDENT), until="would_breach")
    assert get_event_kinds(simulation)[-2:] == ["would_breach", "learning"]
    assert simulation.status == "learning"


def test_bypass_mode_spends_nothing_and_keeps_certificate():
    simulation = run_until_certified()
    serve = simulation.route
    simulation.configure_route(serve.model_copy(update={"mode": "bypass"}))
    assert simulation.serve_cases(generate_traffic(600, small=UNCONFIDENT)).cost_ratio == 1
    assert simulation.status == "bypassed"
    simulation.configure_route(serve)
    assert simulation.serve_cases(generate_traffic(200)).cheap_share > 0.5


@pytest.mark.parametrize(
    "change",
    [
        {"groups": ["billing"]},
        {"audit": {"reference": "other"}},
        {"audit": {"judge": "other"}},
        {"audit": {"compare": {"rubric": "Be strict."}}},
        {"tiers": ["small", "large"]},
        {"tiers": [SCORED[0], "other"]},
    ],
)
def test_change_to_bound_settings_starts_new_campaign(change):
    simulation = run_until_certified()
    simulation.configure_route(build_route(**{"tiers": SCORED} | change))
    state = simulation.state
    assert (simulation.status, state.campaign.number, state.campaign.labels) == ("learning", 2, 0)
    assert (get_event_kinds(simulation)[-1], state.epoch, state.versions) == ("reconfigured", 2, 1)


def test_change_to_rates_or_budgets_keeps_certificate():
    simulation = run_until_certified()
    simulation.configure_route(
        build_route(SCORED, audit={"rate": 0.1, "daily_usd": 1e6}, on_breach="alert")
    )
    assert (simulation.status, get_event_kinds(simulation)[-1]) == ("ok", "certified")


def test_old_configuration_is_superseded_until_handover_timeout():
    simulation = run_until_certified()
    old = simulation.binding
    simulation.configure_route(build_route(SCORED, tolerance=0.25))
    assert is_superseded(simulation.state, old, simulation.now + 1)
    assert not is_superseded(simulation.state, old, simulation.now + 60)
    assert not is_superseded(simulation.state, simulation.binding, simulation.now + 1)


def test_fit_result_applies_once_and_only_to_its_fit():
    simulation = Simulation(build_route(SCORED))
    while not (job := get_due_fit_job(simulation.route, simulation.state)):
        simulation.serve_cases(generate_traffic(simulation.batch, seed=simulation.now))
    result = FitResult(job.campaign, job.look, job.labels)
    once = finish_fit(simulation.route, simulation.state, result, simulation.now).state
    assert once.campaign.fit_count == 1
    for stale in (result, FitResult(job.campaign + 1, 1)):
        assert finish_fit(simulation.route, once, stale, simulation.now).state == once


def test_step_does_not_mutate_input_state():
    simulation = run_until_certified()
    before = msgspec.json.encode(simulation.state)
    advance_state(
        simulation.route,
        "other",
        simulation.state,
        [],
        TrafficSnapshot(simulation.now + 1, 600, 0, 9.0, 1.0, 600),
    )
    advance_state(
        simulation.route,
        simulation.binding,
        simulation.state,
        [],
        TrafficSnapshot(simulation.now, 600, 0, 9, 1, 600),
    )
    assert msgspec.json.encode(simulation.state) == before
