"""Finds the stored state that a route had under another name."""

from collections.abc import Mapping

from tierwise.autopilot.compatibility import BoundRoute
from tierwise.autopilot.state import Incident, RouteState

# Routes whose last steps are this close were removed by the same edit.
_SAME_EDIT_S = 10


def find_previous_name(
    name: str, configurations: Mapping[str, BoundRoute], states: Mapping[str, RouteState]
) -> str | None:
    """Return the removed route whose state `name` inherits, or None."""
    own_state, configuration = states.get(name), configurations[name]
    if own_state is not None:
        # The rename is being undone, possibly after further renames.
        successor, visited = own_state.renamed_to, {name}
        while successor and successor in states and successor not in visited:
            visited.add(successor)
            state = states[successor]
            if state.renamed_to is None and successor not in configurations:
                return successor if state.stepped_at > own_state.stepped_at else None
            successor = state.renamed_to
        return None
    removed = sorted(
        (
            key
            for key, state in states.items()
            if key not in configurations and not state.renamed_to
        ),
        key=lambda key: -states[key].stepped_at,
    )
    matching = [k for k in removed if configuration.find_tolerance(states[k].binding) is not None]
    if matching:
        cutoff = states[matching[0]].stepped_at - _SAME_EDIT_S
        matching = [key for key in matching if states[key].stepped_at >= cutoff]
    # Without an exact match, the route may have been renamed and edited at once.
    for key in matching or removed:
        if _concerns_route(states[key], configuration):
            return key
    # Equal settings may have served different traffic, so an ambiguous match inherits nothing.
    return matching[0] if len(matching) == 1 else None


def find_moved_incidents(
    name: str, configurations: Mapping[str, BoundRoute], states: Mapping[str, RouteState]
) -> list[Incident]:
    """Return the open incidents of routes whose settings moved to the existing route `name`."""
    binding = configurations[name].binding
    if name not in states or states[name].binding == binding:
        return []
    return [
        state.incident
        for key, state in states.items()
        if state.incident and state.binding == binding and not state.renamed_to
        if key not in configurations or configurations[key].binding != binding
    ]


def _concerns_route(state: RouteState, configuration: BoundRoute) -> bool:
    if state.incident is None:
        return False
    if digests := state.incident.digests:
        return bool(digests.models & configuration.gate_digests.models)
    return configuration.find_tolerance(state.binding) is not None
