"""Scores a draft by its token probabilities."""

import math
from typing import Literal

from msgspec.structs import replace
from pydantic import Field

from tierwise.core.commands import Call
from tierwise.core.decision import Score
from tierwise.core.request import Request
from tierwise.core.response import ModelResponse
from tierwise.signals.base import Signal

NO_LOGPROBS = Score.from_unknown("the model returned no logprobs")


class Logprob(Signal):
    type: Literal["logprob"] = "logprob"
    aggregate: Literal["geometric", "mean", "min"] = "geometric"
    # Score only this many tokens, so that a stream can be released or escalated early.
    first_tokens: int | None = Field(None, gt=0)

    def requires_logprobs(self) -> bool:
        return True

    def get_scored_token_limit(self) -> int | None:
        return self.first_tokens

    def prepare_call(self, call: Call, threshold: float | None) -> Call:
        return replace(call, logprobs=True)

    def score_response(self, request: Request, response: ModelResponse) -> Score:
        logprobs = response.logprobs and response.logprobs[: self.first_tokens]
        if not logprobs:
            return NO_LOGPROBS
        match self.aggregate:
            case "geometric":
                return Score(math.exp(sum(logprobs) / len(logprobs)))
            case "mean":
                return Score(sum(map(math.exp, logprobs)) / len(logprobs))
            case "min":
                return Score(math.exp(min(logprobs)))
