"""Decides which fingerprints to sample, when to run discovery, and which templates to admit.

Here the template of a generic system prompt counts as a catch-all, for the user messages under it.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from tierwise.workloads.alignment import MIN_SAMPLES
from tierwise.workloads.discovery import discover_templates
from tierwise.workloads.fingerprint import Fingerprint
from tierwise.workloads.matcher import Matcher, is_catch_all
from tierwise.workloads.template import Template
lazy from tierwise.autopilot.learning.campaign_state import Campaign, CampaignStage

# Lazy, since they would triple the start-up time of the subprocess that calls `run_discovery`.
lazy from tierwise.autopilot.learning.lifecycle import close_incident
lazy from tierwise.autopilot.managed_route import ManagedRoute, RouteUpdate
lazy from tierwise.autopilot.route_step import RouteTransition, is_removable
lazy from tierwise.autopilot.state import EventKind
lazy from tierwise.routing.route import Route
lazy from tierwise.stats.detector import BreachDetector

MAX_WORKLOADS = 200
MAX_SAMPLE_SIZE = 1000  # the newest fingerprints that each catch-all keeps
# Conversations that must remain in `unmatched` after discovery, before it draws examples.
LASTING_SAMPLE_SIZE = 400

# The burst size and the samples per second. A route may have many generic templates.
_CATCH_ALL_LIMITS, _GENERIC_LIMITS = (600, 10), (200, 1)
_GROWTH_RATIO = 0.1
_MAX_DELAY_S = 30
# Shares of a catch-all's sample that new templates take.
_LARGE_SHARE, _DRAINED_SHARE = 0.3, 0.9
# A template replaces a workload only with this multiple of its spend, which prevents churn.
_EVICTION_RATIO = 2


class SampleLimiter:
    """A token bucket for each catch-all, since traffic without a template stays in one.

    Replace it when the templates change, so that the next new prompt is sampled at once.
    """

    def __init__(self) -> None:
        self._buckets: dict[str, tuple[float, float]] = {}

    def acquire_token(self, catch_all_id: str, now: float) -> bool:
        burst_size, rate = _CATCH_ALL_LIMITS if is_catch_all(catch_all_id) else _GENERIC_LIMITS
        tokens, updated_at = self._buckets.get(catch_all_id, (burst_size, now))
        tokens = min(burst_size, tokens + max(now - updated_at, 0) * rate)
        self._buckets[catch_all_id] = tokens - (tokens >= 1), now
        return tokens >= 1


def is_discovery_due(sample_size: int, new_count: int, elapsed_s: float = 0.0) -> bool:
    """For one catch-all. `new_count` and `elapsed_s` count from its last discovery."""
    if sample_size < MIN_SAMPLES or not new_count:
        return False
    return new_count >= _GROWTH_RATIO * sample_size or elapsed_s >= _MAX_DELAY_S


class DiscoveryResult(Struct, frozen=True):
    templates: list[Template]
    # By catch-all, the workload of each fingerprint once `templates` are added.
    assignments: dict[str, list[str]]
    one_off_counts: dict[str, int]  # by catch-all, the conversations that match no template


def run_discovery(
    samples: Mapping[str, Sequence[Fingerprint]], existing: Sequence[Template]
) -> DiscoveryResult:
    """`samples` is keyed by catch-all. This is the slow part, and needs no lock."""
    templates = discover_templates((f for sample in samples.values() for f in sample), existing)
    matcher = Matcher([*existing, *templates])
    assignments = {key: list(map(matcher.assign_fingerprint, samples[key])) for key in samples}
    one_off_counts = {
        key: len(
            {
                (fingerprint.partition, fingerprint.shingles, fingerprint.conversation_hash)
                for fingerprint, workload_id in zip(sample, assignments[key], strict=True)
                if is_catch_all(workload_id)
            }
        )
        for key, sample in samples.items()
    }
    return DiscoveryResult(templates, assignments, one_off_counts)


def apply_discovery(
    route: Route, managed: ManagedRoute, result: DiscoveryResult, now: float
) -> RouteUpdate:
    """Add the new workloads. Then drop each fingerprint that is assigned to one of them."""
    transition = RouteTransition(route, managed, now)
    shares: defaultdict[str, dict[str, float]] = defaultdict(dict)  # by workload, then catch-all
    existing_ids = {template.id for template in managed.templates}
    for catch_all_id, assigned_ids in result.assignments.items():
        # A replica may have sampled a request before it loaded that request's template.
        workload_ids = [
            key for key in assigned_ids if key == catch_all_id or key not in existing_ids
        ]
        if catch_all_id in managed.workloads:
            for workload_id, count in Counter(workload_ids).items():
                shares[workload_id][catch_all_id] = count / len(workload_ids)
    spend_rates = {
        template.id: sum(
            share * managed.workloads[key].get_spend_rate(now)
            for key, share in shares[template.id].items()
        )
        for template in result.templates
    }
    moved_shares: defaultdict[str, float] = defaultdict(float)
    for template in sorted(result.templates, key=lambda t: -spend_rates[t.id]):
        parent = template.partition.parent
        if (
            template.id in managed.workloads
            or not shares[template.id]
            or (parent and parent not in transition.workloads)
            # A child would take requests out of the operator's bypass.
            or (parent and transition.workloads[parent].info.is_bypassed)
        ):
            continue
        if _reserve_capacity(
            transition, existing_ids - result.assignments.keys(), spend_rates[template.id]
        ):
            _add_template(transition, template, shares[template.id])
            for catch_all_id, share in shares[template.id].items():
                moved_shares[catch_all_id] += share
    for catch_all_id, share in moved_shares.items():
        _shrink_catch_all(transition, catch_all_id, share)
    for catch_all_id, count in result.one_off_counts.items():
        workload = transition.workloads.get(catch_all_id)
        if workload and not workload.info.may_learn and count >= LASTING_SAMPLE_SIZE:
            transition.update_info(catch_all_id, may_learn=True)
            transition.refresh_plan(catch_all_id)
    return transition.build_update()


def _reserve_capacity(
    transition: RouteTransition, evictable_ids: set[str], spend_rate: float
) -> bool:
    """Return whether a template fits, after evicting a workload with far less spend if needed."""
    workloads = transition.workloads
    if sum(workload.template is not None for workload in workloads.values()) < MAX_WORKLOADS:
        return True
    rates = {
        key: w.get_spend_rate(transition.now)
        for key, w in workloads.items()
        if key in evictable_ids
    }
    for workload_id in sorted(rates, key=rates.__getitem__):
        if spend_rate <= _EVICTION_RATIO * rates[workload_id]:
            break
        if is_removable(workloads[workload_id], workloads):
            del workloads[workload_id]
            return True
    return False


def _add_template(
    transition: RouteTransition, template: Template, shares: Mapping[str, float]
) -> None:
    """`shares` has the share of each catch-all's sample that `template` matches."""
    transition.add_workload(template.id, template)
    change = transition.begin_transition(template.id)
    state, request_rate, withdrawn_version = change.state, 0.0, 0
    for catch_all_id, share in shares.items():
        parent = transition.workloads[catch_all_id]
        request_rate += share * parent.info.get_request_rate(transition.now)
        state.meter.recent = replace(parent.state.meter.recent)
        state.withdrawn_digests = sorted(
            {*state.withdrawn_digests, *parent.state.withdrawn_digests}
        )
        state.suspended_incidents += parent.state.suspended_incidents
        if share >= _LARGE_SHARE and not transition.route.uses_autopilot:
            state.detector = parent.state.detector
        if parent.state.incident and not state.incident and _shares_gates(transition):
            state.incident = replace(parent.state.incident)
            message = f"The workload inherits the open incident of `{catch_all_id}`."
            change.emit_event(EventKind.BREACH, message, cause=state.incident.cause)
        withdrawn_version = max(withdrawn_version, parent.info.withdrawn_version)
    state.detector = replace(state.detector, open=state.incident is not None)
    workload = transition.workloads[template.id]
    transition.workloads[template.id] = replace(workload, state=state)
    transition.update_info(
        template.id, request_rate=request_rate, withdrawn_version=withdrawn_version
    )
    transition.commit_result(template.id, change.build_result())
    transition.refresh_plan(template.id)


def _shares_gates(transition: RouteTransition) -> bool:
    """Return whether a new workload could serve cheaply without a certificate of its own."""
    return transition.route.has_fixed_gate or transition.state.certificate is not None


def _shrink_catch_all(transition: RouteTransition, catch_all_id: str, moved_share: float) -> None:
    """Discard evidence that came largely from requests that now have other workloads."""
    info = transition.workloads[catch_all_id].info
    transition.update_info(catch_all_id, request_rate=info.request_rate * max(1 - moved_share, 0))
    if moved_share < _LARGE_SHARE:
        return
    change = transition.begin_transition(catch_all_id)
    state = change.state
    if state.certificate and state.certificate.workload and not state.pinned:
        state.certificate = None
        transition.update_info(catch_all_id, inherited=None)
    stage = state.campaign.stage if state.certificate else CampaignStage.LEARNING
    # The new number also excludes the pending audits from the detector.
    state.campaign, state.buffer = Campaign(state.campaign.number + 1, stage), []
    if moved_share >= _DRAINED_SHARE:
        close_incident(change, "its requests now have workloads of their own.")
        state.detector = BreachDetector(tokens=state.detector.tokens)
    transition.commit_result(catch_all_id, change.build_result())
    transition.refresh_plan(catch_all_id)
