"""The interface of the rules that skip a tier before it generates anything."""

from typing import Protocol

from tierwise.core.request import Request
from tierwise.tiers.base import Tier


class Selector(Protocol):
    """Implemented by `Eligibility`, `ConversationTurn` (warm cache) and `Preflight`."""

    def get_skip_reason(self, tier: Tier, request: Request) -> str | None:
        """Return the reason code for skipping `tier`, or None to try it."""
