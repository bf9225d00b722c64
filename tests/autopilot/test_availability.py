"""Outages of the last tier, failing cheap tiers and drops in acceptance, on simulated traffic."""

import msgspec
import pytest

from benchmarks.autopilot.simulation import Simulation
from tests.autopilot.traffic import (
    SimulatedModel,
    build_fixed_route,
    build_route,
    generate_traffic,
    get_event_kinds,
    get_last_event,
    run_until_certified,
)
from tierwise.autopilot.state import RequestTotals, RouteState, TrafficSnapshot
from tierwise.autopilot.step import advance_state
from tierwise.core.audit_records import AuditResult, AuditSelection, ComparisonResult, PlanVersion
from tierwise.core.commands import Failure, Outcome
from tierwise.routing.plan import get_suspension_reason

ROUTE = build_fixed_route()
MISSING = AuditResult(
    PlanVersion(1, 1), AuditSelection(0.05), ComparisonResult("missing", "reference"), "small", 0.9
)
REFERENCE_FAILED = msgspec.structs.replace(MISSING, reference_failed=True)
AGREED = msgspec.structs.replace(MISSING, judgement=ComparisonResult("agree", "identical"))
DISAGREED = msgspec.structs.replace(MISSING, judgement=ComparisonResult("disagree", "judge"))


class Timeline:
    """Steps a route every 10 s, with 80 cheap responses in each step."""

    def __init__(self, route=ROUTE):
        self.route, self.now, self.failed_count, self.state = route, 1000, 0, None
        self.run_steps(1, [AGREED], responded=20)

    def run_steps(self, count, audit_results=(), responded=0, failed=0, leased=None):
        """Return the reasons for a retreat. With `leased`, audits are pending throughout."""
        reasons, started_at = set(), self.now
        for _ in range(count):
            self.now += 10
            self.failed_count += failed
            snapshot = TrafficSnapshot(
                self.now, 80 + responded, 80, totals=RequestTotals(failed=self.failed_count)
            )
            if leased is not None:
                pending = {"pending": 50, "oldest_pending_s": self.now - started_at}
                snapshot = msgspec.structs.replace(snapshot, leased=leased, **pending)
            step_result = advance_state(self.route, "binding", self.state, audit_results, snapshot)
            self.state = step_result.state
            reasons.add(get_suspension_reason(self.route, step_result.plan))
        return reasons


@pytest.mark.parametrize(
    "outage",
    [
        {"audit_results": [REFERENCE_FAILED] * 4, "failed": 20},
        {"audit_results": [REFERENCE_FAILED] * 4},
        {"audit_results": [MISSING] * 4, "failed": 20},
        {"audit_results": [REFERENCE_FAILED] * 4, "failed": 18, "responded": 2},
        {"leased": 32},
        {"leased": 32, "failed": 20},
    ],
    ids=["errors", "no escalations", "other reference", "partial", "hanging", "client timeouts"],
)
def test_policy_keeps_serving_during_outage_of_last_tier(outage):
    timeline = Timeline()
    assert timeline.run_steps(100, **outage) == {None}
    assert timeline.state.blind == "outage"
    assert timeline.run_steps(2, [AGREED], responded=20) == {None}
    assert timeline.state.blind is None


@pytest.mark.parametrize(
    ("fault", "expected_cause"),
    [
        ({"audit_results": [MISSING] * 4, "responded": 20}, "failing"),
        ({"audit_results": [MISSING] * 4}, "failing"),
        ({"audit_results": [REFERENCE_FAILED] * 4, "responded": 20}, "failing"),
        ({"leased": 32, "responded": 20}, "stalled"),
        ({"leased": 0, "responded": 20}, "stalled"),
        ({"leased": 0}, "stalled"),
    ],
    ids=["judge", "no escalations", "audits only", "judge hangs", "no worker", "no evidence"],
)
def test_route_retreats_when_blind_for_other_causes(fault, expected_cause):
    timeline = Timeline()
    assert timeline.run_steps(40, **fault) == {None, "blind"}
    assert timeline.state.blind == expected_cause


