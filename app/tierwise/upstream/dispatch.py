"""`DispatchRecord`: details of one call's delivery, which are not part of its stored `Outcome`."""

from collections.abc import Sequence
from dataclasses import dataclass

from tierwise.core.commands import Failure
from tierwise.upstream.prices import ModelPricing


@dataclass(slots=True)
class DispatchRecord:
    """Updated while the call runs, so that it is also valid for a cancelled call."""

    pricing: ModelPricing | None = None  # of the deployment that was called last
    raw_headers: Sequence[tuple[bytes, bytes]] = ()  # of its HTTP response
    # The pricing of each attempt that timed out, and may have been billed.
    timed_out: tuple[ModelPricing, ...] = ()
    retried: tuple[Failure, ...] = ()  # of each attempt after which the call was sent again
