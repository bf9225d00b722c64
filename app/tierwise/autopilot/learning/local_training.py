"""When a workload learns from its stored text, and how the result enters its campaign."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from tierwise.autopilot.learning import race as racing
from tierwise.autopilot.learning.campaign_state import CampaignStage
from tierwise.autopilot.learning.economics import get_active_saving
from tierwise.autopilot.learning.lifecycle import restart_gates
from tierwise.autopilot.state import RouteState, StepResult
from tierwise.autopilot.transition import StateTransition
from tierwise.routing.route import Route
from tierwise.signals.base import DECIDER

# In stored requests. The interval grows with their count, which restarts at each incident.
_INITIAL_INTERVAL, _MAX_INTERVAL = 200, 10_000
_INTERVAL_SHARE = 0.5
# Times 1 / tolerance. A new signal is not replaced before it could have been certified.
_TRIAL_INTERVAL = 30


class LocalFitJob(Struct, frozen=True):
    route: dict[str, Any]
    taught: dict[str, dict[str, Any]] = {}
    gate_tier: str | None = None  # the tier that gets the `classifier` signal
    incident_at: float = 0.0  # when the open incident began; earlier examples may be obsolete
    changed_at: float = 0.0  # the latest known change in the traffic

    def is_current(self, state: RouteState) -> bool:
        """Return False if another worker has installed a fit, or the examples are stale."""
        is_unchanged = (state.taught, _get_incident_time(state)) == (self.taught, self.incident_at)
        return is_unchanged and not state.pinned


class TrainingSchedule:
    """One workload's schedule. A new process does not know when the last fit was."""

    def __init__(self) -> None:
        self._binding: str | None = None
        self._changed_at = 0.0
        self._has_dropped = False
        # The sample count at `_changed_at`, and at the last fit.
        self._start_count = self._last_count = 0

    def is_due(self, route: Route, state: RouteState) -> bool:
        self._detect_change(state)
        interval = _INTERVAL_SHARE * (self._last_count - self._start_count)
        interval = min(max(interval, _INITIAL_INTERVAL), _MAX_INTERVAL)
        if self._last_count > self._start_count and _is_under_trial(state):
            needed_count = state.campaign.race.needed_count
            is_nearly_certified = needed_count is not None and needed_count < interval / 2
            trial_interval = _TRIAL_INTERVAL / min(route.tolerance, 0.05)
            interval = max(interval * (1.5 if is_nearly_certified else 1), trial_interval)
        if state.pinned or state.meter.sample_count < self._last_count + interval:
            return False
        return bool(route.decider or _select_gate_tier(route, state))

    def start_job(self, route: Route, state: RouteState) -> LocalFitJob:
        self._last_count = state.meter.sample_count
        return LocalFitJob(
            route.model_dump(mode="json"),
            state.taught,
            _select_gate_tier(route, state),
            _get_incident_time(state),
            self._changed_at,
        )

    def _detect_change(self, state: RouteState) -> None:
        """Restart the intervals at an edit, an incident or a drop in acceptance."""
        changed_at, count = (
            max(self._changed_at, _get_incident_time(state)),
            state.meter.sample_count,
        )
        if self._binding is None:
            self._changed_at = changed_at
        elif state.binding != self._binding or count < self._last_count:
            self._start_count = self._last_count = 0
        if state.campaign.acceptance_dropped and not self._has_dropped:
            changed_at = state.stepped_at
        if changed_at > self._changed_at:
            self._changed_at, self._start_count, self._last_count = changed_at, count, count
        self._binding, self._has_dropped = state.binding, state.campaign.acceptance_dropped


def _is_under_trial(state: RouteState) -> bool:
    campaign = state.campaign
    is_learning = campaign.stage == CampaignStage.LEARNING
    return bool(state.taught) and is_learning


def _get_incident_time(state: RouteState) -> float:
    return state.incident.opened_at if state.incident else 0.0


def _select_gate_tier(route: Route, state: RouteState) -> str | None:
    """Return the tier that gets the `classifier` signal: the cheapest that needs a gate.

    Each gate holds a copy of the classifier, so only one tier gets it.
    """
    if taught_tier := next((tier for tier in state.taught if tier != DECIDER), None):
        return taught_tier
    race = state.campaign.race
    unconfigured = {tier.model for tier in route.cheap_tiers if tier.signal is None}
    gate_tiers = racing.get_gate_tiers(route, race, get_active_saving(route, state))
    return next((tier for tier in gate_tiers if tier in unconfigured), None)


def install_signals(
    route: Route, state: RouteState, signals: Mapping[str, dict[str, Any]], now: float
) -> StepResult:
    """Test `signals` on later requests. The certificate has its own copies, and stays in force."""
    transition = StateTransition(route, state, now)
    transition.state.taught |= signals
    names = " and ".join(f"`{signal['type']}` on {tier}" for tier, signal in signals.items())
    restart_gates(transition, signals.keys(), f"a new fit of {names} is ready")
    return transition.build_result()