def test_route_retreats_if_last_tier_recovers_and_verdicts_do_not():
    timeline = Timeline()
    timeline.run_steps(10, [REFERENCE_FAILED] * 4, failed=20)
    timeline.run_steps(3, [MISSING] * 4, responded=20)
    assert timeline.run_steps(10, [MISSING] * 4, responded=100) == {"blind"}


def test_policy_in_breach_does_not_serve_during_outage():
    timeline = Timeline()
    timeline.run_steps(1, [DISAGREED] * 25, responded=20)
    assert timeline.run_steps(40, [REFERENCE_FAILED] * 4, failed=100) == {"breach"}


@pytest.mark.parametrize("status", [400, 401, 404, 503])
def test_failing_cheap_tier_is_reported_and_sampled_rarely_until_it_recovers(status):
    simulation = Simulation(build_route())
    failure = Outcome(failure=Failure("status", "quotes the prompt", status))
    simulation.serve_cases(generate_traffic(400, small=failure))
    assert get_event_kinds(simulation) == ["learning", "tier_failing"]
    event = get_last_event(simulation, "tier_failing")
    assert (event.evidence["tier"], str(status) in event.message) == ("small", True)
    assert "quotes the prompt" not in event.message
    assert 0 < simulation.plan.label_rate <= 0.02
    simulation.serve_cases(generate_traffic(2000), until="tier_recovered")
    assert get_event_kinds(simulation)[-1] == "tier_recovered"
    assert simulation.plan.label_rate > 0.5


def test_labels_continue_while_another_cheap_tier_works():
    simulation = Simulation(build_route(["broken", "small", "large"], tolerance=0.01))
    simulation.serve_cases(
        generate_traffic(400, broken=Outcome(failure=Failure("status", "no such model", 404)))
    )
    assert get_last_event(simulation, "tier_failing").evidence["tier"] == "broken"
    assert simulation.plan.label_rate > 0.5


@pytest.mark.parametrize("cost", [0, 0.05])
def test_drop_in_acceptance_starts_campaign_and_opens_no_incident(cost):
    simulation = run_until_certified(tolerance=0.1)
    # The certified threshold may lie just below 0.5, and must reject every unconfident draft.
    hard_traffic = SimulatedModel(
        confident_share=0.02, confident_error_rate=0, cost=cost, max_unconfident_probability=0.3
    )
    simulation.serve_cases(generate_traffic(1100, small=hard_traffic), until="acceptance_dropped")
    assert get_event_kinds(simulation)[-2:] == ["acceptance_dropped", "learning"]
    simulation.serve_cases(generate_traffic(1100, small=hard_traffic))
    assert simulation.serve_cases(generate_traffic(300)).cheap_share > 0.5
    assert get_event_kinds(simulation).count("acceptance_dropped") == 1
    assert "breach" not in get_event_kinds(simulation)


def test_abstentions_count_as_drop_in_acceptance():
    simulation = run_until_certified()
    snapshot = TrafficSnapshot(
        simulation.now + 1, 600, 10, 590.0, 600.0, totals=RequestTotals(abstained=590)
    )
    step_result = advance_state(
        simulation.route, simulation.binding, simulation.state, [], snapshot
    )
    assert [event.kind for event in step_result.events] == ["acceptance_dropped", "learning"]
    assert step_result.plan.alarm is None


@pytest.mark.parametrize(("stage", "expected_alarm"), [("learning", "breach"), ("probing", None)])
def test_stored_shift_incident_is_decoded_and_ends_with_bypass(stage, expected_alarm):
    stored = {
        "binding": "binding",
        "stepped_at": 1,
        "incident": {"opened_at": 1, "cause": "shift"},
        "detector": {"open": True},
        "campaign": {"stage": stage},
    }
    step_result = advance_state(
        build_route(), "binding", msgspec.convert(stored, RouteState), [], TrafficSnapshot(2)
    )
    assert step_result.plan.alarm == expected_alarm
