"""Start-up, reload and shutdown of one process."""
