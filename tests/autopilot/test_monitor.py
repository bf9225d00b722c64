"""Incidents, blindness, budgets and the noise floor, on simulated traffic."""

import pytest

from benchmarks.autopilot.simulation import Simulation
from tests.autopilot.traffic import (
    CONNECTION_FAILURE,
    OVERCONFIDENT,
    SimulatedModel,
    build_fixed_route,
    build_outcome,
    generate_traffic,
    get_event_kinds,
    get_last_event,
    run_until_certified,
)
from tierwise.autopilot.pacing import DAY_S
from tierwise.autopilot.progress import get_progress
from tierwise.autopilot.state import TrafficSnapshot
from tierwise.autopilot.step import advance_state
from tierwise.core.audit_records import AuditResult, AuditSelection, PlanVersion, Verdict


def test_healthy_traffic_is_audited_at_base_rate_and_raises_no_event():
    simulation = Simulation(build_fixed_route())
    counts = simulation.serve_cases(generate_traffic(8000))
    assert counts.audit_usd == pytest.approx(0.05 * counts.cheap_share * 8000, rel=0.25)
    assert get_event_kinds(simulation) == []


def test_fixed_threshold_surges_alerts_retreats_and_resumes():
    simulation, surges = Simulation(build_fixed_route()), set()
    for case in generate_traffic(5000, small=OVERCONFIDENT):
        simulation.serve_cases([case])
        surges.add(simulation.plan.surge)
        if simulation.status == "breach":
            break
    assert surges == {1, 8}
    evidence = get_last_event(simulation, "breach").evidence
    assert evidence["disagreements"] / evidence["audits"] > evidence["tolerance"]
    retreat = simulation.serve_cases(generate_traffic(1000, small=OVERCONFIDENT))
    assert {response.reason for response in retreat.responses} == {"breach"}
    assert retreat.cost_ratio <= simulation.route.learning_cap
    simulation.serve_cases(generate_traffic(3000), until="resolved")
    assert get_event_kinds(simulation) == ["breach", "resolved"]
    assert simulation.serve_cases(generate_traffic(200)).cheap_share > 0.5


def test_autopilot_resumes_only_on_certificate_from_fresh_labels():
    simulation = run_until_certified()
    simulation.serve_cases(generate_traffic(5000, small=OVERCONFIDENT), until="breach")
    alerted_at = len(simulation.responses)
    simulation.serve_cases(generate_traffic(3000), until="resolved")
    assert not simulation.get_window(alerted_at).cheap_share
    assert get_event_kinds(simulation)[-4:] == ["breach", "learning", "certified", "resolved"]
    assert simulation.status == "ok"


@pytest.mark.parametrize(
    "start", [lambda **settings: Simulation(build_fixed_route(**settings)), run_until_certified]
)
def test_alert_mode_opens_incident_without_retreat(start):
    simulation = start(on_breach="alert", audit={"rate": 0.5})
    simulation.serve_cases(generate_traffic(2000, small=OVERCONFIDENT), until="breach")
    simulation.serve_cases(
        generate_traffic(12_000 if simulation.versions else 500, small=OVERCONFIDENT)
    )
    assert simulation.status == "breach"
    assert simulation.serve_cases(generate_traffic(200, small=OVERCONFIDENT)).cheap_share > 0.5


def test_stopped_worker_blinds_route_until_verdicts_return():
    simulation = Simulation(build_fixed_route(audit={"blind_after_s": 30}))
    simulation.worker_enabled = False
    simulation.serve_cases(generate_traffic(1000), until="blind")
    assert 30 < simulation.now < 45
    assert get_last_event(simulation, "blind").evidence["cause"] == "stalled"
    assert {
        response.reason for response in simulation.serve_cases(generate_traffic(200)).responses
    } == {"blind"}
    simulation.worker_enabled = True
    simulation.serve_cases(generate_traffic(200))
    assert get_event_kinds(simulation) == ["blind", "sighted"]


def test_idle_route_is_not_blind():
    simulation = Simulation(build_fixed_route(), batch=1, per_second=1 / 3600)
    simulation.serve_cases(generate_traffic(100))
    assert get_event_kinds(simulation) == []


