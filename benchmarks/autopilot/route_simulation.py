"""A route with workloads, and no sockets or database: the product's matcher, discovery and step."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from random import Random
from typing import NamedTuple

from tierwise.auditing.audit import AuditSample, run_audit
from tierwise.auditing.examples import hash_request_content
from tierwise.autopilot import workload_discovery
from tierwise.autopilot.compatibility import BoundRoute
from tierwise.autopilot.learning.gate_trials import get_due_fit_job
from tierwise.autopilot.learning.local_training import TrainingSchedule, install_signals
from tierwise.autopilot.managed_route import ManagedRoute, RouteUpdate
from tierwise.autopilot.route_step import advance_route, change_state
from tierwise.autopilot.state import AuditRow, RouteEvent, TrafficSnapshot
from tierwise.autopilot.step import finish_fit
from tierwise.core.audit_records import TrainingExample
from tierwise.core.commands import Call, CallPurpose, Outcome, run_flow
from tierwise.core.decision import Decision
from tierwise.core.request import Request
from tierwise.routing.cascade import REJECTION_REASONS, Policy, run_cascade
from tierwise.routing.certificate import Certificate
from tierwise.routing.plan import Plan, build_policy, get_effective_plan
from tierwise.routing.route import Route
from tierwise.routing.sampling import SamplingFactors, draw_selection
from tierwise.training.campaign import run_fit_job
from tierwise.training.local_signals import AuditedRequest, fit_local_signals
from tierwise.workloads.fingerprint import Fingerprint
from tierwise.workloads.matcher import Matcher

_DISCOVERY_BACKOFF_S = 60  # longer than the server's, to save CPU


class RouteCase(NamedTuple):
    task: str  # hidden from the product
    request: Request
    outcomes: Mapping[str, Outcome]  # by tier
    losses: Mapping[str, int]  # by cheap tier: the true loss against the last tier
    judge: Callable[[Call], Outcome]


class RequestRecord(NamedTuple):
    task: str
    workload: str
    loss: int | None  # None unless a cheap tier served it
    reason: str
    serving_usd: float
    audit_usd: float
    baseline_usd: float


class _CompiledPlan(NamedTuple):
    plan: Plan
    policy: Policy
    factors: SamplingFactors


def compute_saving(records: Iterable[RequestRecord]) -> float:
    """Return the net saving, by the cost of the calls that the simulated upstream received."""
    costs = [(record.serving_usd + record.audit_usd, record.baseline_usd) for record in records]
    return 1 - sum(spent for spent, _ in costs) / sum(baseline for _, baseline in costs)


class RouteSimulation:
    """Audit results reach autopilot every `batch` requests, and a fit takes one more batch."""

    def __init__(self, route: Route, seed: int = 0, batch: int = 25, per_second: float = 10):
        self.random, self.batch, self.per_second = Random(seed), batch, per_second
        self.now = 0.0
        self.managed, self.matcher = ManagedRoute(), Matcher()
        self.records: list[RequestRecord] = []
        self.events: list[tuple[int, RouteEvent]] = []  # each with its request count
        self.versions: list[Certificate] = []
        self.fit_count = 0
        self._audits: list[AuditRow] = []
        self._examples: defaultdict[tuple[str, int], list[TrainingExample]] = defaultdict(list)
        self._audited: defaultdict[str, list[AuditedRequest]] = defaultdict(list)
        self._schedules: defaultdict[str, TrainingSchedule] = defaultdict(TrainingSchedule)
        self._fingerprints: defaultdict[str, list[Fingerprint]] = defaultdict(list)
        self._new_fingerprint_counts: defaultdict[str, int] = defaultdict(int)
        self._sample_limiter = workload_discovery.SampleLimiter()
        self._compiled_plans: dict[str, _CompiledPlan] = {}
        self._stepped_count, self._discovery_due_at = 0, 0.0
        self.configure_route(route)

    def configure_route(self, route: Route) -> None:
        binding = route.compute_binding({model: model for model in route.get_model_names()})
        self.route, self._configuration = route, BoundRoute(route, binding)
        self._compiled_plans.clear()
        self._run_step(is_reloaded=True)

    def serve_cases(self, cases: Iterable[RouteCase]) -> list[RequestRecord]:
        start = len(self.records)
        for case in cases:
            self._serve_case(case)
            if len(self.records) % self.batch == 0:
                self._run_fits()
                self._run_step()
                self._train_classifiers()
                self._run_discovery()
        return self.records[start:]

    def decide_case(self, case: RouteCase) -> tuple[str, Decision]:
        """Return the workload and the decision under the current plans, and change nothing."""
        workload = self.matcher.assign_request(case.request)
        policy = self._compile_plan(workload).policy
        return workload, run_flow(run_cascade(policy, case.request), partial(_call, case, []))

    def _compile_plan(self, workload: str) -> _CompiledPlan:
        plan = get_effective_plan(self._configuration.binding, self.managed.get_plan(workload))
        compiled = self._compiled_plans.get(workload)
        if compiled is None or (compiled.plan is not plan and compiled.plan != plan):
            compiled = _CompiledPlan(plan, build_policy(self.route, plan), plan.sampling_factors)
            self._compiled_plans[workload] = compiled
        return compiled

    def _serve_case(self, case: RouteCase) -> None:
        self.now += 1 / self.per_second
        route, request, serving_costs, audit_usd = self.route, case.request, [], 0.0
        workload = self.matcher.assign_request(request)
        needs_samples = self.matcher.needs_samples(workload)
        if needs_samples and self._sample_limiter.acquire_token(workload, self.now):
            sample = self._fingerprints[workload]
            sample.append(self.matcher.compute_fingerprint(request))
            del sample[: -workload_discovery.MAX_SAMPLE_SIZE]
            self._new_fingerprint_counts[workload] += 1
        plan, policy, factors = self._compile_plan(workload)
        decision = run_flow(run_cascade(policy, request), partial(_call, case, serving_costs))
        score = decision.served.score.value if decision.cheap else None
        if selection := draw_selection(route.audit, factors, score, self.random.random()):
            content_hash = hash_request_content(request, self.matcher.templates.get(workload))
            sample = AuditSample(request, decision, selection, plan.stamp, "", content_hash)
            audit_costs: list[float] = []
            flow = run_audit(route, plan, sample, self.random.random())
            output = run_flow(flow, partial(_call, case, audit_costs))
            result = output.result
            owner, audit_usd = self.managed.get_owner(workload), sum(audit_costs)
            self._audits.append(AuditRow(len(self.records), result, owner))
            self._audited[owner].append(
                AuditedRequest(
                    self.now, request, decision, result, output.drafts, output.references
                )
            )
        self.records.append(
            RequestRecord(
                case.task,
                workload,
                case.losses[decision.served.tier] if decision.cheap else None,
                decision.served.reason,
                sum(serving_costs),
                audit_usd,
                case.outcomes[route.last_model].cost_usd,
            )
        )

    def _apply_update(self, update: RouteUpdate) -> None:
        self.managed = update.managed
        self.events += [(len(self.records), event) for event in update.events]
        self.versions += update.issued

    def _run_step(self, is_reloaded: bool = False) -> None:
        records, self._stepped_count = self.records[self._stepped_count :], len(self.records)
        audits, self._audits = self._audits, []
        for audit in audits:
            if example := audit.result.label:
                self._examples[audit.workload, audit.result.stamp.campaign].append(example)
        by_workload = defaultdict(list)
        for record in records:
            by_workload[record.workload].append(record)
        traffic = {key: self._build_snapshot(rows) for key, rows in by_workload.items()}
        self._apply_update(
            advance_route(
                self._configuration,
                self.managed,
                audits,
                self._build_snapshot(records),
                traffic,
                self.versions,
                is_reloaded=is_reloaded,
            )
        )

    def _build_snapshot(self, records: list[RequestRecord]) -> TrafficSnapshot:
        return TrafficSnapshot(
            self.now,
            len(records),
            sum(record.loss is not None for record in records),
            sum(record.serving_usd for record in records),
            sum(record.baseline_usd for record in records),
            sum(record.reason in REJECTION_REASONS for record in records),
        )

    def _run_fits(self) -> None:
        for owner, state in self.managed.get_learning_states().items():
            if job := get_due_fit_job(self.route, state):
                result = run_fit_job(job, self._examples[owner, job.campaign][: job.labels])
                self.fit_count += 1
                change = partial(finish_fit, self.route, result=result, now=self.now)
                self._apply_update(change_state(self.route, self.managed, owner, change, self.now))

    def _train_classifiers(self) -> None:
        for owner, state in self.managed.get_learning_states().items():
            if not self._schedules[owner].is_due(self.route, state):
                continue
            job = self._schedules[owner].start_job(self.route, state)
            if signals := fit_local_signals(job, self._audited[owner]):
                change = partial(install_signals, self.route, signals=signals, now=self.now)
                self._apply_update(change_state(self.route, self.managed, owner, change, self.now))

    def _run_discovery(self) -> None:
        """As in the server, a large sample in which it finds nothing delays the next run."""
        if self.now < self._discovery_due_at:
            return
        samples = {
            key: sample
            for key, sample in self._fingerprints.items()
            if workload_discovery.is_discovery_due(len(sample), self._new_fingerprint_counts[key])
        }
        if not samples:
            return
        result = workload_discovery.run_discovery(samples, self.managed.templates)
        self._apply_update(
            workload_discovery.apply_discovery(self.route, self.managed, result, self.now)
        )
        if result.templates:
            self.matcher = Matcher(self.managed.templates)
            self._sample_limiter = workload_discovery.SampleLimiter()
        elif max(map(len, samples.values())) >= workload_discovery.MAX_SAMPLE_SIZE:
            self._discovery_due_at = self.now + _DISCOVERY_BACKOFF_S
        for key, sample in samples.items():
            self._new_fingerprint_counts[key] = 0
            self._fingerprints[key] = [
                fingerprint
                for fingerprint, workload in zip(sample, result.assignments[key], strict=True)
                if workload == key or workload not in self.matcher.templates
            ]


def _call(case: RouteCase, costs: list[float], call: Call) -> Outcome:
    outcome = case.judge(call) if call.purpose == CallPurpose.JUDGE else case.outcomes[call.model]
    costs.append(outcome.cost_usd)
    return outcome
