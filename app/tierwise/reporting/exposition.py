"""Prometheus metrics read from the database. Replicas agree, so aggregate with `max`."""

import re
from collections.abc import Iterable, Iterator, Mapping

from prometheus_client import Metric, generate_latest
from prometheus_client.registry import Collector

from tierwise.autopilot.managed_route import ManagedRoute
from tierwise.autopilot.progress import RouteStatusCode
from tierwise.autopilot.state import EventKind, RouteEvent
from tierwise.config.schema import Config
from tierwise.core.audit_records import Verdict
from tierwise.reporting.key_status import read_spending
from tierwise.reporting.status import RouteStatus, read_status
from tierwise.reporting.webhook_status import read_backlogs
from tierwise.reporting.workload_status import WorkloadStatus
from tierwise.store import workloads
from tierwise.store.engine.database import Database
from tierwise.store.failures import FailureRate, RecentFailures

_METRIC_DESCRIPTIONS = {
    "audits_total": "Audits of cheap responses",
    "audits_pending": "Sampled requests waiting for a worker",
    "audit_oldest_pending_seconds": "Age of the oldest pending audit",
    "audit_spent_today_usd": "Audit spend since midnight UTC",
    "audit_budget_usd": "The daily cap on audit spend",
    "disagreement_ratio": "Share of cheap responses that disagree with the reference",
    "regression_ratio": "Share of cheap responses that are worse, minus the share that are better",
    "worse_ratio": "Share of cheap responses that are worse than the reference",
    "better_ratio": "Share of cheap responses that are better than the reference",
    "tolerance_ratio": "Maximum allowed regression in each workload",
    "noise_floor_ratio": "How often the reference disagrees with itself",
    "breach": "1 while an incident is open, for the route or any of its workloads",
    "route_state": "1 for the state that the route is in",
    "route_failing": "1 while most of the route's recent requests fail",
    "request_failure_ratio": "Share of the route's recent requests that failed",
    "model_failing": "1 while most of a model's recent calls for one purpose fail",
    "model_failure_ratio": "Share of a model's recent calls that failed",
    "upstream_error_info": "The latest upstream error among those requests or calls",
    "acceptance_dropped_timestamp_seconds": "When acceptance last dropped, or 0",
    "net_saving_ratio": "Net saving as a share of the baseline cost",
    "cost_usd_total": "Money spent",
    "model_cost_usd_total": "Money spent, by model",
    "top_tier_only_usd_total": "Estimated cost of the last tier alone; audits can lower it",
    "cache_hits_total": "Responses served from the cache",
    "cache_saved_usd_total": "Original cost of the responses served from the cache",
    "learning_cost_usd": "The part of audit spend attributed to learning",
    "labels": "Labels in the current campaign",
    "labels_needed": "About how many more labels a certificate needs",
    "observed_cheap_ratio": "Under `mode: observe`, the share that would be served cheaply",
    "workload_breach": "1 while a workload has an open incident of its own",
    "workload_state": "1 for the state that a workload is in",
    "workload_served_total": "A workload's responses, by tier",
    "workload_baseline_usd": "Estimated cost of a workload on the last tier alone",
    "workload_net_saving_usd": "A workload's baseline cost minus its spend",
    "workload_net_saving_ratio": "A workload's net saving as a share of its baseline cost",
    "workload_regression_ratio": "A workload's share of worse responses, minus that of better ones",
    "workload_worse_ratio": "Share of a workload's cheap responses that are worse",
    "workload_better_ratio": "Share of a workload's cheap responses that are better",
    "workload_labels": "Labels in a workload's current campaign",
    "workload_labels_needed": "About how many more labels a workload's certificate needs",
    "workload_acceptance_dropped_timestamp_seconds": "When a workload's acceptance dropped, or 0",
    "key_budget_usd": "A client key's budget",
    "key_spent_usd": "A client key's spend in the current budget period",
    "webhook_oldest_pending_seconds": "Age of the oldest undelivered event",
    "webhook_dropped_total": "Events dropped after delivery failed",
    "simulated": "1 if the models are simulated",
}

# Released under a counter's name, but its value can decrease.
_REVISABLE_TOTALS = frozenset({"top_tier_only_usd_total"})

