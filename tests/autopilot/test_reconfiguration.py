"""Configuration edits and renames, through the supervisor and a real database."""

import asyncio
import hashlib
import json

import aiohttp
import msgspec
import pytest
from msgspec.structs import replace

from tests.support import audit_rows
from tierwise.autopilot.learning.fit_job import FitResult
from tierwise.autopilot.learning.lifecycle import issue_certificate
from tierwise.autopilot.transition import StateTransition
from tierwise.config.schema import Config
from tierwise.core.audit_records import AuditSelection, FeatureVector, TrainingExample
from tierwise.core.errors import UsageError
from tierwise.routing.binding_format import JUDGE_PROMPT_FORMAT_1
from tierwise.routing.certificate import Certificate, CertifiedThresholds, FittedGate
from tierwise.routing.plan import get_effective_plan
from tierwise.runtime.runtime_config import RuntimeConfig
from tierwise.store import audit_queue, audit_results, ledger, routes
from tierwise.store.engine import tables
from tierwise.store.engine.migrate import open_database
from tierwise.workers import supervisor
from tierwise.workers.trainer import GateTrainer
from tierwise.workers.version_control import GateVersionManager
from tierwise.workloads.matcher import format_catch_all_id

WORKLOAD = "no-template"
MODELS = {
    name: {"url": "http://127.0.0.1/v1", "model": name, "price": {"input": 1, "output": 1}}
    for name in ("small", "other", "large")
}
AUTOPILOT = {"tiers": [{"model": "small", "signal": "logprob"}, "large"], "tolerance": 0.1}


def create_fixed_route(model="small", threshold=0.8, **settings):
    tier = {"model": model, "signal": "logprob", "threshold": threshold}
    return {"tiers": [tier, "large"], "tolerance": 0.1, **settings}


def create_certificate(route, labels=1000, disagreements=20, threshold=0.8):
    config = Config(models=MODELS, routes={"auto": route})
    gates = {"small": FittedGate({"type": "logprob"})}
    thresholds = {"": CertifiedThresholds({"small": threshold}, labels, disagreements)}
    return Certificate(config.compute_binding(config.routes["auto"]), gates, thresholds, 0.6, 0.5)


class Installation:
    def __init__(self, database):
        self.database = database
        self.supervisor = supervisor.RouteSupervisor(database, lambda: self.deployment)

    def deploy(self, **named):
        async def create_deployment():
            async with aiohttp.ClientSession() as session:
                return RuntimeConfig(Config(models=MODELS, routes=named), session)

        self.deployment = asyncio.run(create_deployment())
        self.step_routes()

    def step_routes(self):
        asyncio.run(self.supervisor.update_routes(self.deployment))

    def get_state(self, name="auto"):
        """Return the state that controls WORKLOAD."""
        managed = self.supervisor.states[name]
        return managed.get_state(managed.get_owner(WORKLOAD))

    def get_compiled_plan(self, name="auto"):
        return self.deployment.routes[name].get_compiled_plan(WORKLOAD)

    def get_version(self, name="auto"):
        return self.get_compiled_plan(name).version

    def is_serving(self, name="auto"):
        return bool(self.get_compiled_plan(name).get_policy("").gates)

    def certify(self, name="auto", owner=WORKLOAD, **evidence):
        compiled_route = self.deployment.routes[name]
        certificate = create_certificate(AUTOPILOT, **evidence)

        def add_certificate(state):
            transition = StateTransition(compiled_route.route, state, state.stepped_at)
            issue_certificate(transition, replace(certificate, binding=compiled_route.binding))
            return transition.build_result()

        supervisor.change_current_state(self.database, compiled_route, owner, add_certificate)
        self.step_routes()

    def create_audit(self, verdict, name="auto", **fields):
        entry, sample = audit_rows.build_audited_request(verdict, route=name)
        compiled_plan = self.get_compiled_plan(name)
        fallback = replace(sample.fallback, stamp=compiled_plan.plan.stamp, **fields)
        sample = replace(sample, fallback=fallback, workload=compiled_plan.owner)
        return replace(entry, workload=WORKLOAD), sample

    def store_audits(self, verdict, count, name="auto", **fields):
        audits = [self.create_audit(verdict, name, **fields) for _ in range(count)]
        audit_rows.store_audits(self.database, audits)
        self.step_routes()

    def open_incident(self, name="auto"):
        self.store_audits("disagree", 40, name)
        assert self.get_state(name).incident


