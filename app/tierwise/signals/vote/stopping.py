"""The stopping rules of a vote."""

import math
from statistics import NormalDist
from typing import Literal, Self

from pydantic import Field, model_validator

from tierwise.core.response import VoteTally
from tierwise.core.settings import Number, Settings

_MIN_NORMAL_VOTES = 3


class StoppingRule(Settings):
    rule: Literal["lead", "normal", "fixed"] = "lead"
    lead: int = Field(3, ge=2)
    confidence: Number = Field(0.9, gt=0.5, lt=1)  # for the normal rule
    max_samples: int = Field(16, ge=2, le=64)

    @model_validator(mode="after")
    def _validate_max_samples(self) -> Self:
        if self._initial_batch_size > self.max_samples:
            raise ValueError(
                f"raise `max_samples` to {self._initial_batch_size}, or no vote can be won"
            )
        return self

    @property
    def _initial_batch_size(self) -> int:
        batch_sizes = {"lead": self.lead, "normal": _MIN_NORMAL_VOTES, "fixed": self.max_samples}
        return batch_sizes[self.rule]

    def is_decided(self, tally: VoteTally) -> bool:
        first, second = _get_top_two_counts(tally)
        if self.rule == "lead":
            return first - second >= self.lead  # Wald's sequential probability ratio test
        if self.rule == "fixed":
            return first > max(second, 1)
        return (
            first + second >= _MIN_NORMAL_VOTES
            and compute_lead_probability(first, second) >= self.confidence
        )

    def get_next_batch_size(self, tally: VoteTally) -> int:
        """Return the next batch size: the fewest samples that could decide the vote."""
        # If a whole batch produced no vote, the request has no comparable result.
        if self.is_decided(tally) or (tally.drawn and not tally.votes):
            return 0
        first, second = _get_top_two_counts(tally)
        remaining_samples = self.max_samples - tally.drawn
        if self.rule == "fixed":
            return remaining_samples
        decisive_sizes = (
            n
            for n in range(1, remaining_samples)
            if self.is_decided(VoteTally((first + n, second)))
        )
        return next(decisive_sizes, remaining_samples)


def compute_lead_probability(first: int, second: int) -> float:
    """Return the normal approximation of P(the leader is the more probable of the top two)."""
    if not second:
        return 1.0
    share = first / (first + second)
    return NormalDist().cdf((share - 0.5) / math.sqrt(share * (1 - share) / (first + second)))


def _get_top_two_counts(tally: VoteTally) -> tuple[int, int]:
    first, second, *_ = (*tally.votes, 0, 0)
    return first, second
