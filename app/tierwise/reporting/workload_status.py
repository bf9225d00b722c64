"""The status of each workload, and the route-level figures that follow from them."""

from collections.abc import Iterable, Mapping

import sqlalchemy as sa
from msgspec import Struct
from msgspec.structs import astuple, replace

from tierwise.auditing.baseline import BaselineEstimate
from tierwise.autopilot.inheritance import copy_route_fields
from tierwise.autopilot.learning.campaign_state import Campaign, CampaignStage
from tierwise.autopilot.learning.explanation import CandidateReport
from tierwise.autopilot.managed_route import ManagedRoute, Workload
from tierwise.autopilot.progress import (
    LearningStatus,
    RouteProgress,
    RouteStatusCode,
    explain_workload,
    get_progress,
    get_quality_status,
)
from tierwise.autopilot.state import WHOLE_ROUTE, DisagreementCount, RouteState, ShadowTotals
from tierwise.routing.route import Route
from tierwise.stats.intervals import Estimate, RegressionEstimate
from tierwise.stats.saving import compute_net_saving
from tierwise.stats.verdict_counts import VerdictCounts
from tierwise.store import audit_results, baselines, tallies, workloads
from tierwise.store.tallies import Measure, TallySums
from tierwise.store.text import workload_samples


class NetSaving(Struct):
    usd: float
    share: float | None  # of the baseline cost
    low: float | None  # a 95% interval of `share`; None until audits have measured the baseline
    high: float | None


class WorkloadStatus(Struct):
    name: str  # an operator's, or else the id
    state: RouteStatusCode
    reason: str
    requests: int
    baseline_usd: float
    served_by: dict[str, int]
    regression: RegressionEstimate | None
    net_saving: NetSaving
    candidates: tuple[CandidateReport, ...]
    learning: LearningStatus | None
    excerpt: str | None  # users' text: show it only to an admin, and never use it as a label


class WorkloadReport(Struct):
    """A route's workloads, and the figures of the route that depend on them."""

    workloads: dict[str, WorkloadStatus]  # those with requests, by descending baseline cost
    sums: TallySums  # the route's totals
    state: RouteStatusCode
    counts: VerdictCounts
    baseline: BaselineEstimate
    progress: RouteProgress


def read_workload_report(
    connection: sa.Connection,
    name: str,
    route: Route,
    now: float,
    text_retention_s: float,
) -> WorkloadReport:
    managed = workloads.read_record(connection, name).managed
    route_state = managed.state or RouteState("", now)
    epochs, since = workloads.get_epochs(managed), now - route.audit.window_s
    counts = audit_results.read_verdict_counts(connection, name, epochs, since)
    sums = tallies.read_workload_totals(connection, name, [WHOLE_ROUTE, *managed.workloads])
    route_sums = sums.pop(WHOLE_ROUTE)
    baseline, estimates = baselines.estimate_baselines(route_sums, sums)
    excerpts = workload_samples.read_excerpts(connection, name, now - text_retention_s)
    statuses, states = {}, {}
    for key in sorted(managed.workloads, key=lambda key: (-estimates[key].usd, key)):
        workload, request_count = managed.workloads[key], count_requests(sums[key])
        if not (request_count or workload.template or workload.is_in_breach):
            continue
        states[key] = (
            copy_route_fields(route_state, workload.state) if managed.is_split else route_state
        )
        code = _get_status_code(route, states[key], counts[key])
        explanation = explain_workload(route, states[key])
        statuses[key] = WorkloadStatus(
            name=workload.info.name or key,
            state=RouteStatusCode.BYPASSED if workload.info.is_bypassed else code,
            reason=_get_override_reason(route, managed, workload) or explanation.reason,
            requests=request_count,
            baseline_usd=estimates[key].usd,
            served_by=round_counts(sums[key][Measure.SERVED]),
            regression=estimate_regression(route, counts[key]),
            net_saving=compute_saving(estimates[key], sums[key]),
            candidates=explanation.candidates,
            learning=get_progress(route, states[key]).learning,
            excerpt=excerpts.get(key),
        )
    total_counts = sum(counts.values(), VerdictCounts())
    lead_id = _find_lead_workload(managed, statuses, now) if managed.is_split else WHOLE_ROUTE
    lead_state = states.get(lead_id, route_state)
    if managed.is_in_breach:
        code = RouteStatusCode.BREACH
    elif lead_id and managed.workloads[lead_id].info.is_bypassed and not route_state.blind:
        code = RouteStatusCode.BYPASSED
    else:
        code = _get_status_code(route, lead_state, total_counts)
    progress = _combine_progress(route, route_state, lead_state, managed)
    return WorkloadReport(statuses, route_sums, code, total_counts, baseline, progress)


