"""One change to a route's state, with the events that explain it."""

import msgspec

from tierwise.autopilot.pacing import build_plan
from tierwise.autopilot.state import EventKind, RouteEvent, RouteState, StepResult
from tierwise.routing.certificate import Certificate
from tierwise.routing.route import Route

_decode_state = msgspec.msgpack.Decoder(RouteState).decode


class StateTransition:
    def __init__(self, route: Route, state: RouteState, now: float) -> None:
        self.route = route
        # Copied, so that the caller's state remains valid if its transaction fails.
        self.state = _decode_state(msgspec.msgpack.encode(state.strip_gates()))
        self.state.certificate, self.state.taught = state.certificate, dict(state.taught)
        self.now = now
        self.issued: list[Certificate] = []
        self._events: list[RouteEvent] = []

    def emit_event(self, kind: EventKind, message: str, **evidence: float | str | None) -> None:
        self._events.append(RouteEvent(self.now, kind, message, evidence, self.state.workload))

    def build_result(self) -> StepResult:
        plan = build_plan(self.route, self.state)
        return StepResult(self.state, plan, tuple(self._events), tuple(self.issued))
