"""One version of a route's gates, with the evidence that it meets the tolerance."""

from typing import Any, Literal

from msgspec import Struct

UNGROUPED = ""

Metric = Literal["regression", "disagreement"]


class FittedGate(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """One tier's fitted signal and preflight, in the configuration's format."""

    signal: dict[str, Any]
    preflight: dict[str, Any] | None = None
    auroc: float | None = None  # on held-out examples


class CertifiedThresholds(Struct, frozen=True, forbid_unknown_fields=True):
    """The certified thresholds of one group."""

    thresholds: dict[str, float]  # an autopilot tier that is absent is not called
    labels: int  # the number of held-out examples that these thresholds accept
    disagreements: int  # of those, the responses that were worse or had no verdict
    better: int = 0


class Certificate(Struct, frozen=True, forbid_unknown_fields=True):
    binding: str
    gates: dict[str, FittedGate]  # by tier
    groups: dict[str, CertifiedThresholds]  # an absent group calls no autopilot tier
    share: float  # of all requests, expected to be served cheaply
    saving: float  # expected, as a share of the baseline cost, net of drafts and audits
    version: int = 0  # assigned by the route that adopts it
    metric: Metric = "disagreement"  # a bound on disagreement also bounds regression
    workload: str | None = None  # None if it was certified for the whole route
