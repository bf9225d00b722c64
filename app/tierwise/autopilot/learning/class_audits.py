"""Applies the rare-class rule to the audits of the certificate in force."""

from tierwise.autopilot.learning.campaign_state import ClassAudits
from tierwise.autopilot.learning.examples import truncate_hash
from tierwise.autopilot.state import RouteState
from tierwise.core.audit_records import AuditResult, Verdict
from tierwise.routing.route import Route
from tierwise.stats import rare_classes

_MAX_AUDIT_COUNT = 4000  # then the counts are halved, so that old audits do not mask a change
_MIN_UNGATED_SHARE = 0.95


def record_class_audit(route: Route, state: RouteState, audit_result: AuditResult) -> str | None:
    """Count a cheaply served response, and describe the breach if its class is being lost."""
    certificate, comparison = state.certificate, audit_result.judgement
    if not certificate or state.incident or not comparison or comparison.verdict == Verdict.MISSING:
        return None
    audits, key = state.campaign.class_audits, truncate_hash(audit_result.reference_class)
    if audits.total >= _MAX_AUDIT_COUNT:
        _halve_counts(audits)
    audits.total += 1
    counts = audits.counts
    if key is None or (key not in counts and len(counts) >= rare_classes.MAX_CLASS_COUNT):
        return None
    counts[key] = counts.get(key, 0) + 1
    if comparison.verdict != Verdict.DISAGREE:
        return None
    lost_count = audits.lost_counts[key] = audits.lost_counts.get(key, 0) + 1
    if not rare_classes.is_classification(audits.total, sum(counts.values()), len(counts)):
        return None
    # Audits see only served requests. A gate also escalates some of the class, which is not lost.
    request_count, count = round(audits.total / max(certificate.share, 0.01)), counts[key]
    if certificate.share < _MIN_UNGATED_SHARE:
        if not audits.frequencies:
            return None
        count = max(count, round(audits.frequencies.get(key, 0.0) * request_count))
    if not rare_classes.is_class_in_breach(lost_count, count, request_count, route.tolerance):
        return None
    return (
        f"Cheap responses missed {lost_count} of about {count} audited requests to which the "
        "reference gave one particular response. A policy may lose four times the tolerance "
        "of any class."
    )


def _halve_counts(audits: ClassAudits) -> None:
    audits.total //= 2
    audits.counts = {key: count // 2 for key, count in audits.counts.items() if count > 1}
    audits.lost_counts = {key: n // 2 for key, n in audits.lost_counts.items() if n > 1}
