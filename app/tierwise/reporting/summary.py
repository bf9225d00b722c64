"""Formats a route's status as text."""

import re
from collections.abc import Iterator

from tierwise.autopilot.learning.campaign_state import CampaignStage
from tierwise.autopilot.progress import RouteStatusCode
from tierwise.autopilot.state import BlindCause
from tierwise.core.decision import AttemptReason
from tierwise.core.formatting import (
    format_percent,
    format_single_line,
    format_timestamp,
    format_usd,
)
from tierwise.reporting.status import RouteStatus, TrueErrorEstimate
from tierwise.stats.intervals import RegressionEstimate
from tierwise.store.failures import FailureRate

_OVER_TOLERANCE = "over tolerance"
# The last sentence of a `breach` or `blind` event states what the route did at that time.
_PAST_ACTION = re.compile(r"(?<=\.) (\S+ (now )?serves everything|Cheap responses are)[^.]*\.$")
_STATES_BY_URGENCY = (
    RouteStatusCode.BREACH,
    RouteStatusCode.BLIND,
    RouteStatusCode.FAILING,
    _OVER_TOLERANCE,
)


def get_display_state(route: RouteStatus, workload_id: str | None = None) -> str:
    """Return the route's or workload's state, unless audits exceed the tolerance with no incident.

    An observing route opens no incident, however often its drafts disagree.
    """
    status = route if workload_id is None else route.workloads[workload_id]
    is_exceeded = status.regression and status.regression.low > route.tolerance
    has_no_incident = status.state in (RouteStatusCode.OK, RouteStatusCode.INCONCLUSIVE)
    return _OVER_TOLERANCE if is_exceeded and has_no_incident else status.state


def get_attention_rank(route: RouteStatus) -> tuple[int, bool, bool]:
    """Return a sort key that is lowest for the route that most needs attention."""
    state = get_display_state(route)
    return (
        (*_STATES_BY_URGENCY, state).index(state),
        not any(rate.failing for _, rate in _iterate_failure_rates(route)),
        state == RouteStatusCode.OK,
    )


def format_headline(route: RouteStatus, metric: str) -> str:
    """Return the reason for `route.state`. `metric` is the route's `audit.metric`."""
    observing = route.mode == "observe" and route.state in (
        RouteStatusCode.OK,
        RouteStatusCode.INCONCLUSIVE,
    )
    parts = [] if route.state == RouteStatusCode.FAILING else [_describe_state(route, metric)]
    if observing:
        parts.append("The route only observes: its last tier serves.")
    # One failure is enough for a headline: the route's own, or else the first model's.
    for subject, rate in _iterate_failure_rates(route):
        if rate.failing:
            error = rate.last_error
            cause = f" ({error.model}: {error.code})" if error else ""
            parts.append(f"{rate.failed} of the last {rate.count} {subject} failed{cause}.")
            break
    return " ".join(parts)


def _iterate_failure_rates(route: RouteStatus) -> Iterator[tuple[str, FailureRate]]:
    yield "requests", route.recent_failures.requests
    for model, rates in route.recent_failures.calls.items():
        for purpose, rate in rates.items():
            yield f"{purpose.replace('_', ' ')} calls to {model}", rate


def _format_failures(route: RouteStatus) -> Iterator[tuple[str, str]]:
    previous_error = None
    for subject, rate in _iterate_failure_rates(route):
        if rate.rate:
            counts = f"{rate.failed} of the last {rate.count} {subject}"
            yield "failures", f"{format_percent(rate.rate)}: {counts}"
        elif rate.rejected and subject == "requests":
            yield "rejected", f"{rate.rejected} recent requests were invalid or over budget"
        else:
            continue
        if (error := rate.last_error) and error != previous_error:
            message = f": {error.message}" if error.message else ""
            yield (
                "",
                format_single_line(
                    f"{format_timestamp(error.at)}, {error.model}, {error.code}{message}", 400
                ),
            )
            previous_error = error


def _describe_state(route: RouteStatus, metric: str) -> str:
    tolerance, learning = format_percent(route.tolerance), route.learning
    if (estimate := route.regression) and get_display_state(route) == _OVER_TOLERANCE:
        interval = _format_interval(estimate.estimate, estimate.low, estimate.high)
        return f"The tolerance of {tolerance} is broken: {metric} is {interval}."
    event_message = next(
        (event.message for event in route.events if event.kind == route.state), None
    )
    match route.state:
        case RouteStatusCode.BREACH | RouteStatusCode.BLIND:
            return _describe_incident(route)
        case RouteStatusCode.BYPASSED:
            probing = learning and learning.stage == CampaignStage.PROBING
            return (probing and event_message) or "The last tier serves everything."
        case RouteStatusCode.LEARNING:
            return "The last tier serves while drafts are compared with it."
        case RouteStatusCode.OK if learning and len(route.workloads) > 1:
            count = sum(w.state == RouteStatusCode.OK for w in route.workloads.values())
            subject = "1 workload is" if count == 1 else f"{count} workloads are"
            return f"{subject} certified for a tolerance of {tolerance}."
        case RouteStatusCode.OK if learning:
            return f"Version {learning.version} is certified for a tolerance of {tolerance}."
        case RouteStatusCode.OK:
            return f"{metric.capitalize()} is within the tolerance of {tolerance}."
    return f"The audits so far do not show that {metric} is within {tolerance}."


