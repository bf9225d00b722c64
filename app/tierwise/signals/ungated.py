"""Accepts every valid draft, so a streaming request need not wait for one."""

from typing import Literal

from tierwise.core.decision import Score
from tierwise.core.request import Request
from tierwise.core.response import ModelResponse
from tierwise.signals.base import Signal

_ACCEPTED = Score(1.0)


class Ungated(Signal):
    type: Literal["ungated"] = "ungated"

    def get_scored_token_limit(self) -> int:
        return 0

    def score_response(self, request: Request, response: ModelResponse) -> Score:
        return _ACCEPTED
