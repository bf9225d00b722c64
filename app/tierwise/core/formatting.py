"""Formats numbers, timestamps and untrusted text for display."""

import math
from datetime import UTC, datetime


def format_percent(share: float) -> str:
    return f"{round(share * 100, 4):z.3g}%"


def format_usd(usd: float) -> str:
    """Use two decimals, or three significant digits if `usd` is under one dollar."""
    magnitude = abs(usd)
    decimal_count = min(2 - math.floor(math.log10(magnitude)), 8) if 0 < magnitude < 1 else 2
    return f"{'-' * (usd < 0)}${magnitude:,.{decimal_count}f}"


def format_timestamp(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S} UTC"


def format_single_line(text: str, max_length: int = 300) -> str:
    """Truncate `text` to `max_length`, and escape terminal control characters."""
    escaped = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text[:max_length])
    return f"{escaped}…" if len(text) > max_length else escaped
