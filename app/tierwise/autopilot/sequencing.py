"""Keeps verdicts in request order for the detector, without waiting for pending audits.

`RouteState.detector` covers the audits before the first pending one, and `buffer` holds the
rest. Replaying the buffer gives a lower bound on the wealth that the detector will have once every
audit is complete, so a threshold that the replay crosses is one that the detector would cross.
"""

from collections.abc import Iterator

from tierwise.autopilot.state import BufferedAudit, DetectorInput, RouteState
from tierwise.stats.detector import BreachDetector

MAX_BUFFER_LENGTH = 2000
# The most recent audits are the likeliest to be pending, which lowers the replayed wealth.
_SURGE_LOOKBACK = 200


def add_pending(state: RouteState, seq: int) -> None:
    if seq not in state.expired_seqs and _find_pending(state, seq) is None:
        state.buffer.append(BufferedAudit(seq))


def add_completed(state: RouteState, seq: int | None, observation: DetectorInput | None) -> None:
    """`observation` is None for an audit that has no verdict for the detector."""
    if seq is not None and seq in state.expired_seqs:
        state.expired_seqs.remove(seq)
        return
    completed = [BufferedAudit(seq, observation)] if observation else []
    if (index := _find_pending(state, seq)) is None:
        state.buffer += completed
    else:
        state.buffer[index : index + 1] = completed


def pop_committable(state: RouteState, tolerance: float) -> list[DetectorInput | None]:
    """Remove the audits to apply now, up to the first that opens or closes the detector.

    They are the completed prefix, or a longer prefix if the replay crosses a threshold or the
    buffer exceeds MAX_BUFFER_LENGTH. None is a pending audit, whose verdict will be ignored.
    """
    buffer = state.buffer
    count = max(len(buffer) - MAX_BUFFER_LENGTH, 0)
    while count < len(buffer) and buffer[count].observation:
        count += 1
    for length, detector in enumerate(_replay_buffer(state, tolerance), start=1):
        if detector.open != state.detector.open:
            count = length
            break
    committed, state.buffer = buffer[:count], buffer[count:]
    state.expired_seqs += [a.seq for a in committed if a.observation is None and a.seq is not None]
    return [audit.observation for audit in committed]


def apply_observation(
    detector: BreachDetector, observation: DetectorInput | None, tolerance: float
) -> BreachDetector:
    if observation is None:
        return detector.skip_pending_audit(tolerance)
    return detector.apply_audit(
        observation.verdict, observation.weight, observation.surge, tolerance, observation.label
    )


def get_surge(state: RouteState, tolerance: float) -> float:
    detectors = [state.detector, *_replay_buffer(state, tolerance)]
    return max(
        detector.get_surge_multiplier(tolerance) for detector in detectors[-_SURGE_LOOKBACK:]
    )


def _replay_buffer(state: RouteState, tolerance: float) -> Iterator[BreachDetector]:
    detector = state.detector
    for audit in state.buffer:
        detector = apply_observation(detector, audit.observation, tolerance)
        yield detector


def _find_pending(state: RouteState, seq: int | None) -> int | None:
    if seq is not None:
        for index, audit in enumerate(state.buffer):
            if audit.seq == seq and audit.observation is None:
                return index
    return None
