"""The plan that autopilot publishes for a route, and the policy built from it."""

from typing import Any, Literal

from msgspec import Struct

from tierwise.core.audit_records import PlanVersion
from tierwise.core.decision import AttemptReason
from tierwise.routing.cascade import Gate, Policy
from tierwise.routing.certificate import UNGROUPED, Certificate
from tierwise.routing.preflight import Preflight
from tierwise.routing.route import Route
from tierwise.routing.sampling import SamplingFactors
from tierwise.tiers.base import read_gate_settings

FIRST_EPOCH = 1


class Plan(Struct, frozen=True, omit_defaults=True):
    """Compares equal between steps unless it changed, so derived objects can be cached."""

    binding: str
    stamp: PlanVersion = PlanVersion()
    certificate: Certificate | None = None
    alarm: Literal["breach", "blind"] | None = None
    bypassed: bool = False  # autopilot's tiers have no net saving
    pace: float = 1.0
    surge: float = 1.0
    label_rate: float = 0.0
    escalation_rate: float = 0.0
    noise_rate: float = 0.0
    taught: dict[str, dict[str, Any]] = {}  # signals fitted from stored text, by tier
    candidates: tuple[str, ...] | None = None  # the tiers to draft for an example; None is all
    control_rate: float = 0.0  # the share of judged audits that also test the judge
    allows_flex: bool = False  # no page waits on its audits, so they may use a slower service tier
    is_suspended: bool = False  # an operator has bypassed the workload

    @property
    def sampling_factors(self) -> SamplingFactors:
        return SamplingFactors(
            pace=self.pace,
            surge=self.surge,
            label_rate=self.label_rate,
            escalation_rate=self.escalation_rate,
        )


def get_effective_plan(binding: str, stored: Plan | None) -> Plan:
    """Return `stored` if it matches `binding`, else a plan with fixed thresholds only."""
    if stored is None:
        return Plan(binding, PlanVersion(epoch=FIRST_EPOCH))
    # No estimate includes epoch 0, so a replica with another configuration biases none.
    # The alarm is kept: only a step under this binding can clear it.
    if stored.binding == binding:
        return stored
    return Plan(binding, alarm=stored.alarm, is_suspended=stored.is_suspended)


def build_policy(route: Route, plan: Plan, group: str = UNGROUPED) -> Policy:
    """`plan` comes from `get_effective_plan`, and `group` from `Route.resolve_group`."""
    last = route.tiers[-1]
    if reason := get_suspension_reason(route, plan):
        return Policy((), last.model, reason, last.template)
    if not route.uses_autopilot:
        reason = AttemptReason.DIRECT
    elif plan.certificate:
        reason = AttemptReason.UNCERTIFIED
    else:
        reason = AttemptReason.BYPASSED if plan.bypassed else AttemptReason.LEARNING
    gates = build_gates(route, plan.certificate, group)
    return Policy(gates, last.model, reason, last.template, last.contextual)


def get_suspension_reason(route: Route, plan: Plan) -> str | None:
    """Return why all gates are suspended, or None."""
    if route.mode != "serve":
        return route.mode
    if plan.is_suspended:
        return "bypass"
    return plan.alarm if route.on_breach == "retreat" else None


def build_gates(route: Route, certificate: Certificate | None, group: str) -> tuple[Gate, ...]:
    certified = certificate.groups.get(group) if certificate else None
    gates = []
    for tier in route.cheap_tiers:
        if tier.signal and tier.threshold is not None:
            gates.append(
                Gate(tier.model, tier.signal, tier.threshold, None, tier.template, tier.contextual)
            )
        elif certificate and certified and tier.model in certified.thresholds:
            fitted_gate = certificate.gates[tier.model]
            preflight = (
                Preflight.model_validate(fitted_gate.preflight) if fitted_gate.preflight else None
            )
            signal = read_gate_settings(fitted_gate.signal)
            threshold = certified.thresholds[tier.model]
            gates.append(Gate(tier.model, signal, threshold, preflight, tier.template))
    return tuple(gates)
