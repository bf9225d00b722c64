"""A logistic regression on the prompt, the response and other signals' scores."""

from typing import Literal, Self

from msgspec import Struct
from msgspec.structs import replace
from pydantic import model_validator

from tierwise.core.audit_records import FeatureVector
from tierwise.core.commands import Call, Flow
from tierwise.core.decision import Score
from tierwise.core.request import Request
from tierwise.core.response import ModelResponse
from tierwise.core.settings import Settings
from tierwise.features.extraction import (
    PROMPT_FEATURE_NAMES,
    RESPONSE_FEATURE_NAMES,
    extract_prompt_features,
    extract_response_features,
)
from tierwise.features.tree import DecisionTree
from tierwise.features.weights import FeatureWeights
from tierwise.signals.base import AnySignal, CompositeSignal, GateOptions, Signal
from tierwise.stats.logistic import compute_sigmoid

# Autopilot can fit these from training examples alone.
TRAINABLE_SIGNALS = ("router", "free_gate")


class RouterFit(Settings):
    prompt: FeatureWeights = FeatureWeights()
    reply: FeatureWeights = FeatureWeights()
    bias: float
    # Only `tierwise train` fits these. Each adds to the log-odds.
    tree: DecisionTree | None = None
    groups: dict[str, float] | None = None  # by the request's `tierwise.group`

    @property
    def uses_prompt_features(self) -> bool:
        return bool(self.prompt.values or self.prompt.words or self.tree)


class DraftFeatures(Struct, frozen=True):
    features: FeatureVector
    response: ModelResponse  # with any edits by the router's signals
    reasons: tuple[str, ...]
    veto: bool


class Router(CompositeSignal):
    type: Literal["router"] = "router"
    signals: tuple[AnySignal, ...] = ()  # their scores are features, and their vetoes apply
    fit: RouterFit | None = None

    @model_validator(mode="after")
    def _validate_features(self) -> Self:
        if self.fit:
            self.fit.prompt.validate_names(PROMPT_FEATURE_NAMES)
            self.fit.reply.validate_names(self.response_feature_names)
            if self.fit.tree and (
                odd := self.fit.tree.collect_features()
                - {*PROMPT_FEATURE_NAMES, *self.response_feature_names}
            ):
                raise ValueError(f"its tree reads {min(odd)}, which is no feature")
        return self

    @property
    def response_feature_names(self) -> tuple[str, ...]:
        if not self.signals:
            return RESPONSE_FEATURE_NAMES
        # Signals come first, so that adding a feature moves none that is stored.
        return (
            *(f"{signal.type}_{index}" for index, signal in enumerate(self.signals, 1)),
            *RESPONSE_FEATURE_NAMES,
        )

    @property
    def members(self) -> tuple[Signal, ...]:
        return self.signals

    def get_untrained_reason(self) -> str | None:
        return None if self.fit else "add a fitted `file:`"

    def prepare_call(self, call: Call, threshold: float | None) -> Call:
        return replace(super().prepare_call(call, threshold), logprobs=True)

    def score_response(self, request: Request, response: ModelResponse) -> Score:
        if self.signals:
            return Score.from_unknown("its signals were not consulted")
        return self._score_features(request, extract_response_features(response), ())

    def assess_draft(
        self, call: Call, request: Request, response: ModelResponse
    ) -> Flow[tuple[Score, ModelResponse]]:
        if self.fit is None:
            return Score.from_unknown("the router is not fitted"), response
        extraction = yield from self.extract_features(call, request, response)
        if extraction.veto:
            return Score.from_failure(*extraction.reasons), extraction.response
        return self._score_features(
            request, extraction.features, extraction.reasons
        ), extraction.response

    def extract_features(
        self, call: Call, request: Request, response: ModelResponse
    ) -> Flow[DraftFeatures]:
        """Extract a response's features, for scoring or for a training example."""
        features = extract_response_features(response)
        scores, response = yield from self.assess_members(call, request, response)
        if scores and scores[-1].veto:
            return DraftFeatures(features, response, scores[-1].reasons, veto=True)
        values = (*(score.value for score in scores), *features.values)
        reasons = tuple(reason for score in scores for reason in score.reasons)
        return DraftFeatures(FeatureVector(values, features.words), response, reasons, veto=False)

    def predict_probability(
        self, prompt: FeatureVector, response: FeatureVector, group: str = ""
    ) -> float | None:
        """Return the probability that the reference agrees."""
        if self.fit is None:
            return None
        prompt_term = self.fit.prompt.compute_dot_product(PROMPT_FEATURE_NAMES, prompt)
        response_term = self.fit.reply.compute_dot_product(self.response_feature_names, response)
        group_term = self.fit.groups.get(group, 0.0) if self.fit.groups else 0.0
        tree_term: float | None = 0.0
        if self.fit.tree:
            values = dict(zip(PROMPT_FEATURE_NAMES, prompt.values, strict=False))
            values.update(zip(self.response_feature_names, response.values, strict=False))
            tree_term = self.fit.tree.predict_log_odds(values)
        if prompt_term is None or response_term is None or tree_term is None:
            return None
        return compute_sigmoid(self.fit.bias + prompt_term + response_term + group_term + tree_term)

    def _score_features(
        self, request: Request, features: FeatureVector, reasons: tuple[str, ...]
    ) -> Score:
        # Reading the prompt means parsing the whole conversation.
        prompt = (
            extract_prompt_features(request)
            if self.fit and self.fit.uses_prompt_features
            else FeatureVector()
        )
        value = self.predict_probability(prompt, features, request.extension.group or "")
        if value is None:
            reasons = (*reasons, "the router lacks its fit, the logprobs or a signal's score")
        return Score(value, reasons)


def get_feature_extractor(signal: GateOptions | None) -> Router | None:
    """Return the router that extracts a tier's features, if its gate needs fitting."""
    if signal is None:
        return Router()
    if signal.type not in TRAINABLE_SIGNALS or not signal.get_untrained_reason():
        return None
    return signal if isinstance(signal, Router) else Router()
