"""Racing, betting and their safeguards, on simulated workloads."""

from functools import partial
from random import Random

import msgspec
import pytest

from benchmarks.autopilot.route_simulation import RouteCase, RouteSimulation, compute_saving
from benchmarks.company_mix import judge
from benchmarks.company_mix.labels import generate_label_cases
from tierwise.autopilot.compatibility import BoundRoute
from tierwise.autopilot.learning.campaign_state import CampaignStage
from tierwise.autopilot.pacing import allocate_learning
from tierwise.autopilot.progress import explain_workload
from tierwise.autopilot.state import AuditRow, MovingAverage, TrafficSnapshot
from tierwise.autopilot.step import advance_state
from tierwise.core.audit_records import (
    AuditResult,
    AuditSelection,
    DraftExample,
    FeatureVector,
    PlanVersion,
    TrainingExample,
    Verdict,
)
from tierwise.core.commands import Outcome
from tierwise.core.request import Request
from tierwise.core.response import ModelResponse
from tierwise.routing.route import Route

PAIR = Route(tiers=["small", "large"])
TRIPLE = Route(tiers=["small", "middle", "large"])
ESSAYS = {
    "small": "The parcel left the depot on Monday, and it should reach you within three days.",
    "large": "Your order was dispatched at the start of the week, so expect it by Thursday.",
}


def run_simulation(route, cases):
    simulation = RouteSimulation(route, batch=50)
    simulation.serve_cases(cases)
    return simulation


def get_workload(simulation):
    return simulation.managed.workloads[simulation.records[-1].workload]


def explain_simulation(simulation):
    return explain_workload(simulation.route, get_workload(simulation).state)


def generate_essay_cases(count, verdicts, worse_rate=0.0, better_rate=0.0):
    random = Random(count)
    outcomes = {
        tier: Outcome(ModelResponse(ESSAYS[tier]), cost_usd=cost)
        for tier, cost in (("small", 0.00005), ("large", 0.001))
    }
    for _ in range(count):
        draw = random.random()
        loss = (draw < worse_rate) - (draw > 1 - better_rate)
        run_judge = partial(judge.run_judge, {ESSAYS["large"]: 0, ESSAYS["small"]: -loss}, verdicts)
        messages = [
            {"role": "system", "content": "You write to the customers of a shop about orders."},
            {"role": "user", "content": f"Write to the buyer of order {random.random()}."},
        ]
        yield RouteCase(
            "essay", Request.from_messages(messages), outcomes, {"small": loss}, run_judge
        )


def test_cheapest_tier_is_certified_ungated_without_a_fit_whatever_its_position():
    route = Route(tiers=["middle", "small", "large"])
    simulation = run_simulation(route, generate_label_cases(900, 0, {"small": 0.005, "middle": 0}))
    (certificate,) = simulation.versions
    assert certificate.gates["small"].signal["type"] == "ungated"
    assert (simulation.fit_count, get_workload(simulation).state.campaign.stage) == (0, "done")
    assert get_workload(simulation).state.campaign.race.tiers["middle"].counts.total < 50


def test_next_tier_is_certified_after_the_cheapest_is_dropped():
    simulation = run_simulation(TRIPLE, generate_label_cases(1500, 0, {"small": 0.3, "middle": 0}))
    assert [list(version.gates) for version in simulation.versions] == [["middle"]]
    small, middle = explain_simulation(simulation).candidates
    assert (small.status, middle.status) == ("too_many_losses", "certified")
    assert small.regression == pytest.approx(0.3, abs=0.07)
    assert small.regression < small.passing_tolerance < 0.45
    assert small.saving == pytest.approx(0.9, abs=0.01)


def test_better_responses_offset_worse_ones_only_under_regression():
    cases = partial(generate_essay_cases, 1500, judge.compare_qualities, 0.1, 0.25)
    simulation = run_simulation(PAIR, cases())
    (certificate,) = simulation.versions
    assert certificate.groups[""].better > certificate.groups[""].disagreements > 0
    strict = Route(tiers=PAIR.tiers, audit={"metric": "disagreement"})
    assert not run_simulation(strict, cases()).versions
    simulation.configure_route(strict)
    assert get_workload(simulation).plan.certificate is None


@pytest.mark.parametrize("verdicts", [judge.agree_always, judge.prefer_first])
def test_useless_judge_certifies_nothing(verdicts):
    simulation = run_simulation(PAIR, generate_essay_cases(1500, verdicts))
    assert not simulation.versions
    assert "the judge detected only 0 of" in explain_simulation(simulation).reason
    assert compute_saving(simulation.records[-1000:]) > -0.02


def test_default_audit_rate_is_lowered_to_five_percent_of_the_baseline():
    def measure_audit_share(route):
        simulation = run_simulation(route, generate_essay_cases(1000, judge.compare_qualities))
        plan, meter = get_workload(simulation).plan, get_workload(simulation).state.meter
        assert plan.certificate
        assert not plan.allows_flex
        return plan.pace * 0.05 * meter.audit_usd.value / 0.001

    assert measure_audit_share(PAIR) == pytest.approx(0.05, rel=0.1)
    assert measure_audit_share(Route(tiers=PAIR.tiers, audit={"rate": 0.05})) > 0.08


