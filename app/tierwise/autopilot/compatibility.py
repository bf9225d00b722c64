"""Decides which stored evidence applies to a configuration."""

import hashlib
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import combinations, islice
from typing import Any

import msgspec

from tierwise.autopilot.learning.campaign_state import LossCounts
from tierwise.autopilot.state import GateDigests
from tierwise.routing.certificate import Certificate
from tierwise.routing.route import Route
from tierwise.stats.betting import compute_p_value
from tierwise.stats.certificates import DELTA

# A campaign chooses one of this many policies per group (20%, 22%, ... 100% of traffic) after
# seeing their labels, so a new test on the same labels must allow for all of them.
_CANDIDATE_COUNT = 41
# Bindings are hashes, so an earlier configuration is found by a bounded search.
_MAX_TIER_SUBSETS, _MAX_TOLERANCE_SEARCHES = 1024, 16


def compute_digest(value: object) -> str:
    if isinstance(value, Certificate):
        value = _get_format_1_fields(value)
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:16]


def _get_format_1_fields(certificate: Certificate) -> dict[str, object]:
    """Stored digests cover only the fields of certificate format 1."""
    fields: dict[str, Any] = msgspec.to_builtins(certificate)
    del fields["metric"], fields["workload"]
    for group in fields["groups"].values():
        del group["better"]
    return fields


def compute_policy_digest(certificate: Certificate) -> str:
    """Equal for certificates that accept the same drafts, whatever their version or binding."""
    gates = {tier: (gate.signal, gate.preflight) for tier, gate in certificate.gates.items()}
    return compute_digest([gates, {name: t.thresholds for name, t in certificate.groups.items()}])


def has_weaker_metric(certificate: Certificate, route: Route) -> bool:
    """Return whether `certificate` was credited for better responses, which `route` disallows."""
    return route.audit.metric == "disagreement" and any(
        group.better for group in certificate.groups.values()
    )


def satisfies_route(certificate: Certificate, route: Route) -> bool:
    """Test the examples of `certificate` under a stricter tolerance or metric than its own."""
    level = DELTA / _CANDIDATE_COUNT / (len(route.groups) + 1)
    return all(
        compute_p_value(counts.get_losses(route.audit.metric), route.tolerance) <= level
        for counts in (
            LossCounts(group.labels, group.disagreements, group.better)
            for group in certificate.groups.values()
        )
    )


class BoundRoute:
    """A route with its binding. `identities` maps models to identities, by default their names."""

    def __init__(self, route: Route, binding: str, identities: Mapping[str, str] | None = None):
        self.route = route
        self.binding = binding
        self._identities = identities or {model: model for model in route.get_model_names()}

    def _iter_earlier_routes(self) -> Iterator[Route]:
        """Yield this route, and then each from which it results by adding autopilot tiers."""
        route = self.route
        removable = [tier.model for tier in route.cheap_tiers if tier.threshold is None]
        for count in range(max(len(removable), 1)):
            for removed in combinations(removable, count):
                tiers = tuple(tier for tier in route.tiers if tier.model not in removed)
                yield route.model_copy(update={"tiers": tiers})

    def _find_origin(self, binding: str) -> tuple[Route, float] | None:
        """Return the earlier route and the tolerance that have `binding`."""
        if binding == self.binding:
            return self.route, self.route.tolerance
        for route in islice(self._iter_earlier_routes(), 1, _MAX_TIER_SUBSETS):
            if route.compute_binding(self._identities) == binding:
                return route, route.tolerance
        for route in islice(self._iter_earlier_routes(), _MAX_TOLERANCE_SEARCHES):
            tolerance = route.find_bound_tolerance(self._identities, binding)
            if tolerance is not None and tolerance != route.tolerance:
                return route, tolerance
        return None

    def find_tolerance(self, binding: str) -> float | None:
        """Return the tolerance of `binding`, or None if it differs by more than added tiers."""
        origin = self._find_origin(binding)
        return origin[1] if origin else None

    def find_added_tiers(self, binding: str) -> tuple[str, ...]:
        """Return the tiers that were added since `binding`, if `find_tolerance` accepts it."""
        origin = self._find_origin(binding)
        earlier_tiers = origin[0].tiers if origin else self.route.tiers
        return tuple(tier.model for tier in self.route.tiers if tier not in earlier_tiers)

    def accepts_certificate(self, certificate: Certificate) -> bool:
        """Return whether `certificate` has these settings and satisfies this tolerance."""
        tolerance, certified = self.route.tolerance, self.find_tolerance(certificate.binding)
        if certified is None:
            return False
        is_implied = certified <= tolerance and not has_weaker_metric(certificate, self.route)
        return is_implied or satisfies_route(certificate, self.route)

    @cached_property
    def gate_digests(self) -> GateDigests:
        models, gates = [], []
        for tier in self.route.cheap_tiers:
            # A decider imitates the last tier, and has no identity of its own.
            model = self._identities[self.route.last_model if tier.is_local else tier.model]
            settings = tier.model_dump(mode="json", exclude_none=True, exclude={"model"})
            models.append(compute_digest([model, tier.is_local]))
            gates.append(compute_digest([model, settings]))
        return GateDigests(frozenset(models), frozenset(gates))
