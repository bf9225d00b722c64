"""Predicts the last tier's prompt cache, had that tier answered every request of a route.

A prefix is remembered as a checksum and a length, never as text.
"""

from bisect import bisect_right
from zlib import crc32

import msgspec

from tierwise.core.audit_records import CachePrediction
from tierwise.core.request import Request

# Providers commonly cache no shorter prompt, and promise no longer lifetime.
MIN_CACHED_BYTES = 4096
CACHE_TTL_S = 300

# Prefix lengths that are always checked. The interval in which a prompt diverges, and the one in
# which it ends, are subdivided, which locates a divergence to 0.4% at a cost that barely grows.
_CHECKPOINTS = tuple(round(MIN_CACHED_BYTES * 1.125**power) for power in range(90))
_SUBDIVISION_COUNT = 32
_MAX_PREFIX_COUNT = 40_000
_ATTACHMENT_BYTES = 4000  # about as many tokens as an image takes


class _RecentPrefixes:
    """Two generations of a dictionary: a TTL cache costs too much for 100 keys per request."""

    def __init__(self) -> None:
        self._current: dict[int, float] = {}
        self._previous: dict[int, float] = {}

    def count_leading(self, keys: list[int], now: float) -> int:
        """Return how many of `keys`, in order, were added within the TTL."""
        current, previous, oldest = self._current, self._previous, now - CACHE_TTL_S
        for index, key in enumerate(keys):
            if (current.get(key) or previous.get(key, oldest)) <= oldest:
                return index
        return len(keys)

    def add_keys(self, keys: list[int], now: float) -> None:
        if len(self._current) > _MAX_PREFIX_COUNT:
            self._previous, self._current = self._current, {}
        self._current.update(dict.fromkeys(keys, now))


class PrefixCache:
    """One route's recent prompts, as one process has seen them."""

    def __init__(self) -> None:
        self._requested = _RecentPrefixes()
        self._sent = _RecentPrefixes()

    def predict_cache(self, request: Request, now: float) -> tuple[CachePrediction, int] | None:
        """Return the prediction and a key for `mark_sent`; None for a prompt too short to cache."""
        prompt, history_length = _serialize_prompt(request)
        if len(prompt) < MIN_CACHED_BYTES:
            return None
        view = memoryview(prompt)
        ends = _CHECKPOINTS[: bisect_right(_CHECKPOINTS, len(prompt))]
        keys = _compute_checksums(view, 0, 0, ends)
        match_count = self._requested.count_leading(keys, now)

        shared_length, fine_keys = 0, list[int]()
        for index in sorted({max(match_count, 1), len(ends)}):
            start, stop = _CHECKPOINTS[index - 1], _CHECKPOINTS[index]
            step = (stop - start) // _SUBDIVISION_COUNT
            fine_ends = range(start + step, min(stop, len(prompt)), step)
            checksums = _compute_checksums(view, start, keys[index - 1], fine_ends)
            if index == match_count:
                shared_length = (
                    start + step * self._requested.count_leading(checksums, now) + step // 2
                )
            fine_keys += checksums
        self._requested.add_keys(keys + fine_keys, now)
        prediction = CachePrediction(
            shared_share=min(shared_length / len(prompt), 1.0),
            history_share=history_length / len(prompt),
            is_warm=bool(self._sent.count_leading(keys[:1], now)),
        )
        return prediction, keys[0]

    def mark_sent(self, key: int, now: float) -> None:
        """Record that the last tier really receives this prompt, live or in an audit."""
        self._sent.add_keys([key], now)


def _compute_checksums(
    prompt: memoryview, start: int, checksum: int, ends: range | tuple[int, ...]
) -> list[int]:
    checksums = []
    for end in ends:
        checksum = crc32(prompt[start:end], checksum)
        checksums.append(checksum)
        start = end
    return checksums


def _serialize_prompt(request: Request) -> tuple[bytes, int]:
    """Return the prompt in the order that providers cache it, and its length one turn earlier."""
    pieces = [bytes(request.options.get("tools", b""))]
    history_count = 0
    for message in request.messages:
        if message.role == "assistant":
            history_count = len(pieces)
        pieces.append(message.text.encode(errors="replace"))
        if message.tool_calls:
            pieces.append(msgspec.json.encode([call.function for call in message.tool_calls]))
        for part in message.content if isinstance(message.content, list) else ():
            if part.text is None:
                checksum = crc32(msgspec.json.encode((part.image_url, part.file)))
                pieces.append(checksum.to_bytes(4) * (_ATTACHMENT_BYTES // 4))
    # Without empty pieces, `join` returns a lone message without copying it.
    return b"".join(filter(None, pieces)), sum(map(len, pieces[:history_count]))