def test_tier_that_never_gives_a_rare_class_is_not_certified():
    simulation = run_simulation(PAIR, generate_label_cases(1200, 0, {"small": 0}, rare_share=0.02))
    assert not simulation.versions
    assert explain_simulation(simulation).candidates[0].status == "loses_rare_class"


def test_gate_trial_that_seldom_sees_a_rare_class_is_not_certified():
    """With this seed, the first 350 examples of the gate's trial hold none of the class."""
    simulation = RouteSimulation(PAIR, seed=1, batch=50)
    simulation.serve_cases(generate_label_cases(1500, 1, {"small": 0}, rare_share=0.02))
    assert get_workload(simulation).state.campaign.race.gate_trial_count
    assert not simulation.versions


def test_audits_open_an_incident_when_a_rare_class_is_lost():
    route = Route(tiers=PAIR.tiers, audit={"rate": 0.5})
    simulation = run_simulation(route, generate_label_cases(600, 0, {"small": 0}))
    assert simulation.versions
    simulation.serve_cases(generate_label_cases(1500, 1, {"small": 0}, rare_share=0.03))
    breaches = [event.message for _, event in simulation.events if event.kind == "breach"]
    assert len(breaches) == 1
    assert "one particular response" in breaches[0]


def test_repeated_requests_certify_nothing():
    simulation = run_simulation(PAIR, generate_label_cases(900, 0, {"small": 0}, distinct_count=20))
    assert not simulation.versions
    assert "only 20 of the" in explain_simulation(simulation).reason


def test_added_tier_keeps_the_certificate_and_joins_the_race():
    rates = {"small": 0, "middle": 0}
    simulation = run_simulation(
        Route(tiers=["middle", "large"]), generate_label_cases(900, 0, rates)
    )
    simulation.configure_route(TRIPLE)
    records = simulation.serve_cases(generate_label_cases(2500, 1, rates))
    assert all(record.loss is not None for record in records)
    assert [list(version.gates) for version in simulation.versions] == [["middle"], ["small"]]


def test_added_fixed_tier_changes_the_policy():
    identities = {model: model for model in TRIPLE.get_model_names()}
    fixed = Route(
        tiers=["small", {"model": "middle", "signal": "logprob", "threshold": 0.9}, "large"]
    )
    binding = PAIR.compute_binding(identities)
    assert BoundRoute(fixed, fixed.compute_binding(identities)).find_tolerance(binding) is None
    extended = BoundRoute(TRIPLE, TRIPLE.compute_binding(identities))
    assert extended.find_added_tiers(binding) == ("middle",)


def build_row(seq, verdict):
    example = TrainingExample(
        FeatureVector(), (DraftExample(verdict, cost_usd=0.05),), last_usd=1, content_hash=seq
    )
    stamp, selection = PlanVersion(1, 1, learning=True), AuditSelection(1.0, label=True)
    return AuditRow(seq, AuditResult(stamp, selection, label=example))


def test_agreements_that_overtake_pending_disagreements_certify_nothing():
    seqs = range(1, 251)
    rows = [build_row(seq, Verdict.AGREE) if seq % 5 else AuditRow(seq) for seq in seqs]
    step = advance_state(PAIR, "binding", None, rows, TrafficSnapshot(1.0))
    assert not step.issued
    stored = msgspec.json.decode(msgspec.json.encode(step.state), type=type(step.state))
    for verdict, is_certified in ((Verdict.DISAGREE, False), (Verdict.AGREE, True)):
        late_rows = [build_row(seq, verdict) for seq in seqs if not seq % 5]
        step = advance_state(PAIR, "binding", stored, late_rows, TrafficSnapshot(2.0))
        assert (bool(step.issued), step.state.campaign.race.example_count) == (is_certified, 250)


def test_learning_cap_goes_to_the_workload_with_the_best_return():
    simulation = run_simulation(PAIR, generate_label_cases(200, 0, {"small": 0.02}))
    state = get_workload(simulation).state
    assert get_workload(simulation).plan.allows_flex
    states = {
        name: msgspec.json.decode(msgspec.json.encode(state), type=type(state)) for name in "abc"
    }
    for needed_count, copy in zip((5000, 100, 50), states.values(), strict=True):
        copy.campaign.race.needed_count, copy.meter.label_usd = (
            needed_count,
            MovingAverage(0.002, 50),
        )
    states["c"].campaign.stage = CampaignStage.PROBING
    caps = allocate_learning(PAIR, states)
    assert caps == pytest.approx({"a": 1.02, "b": 1.6755, "c": 1.02})
    assert sum(caps.values()) / 3 <= PAIR.learning_cap


def test_state_size_is_bounded():
    cases = generate_label_cases(3000, 0, {"small": 0.05})
    simulation = run_simulation(PAIR, cases)
    trial = get_workload(simulation).state.campaign.race.tiers["small"].trial
    assert trial.tested_count > 300
    assert len(trial.tested_hashes) == 60
