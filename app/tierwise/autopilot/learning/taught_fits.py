"""Keeps taught fits out of a trial, which is stored at every step and reads only stored scores."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from tierwise.autopilot.learning.campaign_state import Trial
from tierwise.autopilot.learning.trial import decode_gates, encode_gates
from tierwise.routing.certificate import FittedGate

type _Taught = Mapping[str, dict[str, Any]]


def strip_taught_fits(trial: Trial, taught: _Taught) -> Trial:
    gates = {
        tier: replace(gate, signal={"type": gate.signal["type"]})
        if gate.signal == taught.get(tier)
        else gate
        for tier, gate in decode_gates(trial.gates).items()
    }
    return replace(trial, gates=encode_gates(gates))


def restore_taught_fits(gates: Mapping[str, FittedGate], taught: _Taught) -> dict[str, FittedGate]:
    """A change to `taught` ends the trial, so these are the fits that were tested."""
    return {
        tier: replace(gate, signal=taught[tier])
        if tier in taught and gate.signal == {"type": taught[tier]["type"]}
        else gate
        for tier, gate in gates.items()
    }
