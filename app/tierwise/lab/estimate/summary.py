"""The result of a run: each workload's tiers, regression and saving."""

from collections.abc import Sequence
from dataclasses import dataclass

from tierwise.autopilot.learning.explanation import CandidateReport
from tierwise.autopilot.learning.trial import is_ungated
from tierwise.autopilot.progress import explain_workload
from tierwise.lab.estimate.campaign import LogCampaign, StopCause
from tierwise.lab.estimate.period import LogPeriod
from tierwise.lab.estimate.workloads import LoggedWorkload
from tierwise.routing.certificate import Certificate
from tierwise.routing.route import Route
from tierwise.stats.certificates import compute_min_distinct_count
from tierwise.stats.intervals import RegressionEstimate, WeightedCount, estimate_regression

_UNDECIDED_REASONS = {
    StopCause.TOO_FEW_REQUESTS: "A certificate needs at least {min_count} distinct requests.",
    StopCause.UNMATCHED: "These prompts are too rare to have templates, so none was tested.",
    StopCause.LOG_EXHAUSTED: "All {sampled_count:,} sampled requests were too few to decide.",
    StopCause.NO_DRAFTS: "No cheap tier could serve any of {sampled_count:,} sampled requests.",
    StopCause.SPEND_CAP: "The spend cap stopped its test after {sampled_count:,} requests.",
    StopCause.CALLS_FAILED: "Failed calls stopped its test after {sampled_count:,} requests.",
}
INCOMPLETE_CAUSES = (StopCause.SPEND_CAP, StopCause.CALLS_FAILED)


@dataclass(frozen=True)
class WorkloadEstimate:
    workload: LoggedWorkload
    tiers: tuple[str, ...]  # those that serve it, in order
    regression: RegressionEstimate | None  # None unless a cheap tier serves it
    saving: float  # net of drafts and audits, as a share of its baseline cost
    reason: str
    candidates: tuple[CandidateReport, ...]
    is_complete: bool

    @property
    def saving_usd(self) -> float:
        return self.saving * self.workload.baseline_usd


@dataclass(frozen=True)
class LogEstimate:
    route: Route
    period: LogPeriod
    workloads: Sequence[WorkloadEstimate]

    @property
    def baseline_usd(self) -> float:
        return sum(estimate.workload.baseline_usd for estimate in self.workloads)

    @property
    def saving_usd(self) -> float:
        return sum(estimate.saving_usd for estimate in self.workloads)

    @property
    def saving(self) -> float:
        return self.saving_usd / self.baseline_usd if self.baseline_usd else 0.0

    def to_json(self) -> dict[str, object]:
        return {
            "saving": self.saving,
            "monthly_usd": self.saving_usd * self.period.monthly_factor,
            "workloads": [
                {
                    "id": estimate.workload.id,
                    "name": estimate.workload.name,
                    "requests": estimate.workload.request_count,
                    "tiers": estimate.tiers,
                    "regression": estimate.regression,
                    "saving": estimate.saving,
                }
                for estimate in self.workloads
            ],
        }


def summarize_campaign(campaign: LogCampaign) -> WorkloadEstimate:
    route, certificate, cause = campaign.route, campaign.state.certificate, campaign.stop_cause
    assert cause
    explanation = explain_workload(route, campaign.state)
    sentences = [explanation.reason] if certificate or cause == StopCause.DECIDED else []
    if not sentences or cause in INCOMPLETE_CAUSES:
        sentences.append(
            _UNDECIDED_REASONS[cause].format(
                min_count=compute_min_distinct_count(route.tolerance),
                sampled_count=campaign.sampled_count,
            )
        )
    return WorkloadEstimate(
        campaign.workload,
        _list_serving_tiers(route, certificate),
        _estimate_certified_regression(route, certificate) if certificate else None,
        campaign.compute_saving(),
        " ".join(sentences),
        tuple(candidate for candidate in explanation.candidates if candidate.examples),
        cause not in INCOMPLETE_CAUSES,
    )


def _list_serving_tiers(route: Route, certificate: Certificate | None) -> tuple[str, ...]:
    tiers = []
    for tier in route.cheap_tiers if certificate else ():
        gate = certificate.gates.get(tier.model) if certificate else None
        if gate or tier.threshold is not None:
            tiers.append(tier.model)
        if gate and is_ungated(gate):
            return tuple(tiers)
    return (*tiers, route.last_model)


def _estimate_certified_regression(
    route: Route, certificate: Certificate
) -> RegressionEstimate | None:
    (tested,) = certificate.groups.values()
    agree_count = tested.labels - tested.disagreements - tested.better
    agree, worse, missing, better = (
        WeightedCount(count, count, count)
        for count in (agree_count, tested.disagreements, 0, tested.better)
    )
    is_signed = route.audit.metric == "regression"
    return estimate_regression(agree, worse, missing, better, is_signed=is_signed)
