"""The tier that predicts its drafts in this process, with no upstream call."""

from typing import Protocol

from msgspec import Struct

from tierwise.core.commands import Call, Flow, Outcome
from tierwise.core.decision import Score
from tierwise.core.request import Request
from tierwise.core.response import ModelResponse
from tierwise.tiers.base import Draft

_EMPTY_OUTCOME = Outcome(ModelResponse())


class LocalModel(Protocol):
    def predict_response(self, request: Request) -> tuple[ModelResponse, Score] | str:
        """Return a response and its confidence, or the reason to abstain."""


class LocalTier(Struct, frozen=True):
    name: str
    model: LocalModel

    is_local = True
    requires_logprobs = False

    def generate_draft(self, call: Call, threshold: float | None) -> Flow[Draft]:
        prediction = self.model.predict_response(call.request)
        if isinstance(prediction, str):
            return Draft(call, _EMPTY_OUTCOME, abstention=Score.from_unknown(prediction))
        response, score = prediction
        return Draft(call, Outcome(response), score=score)
        yield
