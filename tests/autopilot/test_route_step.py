"""The pure step of a route with workloads, and the admission of discovered templates."""

from itertools import count
from random import Random
from string import ascii_lowercase

import pytest
from msgspec.structs import replace

from tests.autopilot.traffic import build_fixed_route, build_route
from tierwise.autopilot import workload_discovery
from tierwise.autopilot.compatibility import BoundRoute
from tierwise.autopilot.managed_route import ManagedRoute
from tierwise.autopilot.route_step import IDLE_TIMEOUT_S, advance_route, change_state, set_bypassed
from tierwise.autopilot.state import WHOLE_ROUTE, AuditRow, Incident, RouteState, TrafficSnapshot
from tierwise.autopilot.versions import pin_version, unpin_version
from tierwise.autopilot.workload_discovery import SampleLimiter, apply_discovery, run_discovery
from tierwise.core.audit_records import AuditResult, AuditSelection, ComparisonResult, Verdict
from tierwise.core.request import Request
from tierwise.routing.certificate import Certificate, CertifiedThresholds, FittedGate
from tierwise.routing.plan import build_policy
from tierwise.stats.detector import BreachDetector
from tierwise.workloads.fingerprint import compute_fingerprint
from tierwise.workloads.matcher import Matcher

SEQS = count()


def build_fingerprint(prompt, question="What is 2 + 2?"):
    messages = [{"role": "system", "content": prompt}, {"role": "user", "content": question}]
    return compute_fingerprint(Request.from_messages(messages))


def build_random_text(seed):
    rng = Random(seed)
    return " ".join("".join(rng.choices(ascii_lowercase, k=6)) for _ in range(rng.randint(10, 40)))


def compute_binding(route):
    return route.compute_binding({model: model for model in route.get_model_names()})


def build_certified_route():
    thresholds = {"": CertifiedThresholds({"small": 0.8}, 1000, 20)}
    gates = {"small": FittedGate({"type": "logprob"})}
    certificate = Certificate(compute_binding(build_route()), gates, thresholds, 0.6, 0.5)
    return build_route(certificate=certificate)


class RouteDriver:
    def __init__(self, route, state=None):
        self.route, self.now, self.events = route, 0.0, []
        self.configuration = BoundRoute(route, compute_binding(route))
        self.managed = ManagedRoute(state)
        self.run_step()

    def apply_update(self, update):
        self.managed = update.managed
        self.events += update.events

    def run_step(self, audits=(), usd_by_workload=None, **queue_figures):
        """Each workload in `usd_by_workload` has 100 requests with that baseline cost."""
        self.now += 1
        traffic = {
            key: TrafficSnapshot(self.now, 100, serving_usd=usd, top_tier_only_usd=usd)
            for key, usd in (usd_by_workload or {}).items()
        }
        snapshot = TrafficSnapshot(self.now, 100 * len(traffic), **queue_figures)
        self.apply_update(
            advance_route(self.configuration, self.managed, audits, snapshot, traffic)
        )

    def discover_workload(self, prompt, other_fingerprints=()):
        """Return the id of the template of `prompt`, whether or not it was admitted."""
        sample = [*[build_fingerprint(prompt)] * 20, *other_fingerprints]
        result = run_discovery({"unmatched": sample}, self.managed.templates)
        self.apply_update(apply_discovery(self.route, self.managed, result, self.now))
        return result.assignments["unmatched"][0]

    def add_verdicts(self, workload_id, verdict, audit_count):
        stamp, owner = self.managed.get_plan(workload_id).stamp, self.managed.get_owner(workload_id)
        judgement = ComparisonResult(verdict, "judge")
        result = AuditResult(stamp, AuditSelection(1.0), judgement, "small", 0.9)
        self.run_step([AuditRow(next(SEQS), result, owner) for _ in range(audit_count)])

    def is_serving(self, workload_id):
        return bool(build_policy(self.route, self.managed.get_plan(workload_id)).gates)


def test_step_replaces_only_workloads_with_news():
    driver = RouteDriver(build_route())
    active_id, _ = map(driver.discover_workload, ("Sort tickets.", "Write poems."))
    before = driver.managed.workloads
    driver.run_step(usd_by_workload={active_id: 1.0})
    assert [key for key, w in driver.managed.workloads.items() if w is not before[key]] == [
        active_id
    ]


