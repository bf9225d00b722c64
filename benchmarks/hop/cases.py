"""The measured paths through tierwise, and the configuration that provides them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from benchmarks.hop.local_route import build_local_route
from benchmarks.hop.mock import UNAVAILABLE_PREFIX
from benchmarks.hop.workloads import CHEAP, STRONG, WORKLOADS, Workload
from tierwise.config.passthrough import PASSTHROUGH_NAME
from tierwise.features import extraction
from tierwise.signals.base import DECIDER

_POOLED = "pooled"
_STREAMS = tuple(name for name, workload in WORKLOADS.items() if workload.stream)
_FEATURE_WEIGHTS = {
    part: {"values": dict.fromkeys(names, 0.001), "words": [0.001] * extraction.BUCKET_COUNT}
    for part, names in (
        ("prompt", extraction.PROMPT_FEATURE_NAMES),
        ("reply", extraction.RESPONSE_FEATURE_NAMES),
    )
}
_ROUTER = {"type": "router", "fit": {**_FEATURE_WEIGHTS, "bias": 0}}


@dataclass(frozen=True)
class RoutingCase:
    """One path through tierwise."""

    route: str
    tier: str
    api: str = "chat"
    low_confidence: bool = False
    workloads: tuple[str, ...] = tuple(WORKLOADS)
    baseline: str | None = None  # the same path with the Chat Completions API and `logprob`
    # It runs in a second process, since its model adds memory, start-up time and background work.
    has_local_model: bool = False


CASES = {
    "served": RoutingCase("gated", CHEAP),
    "escalated": RoutingCase("gated", STRONG, low_confidence=True),
    "live": RoutingCase("bypassed", STRONG, workloads=_STREAMS),
    "ungated-live": RoutingCase("ungated", CHEAP, workloads=_STREAMS),
    "responses": RoutingCase("gated", CHEAP, "responses", baseline="served"),
    "responses-live": RoutingCase(
        "bypassed", STRONG, "responses", workloads=_STREAMS, baseline="live"
    ),
    "messages": RoutingCase("gated", CHEAP, "messages", baseline="served"),
    "messages-live": RoutingCase(
        "bypassed", STRONG, "messages", workloads=_STREAMS, baseline="live"
    ),
    "router": RoutingCase("routed", CHEAP, baseline="served", has_local_model=True),
    # One of the cheap tier's two deployments answers 503, so its circuit breaker is open.
    "failover": RoutingCase("failover", _POOLED),
    # A model that the configuration does not list, served by the `passthrough` account.
    "passthrough": RoutingCase(PASSTHROUGH_NAME, PASSTHROUGH_NAME),
    # The text classifier answers, with no upstream call.
    "local": RoutingCase("local", DECIDER, workloads=("small",), has_local_model=True),
}


def build_config(
    mock_port: int, cases: Collection[str], workloads: Mapping[str, Workload]
) -> dict[str, Any]:
    def build_route(signal: object, threshold: float, model: str = CHEAP) -> dict[str, Any]:
        return {"tiers": [{"model": model, "signal": signal, "threshold": threshold}, STRONG]}

    origin = f"http://127.0.0.1:{mock_port}"
    url = f"{origin}/v1"
    models: dict[str, Any] = {
        name: {"url": url, "model": name, "price": {"input": price, "output": 4 * price}}
        for name, price in ((CHEAP, 0.1), (STRONG, 2.0))
    }
    routes = {
        "gated": build_route("logprob", 0.8),
        "bypassed": build_route("logprob", 0.8) | {"mode": "bypass"},
    }
    config = {"models": models, "routes": routes}
    if "ungated-live" in cases:
        routes["ungated"] = build_route("ungated", 0)
    if "router" in cases:
        # Only the router's CPU time is measured, so the threshold accepts any score.
        routes["routed"] = build_route(_ROUTER, 1e-9)
    if "failover" in cases:
        deployments = [{"url": f"{origin}{UNAVAILABLE_PREFIX}/v1"}, {"url": url}]
        models[_POOLED] = models[CHEAP] | {"deployments": deployments}
        routes["failover"] = build_route("logprob", 0.8, _POOLED)
    if "local" in cases and "small" in workloads:
        routes["local"] = build_local_route(models, workloads["small"])
    if "passthrough" in cases:
        config["passthrough"] = {"url": url}
    return config