@pytest.fixture
def installation(database_url, monkeypatch):
    # One process makes every edit here, so there is no rolling deployment to wait for.
    monkeypatch.setattr("tierwise.autopilot.step._HANDOVER_TIMEOUT_S", 0)
    database = open_database(database_url)
    yield Installation(database)
    database.close()


def test_binding_is_digest_of_sorted_settings():
    route = Config(models=MODELS, routes={"auto": AUTOPILOT}).routes["auto"]
    identities = {"small": "s", "large": "l"}
    bound = {
        "models": identities,
        "tiers": [tier.model_dump(mode="json", exclude_none=True) for tier in route.tiers],
        "compare": route.audit.compare.model_dump(mode="json", exclude_none=True),
        "labels": [["large"], "large", JUDGE_PROMPT_FORMAT_1],
        "tolerance": 0.1,
        "groups": [],
    }
    expected = hashlib.sha256(json.dumps(bound, sort_keys=True).encode()).hexdigest()[:16]
    assert route.compute_binding(identities) == expected
    assert route.find_bound_tolerance(identities, expected) == 0.1


def test_edits_that_keep_cheap_model_keep_incident_open(installation):
    installation.deploy(auto=create_fixed_route())
    installation.open_incident()
    edits = [
        {"tolerance": 0.01},
        {"tolerance": 0.5},
        {"threshold": 0.5},
        {"groups": ["billing"]},
        {"audit": {"judge": "other"}},
        {"audit": {"reference": "other"}},
        {},
    ]
    for edit in edits:
        installation.deploy(auto=create_fixed_route(**edit))
        assert (bool(installation.get_state().incident), installation.is_serving()) == (
            True,
            False,
        ), edit
    for _ in range(2):  # the edit to `groups` extended the incident to the whole route
        installation.store_audits("agree", 200)
    assert installation.is_serving()


def test_new_group_does_not_escape_incident(installation):
    installation.deploy(auto=create_fixed_route())
    installation.open_incident()
    installation.deploy(auto=create_fixed_route(groups=["billing"]))
    plan = installation.deployment.routes["auto"].get_plan(format_catch_all_id(WORKLOAD, "billing"))
    assert plan.alarm == "breach"


def test_replica_with_other_binding_keeps_alarm(installation):
    installation.deploy(auto=create_fixed_route())
    installation.open_incident()
    assert get_effective_plan("other", installation.get_compiled_plan().plan).alarm == "breach"


def test_replacing_model_closes_incident_and_undoing_reopens_it(installation):
    installation.deploy(auto=create_fixed_route())
    installation.open_incident()
    installation.deploy(auto=create_fixed_route("other"))
    assert installation.is_serving()
    installation.deploy(auto=create_fixed_route(tolerance=0.05))
    assert (bool(installation.get_state().incident), installation.is_serving()) == (True, False)


@pytest.mark.parametrize("edit", [{}, {"tolerance": 0.05}, {"groups": ["billing"]}])
def test_incident_follows_renamed_route(installation, edit):
    installation.deploy(auto=create_fixed_route())
    installation.open_incident()
    installation.deploy(renamed=create_fixed_route(**edit), unrelated=create_fixed_route("other"))
    assert (installation.is_serving("renamed"), installation.is_serving("unrelated")) == (
        False,
        True,
    )


def test_incident_follows_swapped_names(installation):
    installation.deploy(first=create_fixed_route(), second=create_fixed_route("other"))
    installation.open_incident("first")
    installation.deploy(first=create_fixed_route("other"), second=create_fixed_route())
    assert (installation.is_serving("first"), installation.is_serving("second")) == (True, False)


