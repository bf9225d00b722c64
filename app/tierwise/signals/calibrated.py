"""Maps another signal's score to the probability that the response is acceptable."""

from bisect import bisect_right
from itertools import pairwise
from typing import Literal

from pydantic import Field, field_validator

from tierwise.core.commands import Call, Flow
from tierwise.core.decision import Score
from tierwise.core.request import Request
from tierwise.core.response import ModelResponse
from tierwise.core.settings import Proportion
from tierwise.signals.base import AnySignal, CompositeSignal, Signal

Knots = tuple[tuple[Proportion, Proportion], ...]


class Calibrated(CompositeSignal):
    type: Literal["calibrated"] = "calibrated"
    signal: AnySignal
    knots: Knots = Field(min_length=1)  # (score, probability) pairs

    @field_validator("knots")
    @classmethod
    def _validate_knots(cls, knots: Knots) -> Knots:
        if any(x >= next_x or y > next_y for (x, y), (next_x, next_y) in pairwise(knots)):
            raise ValueError("list [score, chance] pairs by rising score, with no chance falling")
        return knots

    @property
    def members(self) -> tuple[Signal, ...]:
        return (self.signal,)

    def calibrate_score(self, score: float) -> float:
        """Interpolate linearly between knots, and clamp outside them."""
        index = bisect_right(self.knots, score, key=lambda knot: knot[0])
        if index in (0, len(self.knots)):
            return self.knots[max(index - 1, 0)][1]
        (x, y), (next_x, next_y) = self.knots[index - 1 : index + 1]
        return y + (next_y - y) * (score - x) / (next_x - x)

    def requires_logprobs(self) -> bool:
        return self.signal.requires_logprobs()

    def get_scored_token_limit(self) -> int | None:
        return self.signal.get_scored_token_limit()

    def prepare_call(self, call: Call, threshold: float | None) -> Call:
        rejected_scores = [x for x, y in self.knots if threshold is not None and y < threshold]
        return self.signal.prepare_call(call, max(rejected_scores, default=None))

    def assess_draft(
        self, call: Call, request: Request, response: ModelResponse
    ) -> Flow[tuple[Score, ModelResponse]]:
        score, response = yield from self.signal.assess_draft(call, request, response)
        if score.value is None or score.veto:
            return score, response
        reason = f"calibrated from a {self.signal.type} score of {score.value:.4g}"
        return Score(self.calibrate_score(score.value), (*score.reasons, reason)), response