_MetricSample = tuple[str, dict[str, str], float]


class _SampleCollector(Collector):
    def __init__(self, process_collector: Collector, samples: Iterable[_MetricSample]) -> None:
        self._process_collector = process_collector
        self._samples = samples

    def collect(self) -> Iterator[Metric]:
        yield from self._process_collector.collect()
        families = {
            name: _build_metric_family(name, description)
            for name, description in _METRIC_DESCRIPTIONS.items()
        }
        for name, labels, value in self._samples:
            # A float sum depends on row order, and Prometheus treats a decrease as a reset.
            families[name].add_sample(f"tierwise_{name}", labels, round(value, 10))
        yield from families.values()


def render_metrics(process_collector: Collector, samples: Iterable[_MetricSample]) -> bytes:
    return generate_latest(_SampleCollector(process_collector, samples))


def read_samples(database: Database, config: Config) -> list[_MetricSample]:
    samples: list[_MetricSample] = [("simulated", {}, config.simulated)]
    for route, status in read_status(database, config).routes.items():
        managed = ManagedRoute()
        if status.state == RouteStatusCode.BREACH:
            # The status does not distinguish a whole-route incident from a workload's own.
            with database.open_connection() as connection:
                managed = workloads.read_record(connection, route).managed
        samples += _add_labels(_build_breach_samples(managed, status.workloads), route=route)
        samples += _add_labels(_build_route_samples(status), route=route)
        for workload_id in status.workloads:
            workload_samples = _build_workload_samples(status, workload_id)
            samples += _add_labels(workload_samples, route=route, workload=workload_id)
    for key in read_spending(database):
        if key.budget and not key.revoked_at:
            samples.append(("key_budget_usd", {"key": key.name}, key.budget.usd))
            samples.append(("key_spent_usd", {"key": key.name}, key.budget.spent_usd))
    for webhook, backlog in read_backlogs(database, config).items():
        labels = {"webhook": webhook}
        samples.append(("webhook_oldest_pending_seconds", labels, backlog.oldest_pending_s))
        samples.append(("webhook_dropped_total", labels, backlog.dropped))
    return samples


def build_fallback_samples(
    config: Config, states: Mapping[str, ManagedRoute]
) -> Iterator[_MetricSample]:
    """Report the last known open incidents. Never report 0: one may have opened since."""
    for route in config.routes.keys() & states.keys():
        if states[route].is_in_breach:
            yield from _add_labels(_build_breach_samples(states[route], ()), route=route)


def _add_labels(samples: Iterable[_MetricSample], **labels: str) -> Iterator[_MetricSample]:
    return ((name, labels | extra_labels, value) for name, extra_labels, value in samples)


def _build_breach_samples(
    managed: ManagedRoute, workload_ids: Iterable[str]
) -> Iterator[_MetricSample]:
    """Report 1 for each open incident in `managed`, and 0 for the other `workload_ids`."""
    yield "breach", {}, managed.is_in_breach
    breached_ids = {key for key, workload in managed.workloads.items() if workload.is_in_breach}
    for workload_id in sorted(breached_ids.union(workload_ids)):
        yield "workload_breach", {"workload": workload_id}, workload_id in breached_ids


def _build_outcome_samples(
    status: RouteStatus | WorkloadStatus, prefix: str = ""
) -> Iterator[_MetricSample]:
    saving = status.net_saving
    for bound, share in {"estimate": saving.share, "low": saving.low, "high": saving.high}.items():
        if share is not None:
            yield f"{prefix}net_saving_ratio", {"bound": bound}, share
    if regression := status.regression:
        for bound in ("estimate", "low", "high"):
            yield f"{prefix}regression_ratio", {"bound": bound}, getattr(regression, bound)
        yield f"{prefix}worse_ratio", {}, regression.worse
        yield f"{prefix}better_ratio", {}, regression.better
    if learning := status.learning:
        yield f"{prefix}labels", {}, learning.labels
        yield f"{prefix}labels_needed", {}, learning.labels_needed or 0