def test_certificate_and_labels_follow_rename_and_incident_follows_its_undo(installation):
    installation.deploy(auto=AUTOPILOT)
    installation.certify()
    installation.store_audits("agree", 3, label=TrainingExample(FeatureVector(), ()))
    installation.deploy(renamed=AUTOPILOT)
    assert (
        installation.get_version("renamed"),
        installation.get_state("renamed").campaign.labels,
    ) == (1, 3)
    with installation.database.open_connection() as connection:
        assert len(audit_results.read_examples(connection, "renamed", 1, 10, WORKLOAD)) == 3
        assert len(routes.read_versions(connection, "renamed")) == 1
    installation.open_incident("renamed")
    installation.deploy(auto=AUTOPILOT)
    assert (bool(installation.get_state().incident), installation.get_version()) == (True, None)


def test_copy_of_configured_route_starts_with_no_state(installation):
    installation.deploy(auto=AUTOPILOT)
    installation.certify()
    installation.deploy(auto=AUTOPILOT, copy=AUTOPILOT)
    assert (installation.get_version(), installation.get_version("copy")) == (1, None)


@pytest.mark.parametrize(
    ("tolerance", "expected_version"), [(0.2, 1), (0.1234, 1), (0.05, 1), (0.025, None)]
)
def test_certificate_survives_tolerance_that_its_evidence_satisfies(
    installation, tolerance, expected_version
):
    installation.deploy(auto=AUTOPILOT)
    installation.certify(labels=1000, disagreements=20)
    installation.deploy(auto=AUTOPILOT | {"tolerance": tolerance})
    assert installation.get_version() == expected_version
    [version] = GateVersionManager(
        installation.database, installation.deployment.config, None
    ).list_versions()
    assert version.standing == ("current" if expected_version else "stale")


def test_labels_survive_change_of_tolerance(installation):
    installation.deploy(auto=AUTOPILOT)
    installation.store_audits("agree", 3, label=TrainingExample(FeatureVector(), ()))
    installation.deploy(auto=AUTOPILOT | {"tolerance": 0.05})
    assert installation.get_state().campaign.labels == 3


@pytest.mark.parametrize("edit", [{"tolerance": 0.01}, {"audit": {"judge": "other"}}])
def test_undoing_edit_restores_certificate_and_pin(installation, edit):
    installation.deploy(auto=AUTOPILOT)
    installation.certify()
    GateVersionManager(installation.database, installation.deployment.config, None).pin_version(1)
    installation.deploy(auto=AUTOPILOT | edit)
    assert installation.get_version() is None
    installation.deploy(auto=AUTOPILOT)
    assert (installation.get_version(), installation.get_state().pinned) == (1, True)


def test_undoing_edit_does_not_restore_withdrawn_certificate(installation):
    installation.deploy(auto=AUTOPILOT)
    installation.certify()
    installation.deploy(auto=AUTOPILOT | {"tolerance": 0.2})
    installation.open_incident()
    installation.certify(labels=100, disagreements=8, threshold=0.9)
    assert (installation.get_state().incident, installation.get_version()) == (None, 2)
    installation.deploy(auto=AUTOPILOT)
    assert installation.get_version() is None


def test_certificate_file_serves_looser_tolerance_and_never_after_breach(installation):
    route = AUTOPILOT | {"certificate": msgspec.to_builtins(create_certificate(AUTOPILOT))}
    installation.deploy(auto=route | {"tolerance": 0.15})
    assert installation.is_serving()
    installation.open_incident()
    for edited in (route, AUTOPILOT | {"tiers": ["other", "large"]}, route):
        installation.deploy(auto=edited)
        assert not installation.is_serving()
    assert installation.get_state().incident


def test_pending_label_defers_fit_but_not_later_verdicts(installation):
    installation.deploy(auto=AUTOPILOT)
    fields = {
        "label": TrainingExample(FeatureVector(), ()),
        "selection": AuditSelection(1.0, label=True),
    }
    entry, sample = installation.create_audit("agree", **fields)
    ledger.record_entries(installation.database, [entry], [sample], {})
    with installation.database.begin_transaction() as connection:
        [lease] = audit_queue.lease_audits(connection, "auto", 1, None, entry.at)
    installation.store_audits("agree", 3, **fields)
    assert installation.get_state().campaign.labels == 3
    with installation.database.begin_transaction() as connection:
        assert audit_results.has_unapplied_example(connection, "auto", 1, 3, WORKLOAD)
        audit_queue.finish_attempts(
            connection, "test", [audit_queue.AuditAttempt(lease, lease.fallback)], entry.at
        )
    installation.step_routes()
    assert installation.get_state().campaign.labels == 4
    with installation.database.open_connection() as connection:
        assert not audit_results.has_unapplied_example(connection, "auto", 1, 3, WORKLOAD)


