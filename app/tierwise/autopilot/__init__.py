"""Pure state transitions: monitoring, pacing and certification campaigns."""
