"""A proxy that cuts an LLM bill and proves what the cut costs in quality."""

from tierwise.core.errors import RequestError, TierwiseError, UsageError

# Lazy, since every command and the proxy import this package.
lazy from tierwise.lab.sweeping.objective import Objective
lazy from tierwise.lab.sweeping.sweep import Sweep
lazy from tierwise.sdk.gateway import Completion, Gateway, connect, sweep

__all__ = [
    "Completion",
    "Gateway",
    "Objective",
    "RequestError",
    "Sweep",
    "TierwiseError",
    "UsageError",
    "connect",
    "sweep",
]