def test_failing_reference_blinds_route_without_breach():
    simulation = Simulation(build_fixed_route(audit={"reference": "other"}))
    simulation.serve_cases(generate_traffic(1500, other=CONNECTION_FAILURE))
    assert (simulation.status, get_last_event(simulation, "blind").evidence["cause"]) == (
        "blind",
        "failing",
    )
    simulation.serve_cases(
        generate_traffic(1000, other=build_outcome("Answer: 4", 1.0)), until="sighted"
    )
    assert "breach" not in get_event_kinds(simulation)
    assert simulation.status != "blind"


def test_frequent_missing_verdicts_are_reported_once():
    simulation = Simulation(build_fixed_route(audit={"reference": "other", "rate": 1}))
    for seed in range(100):
        simulation.serve_cases(generate_traffic(6, seed=seed, other=build_outcome("Answer: 4")))
        simulation.serve_cases(generate_traffic(2, seed=seed, other=CONNECTION_FAILURE))
    assert get_event_kinds(simulation) == ["verdicts_missing"]


def test_pacing_spreads_daily_budget_over_day():
    # Unpaced, the day's audits would cost about 250.
    simulation = Simulation(build_fixed_route(audit={"daily_usd": 80}), per_second=8000 / DAY_S)
    simulation.serve_cases(generate_traffic(7960))
    assert get_event_kinds(simulation) == []
    assert 50 < simulation.usd_by_day[0] <= 80
    assert simulation.get_window(6000).audit_usd > 10


def test_exhausted_budget_blinds_route_until_midnight():
    simulation = Simulation(build_fixed_route(audit={"daily_usd": 9, "rate": 1}))
    simulation.serve_cases(generate_traffic(400))
    assert (simulation.status, simulation.usd_by_day[0]) == ("blind", 9)
    assert not simulation.serve_cases(generate_traffic(100)).cheap_share
    simulation.now = DAY_S
    simulation.serve_cases(generate_traffic(20))
    assert get_event_kinds(simulation)[:2] == ["blind", "sighted"]


def test_learning_stays_within_daily_budget():
    simulation = run_until_certified(audit={"daily_usd": 1e6})
    spent = simulation.usd_by_day[0]
    audit = simulation.route.audit.model_copy(update={"daily_usd": spent + 2})
    simulation.configure_route(simulation.route.model_copy(update={"audit": audit}))
    simulation.serve_cases(generate_traffic(2000))
    assert simulation.usd_by_day[0] < spent + 2 + 2.1  # exceeded by at most one audit


class RandomReferenceOutcomes(dict):
    """Samples a new reference response for each call."""

    def __getitem__(self, model):
        if model == "large":
            return SimulatedModel(1.0, self.wrong, cost=1.0).generate_outcome(self.random)
        return super().__getitem__(model)


@pytest.mark.parametrize(("wrong", "above"), [(0.0, False), (0.3, True)])
def test_noise_floor_above_tolerance_is_reported(wrong, above):
    simulation = Simulation(
        build_fixed_route(audit={"rate": 1, "noise_rate": 1}, on_breach="alert")
    )
    for case in generate_traffic(600):
        outcomes = RandomReferenceOutcomes(case.outcomes)
        outcomes.wrong, outcomes.random = wrong, simulation.random
        simulation.serve_cases([case._replace(outcomes=outcomes)])
    floor = get_progress(simulation.route, simulation.state).noise_floor
    assert floor.low <= 2 * wrong * (1 - wrong) <= floor.high
    assert floor.above_tolerance == above
    assert get_event_kinds(simulation).count("noise_floor") == above


@pytest.mark.parametrize(("metric", "expected"), [("regression", 0.0), ("disagreement", 0.8)])
def test_noise_floor_follows_audit_metric(metric, expected):
    route = build_fixed_route(audit={"metric": metric})
    verdicts = [Verdict.AGREE, *[Verdict.DISAGREE, Verdict.BETTER] * 2] * 40
    results = [AuditResult(PlanVersion(1, 1), AuditSelection(1), noise=v) for v in verdicts]
    step_result = advance_state(route, "binding", None, results, TrafficSnapshot(1))
    floor = get_progress(route, step_result.state).noise_floor
    assert (floor.estimate, floor.pairs) == (pytest.approx(expected), 200)
    assert floor.low < expected < floor.high
    is_reported = "noise_floor" in [event.kind for event in step_result.events]
    assert floor.above_tolerance == is_reported == (metric == "disagreement")
