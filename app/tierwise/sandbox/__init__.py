"""Runs untrusted Python against tests, and never outside a sandbox."""

from tierwise.sandbox.pool import Sandbox, SandboxProbeResult, open_blocking_sandbox, probe_backends

__all__ = ["Sandbox", "SandboxProbeResult", "open_blocking_sandbox", "probe_backends"]
