"""The overhead of a proxy hop, against other gateways. docs/measurements.md gives the method."""


class BenchmarkError(Exception):
    """A measurement failed."""
