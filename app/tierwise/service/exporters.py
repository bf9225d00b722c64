"""Validation and creation of the webhook and trace exporters."""

from importlib import import_module

from tierwise.config.schema import Config
from tierwise.workers.notifier import build_receivers
lazy from tierwise.telemetry.tracing import RequestTracer


def check_exporters(config: Config) -> None:
    """Raise `UsageError` for a missing environment variable or extra, without sending anything."""
    build_receivers(config)
    if config.tracing:
        import_module("tierwise.telemetry.tracing")


def create_tracer(config: Config) -> RequestTracer | None:
    return None if config.tracing is None else RequestTracer(config.tracing)
