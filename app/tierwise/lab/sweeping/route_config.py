"""Renders a sweep's selected policy as a route configuration."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from tierwise.config.gate_file import read_gate_file
from tierwise.lab.experiment import TraceDataset
from tierwise.lab.scoring import TierScores
from tierwise.signals.base import Signal, read_signal
from tierwise.stats.intervals import Estimate


def render_route_config(
    dataset: TraceDataset,
    all_tier_scores: Sequence[TierScores],
    thresholds: Mapping[str, float],
    disagreement: Estimate | None,
) -> str | None:
    """Return None if no cheap tier is called, or a gate was only cross-validated."""
    tiers: list[Any] = []
    for tier, tier_scores in zip(dataset.route.tiers, all_tier_scores, strict=True):
        tier_config = tier.model_dump(mode="json", exclude_defaults=True)
        if tier_scores.signal is None:
            tiers.append(tier_config if len(tier_config) > 1 else tier.model)
        elif tier.model in thresholds:
            if tier_scores.cross_validated:
                return None
            signal = _serialize_signal(dataset, tier_scores.signal)
            tiers.append(tier_config | {"signal": signal, "threshold": thresholds[tier.model]})
    route: dict[str, Any] = {"tiers": tiers}
    if disagreement and dataset.grader.source == "gold":
        # With a tolerance below the policy's disagreement, the route would alert and escalate.
        route["tolerance"] = min(math.ceil(disagreement.high * 100), 99) / 100
    elif disagreement:
        route["tolerance"] = max(dataset.route.tolerance, math.ceil(disagreement.value * 100) / 100)
    text = yaml.safe_dump({"routes": {"auto": route}}, sort_keys=False, default_flow_style=None)
    return text if thresholds else None


def _serialize_signal(dataset: TraceDataset, signal: Signal) -> object:
    for path in dataset.gate_files:
        if (stored := read_gate_file(path).signal) and read_signal(stored) == signal:
            return {"type": signal.type, "file": str(path)}
    if signal.model_fields_set <= {"type"}:
        return signal.type
    return signal.model_dump(mode="json", exclude_none=True)
