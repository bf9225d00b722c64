"""Autopilot's simulation of one workload, with the worker's training on stored text."""

from msgspec.structs import replace

from benchmarks.autopilot.simulation import Simulation
from tierwise.auditing.audit import run_audit
from tierwise.auditing.examples import hash_request_content
from tierwise.autopilot.learning.local_training import TrainingSchedule, install_signals
from tierwise.core.audit_records import AuditResult
from tierwise.core.commands import run_flow
from tierwise.core.units import DAY_S
from tierwise.routing.cascade import Policy
from tierwise.routing.certificate import UNGROUPED
from tierwise.routing.plan import build_policy
from tierwise.routing.route import Route
from tierwise.training.local_signals import AuditedRequest, fit_local_signals


class TrainingSimulation(Simulation):
    """It has no daily audit budget."""

    def __init__(self, route: Route, seed: int = 0) -> None:
        self.audited: list[AuditedRequest] = []
        self._schedule = TrainingSchedule()
        super().__init__(route, seed)

    def get_policy(self) -> Policy:
        if UNGROUPED not in self._policies:
            self._policies[UNGROUPED] = build_policy(self.route, self.plan)
        return self._policies[UNGROUPED]

    def _run_step(self) -> None:
        super()._run_step()
        if self._schedule.is_due(self.route, self.state):
            job = self._schedule.start_job(self.route, self.state)
            if signals := fit_local_signals(job, self.audited):
                self.apply_step(install_signals(self.route, self.state, signals, self.now))

    def _run_audits(self) -> list[AuditResult]:
        self.usd_by_day.setdefault(int(self.now // DAY_S), 0.0)
        results = []
        while self._queue:
            at, case, sample = self._queue.popleft()
            sample = replace(sample, content_hash=hash_request_content(case.request))
            flow = run_audit(self.route, self.plan, sample, self.random.random())
            output = run_flow(flow, case.perform_call)
            result, drafts, references = output.result, output.drafts, output.references
            results.append(result)
            self.audited.append(
                AuditedRequest(at, case.request, sample.decision, result, drafts, references)
            )
            if result.label:
                self.labels.setdefault(result.stamp.campaign, []).append(result.label)
        self._audit_usd.append((len(self.responses), sum(result.cost_usd for result in results)))
        return results
