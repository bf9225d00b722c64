"""Prometheus metrics of this replica. Sum them over replicas."""

import os
from functools import cache
from typing import Literal
from weakref import WeakKeyDictionary

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, disable_created_metrics
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from tierwise.routing.fallback import FALLBACK_REASON
from tierwise.runtime.runtime_config import RuntimeConfig
from tierwise.store.failures import classify_call, classify_request
from tierwise.store.ledger import LedgerEntry
from tierwise.upstream.deployment import Deployment

MULTIPROCESS_DIR_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
_LATENCY_BUCKETS_S = (0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60, 120, 300)
_GaugeMode = Literal["livemin", "livemax", "livesum"]


class ProcessMetrics:
    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = CollectorRegistry()
        requests = self._create_counter("requests", "Requests answered", "route", "tier")
        unanswered = self._create_counter(
            "unanswered", "Requests failed or cancelled", "route", "ending"
        )
        calls = self._create_counter("upstream_calls", "Calls made for clients", "model", "result")
        duration = self._create_histogram("request_duration_seconds", "Time to a complete response")
        first_token = self._create_histogram(
            "first_token_seconds", "Time to a stream's first content"
        )
        # Looking up a series costs more than incrementing it.
        self._requests, self._unanswered = cache(requests.labels), cache(unanswered.labels)
        self._calls, self._duration = cache(calls.labels), cache(duration.labels)
        self.first_token_latency = cache(first_token.labels)
        self.refused = self._create_counter("refused", "Requests refused before any call", "status")
        self._rejected = self._create_counter(
            "rejected", "Requests failed by a client error", "route"
        )
        self.dropped = self._create_counter(
            "dropped", "Records dropped while the database was unavailable", "kind"
        )
        self.config_loaded = self._create_gauge(
            "config_loaded", "0 while the file on disk is refused"
        )
        self.in_flight = self._create_gauge("in_flight", "Requests being answered", mode="livesum")
        self.unwritten_rows = self._create_gauge(
            "unwritten_rows", "Rows waiting in memory", mode="livesum"
        )
        self.database_up = self._create_gauge("database_up", "Whether the database answers")
        self.redis_down = self._create_gauge(
            "redis_down", "1 while Redis is bypassed", mode="livemax"
        )
        self.limits_shared = self._create_gauge(
            "limits_shared", "0 while key limits are enforced per process"
        )
        self._circuit_open = self._create_gauge(
            "circuit_open", "1 while a model's circuit is open", "model", mode="livemax"
        )
        self._logprobs_refused = self._create_gauge(
            "logprobs_refused", "A model refuses logprobs", "model", mode="livemax"
        )
        self._fallbacks = self._create_counter(
            "fallbacks", "Requests answered by a fallback", "route", "model"
        )
        self._deployment_calls = self._create_counter(
            "deployment_calls", "Attempts sent to a deployment", "model", "deployment", "result"
        )
        self._deployment_circuit_open = self._create_gauge(
            "deployment_circuit_open",
            "1 while a deployment's circuit is open",
            "model",
            "deployment",
            mode="livemax",
        )
        self._exported_counts = WeakKeyDictionary[Deployment, dict[str, int]]()
        self._deployment_labels: set[tuple[str, str]] = set()
        self._models: set[str] = set()
        for kind in ("row", "audit_text"):
            self.dropped.labels(kind)
        for status in (400, 401, 404, 429, 503):
            self.refused.labels(status)

    def _create_counter(self, name: str, description: str, *labels: str) -> Counter:
        return Counter(f"tierwise_{name}", description, labels, registry=self._registry)

    def _create_histogram(self, name: str, description: str) -> Histogram:
        labels = ("route", "tier")
        return Histogram(
            f"tierwise_{name}",
            description,
            labels,
            buckets=_LATENCY_BUCKETS_S,
            registry=self._registry,
        )

    def _create_gauge(
        self, name: str, description: str, *labels: str, mode: _GaugeMode = "livemin"
    ) -> Gauge:
        return Gauge(
            f"tierwise_{name}", description, labels, registry=self._registry, multiprocess_mode=mode
        )

    def update_series(self, runtime_config: RuntimeConfig) -> None:
        """Update gauges, and start each series at zero so that `rate` sees its first increase."""
        for compiled_route in runtime_config.managed_routes:
            for tier in compiled_route.route.tiers:
                for series in (self._requests, self._duration, self.first_token_latency):
                    series(compiled_route.name, tier.model)
            for ending in ("failed", "cancelled"):
                self._unanswered(compiled_route.name, ending)
            self._rejected.labels(compiled_route.name)
            for name in runtime_config.config.models[compiled_route.route.last_model].fallbacks:
                self._fallbacks.labels(compiled_route.name, name)
        # A model that is removed with its circuit open must not keep its alert firing.
        for name in self._models - runtime_config.upstreams.keys():
            self._circuit_open.labels(name).set(0)
            self._logprobs_refused.labels(name).set(0)
        self._models = set(runtime_config.upstreams)
        for name, upstream in runtime_config.upstreams.items():
            for result in ("ok", "failed"):
                self._calls(name, result)
            self._circuit_open.labels(name).set(upstream.breaker.is_open)
            self._logprobs_refused.labels(name).set(upstream.refuses_logprobs)
        self._update_deployment_series(runtime_config)

    def _update_deployment_series(self, runtime_config: RuntimeConfig) -> None:
        deployments = {
            (name, deployment.name): deployment
            for name, upstream in runtime_config.upstreams.items()
            for deployment in upstream.pool.deployments
        }
        for labels in self._deployment_labels - deployments.keys():
            self._deployment_circuit_open.labels(*labels).set(0)
        self._deployment_labels = set(deployments)
        for labels, deployment in deployments.items():
            self._deployment_circuit_open.labels(*labels).set(deployment.breaker.is_open)
            counts = {"ok": deployment.success_count, "failed": deployment.failure_count}
            exported = self._exported_counts.get(deployment, {})
            for result, count in counts.items():
                self._deployment_calls.labels(*labels, result).inc(count - exported.get(result, 0))
            self._exported_counts[deployment] = counts

    def count_entry(self, entry: LedgerEntry) -> None:
        if entry.ending == "served":
            self._requests(entry.route, entry.tier).inc()
            self._duration(entry.route, entry.tier).observe(entry.latency_s)
            if entry.reason == FALLBACK_REASON:
                self._fallbacks.labels(entry.route, entry.tier).inc()
        else:
            self._unanswered(entry.route, entry.ending).inc()
            if classify_request(entry)[0] == "rejected":
                self._rejected.labels(entry.route).inc()
        for call in entry.story.calls:
            self._calls(call.model, classify_call(call) if call.failure else "ok").inc()

    def get_collector(self) -> Collector:
        if MULTIPROCESS_DIR_VARIABLE in os.environ:
            return MultiProcessCollector(None)  # type: ignore[no-untyped-call]
        return self._registry
