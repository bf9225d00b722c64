"""The quality status and learning progress of a route."""

from enum import StrEnum

from msgspec import Struct

from tierwise.autopilot.learning.campaign_state import CampaignStage
from tierwise.autopilot.learning.explanation import (
    CandidateReport,
    CandidateStatus,
    build_candidate_reports,
    explain_failure,
    explain_repeats,
    format_losses,
)
from tierwise.autopilot.learning.judge_check import (
    format_judge_failure,
    is_judge_failing,
    is_judge_verified,
)
from tierwise.autopilot.monitor import estimate_noise
from tierwise.autopilot.pacing import build_plan, needs_examples
from tierwise.autopilot.state import RouteState
from tierwise.core.formatting import format_percent
from tierwise.routing.certificate import Certificate
from tierwise.routing.route import Route
from tierwise.stats.certificates import compute_min_distinct_count
from tierwise.stats.intervals import Estimate


class RouteStatusCode(StrEnum):
    BREACH = "breach"
    BLIND = "blind"
    BYPASSED = "bypassed"
    LEARNING = "learning"
    OK = "ok"
    INCONCLUSIVE = "inconclusive"
    FAILING = "failing"  # most recent requests fail; `get_quality_status` never returns it


class LearningStatus(Struct, frozen=True):
    campaign: int
    stage: CampaignStage
    labels: int
    labels_needed: int | None  # estimated further examples for a first or better certificate
    cost_usd: float  # beyond routine audits, over all campaigns of this configuration
    version: int | None
    pinned: bool


class NoiseFloor(Struct, frozen=True):
    """The `audit.metric` of a second reference response, compared with the first."""

    estimate: float
    low: float
    high: float
    pairs: int
    above_tolerance: bool


class ShadowEstimate(Struct, frozen=True):
    """The estimated effect of `mode: serve`, from a random sample of requests."""

    requests: int
    cheap_share: float
    saving: float | None  # net of drafts and audits; None if the last tier is free


class RouteProgress(Struct, frozen=True):
    learning: LearningStatus | None
    noise_floor: NoiseFloor | None
    observed: ShadowEstimate | None


class WorkloadExplanation(Struct, frozen=True):
    reason: str  # one sentence on who serves the workload, and why
    candidates: tuple[CandidateReport, ...]  # cheapest first


def get_quality_status(
    route: Route, state: RouteState | None, disagreement: Estimate | None
) -> RouteStatusCode:
    if state and state.incident:
        return RouteStatusCode.BREACH
    if state and state.blind:
        return RouteStatusCode.BLIND
    if route.mode == "bypass" or (
        state and state.campaign.stage == CampaignStage.PROBING and not state.certificate
    ):
        return RouteStatusCode.BYPASSED
    if route.uses_autopilot:
        return RouteStatusCode.OK if state and state.certificate else RouteStatusCode.LEARNING
    is_within_tolerance = not route.cheap_tiers or (
        disagreement and disagreement.high <= route.tolerance
    )
    return RouteStatusCode.OK if is_within_tolerance else RouteStatusCode.INCONCLUSIVE


def get_progress(route: Route, state: RouteState) -> RouteProgress:
    return RouteProgress(
        _build_learning_status(route, state),
        _estimate_noise_floor(route, state),
        _build_shadow_estimate(route, state),
    )


def explain_workload(route: Route, state: RouteState) -> WorkloadExplanation:
    candidates = build_candidate_reports(route, state, build_plan(route, state).label_rate)
    return WorkloadExplanation(_format_reason(route, state, candidates), candidates)


def _format_reason(route: Route, state: RouteState, candidates: tuple[CandidateReport, ...]) -> str:
    race, last = state.campaign.race, route.last_model
    if route.mode == "bypass":
        return f"{last} serves it, because `mode` is `bypass`."
    if state.incident:
        return f"Audits found losses above the tolerance of {format_percent(route.tolerance)}."
    if state.blind:
        return f"Audits yield no verdicts (cause: {state.blind})."
    if not route.uses_autopilot:
        return "Fixed thresholds serve it." if route.cheap_tiers else f"{last} is the only tier."
    if state.certificate:
        return _format_certificate(route, state.certificate)
    if is_judge_failing(race.judge):
        return f"{last} serves it, because {format_judge_failure(race.judge)}."
    if state.campaign.stage == CampaignStage.PROBING:
        return f"{last} serves it, because {race.failure_reason or explain_failure(route, state)}."
    if race.judged_count and not is_judge_verified(race.judge):
        return (
            f"{last} serves it until the judge has passed enough control pairs: it has detected "
            f"{race.judge.detected_count:.0f} of {race.judge.control_count:.0f}."
        )
    if repeats := explain_repeats(route, state):
        return f"{last} serves it, because {repeats}."
    tested = (CandidateStatus.TESTING, CandidateStatus.TESTING_GATE)
    leader = next((c for c in candidates if c.status in tested and c.examples), None)
    measured = [candidate for candidate in candidates if candidate.regression is not None]
    if not measured:
        return f"{last} serves it while the first examples are collected."
    if leader is None:
        best = min(measured, key=lambda candidate: candidate.regression or 0.0)
        return (
            f"{last} serves it while examples for a gate are collected: without one, "
            f"{best.tier} {format_losses(route, best)}."
        )
    forecast = (
        f", and about {leader.requests_needed:,} more requests should certify it"
        if leader.requests_needed
        else ""
    )
    gate = " with a gate" if leader.status == CandidateStatus.TESTING_GATE else ""
    return (
        f"{last} serves it while {leader.tier} is tested{gate}: "
        f"{'without one, ' * bool(gate)}it {format_losses(route, leader)}{forecast}."
    )


def _format_certificate(route: Route, certificate: Certificate) -> str:
    groups = certificate.groups.values()
    verb = "serve" if route.mode == "serve" else "would serve"
    return (
        f"Certified drafts of {' and '.join(certificate.gates)} {verb} "
        f"{format_percent(certificate.share)} of requests: "
        f"{sum(group.disagreements for group in groups)} were worse and "
        f"{sum(group.better for group in groups)} better among the "
        f"{sum(group.labels for group in groups)} tested, "
        f"within a tolerance of {format_percent(route.tolerance)}."
    )


def _build_learning_status(route: Route, state: RouteState) -> LearningStatus | None:
    if not route.uses_autopilot:
        return None
    campaign, needed = state.campaign, None
    if needs_examples(route, state):
        if campaign.required_label_count is not None:
            needed = max(campaign.required_label_count - campaign.labels, 0)
        elif campaign.stage == CampaignStage.LEARNING:
            needed = max(compute_min_distinct_count(route.tolerance) - campaign.labels, 0)
    version = state.certificate.version if state.certificate else None
    return LearningStatus(
        campaign.number,
        campaign.stage,
        campaign.labels,
        needed,
        state.learning_usd,
        version,
        state.pinned,
    )


def _estimate_noise_floor(route: Route, state: RouteState) -> NoiseFloor | None:
    if not state.noise.count:
        return None
    floor = estimate_noise(route, state.noise)
    return NoiseFloor(floor.value, floor.low, floor.high, floor.n, floor.low > route.tolerance)


def _build_shadow_estimate(route: Route, state: RouteState) -> ShadowEstimate | None:
    totals = state.shadow_totals
    if route.mode != "observe" or not totals.requests:
        return None
    saving = totals.saving_usd / totals.baseline_usd if totals.baseline_usd else None
    return ShadowEstimate(totals.requests, totals.cheap / totals.requests, saving)
