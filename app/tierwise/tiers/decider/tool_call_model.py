"""A decider's model for one set of tools. It stores word hashes, never text."""

import math
import struct
from base64 import b64decode, b64encode
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

from pydantic import Field

from tierwise.core.settings import Settings
from tierwise.tiers.decider.question_shapes import QueryTemplate, QueryToken

MIN_KNOWN_WORD_SHARE = 0.7  # of a question's words
MIN_PROBABILITY = 0.55
UNSUPPORTED_CLASS = 0  # the class of every request that is not a routine call

_QUANTIZATION_SCALE = 256  # weights are stored in 16 bits


class SoftmaxClassifier(Settings):
    """A multinomial logistic regression on binary features."""

    bias: tuple[float, ...] = Field(min_length=1)
    weights: str = ""  # Base64 rows of a feature and its weights, since every plan carries them

    @classmethod
    def from_weights(cls, bias: Sequence[float], weights: Mapping[int, Sequence[float]]) -> Self:
        rows = (
            struct.pack(f"<H{len(bias)}h", feature, *(round(w * _QUANTIZATION_SCALE) for w in row))
            for feature, row in weights.items()
        )
        return cls(bias=tuple(bias), weights=b64encode(b"".join(rows)).decode())

    @cached_property
    def _weights_by_feature(self) -> dict[int, tuple[int, ...]]:
        rows = struct.iter_unpack(f"<H{len(self.bias)}h", b64decode(self.weights))
        return {row[0]: row[1:] for row in rows}

    def predict_class(self, features: Iterable[int]) -> tuple[int, float]:
        """Return the most probable class and its softmax probability."""
        rows = [[0] * len(self.bias), *filter(None, map(self._weights_by_feature.get, features))]
        totals = map(sum, zip(*rows, strict=True))
        logits = [
            bias + total / _QUANTIZATION_SCALE
            for bias, total in zip(self.bias, totals, strict=True)
        ]
        max_logit = max(logits)
        return logits.index(max_logit), 1 / sum(math.exp(value - max_logit) for value in logits)


class ArgumentMapping(Settings):
    """One mapping from a question's entities to a function's arguments."""

    slots: dict[str, tuple[int, int]] = {}  # (entity index, form index), by argument
    constants: dict[str, Any] = {}
    cues: tuple[int, ...] = ()

    def build_arguments(self, template: QueryTemplate) -> dict[str, Any] | None:
        slot_values = {
            name: template.entities[n].forms[form] for name, (n, form) in self.slots.items()
        }
        return None if None in slot_values.values() else slot_values | self.constants


class ArgumentPattern(Settings):
    """A function's argument mappings for questions with the same entity types."""

    ways: tuple[ArgumentMapping, ...]  # the classes after `UNSUPPORTED_CLASS`
    classifier: SoftmaxClassifier


class FunctionModel(Settings):
    function: str
    options: dict[str, tuple[str, Any]] = {}
    vocabulary: tuple[int, ...] = ()
    patterns: dict[str, ArgumentPattern] = {}  # by `QueryTemplate.signature`


class PredictedCall(NamedTuple):
    function: str
    arguments: dict[str, Any]
    probability: float


class ToolCallModel(Settings):
    plays: tuple[FunctionModel, ...]  # the classes after `UNSUPPORTED_CLASS`
    classifier: SoftmaxClassifier
    vocabulary: tuple[int, ...]
    threshold: float = MIN_PROBABILITY

    @cached_property
    def _known_words(self) -> frozenset[int]:
        return frozenset(self.vocabulary)

    def predict_call(self, tokens: list[QueryToken]) -> PredictedCall | str:
        """Return the predicted call, or the reason to abstain."""
        template = QueryTemplate(tokens)
        words = template.extract_vocabulary()
        unknown_count = sum(word not in self._known_words for word in words)
        if not words or len(template.words) - unknown_count < MIN_KNOWN_WORD_SHARE * len(
            template.words
        ):
            return "too many of the question's words are new to it"
        # Every function competes, whether or not its slots could be filled. Among the feasible
        # ones alone, a lone candidate would look certain however poor a match it was.
        class_index, probability = self.classifier.predict_class(template.extract_features())
        if class_index == UNSUPPORTED_CLASS:
            return "the question does not look like a routine call"
        function_model = self.plays[class_index - 1]
        function = function_model.function
        template = (
            QueryTemplate(tokens, function_model.options) if function_model.options else template
        )
        pattern = function_model.patterns.get(template.signature)
        class_index, mapping_probability = (
            pattern.classifier.predict_class(template.extract_features())
            if pattern
            else (UNSUPPORTED_CLASS, 0)
        )
        if pattern is None or class_index == UNSUPPORTED_CLASS:
            return f"the question's values do not fit the arguments of {function}"
        mapping = pattern.ways[class_index - 1]
        if template.extract_cues().difference(mapping.cues) or set(
            template.extract_qualifiers()
        ).difference(function_model.vocabulary):
            return f"the wording may change the call to {function} in a way that is new to it"
        if (arguments := mapping.build_arguments(template)) is None:
            return "a value in the question is ambiguous"
        # The regression ignores words with no weight, so they reduce the confidence.
        known_share = sum(word in function_model.vocabulary for word in words) / len(words)
        if (
            probability := probability * mapping_probability * math.sqrt(known_share)
        ) < self.threshold:
            return f"it is only {probability:.0%} sure of the call to {function}"
        return PredictedCall(function, arguments, probability)