def test_blindness_and_its_end_reach_idle_workloads():
    driver = RouteDriver(build_fixed_route(audit={"daily_usd": 1}))
    workload_id = driver.discover_workload("Sort tickets.")
    driver.run_step(audit_usd_today=1.0)
    assert not driver.is_serving(workload_id)
    driver.run_step()
    assert driver.is_serving(workload_id)
    assert [(e.kind, e.workload) for e in driver.events] == [("blind", ""), ("sighted", "")]


def test_whole_route_certificate_serves_new_workload_and_not_after_its_breach():
    driver = RouteDriver(build_certified_route())
    breached_id = driver.discover_workload("Sort tickets.")
    assert driver.is_serving(breached_id)
    driver.add_verdicts(breached_id, Verdict.DISAGREE, 40)
    later_id = driver.discover_workload("Write poems.")
    driver.run_step(usd_by_workload={breached_id: 1.0})
    assert (driver.is_serving(breached_id), driver.is_serving(later_id)) == (False, True)
    assert driver.managed.is_in_breach


def test_whole_route_pin_applies_to_every_workload_until_unpinned():
    driver = RouteDriver(build_certified_route())
    route, certificate = driver.route, driver.managed.state.certificate
    changes = (
        (True, lambda state: pin_version(route, state, certificate, 0)),
        (False, lambda state: unpin_version(route, state, 0)),
    )
    for is_pinned, change in changes:
        driver.apply_update(change_state(route, driver.managed, WHOLE_ROUTE, change, 0))
        driver.discover_workload(f"Sort tickets if {is_pinned}.")
        assert {w.state.pinned for w in driver.managed.workloads.values()} == {is_pinned}
        assert all(map(driver.is_serving, driver.managed.workloads))


def test_released_incident_holds_back_every_workload_until_cleared():
    route = build_fixed_route()
    incident, detector = Incident(0, "disagreement"), BreachDetector(open=True)
    driver = RouteDriver(
        route, RouteState(compute_binding(route), 0, incident=incident, detector=detector)
    )
    workload_id = driver.discover_workload("Sort tickets.")
    assert not any(map(driver.is_serving, driver.managed.workloads))
    driver.add_verdicts(workload_id, Verdict.AGREE, 200)
    assert all(map(driver.is_serving, driver.managed.workloads))


@pytest.mark.parametrize("build", [build_fixed_route, build_certified_route])
@pytest.mark.parametrize("other_count", [0, 60])
def test_new_workload_inherits_incident_of_its_catch_all(build, other_count):
    driver = RouteDriver(build())
    driver.add_verdicts("unmatched", Verdict.DISAGREE, 40)
    others = [build_fingerprint(f"{'x' * n} {'y' * n}") for n in range(1, other_count + 1)]
    workload_id = driver.discover_workload("Sort tickets.", others)
    assert not driver.is_serving(workload_id)
    assert driver.managed.workloads[workload_id].is_in_breach
    assert driver.managed.workloads["unmatched"].is_in_breach == bool(others)


def test_bypass_suspends_incident_and_resume_restores_it():
    driver = RouteDriver(build_fixed_route())
    driver.add_verdicts("no-template", Verdict.DISAGREE, 40)
    for is_bypassed in (True, False):
        driver.apply_update(
            set_bypassed(driver.route, driver.managed, "no-template", is_bypassed, 0)
        )
        driver.run_step(usd_by_workload={"no-template": 1.0})
        assert driver.managed.is_in_breach != is_bypassed
        assert (driver.managed.get_plan("no-template").label_rate == 0) == is_bypassed
        assert not driver.is_serving("no-template")


def test_bypassed_workload_stores_no_classifier_examples():
    driver = RouteDriver(build_route(["decider", "large"]))
    driver.managed.workloads["no-template"].state.taught = {"decider": {"classifier": {}}}
    for is_bypassed in (True, False):
        driver.apply_update(
            set_bypassed(driver.route, driver.managed, "no-template", is_bypassed, 0)
        )
        assert (driver.managed.get_plan("no-template").escalation_rate == 0) == is_bypassed


