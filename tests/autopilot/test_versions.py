"""Pins, rollbacks and configured certificates."""

import pytest

from benchmarks.autopilot.simulation import Simulation
from tests.autopilot.traffic import (
    OVERCONFIDENT,
    build_route,
    generate_traffic,
    get_event_kinds,
    run_until_certified,
)
from tierwise.autopilot.versions import pin_version, roll_back_version, unpin_version
from tierwise.core.errors import UsageError


@pytest.fixture
def simulation():
    """With two versions, of which the second is in force."""
    simulation = run_until_certified()
    simulation.serve_cases(generate_traffic(5000, small=OVERCONFIDENT), until="breach")
    simulation.serve_cases(generate_traffic(3000), until="certified")
    assert simulation.plan.certificate.version == 2
    return simulation


def test_rollback_pins_previous_version_and_stops_learning(simulation):
    simulation.apply_step(
        roll_back_version(simulation.route, simulation.state, simulation.versions, simulation.now)
    )
    labels = simulation.state.campaign.labels
    assert simulation.serve_cases(generate_traffic(2000)).cheap_share > 0.5
    assert (simulation.plan.certificate.version, simulation.state.campaign.labels) == (1, labels)
    with pytest.raises(UsageError, match="No earlier version"):
        roll_back_version(simulation.route, simulation.state, simulation.versions, simulation.now)


def test_pinned_version_alerts_retreats_and_resumes(simulation):
    simulation.apply_step(
        pin_version(simulation.route, simulation.state, simulation.versions[0], simulation.now)
    )
    simulation.serve_cases(generate_traffic(5000, small=OVERCONFIDENT), until="breach")
    assert not simulation.serve_cases(generate_traffic(500, small=OVERCONFIDENT)).cheap_share
    simulation.serve_cases(generate_traffic(3000), until="resolved")
    assert get_event_kinds(simulation)[-3:] == ["pinned", "breach", "resolved"]
    assert simulation.plan.certificate.version == 1


def test_pin_does_not_end_incident(simulation):
    simulation.serve_cases(generate_traffic(5000, small=OVERCONFIDENT), until="breach")
    simulation.apply_step(
        roll_back_version(simulation.route, simulation.state, simulation.versions, simulation.now)
    )
    assert not simulation.serve_cases(generate_traffic(500, small=OVERCONFIDENT)).cheap_share
    assert simulation.status == "breach"


def test_unpinned_version_serves_during_new_campaign(simulation):
    with pytest.raises(UsageError, match="No version is pinned"):
        unpin_version(simulation.route, simulation.state, simulation.now)
    simulation.apply_step(
        pin_version(simulation.route, simulation.state, simulation.versions[0], simulation.now)
    )
    simulation.apply_step(unpin_version(simulation.route, simulation.state, simulation.now))
    assert simulation.serve_cases(generate_traffic(300)).cheap_share > 0.5
    assert simulation.state.campaign.labels > 0


def test_version_of_another_configuration_cannot_be_pinned(simulation):
    simulation.configure_route(build_route(tolerance=0.1))
    with pytest.raises(UsageError, match="certified for other"):
        pin_version(simulation.route, simulation.state, simulation.versions[0], simulation.now)


def test_configured_certificate_skips_cold_start_and_ends_at_breach():
    earlier = run_until_certified()
    simulation = Simulation(build_route(earlier.route.tiers, certificate=earlier.versions[0]))
    assert simulation.serve_cases(generate_traffic(100)).cheap_share > 0.4
    simulation.serve_cases(generate_traffic(5000, small=OVERCONFIDENT), until="breach")
    assert not simulation.serve_cases(generate_traffic(500, small=OVERCONFIDENT)).cheap_share


def test_configured_certificate_for_other_tolerance_is_rejected():
    earlier = run_until_certified()
    simulation = Simulation(build_route(earlier.route.tiers, 0.1, certificate=earlier.versions[0]))
    assert (simulation.status, get_event_kinds(simulation)) == ("learning", ["certificate_refused"])
