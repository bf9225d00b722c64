"""Scores a draft's class by a classifier that was trained on the reference's responses."""

from typing import Literal, Self

from pydantic import model_validator

from tierwise.core.commands import Call, CallPurpose, Flow, Outcome
from tierwise.core.decision import Score
from tierwise.core.request import Request
from tierwise.core.response import ModelResponse
from tierwise.core.settings import Settings
from tierwise.features.classification import TextClassifier, build_class_key
from tierwise.signals.base import Signal
from tierwise.stats.logistic import compute_sigmoid


class ClassifierFit(Settings):
    """A logistic regression for the reference's agreement with the draft."""

    classifier: TextClassifier
    margin_weight: float
    class_offsets: tuple[float, ...]  # by the draft's class
    peer: str | None = None  # a second cheap model, which is asked too
    peer_weight: float = 0.0  # applies if it gives the draft's class

    @model_validator(mode="after")
    def _validate_class_count(self) -> Self:
        if len(self.class_offsets) != len(self.classifier.model.bias):
            raise ValueError("`class_offsets` must have one value for each class")
        return self


class Classifier(Signal):
    type: Literal["classifier"] = "classifier"
    fit: ClassifierFit | None = None

    def get_untrained_reason(self) -> str | None:
        return None if self.fit else "it has learned nothing from the route's traffic"

    def get_model_names(self) -> frozenset[str]:
        return frozenset([self.fit.peer] if self.fit and self.fit.peer else ())

    def assess_draft(
        self, call: Call, request: Request, response: ModelResponse
    ) -> Flow[tuple[Score, ModelResponse]]:
        if (fit := self.fit) is None:
            return Score.from_unknown("the classifier is not fitted"), response
        scores = fit.classifier.score_classes(request)
        if isinstance(scores, str):
            return Score.from_unknown(scores), response
        class_index = fit.classifier.find_class(response)
        margin = scores.compute_margin(class_index)
        log_odds = fit.class_offsets[class_index] + fit.margin_weight * margin
        reasons = [f"the classifier {'agrees' if margin > 0 else 'disagrees'}"]
        if fit.peer:
            outcome: Outcome = yield Call(fit.peer, request, CallPurpose.CHECK)
            if outcome.response is None:
                return Score.from_unknown(f"{fit.peer} did not respond"), response
            peer_agrees = has_same_class(response, outcome.response)
            log_odds += fit.peer_weight * peer_agrees
            reasons.append(f"{fit.peer} {'agrees' if peer_agrees else 'disagrees'}")
        return Score(compute_sigmoid(log_odds), tuple(reasons)), response


def has_same_class(first: ModelResponse, second: ModelResponse) -> bool:
    key = build_class_key(first)
    return key is not None and key == build_class_key(second)