def _build_workload_samples(route: RouteStatus, workload_id: str) -> Iterator[_MetricSample]:
    """A workload's name and excerpt are users' text, so neither becomes a label."""
    workload = route.workloads[workload_id]
    yield "workload_state", {"state": workload.state}, 1
    for tier, count in workload.served_by.items():
        yield "workload_served_total", {"tier": tier}, count
    yield "workload_baseline_usd", {}, workload.baseline_usd
    yield "workload_net_saving_usd", {}, workload.net_saving.usd
    yield from _build_outcome_samples(workload, "workload_")
    events = (event for event in route.events if event.workload == workload_id)
    yield "workload_acceptance_dropped_timestamp_seconds", {}, _find_last_drop_time(events)


def _find_last_drop_time(events: Iterable[RouteEvent]) -> float:
    return max((e.at for e in events if e.kind == EventKind.ACCEPTANCE_DROPPED), default=0)


def _build_metric_family(name: str, description: str) -> Metric:
    if name in _REVISABLE_TOTALS:
        return Metric(f"tierwise_{name}", description, "gauge")
    kind = "counter" if name.endswith("_total") else "gauge"
    return Metric(f"tierwise_{name.removesuffix('_total')}", description, kind)


def _build_failure_samples(recent: RecentFailures) -> Iterator[_MetricSample]:
    yield "route_failing", {}, recent.requests.failing
    if recent.requests.rate is not None:
        yield "request_failure_ratio", {}, recent.requests.rate
    yield from _build_error_sample("request", recent.requests)
    for model, rates in recent.calls.items():
        for purpose, rate in rates.items():
            labels = {"model": model, "purpose": purpose}
            yield "model_failing", labels, rate.failing
            if rate.rate is not None:
                yield "model_failure_ratio", labels, rate.rate
            yield from _build_error_sample(purpose, rate)


def _build_error_sample(purpose: str, rate: FailureRate) -> Iterator[_MetricSample]:
    if rate.failed and (error := rate.last_error):
        # Counts and identifiers would make a new series per error, and `<...>` is Slack markup.
        message = re.sub(r"(?<![\w.-])\d[\w.]*|\b(?=\w*\d)\w{8,}", "#", error.message or "")
        labels = {"model": error.model, "purpose": purpose, "code": error.code}
        yield "upstream_error_info", labels | {"message": re.sub("[<>]", "", message)}, 1


def _build_route_samples(route: RouteStatus) -> Iterator[_MetricSample]:
    audits, cost = route.audits, route.cost_usd
    yield "audits_total", {"verdict": Verdict.AGREE}, audits.done - audits.disagreed
    yield "audits_total", {"verdict": Verdict.DISAGREE}, audits.disagreed
    yield "audits_total", {"verdict": Verdict.MISSING}, audits.missing
    yield "audits_pending", {}, audits.pending
    yield "audit_oldest_pending_seconds", {}, audits.oldest_pending_s
    yield "audit_spent_today_usd", {}, audits.spent_today_usd
    if audits.daily_usd is not None:
        yield "audit_budget_usd", {}, audits.daily_usd
    for bound in ("estimate", "low", "high"):
        if route.disagreement:
            yield "disagreement_ratio", {"bound": bound}, getattr(route.disagreement, bound)
        if route.noise_floor:
            yield "noise_floor_ratio", {"bound": bound}, getattr(route.noise_floor, bound)
    yield "tolerance_ratio", {}, route.tolerance
    for state in RouteStatusCode:
        yield "route_state", {"state": state}, route.state == state
    yield "cost_usd_total", {"purpose": "serving"}, cost.serving
    yield "cost_usd_total", {"purpose": "audit"}, cost.audit
    yield "top_tier_only_usd_total", {}, cost.top_tier_only
    yield from _build_outcome_samples(route)
    yield "acceptance_dropped_timestamp_seconds", {}, _find_last_drop_time(route.events)
    yield from _build_failure_samples(route.recent_failures)
    yield "cache_hits_total", {}, route.cache.hits
    yield "cache_saved_usd_total", {}, route.cache.saved_usd
    for purpose, by_model in route.cost_usd_by_model.items():
        for model, usd in by_model.items():
            yield "model_cost_usd_total", {"purpose": purpose, "model": model}, usd
    if route.observed:
        yield "observed_cheap_ratio", {}, route.observed.cheap_share
    if route.learning:
        yield "learning_cost_usd", {}, route.learning.cost_usd