def _describe_incident(route: RouteStatus) -> str:
    """Return the cause from the incident's event, and its effect under the current settings."""
    event = next((event for event in route.events if event.kind == route.state), None)
    is_breach = route.state == RouteStatusCode.BREACH
    cause = "An incident is open." if is_breach else "Audits have stopped."
    if event:
        cause = _PAST_ACTION.sub("", event.message)
    is_outage = event and event.evidence.get("cause") == BlindCause.OUTAGE
    is_retreating = route.on_breach == "retreat" and not is_outage
    affected = [workload for workload in route.workloads.values() if workload.state == route.state]
    campaigns = [workload.learning for workload in affected] or [route.learning]
    has_gate = any(learning is None or learning.version is not None for learning in campaigns)
    if route.mode == "serve" and has_gate and not is_retreating:
        return f"{cause} Cheap responses are still served."
    is_partial = route.mode == "serve" and 0 < len(affected) < len(route.workloads)
    requests = "the affected workloads" if is_partial else "everything"
    return f"{cause} The last tier serves {requests}."


def format_status_lines(route: RouteStatus, event_count: int = 0) -> Iterator[str]:
    """Yield the terminal lines of the route's metrics and its latest `event_count` events."""
    event_lines = (
        ("event", f"{format_timestamp(e.at)}: {e.message}")
        for e in reversed(route.events[:event_count])
    )
    return (f"  {heading:<13}{text}" for heading, text in (*_format_metrics(route), *event_lines))


def _format_metrics(route: RouteStatus) -> Iterator[tuple[str, str]]:
    """Yield the heading and text of each line."""
    served = ", ".join(f"{count:,} by {tier}" for tier, count in route.served_by.items())
    yield "requests", f"{route.requests:,}" + (f" ({served})" if served else "")
    yield from _format_failures(route)
    audits, cost, saving = route.audits, route.cost_usd, route.net_saving
    yield "audits", f"{audits.done:,} done, {audits.pending:,} pending, {audits.missing:,} missing"
    tolerance = format_percent(route.tolerance)
    yield "regression", f"{format_regression(route.regression)}; the tolerance is {tolerance}"
    if floor := route.noise_floor:
        interval = _format_interval(floor.estimate, floor.low, floor.high)
        interval += " of the reference's own responses"
        yield "noise floor", interval + "; the tolerance lies below it" * floor.above_tolerance
    if route.true_error:
        yield "true error", format_true_error(route.true_error)
    if route.feedback:
        tier_counts = (
            f"{t}: {f.correct:,} correct, {f.wrong:,} wrong" for t, f in route.feedback.items()
        )
        yield "feedback", f"{'; '.join(tier_counts)} (self-selected, so no random sample)"
    spent = f"{format_usd(cost.serving)} serving + {format_usd(cost.audit)} audits and learning"
    yield "cost", f"{spent}; the last tier alone: {format_usd(cost.top_tier_only)}"
    share = "" if saving.share is None else f" ({format_percent(saving.share)})"
    if saving.share is not None and saving.low is not None and saving.high is not None:
        bounds = f"95% interval {format_percent(saving.low)} to {format_percent(saving.high)}"
        share = (
            f" ({format_percent(saving.share)}; {bounds})" if saving.low < saving.high else share
        )
    yield "net saving", format_usd(saving.usd) + share
    if route.cache.hits:
        saved = format_usd(route.cache.saved_usd)
        yield "cache", f"{route.cache.hits:,} hits, unaudited, saving a further {saved}"
    if learning := route.learning:
        needed = f", about {learning.labels_needed:,} more needed" if learning.labels_needed else ""
        yield (
            "learning",
            f"{learning.labels:,} labels{needed}; cost {format_usd(learning.cost_usd)}",
        )
    if shadow := route.observed:
        saved = "" if shadow.saving is None else f" and save {format_percent(shadow.saving)} net"
        yield (
            "observed",
            f"serving would answer {format_percent(shadow.cheap_share)} cheaply{saved}",
        )
    yield from (("note", note) for note in format_notes(route))


def format_regression(regression: RegressionEstimate | None) -> str:
    if regression is None:
        return "no cheap response has been audited"
    return (
        f"{_format_interval(regression.estimate, regression.low, regression.high)}: "
        f"{format_percent(regression.worse)} worse, {format_percent(regression.better)} better"
    )


def format_true_error(error: TrueErrorEstimate | None) -> str:
    if error is None:
        return "cannot be estimated yet; label more rows"
    stale = "" if error.current else "; the route has changed since"
    return (
        f"{_format_interval(error.estimate, error.low, error.high)} of cheap answers up to "
        f"{format_timestamp(error.until)}, from {error.labels:,} blind labels{stale}"
    )


def format_notes(route: RouteStatus) -> Iterator[str]:
    counts = {
        "requests failed": route.failed,
        "requests were cancelled by their clients": route.cancelled,
        "requests have estimated token counts": route.estimated_usage,
        "requests came from keys that store no text, so no audit covers them": route.unauditable,
        "requests are missing from these figures, as the database was unavailable": route.dropped,
        "drafts had no score; `tierwise check` shows why": route.reasons.get(
            AttemptReason.NO_SCORE
        ),
    }
    yield from (f"{count:,} {description}" for description, count in counts.items() if count)
    if route.audits.judged_by_reference and route.audits.done:
        yield "where no rule decides, the reference is its own judge, blinded and in random order"


def _format_interval(estimate: float, low: float, high: float) -> str:
    return (
        f"{format_percent(estimate)} (95% interval {format_percent(low)} to {format_percent(high)})"
    )