def test_unmatched_draws_examples_only_after_lasting_one_off_prompts():
    driver = RouteDriver(build_route())
    assert driver.managed.get_plan("no-template").label_rate > 0
    one_offs = [build_fingerprint(f"{'x' * n} {'y' * n}") for n in range(1, 401)]
    for sample_size, is_learning in ((399, False), (400, True)):
        driver.discover_workload("Sort tickets.", one_offs[:sample_size])
        assert (driver.managed.get_plan("unmatched").label_rate > 0) == is_learning


def test_catch_all_restarts_its_campaign_when_templates_take_much_of_it():
    driver = RouteDriver(build_route())
    one_offs = [build_fingerprint(f"{'x' * n} {'y' * n}") for n in range(1, 101)]
    driver.discover_workload("Sort tickets.", one_offs)
    assert driver.managed.get_plan("unmatched").stamp.campaign == 1
    driver.discover_workload("Write poems.", one_offs[:10])
    assert driver.managed.get_plan("unmatched").stamp.campaign == 2


def test_full_route_evicts_only_for_far_more_spend(monkeypatch):
    monkeypatch.setattr(workload_discovery, "MAX_WORKLOADS", 2)
    driver = RouteDriver(build_route())
    large_id, small_id = map(driver.discover_workload, ("Sort tickets.", "Write poems."))
    driver.run_step(usd_by_workload={large_id: 100.0, small_id: 1.0, "unmatched": 1.0})
    new_id = driver.discover_workload("Count words.")
    assert {t.id for t in driver.managed.templates} == {large_id, small_id}
    driver.run_step(usd_by_workload={"unmatched": 10.0})
    driver.discover_workload("Count words.")
    assert {t.id for t in driver.managed.templates} == {large_id, new_id}


def test_idle_workload_expires_unless_in_breach_or_the_clock_jumps():
    driver = RouteDriver(build_fixed_route())
    idle_id, breached_id = map(driver.discover_workload, ("Sort tickets.", "Write poems."))
    driver.add_verdicts(breached_id, Verdict.DISAGREE, 40)
    driver.now += 2 * IDLE_TIMEOUT_S
    driver.run_step()
    assert idle_id in driver.managed.workloads
    state = replace(driver.managed.state, uptime_s=2 * IDLE_TIMEOUT_S)
    driver.managed = replace(driver.managed, state=state)
    driver.run_step()
    assert [template.id for template in driver.managed.templates] == [breached_id]


def test_incident_of_retired_prompt_stops_alerting_until_its_next_request():
    driver = RouteDriver(build_fixed_route())
    retired_id = driver.discover_workload("Sort tickets.")
    driver.add_verdicts(retired_id, Verdict.DISAGREE, 40)
    for _ in range(7):
        assert driver.managed.is_in_breach
        driver.now += 3200
        driver.run_step(usd_by_workload={"no-template": 1.0})
    assert (driver.managed.is_in_breach, driver.is_serving(retired_id)) == (False, False)
    driver.run_step(usd_by_workload={retired_id: 1.0})
    assert [event.kind for event in driver.events] == ["breach", "resolved", "breach"]


def test_sample_limiter_bounds_each_catch_all_separately():
    limiter = SampleLimiter()
    assert sum(limiter.acquire_token("unmatched", 0) for _ in range(100_000)) == 600
    assert sum(limiter.acquire_token("unmatched", 1) for _ in range(100)) == 10
    assert limiter.acquire_token("no-template", 1)


def test_discovery_leaves_requests_in_bypassed_generic_workload_until_resumed():
    driver, system_prompt = RouteDriver(build_fixed_route()), "You are a helpful assistant."
    parent_id = driver.discover_workload(system_prompt)
    instructions = "Translate the following product description into plain French for our store:"
    requests = [
        Request.from_messages(
            [
                {"role": "system", "content": system_prompt},
                {"role": "user", "content": f"{instructions}\n\n{build_random_text(index)}"},
            ]
        )
        for index in range(100)
    ]
    sample = list(map(Matcher(driver.managed.templates).compute_fingerprint, requests))
    for is_bypassed in (True, False):
        driver.apply_update(set_bypassed(driver.route, driver.managed, parent_id, is_bypassed, 1))
        result = run_discovery({parent_id: sample}, driver.managed.templates)
        driver.apply_update(apply_discovery(driver.route, driver.managed, result, 1))
        workload_id = Matcher(driver.managed.templates).assign_request(requests[0])
        assert (workload_id == parent_id, driver.is_serving(workload_id)) == (
            is_bypassed,
            not is_bypassed,
        )