def _get_status_code(route: Route, state: RouteState, counts: VerdictCounts) -> RouteStatusCode:
    regression = estimate_regression(route, counts)
    if regression is None:
        return get_quality_status(route, state, None)
    estimate = Estimate(regression.estimate, regression.low, regression.high, counts.audit_count)
    return get_quality_status(route, state, estimate)


def _get_override_reason(route: Route, managed: ManagedRoute, workload: Workload) -> str | None:
    """Return the reason for a state that the workload's own campaign does not explain."""
    state, last = workload.state, route.last_model
    if workload.info.is_bypassed:
        return f"{last} serves it, because an operator bypassed it."
    if not managed.is_split:
        return None
    is_idle = workload.plan.stamp.learning and not (state.certificate or state.incident)
    if is_idle and not workload.info.may_learn and route.mode != "bypass":
        return (
            f"{last} serves these requests until their prompts are discovered as workloads, "
            "or one-off prompts prove to be lasting traffic."
        )
    return None


def _find_lead_workload(
    managed: ManagedRoute, statuses: Mapping[str, WorkloadStatus], now: float
) -> str:
    """Return the workload that stands for the route: the certified one with most recent spend."""

    def get_rank(key: str) -> tuple[bool, bool, bool, float]:
        workload = managed.workloads[key]
        return (
            not workload.info.is_bypassed,
            workload.state.certificate is not None,
            workload.info.may_learn,
            workload.get_spend_rate(now),
        )

    return max(statuses, key=get_rank, default=WHOLE_ROUTE)


def _combine_progress(
    route: Route, route_state: RouteState, lead_state: RouteState, managed: ManagedRoute
) -> RouteProgress:
    """Report the campaign of `lead_state`, with counts and costs summed over the route."""
    states = [route_state, *(workload.state for workload in managed.workloads.values())]
    combined = replace(
        lead_state,
        learning_usd=sum(state.learning_usd for state in states),
        noise=DisagreementCount(*_sum_fields(state.noise for state in states)),
        shadow_totals=ShadowTotals(*_sum_fields(state.shadow_totals for state in states)),
    )
    if not (route_state.is_split or route_state.uptime_s) and route_state.binding:
        combined.campaign = _add_format_1_forecast(route, combined.campaign)
    progress = get_progress(route, combined)
    if progress.learning is None or lead_state is route_state:
        return progress
    learning = replace(
        progress.learning,
        labels=sum(state.campaign.labels for state in states),
        pinned=any(state.pinned for state in states),
    )
    return replace(progress, learning=learning)


def _add_format_1_forecast(route: Route, campaign: Campaign) -> Campaign:
    """Until this version steps a route, the previous release's fit schedule still applies to it."""
    if campaign.required_label_count is not None or campaign.stage == CampaignStage.REFINING:
        return campaign
    holdout_count = round(25 / route.tolerance) * 2**campaign.fit_count
    return replace(campaign, required_label_count=holdout_count * 3 // 2)


def _sum_fields(structs: Iterable[Struct]) -> list[int]:
    return [sum(values) for values in zip(*map(astuple, structs), strict=True)]


def estimate_regression(route: Route, counts: VerdictCounts) -> RegressionEstimate | None:
    return counts.estimate_regression(is_signed=route.audit.metric == "regression")


def compute_saving(baseline: BaselineEstimate, sums: TallySums) -> NetSaving:
    def compute_saving_usd(baseline_usd: float) -> float:
        return compute_net_saving(
            baseline_cost=baseline_usd,
            serving_cost=sum_measure(sums, Measure.SERVING_USD),
            audit_cost=sum_measure(sums, Measure.AUDIT_USD),
            audit_rate=1,
        )

    share, low, high = (compute_saving_usd(usd) / usd if usd else None for usd in astuple(baseline))
    return NetSaving(compute_saving_usd(baseline.usd), share, low, None if low is None else high)


def sum_measure(sums: TallySums, measure: Measure) -> float:
    return sum(sums[measure].values(), 0.0)


def count_requests(sums: TallySums) -> int:
    endings = (Measure.SERVED, Measure.FAILED, Measure.CANCELLED)
    return round(sum(sum_measure(sums, measure) for measure in endings))


def round_counts(by_label: Mapping[str, float]) -> dict[str, int]:
    return {label: round(count) for label, count in by_label.items()}
