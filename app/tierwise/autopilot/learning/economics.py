"""A workload's measured costs and saving, relative to its baseline cost."""

from tierwise.autopilot.learning.prospects import Economics, get_horizon, get_max_investment
from tierwise.autopilot.state import CostMeter, RouteState
from tierwise.routing.route import Route

_DEFAULT_SAMPLE_COST = 2.0  # includes a judge call
_PRIOR_WEIGHT = 0.1  # in examples
_MIN_MEASURED_REQUESTS = 100


def get_mean_baseline_usd(meter: CostMeter) -> float:
    return meter.recent.baseline_usd / meter.recent.requests if meter.recent.requests else 0.0


def estimate_example_cost(meter: CostMeter) -> float:
    labels = meter.label_usd
    if not (baseline_usd := get_mean_baseline_usd(meter)):
        return 0.0 if labels.count and not labels.value else _DEFAULT_SAMPLE_COST
    measured_cost = labels.value / baseline_usd * labels.count
    return (measured_cost + _DEFAULT_SAMPLE_COST * _PRIOR_WEIGHT) / (labels.count + _PRIOR_WEIGHT)


def estimate_audit_cost(state: RouteState) -> float:
    """Until audits are measured, assume a reference call, and a judge as often as in examples."""
    audits, race = state.meter.audit_usd, state.campaign.race
    prior = 1 + 1.5 * race.judged_count / max(race.example_count, 1)
    if not (baseline_usd := get_mean_baseline_usd(state.meter)):
        return prior
    return (audits.value / baseline_usd * audits.count + prior) / (audits.count + 1)


def is_serving_cheaply(route: Route, state: RouteState) -> bool:
    return route.mode == "serve" and (route.has_fixed_gate or state.certificate is not None)


def get_active_saving(route: Route, state: RouteState) -> float:
    """Return the saving that a new certificate must exceed."""
    certificate, window = state.certificate, state.saving_windows.long
    # Under `on_breach: alert`, the certificate in breach is still serving.
    if certificate is None or state.incident:
        return 0.0
    is_measured = window.requests >= _MIN_MEASURED_REQUESTS and window.baseline_usd
    if state.campaign.race.has_certified or not is_measured:
        return max(certificate.saving, 0.0)
    # It was certified on other traffic, such as the whole route's.
    audit_share = route.audit.min_rate * window.cheap / window.requests
    measured_saving = 1 - window.serving_usd / window.baseline_usd - audit_share
    return max(min(certificate.saving, measured_saving), 0.0)


def build_economics(route: Route, state: RouteState) -> Economics:
    return Economics(
        get_active_saving(route, state),
        estimate_example_cost(state.meter),
        estimate_audit_cost(state),
        get_horizon(route, state.campaign.race),
        get_max_investment(route, state.campaign.race),
    )
