"""One workload's campaign on logged calls. Autopilot decides; the caller makes the calls."""

from collections import deque
from collections.abc import Sequence
from enum import StrEnum
from random import Random

from msgspec.structs import replace
from threadpoolctl import threadpool_limits

from tierwise.auditing.audit import AuditOutput, AuditSample, run_audit
from tierwise.auditing.examples import hash_request_content
from tierwise.autopilot.compatibility import BoundRoute
from tierwise.autopilot.learning.campaign_state import CampaignStage
from tierwise.autopilot.learning.gate_trials import get_due_fit_job
from tierwise.autopilot.learning.local_training import TrainingSchedule, install_signals
from tierwise.autopilot.learning.trial import is_ungated
from tierwise.autopilot.state import RouteState, StepResult, TrafficSnapshot
from tierwise.autopilot.step import advance_state, finish_fit
from tierwise.core.audit_records import AuditResult, AuditSelection, TrainingExample
from tierwise.core.commands import Flow
from tierwise.core.decision import Attempt, AttemptReason, Decision
from tierwise.lab.estimate.spool import LoggedCall
from tierwise.lab.estimate.workloads import LoggedWorkload
from tierwise.stats.certificates import compute_min_distinct_count
from tierwise.training.campaign import run_fit_job
from tierwise.training.local_signals import AuditedRequest, fit_local_signals

_SELECTION = AuditSelection(1.0, label=True)
_MAX_TRAINING_BYTES = 16 * 2**20  # of the requests kept for a decider or a classifier
_NOW = 0.0  # no decision here depends on time


class StopCause(StrEnum):
    DECIDED = "decided"  # further examples would cost more than they could save
    TOO_FEW_REQUESTS = "too_few_requests"
    UNMATCHED = "unmatched"
    LOG_EXHAUSTED = "log_exhausted"
    NO_DRAFTS = "no_drafts"
    SPEND_CAP = "spend_cap"
    CALLS_FAILED = "calls_failed"


def get_skip_cause(workload: LoggedWorkload, tolerance: float) -> StopCause | None:
    """Return why no number of drafts could certify `workload`, or None."""
    if not workload.may_learn:
        return StopCause.UNMATCHED
    if workload.request_count < compute_min_distinct_count(tolerance):
        return StopCause.TOO_FEW_REQUESTS
    return None


class LogCampaign:
    def __init__(self, configuration: BoundRoute, workload: LoggedWorkload) -> None:
        self.workload, self.route = workload, configuration.route
        self.stop_cause = get_skip_cause(workload, self.route.tolerance)
        self.sampled_count = 0
        self._configuration = configuration
        self._examples: list[TrainingExample] = []
        self._audited: deque[AuditedRequest] = deque()
        self._audited_bytes, self._schedule = 0, TrainingSchedule()
        # The baseline cost of the sampled calls, by the tiers that could not draft them.
        self._sampled_usd: dict[frozenset[str], float] = {}
        self.state = RouteState(configuration.binding, _NOW, workload=workload.id)
        # The whole workload is the horizon over which autopilot expects examples to be repaid.
        cost_usd = workload.baseline_usd
        self._advance_state(
            [],
            TrafficSnapshot(
                _NOW, workload.request_count, serving_usd=cost_usd, top_tier_only_usd=cost_usd
            ),
        )

    @property
    def is_learning(self) -> bool:
        return self.state.campaign.stage == CampaignStage.LEARNING

    def build_audit(self, index: int, call: LoggedCall) -> Flow[AuditOutput]:
        """Audit `call` as if the last tier had just served it, so that tier is never called."""
        workload = self.workload
        sample = AuditSample(
            call.request,
            self._build_decision(call),
            _SELECTION,
            self._plan.stamp,
            workload.group,
            hash_request_content(call.request, workload.template),
        )
        plan = replace(self._plan, noise_rate=0.0)
        # A seeded draw repeats the judge's orders, so a resumed run finds its verdicts cached.
        return run_audit(self.route, plan, sample, Random(index).random())

    def add_results(self, results: Sequence[tuple[LoggedCall, AuditOutput | None]]) -> None:
        """An output is None for a call that no cheap tier may serve."""
        all_tiers = frozenset(tier.model for tier in self.route.cheap_tiers)
        for call, output in results:
            failed_tiers = all_tiers
            if output:
                self._keep_text(call, output)
            if output and (example := output.result.label):
                drafts = zip(example.tiers, example.drafts, strict=True)
                failed_tiers = frozenset(tier for tier, draft in drafts if draft.is_failed)
                self._examples.append(example)
            previous_usd = self._sampled_usd.get(failed_tiers, 0.0)
            self._sampled_usd[failed_tiers] = previous_usd + call.outcome.cost_usd
        self.sampled_count += len(results)
        self._advance_state(
            [output.result for _, output in results if output], TrafficSnapshot(_NOW)
        )

    def is_fit_due(self) -> bool:
        return bool(get_due_fit_job(self.route, self.state)) or self._is_local_fit_due()

    def run_fit(self) -> None:
        """Fit the gates if that is due, and otherwise the decider and the classifier."""
        route, state = self.route, self.state
        with threadpool_limits(1):  # as in the proxy's trainer
            if job := get_due_fit_job(route, state):
                result = run_fit_job(job, self._examples[: job.labels])
                self._apply_step(finish_fit(route, state, result, _NOW))
                return
            local_job = self._schedule.start_job(route, state)
            if signals := fit_local_signals(local_job, list(self._audited)):
                self._apply_step(install_signals(route, state, signals, _NOW))

    def finish_campaign(self, cause: StopCause) -> None:
        self.stop_cause, self._examples = cause, []
        self._audited.clear()

    def compute_saving(self) -> float:
        """Return the certificate's net saving, less the calls that its tiers cannot serve."""
        if (certificate := self.state.certificate) is None:
            return 0.0
        total_usd = sum(self._sampled_usd.values())
        unserved_usd = sum(
            usd for tiers, usd in self._sampled_usd.items() if certificate.gates.keys() <= tiers
        )
        return certificate.saving * (1 - unserved_usd / total_usd if total_usd else 1.0)

    def _build_decision(self, call: LoggedCall) -> Decision:
        served = Attempt(self.route.last_model, AttemptReason.LEARNING, call.outcome)
        return Decision((served,), cheap=False)

    def _keep_text(self, call: LoggedCall, output: AuditOutput) -> None:
        drafts = {
            tier: replace(draft, body=None, logprobs=None) for tier, draft in output.drafts.items()
        }
        decision = self._build_decision(call)
        self._audited.append(
            AuditedRequest(_NOW, call.request, decision, output.result, drafts, output.references)
        )
        self._audited_bytes += call.request.size_bytes
        while self._audited_bytes > _MAX_TRAINING_BYTES:
            self._audited_bytes -= self._audited.popleft().request.size_bytes

    def _is_local_fit_due(self) -> bool:
        """A new fit withdraws a gated certificate, and the log may be too short to replace it."""
        certificate = self.state.certificate
        if certificate and not all(map(is_ungated, certificate.gates.values())):
            return False
        return self._schedule.is_due(self.route, self.state)

    def _advance_state(self, results: list[AuditResult], snapshot: TrafficSnapshot) -> None:
        configuration = self._configuration
        self._apply_step(
            advance_state(
                self.route,
                configuration.binding,
                self.state,
                results,
                snapshot,
                configuration=configuration,
            )
        )

    def _apply_step(self, step: StepResult) -> None:
        if step.state.campaign.number != self.state.campaign.number:
            self._examples = []
        self.state, self._plan = step.state, step.plan