def test_exception_in_one_route_does_not_stop_supervisor(installation):
    named = {"first": create_fixed_route("other"), "second": create_fixed_route()}
    installation.deploy(**named)
    with installation.database.begin_transaction() as connection:
        corrupt = tables.routes.update().where(tables.routes.c.name == "first")
        connection.execute(corrupt.values(state="[]"))
    installation.supervisor = supervisor.RouteSupervisor(
        installation.database, lambda: installation.deployment
    )
    installation.deploy(**named)
    assert (installation.is_serving("first"), installation.is_serving("second")) == (False, True)
    installation.open_incident("second")
    assert installation.supervisor.is_database_up


def test_exception_in_one_route_does_not_stop_trainer(installation, monkeypatch):
    installation.deploy(first=AUTOPILOT, second=AUTOPILOT)
    for name in ("first", "second"):
        installation.get_state(name).campaign.race.backlog_count = 10_000
    fit_count = 0

    async def fit_after_first_failure(function, job, labels):
        nonlocal fit_count
        fit_count += 1
        if fit_count == 1:
            raise MemoryError
        return FitResult(job.campaign, job.look)

    monkeypatch.setattr("tierwise.workers.trainer.run_in_subprocess", fit_after_first_failure)
    asyncio.run(
        GateTrainer(
            installation.database, lambda: installation.deployment, installation.supervisor
        ).job.run_iteration()
    )
    assert [installation.get_state(n).campaign.fit_count for n in ("first", "second")] == [0, 1]


def test_supervisor_counts_abstentions_as_drop_in_acceptance(installation):
    installation.deploy(auto=AUTOPILOT)
    installation.certify()
    entries = [
        replace(
            audit_rows.build_audited_request()[0],
            tier="large",
            reason="abstained",
            cheap=False,
            workload=WORKLOAD,
        )
        for _ in range(500)
    ]
    ledger.record_entries(installation.database, entries, [], {})
    installation.step_routes()
    with installation.database.open_connection() as connection:
        kinds = [event.kind for event in routes.read_latest_events(connection, "auto", 2)]
    assert (kinds, installation.is_serving()) == (["learning", "acceptance_dropped"], True)


def test_added_tier_keeps_certificate_and_resumes_learning(installation):
    installation.deploy(auto=AUTOPILOT)
    installation.certify()
    installation.deploy(auto=AUTOPILOT | {"tiers": ["other", *AUTOPILOT["tiers"]]})
    assert (installation.get_version(), installation.is_serving()) == (1, True)
    assert installation.get_state().campaign.stage == "learning"


def test_gates_commands_need_workload_only_where_ambiguous(installation):
    installation.deploy(auto=AUTOPILOT)
    for owner in (WORKLOAD, "unmatched", WORKLOAD):
        installation.certify(owner=owner)

    def open_gates(workload=None):
        return GateVersionManager(
            installation.database, installation.deployment.config, None, workload
        )

    with pytest.raises(UsageError, match="set --workload to one of no-template, unmatched"):
        open_gates().roll_back_version()
    with pytest.raises(UsageError, match="no version 2 for workload `no-template`"):
        open_gates(WORKLOAD).pin_version(2)
    open_gates(WORKLOAD).roll_back_version()
    assert [(v.workload, v.standing) for v in open_gates().list_versions()] == [
        (WORKLOAD, "pinned"),
        ("unmatched", "current"),
        (WORKLOAD, "earlier"),
    ]
    open_gates().unpin_version()
    assert [v.standing for v in open_gates(WORKLOAD).list_versions()] == ["current", "earlier"]
