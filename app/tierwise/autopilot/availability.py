"""Detects an outage of the last tier, and cheap tiers whose shadow drafts keep failing."""

from collections.abc import Sequence

from tierwise.autopilot.state import (
    FAILING_DRAFT_COUNT,
    BlindCause,
    EventKind,
    RequestTotals,
    TrafficSnapshot,
)
from tierwise.autopilot.transition import StateTransition
from tierwise.core.audit_records import AuditResult

_REFERENCE_FAILURE_COUNT = 3
_FAILURE_SHARE_DECAY = 0.9  # per client request that reached the last tier
_FAILURE_SHARE_TTL_S = 60
# Longer than the circuit breaker's cool-off, during which audits fail after a recovery.
_RECOVERY_GRACE_S = 15


def record_last_tier(
    transition: StateTransition,
    audit_results: Sequence[AuditResult],
    snapshot: TrafficSnapshot,
    added: RequestTotals,
) -> None:
    """`added` is the increase in `snapshot.totals` since the last step."""
    health = transition.state.health
    if audit_results or snapshot.leased:
        health.worker_seen_at = transition.now
    for audit_result in audit_results:
        if audit_result.reference_failed:
            health.reference_failure_count += 1
        elif audit_result.verdicts:
            health.reference_failure_count, health.audited_at = 0, transition.now
    response_count = max(snapshot.requests - snapshot.cheap, 0)
    if response_count:
        health.reference_failure_count, health.responded_at = 0, transition.now
    if added.failed:
        health.failed_at = transition.now
    if call_count := response_count + added.failed:
        step_share = added.failed / call_count
        decay = _FAILURE_SHARE_DECAY**call_count
        health.failure_share = step_share + (health.failure_share - step_share) * decay


def has_worker(transition: StateTransition) -> bool:
    return (
        transition.now - transition.state.health.worker_seen_at
        <= transition.route.audit.blind_after_s / 2
    )


def detect_outage(transition: StateTransition) -> bool:
    """Return whether the last tier is down. Call this only while audits give no verdicts."""
    state, health = transition.state, transition.state.health
    requests_fail = (
        health.failure_share >= 0.5 and transition.now - health.failed_at < _FAILURE_SHARE_TTL_S
    )
    audits_fail = health.reference_failure_count >= _REFERENCE_FAILURE_COUNT
    if requests_fail or audits_fail or _is_hanging(transition):
        health.down_at = transition.now
        return True
    return state.blind == BlindCause.OUTAGE and transition.now - health.down_at < _RECOVERY_GRACE_S


def _is_hanging(transition: StateTransition) -> bool:
    """A call that hangs reports no failure before `timeout_s`; only responses are absent."""
    route, health = transition.route, transition.state.health
    timeout_s = route.audit.blind_after_s
    return (
        transition.state.blind in (None, BlindCause.OUTAGE)
        and route.last_model in (*route.reference_models, route.judge_model)
        and transition.now - health.audited_at > timeout_s
        and transition.now - health.responded_at > timeout_s / 2
    )


def record_drafts(transition: StateTransition, audit_result: AuditResult) -> None:
    counts = transition.state.draft_failure_counts
    for index, tier in enumerate(transition.route.cheap_tiers):
        name = tier.model
        if failure := audit_result.draft_failures.get(name):
            counts[name] = counts.get(name, 0) + 1
            if counts[name] == FAILING_DRAFT_COUNT:
                message = (
                    f"The last {FAILING_DRAFT_COUNT} shadow drafts of {name} failed ({failure}), "
                    "so it yields no labels. Run `tierwise check` for the upstream's error."
                )
                transition.emit_event(EventKind.TIER_FAILING, message, tier=name, failure=failure)
        elif _has_draft(audit_result, index, name) and counts.pop(name, 0) >= FAILING_DRAFT_COUNT:
            transition.emit_event(
                EventKind.TIER_RECOVERED, f"Drafts of {name} succeed again.", tier=name
            )


def _has_draft(audit_result: AuditResult, index: int, tier: str) -> bool:
    if audit_result.tier == tier:
        return True
    if (
        audit_result.trial
        and index == 0
        and (audit_result.trial.verdict or audit_result.trial.saving_usd)
    ):
        return True
    if (example := audit_result.label) is None:
        return False
    if example.tiers:
        index = example.tiers.index(tier) if tier in example.tiers else len(example.drafts)
    drafts = example.drafts
    return index < len(drafts) and bool(drafts[index].verdict or drafts[index].cost_usd is not None)
