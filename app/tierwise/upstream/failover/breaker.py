"""Blocks calls to a deployment after consecutive failures, or during its `Retry-After`."""

FAILURE_THRESHOLD = 5
COOLDOWN_S = 10.0
MAX_PAUSE_S = 120.0


class CircuitBreaker:
    def __init__(self) -> None:
        self._failure_count = 0
        self.paused_until = 0.0

    @property
    def is_open(self) -> bool:
        return self._failure_count >= FAILURE_THRESHOLD

    def is_paused(self, now: float) -> bool:
        return now < self.paused_until

    def open_circuit(self, now: float) -> None:
        self._failure_count = max(self._failure_count, FAILURE_THRESHOLD)
        self.record_failure(now, None)

    def admit_call(self, now: float) -> bool:
        """While open, one call in each `COOLDOWN_S` is admitted as a probe."""
        if now < self.paused_until:
            return False
        if self.is_open:
            self.paused_until = now + COOLDOWN_S
        return True

    def record_success(self) -> None:
        if self.is_open:
            self.paused_until = 0.0
        self._failure_count = 0

    def record_failure(self, now: float, retry_after_s: float | None) -> None:
        self._failure_count += 1
        pause_s = max(min(retry_after_s or 0, MAX_PAUSE_S), COOLDOWN_S if self.is_open else 0)
        self.paused_until = max(self.paused_until, now + pause_s)
