"""Shows progress on standard error: one updated line on a terminal, otherwise a few lines."""

import sys
import time
from collections.abc import Callable

_TERMINAL_INTERVAL_S, _LOG_INTERVAL_S = 0.2, 10.0
_CLEAR_LINE = "\r\x1b[K"


class ProgressLine:
    """`format_line` is given the number of steps so far."""

    def __init__(self, format_line: Callable[[int], str]) -> None:
        self._format_line, self._step_count = format_line, 0
        self._is_terminal = sys.stderr.isatty()
        self._interval_s = _TERMINAL_INTERVAL_S if self._is_terminal else _LOG_INTERVAL_S
        self._due_at = time.monotonic() + self._interval_s

    def __enter__(self) -> Callable[[], None]:
        return self._count_step

    def __exit__(self, *_: object) -> None:
        if self._is_terminal:
            print(end=_CLEAR_LINE, file=sys.stderr, flush=True)

    def _count_step(self) -> None:
        self._step_count += 1
        if (now := time.monotonic()) >= self._due_at:
            self._due_at = now + self._interval_s
            line = self._format_line(self._step_count)
            text = f"{_CLEAR_LINE}{line}" if self._is_terminal else f"{line}\n"
            print(end=text, file=sys.stderr, flush=True)
