"""The local tier's model: it predicts classes and routine tool calls, as the reference would."""

import hashlib
import math
from typing import ClassVar, Literal, NamedTuple

import msgspec
from pydantic import ConfigDict, Field

from tierwise.core.decision import Score
from tierwise.core.request import Request
from tierwise.core.response import ModelResponse, ToolCall, Usage
from tierwise.features.classification import OTHER_CLASS, TextClassifier
from tierwise.features.schemas import UnsupportedSchemaError, compile_schema
from tierwise.features.tool_catalog import ToolCatalog, get_tool_catalog, parse_tool_choice
from tierwise.signals.base import GateOptions
from tierwise.stats.logistic import compute_sigmoid
from tierwise.tiers.decider.question_shapes import QueryToken, tokenize_question
from tierwise.tiers.decider.tool_call_model import PredictedCall, ToolCallModel

DECIDER_MODEL = "tierwise-decider"
MAX_QUESTION_LENGTH = 300  # characters

# The client sees zero tokens, and the ledger estimates the baseline usage.
_ESTIMATED_USAGE = Usage(estimated=True)
_REASONS = ("decided with no model",)
_MARGIN_SCALE = 3.0  # log-odds for each unit of a classifier's margin


class DeciderQuery(NamedTuple):
    context_digest: str  # a digest of the tools and the system prompt
    catalog: ToolCatalog
    tokens: list[QueryToken]


class Decider(GateOptions):
    """A `LocalModel`. `predict_response` selects the fitted model that applies to a request."""

    is_local: ClassVar[Literal[True]] = True
    model_config = ConfigDict(coerce_numbers_to_str=True)

    type: Literal["decider"] = "decider"
    aliases: dict[str, tuple[str, ...]] = {}  # synonyms, by enum value
    any_system_prompt: bool = False  # true where system prompts vary, but never change the call
    fit: dict[str, ToolCallModel] = {}  # by `DeciderQuery.context_digest`
    # Omitted if None, since the digests of released certificates hash the serialized fields.
    classifier: TextClassifier | None = Field(None, exclude_if=lambda value: value is None)

    def get_untrained_reason(self) -> str | None:
        is_trained = self.fit or self.classifier
        return None if is_trained else "it has learned nothing from the route's traffic"

    def predict_response(self, request: Request) -> tuple[ModelResponse, Score] | str:
        """Return a response and its confidence, or the reason to abstain."""
        classified = self.classifier and _predict_class(self.classifier, request)
        if classified and not (self.fit and isinstance(classified, str)):
            return classified
        prediction = self.decide_call(request)
        if isinstance(prediction, str):
            return prediction
        call = ToolCall(prediction.function, msgspec.json.encode(prediction.arguments).decode())
        response = ModelResponse(
            tool_calls=(call,), finish="tool_calls", usage=_ESTIMATED_USAGE, model=DECIDER_MODEL
        )
        # Stored thresholds were certified on scores with this rounding, and scores often tie.
        confidence = math.exp(math.log(prediction.probability))
        return response, Score(confidence, _REASONS)

    def decide_call(self, request: Request) -> PredictedCall | str:
        """Return the predicted call, or the reason to abstain."""
        query = self.parse_request(request)
        return query if isinstance(query, str) else self.predict_call(query)

    def parse_request(self, request: Request) -> DeciderQuery | str:
        """Return the model's input, or the reason why `request` is out of scope."""
        if "tools" not in request.options or parse_tool_choice(request).names is not None:
            return "the request leaves no choice among tools"
        if (
            request.choices > 1
            or request.requests_logprobs
            or request.decode_field("response_format")
        ):
            return "the request asks for several choices, logprobs or a response format"
        if request.constraints.features or request.constraints.effect:
            return "the request uses a feature that only its vendor has"
        turns = [m for m in request.messages if m.role not in ("system", "developer")]
        if request.constraints.stored_at is not None or [turn.role for turn in turns] != ["user"]:
            return "it answers only the first question of a conversation"
        parts = turns[0].content if isinstance(turns[0].content, list) else []
        if len(turns[0].text) > MAX_QUESTION_LENGTH or any(part.type != "text" for part in parts):
            return f"the question is not plain text of up to {MAX_QUESTION_LENGTH} characters"
        try:
            catalog = get_tool_catalog(request)
        except UnsupportedSchemaError as error:
            return str(error)
        system_messages = (
            [] if self.any_system_prompt else [m for m in request.messages if m is not turns[0]]
        )
        # Digits are removed, so that a date or session number does not change the digest.
        prompt = "\n".join(m.text for m in system_messages).encode().translate(None, b"0123456789")
        digest = hashlib.sha256(prompt).hexdigest()[:16]
        return DeciderQuery(f"{catalog.digest}-{digest}", catalog, tokenize_question(turns[0].text))

    def predict_call(self, query: DeciderQuery) -> PredictedCall | str:
        model = self.fit.get(query.context_digest)
        if model is None:
            return "it has not learned these tools with this system prompt"
        prediction = model.predict_call(query.tokens)
        if isinstance(prediction, str):
            return prediction
        try:
            schema = compile_schema(query.catalog.functions[prediction.function].schema)
            return schema.validate_value(prediction.arguments).error_message or prediction
        except UnsupportedSchemaError as error:
            return f"the schema cannot be checked: {error}"


def _predict_class(
    classifier: TextClassifier, request: Request
) -> tuple[ModelResponse, Score] | str:
    if request.requests_logprobs:
        return "the request asks for logprobs"
    result = classifier.score_classes(request)
    if isinstance(result, str):
        return result
    if not result.is_familiar:
        return "the input is unlike those that it has learned from"
    class_index = result.scores.index(max(result.scores))
    if class_index == OTHER_CLASS:
        return "the input does not look like any class that it has learned"
    entry, limit = classifier.classes[class_index - 1], request.max_tokens or math.inf
    if limit < entry.token_count or (entry.finish == "length" and limit > entry.token_count + 1):
        return "the request's token limit would change the response"
    response = ModelResponse(
        entry.text,
        (ToolCall(entry.function, entry.arguments),) if entry.function else (),
        finish=entry.finish,
        usage=_ESTIMATED_USAGE,
        model=DECIDER_MODEL,
    )
    confidence = compute_sigmoid(_MARGIN_SCALE * result.compute_margin(class_index))
    return response, Score(confidence, _REASONS)
