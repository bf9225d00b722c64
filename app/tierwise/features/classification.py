"""A closed-set workload's classes, and the classifier that reads its requests.

Fitted classifiers depend on these definitions.
"""

import hashlib
import re
from base64 import b64decode, b64encode
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import NamedTuple, Self

import msgspec
from pydantic import Field, model_validator

from tierwise.comparison.structures import parse_json
from tierwise.core.request import Request
from tierwise.core.response import FinishReason, ModelResponse
from tierwise.core.settings import Settings
from tierwise.features.linear_model import LinearModel
from tierwise.features.memo import memoize_by_size
from tierwise.features.ngrams import extract_ngrams, hash_text, mask_numbers, truncate_middle
from tierwise.features.tool_catalog import parse_tool_choice

MAX_CLASS_LENGTH = 400  # characters of a response
OTHER_CLASS = 0  # the class of every response that is not stored

_FORMAT_FIELDS = ("tools", "tool_choice", "response_format", "stop")
_SYSTEM_ROLES = ("system", "developer")
_FILTER_BYTES_PER_INPUT, _MAX_FILTER_BYTES = 4, 32 * 2**10
_MAX_INPUT_LENGTH = 8000  # characters, including fixed text
_SEGMENT = re.compile(r"[^\n.!?:。！？：]+[.!?:。！？：]*")


class ResponseClass(NamedTuple):
    """One response of the closed set, in the reference's most frequent spelling.

    Every audit parses its plan's classifier, and tuples are validated much faster than models.
    """

    text: str = ""
    function: str | None = None
    arguments: str = ""
    finish: FinishReason = "stop"
    token_count: int = 0


class ClassScores(NamedTuple):
    scores: list[float]  # `OTHER_CLASS`, then `TextClassifier.classes`
    is_familiar: bool

    def compute_margin(self, class_index: int) -> float:
        """Return the score of `class_index` minus the highest other score."""
        scores = self.scores
        return scores[class_index] - max(scores[:class_index] + scores[class_index + 1 :])


class TextClassifier(Settings):
    """Predicts the reference's class. It stores hashes of n-grams, never a request's text."""

    format_digest: str
    reads_system_prompt: bool = False
    fixed_segments: tuple[int, ...] = ()  # hashes of the template's sentences
    classes: tuple[ResponseClass, ...]  # the classes after `OTHER_CLASS`
    model: LinearModel
    example_count: int
    training_filter: str = Field(min_length=4)  # from `build_bloom_filter`

    @model_validator(mode="after")
    def _validate_class_count(self) -> Self:
        if len(self.model.bias) != len(self.classes) + 1:
            raise ValueError("`model.bias` must have one value more than `classes`")
        return self

    @cached_property
    def _fixed_hashes(self) -> frozenset[int]:
        return frozenset(self.fixed_segments)

    @cached_property
    def _indexes_by_key(self) -> dict[str, int]:
        return {
            _build_key(entry.text, entry.function, entry.arguments): index
            for index, entry in enumerate(self.classes, 1)
        }

    @cached_property
    def _filter_bits(self) -> bytes:
        return b64decode(self.training_filter)

    def is_training_input(self, request: Request) -> bool:
        """Return True for a copy of a training example, and for a random few of other requests."""
        byte_index, mask = _locate_bit(self._read_variable_text(request), len(self._filter_bits))
        return bool(self._filter_bits[byte_index] & mask)

    def find_class(self, response: ModelResponse) -> int:
        return self._indexes_by_key.get(build_class_key(response) or "", OTHER_CLASS)

    def score_classes(self, request: Request) -> ClassScores | str:
        """Return the scores, or the reason why `request` is out of scope."""
        if reason := get_unsupported_reason(request):
            return reason
        if compute_format_digest(request) != self.format_digest:
            return "it has not learned these tools, this response format or these stop sequences"
        ngrams = extract_ngrams(self._read_variable_text(request))
        scores, familiarity = self.model.compute_scores(ngrams)
        return ClassScores(scores, familiarity >= self.model.min_familiarity)

    def _read_variable_text(self, request: Request) -> str:
        return remove_segments(read_input(request, self.reads_system_prompt), self._fixed_hashes)


def build_bloom_filter(texts: Collection[str]) -> str:
    bits = bytearray(min(_FILTER_BYTES_PER_INPUT * len(texts), _MAX_FILTER_BYTES))
    for text in texts:
        byte_index, mask = _locate_bit(text, len(bits))
        bits[byte_index] |= mask
    return b64encode(bits).decode()


def _locate_bit(text: str, byte_count: int) -> tuple[int, int]:
    byte_index, bit_index = divmod(hash_text(text) % (8 * byte_count), 8)
    return byte_index, 1 << bit_index


def get_unsupported_reason(request: Request) -> str | None:
    """Return why no classifier applies to `request`, or None."""
    if request.choices > 1:
        return "the request asks for several choices"
    constraints, options = request.constraints, request.options
    if constraints.features or constraints.effect or constraints.stored_at is not None:
        return "the request uses a feature that only its vendor has"
    if "audio" in options or "functions" in options:
        return "the request has `audio` or `functions`"
    if "tools" in options and not parse_tool_choice(request).required:
        return "the request has tools, and does not force a call"
    for message in request.messages:
        if isinstance(message.content, list) and any(p.type != "text" for p in message.content):
            return "the request is not plain text"
    return None


def _hash_json(source: bytes) -> bytes:
    value = parse_json(source.decode(errors="replace"))
    canonical = source if value is None else msgspec.json.encode(value, order="sorted")
    return hashlib.sha256(canonical).digest()


_hash_cached_json = memoize_by_size(_hash_json, lambda source, _: 256 + len(source), 4 * 2**20)


def compute_format_digest(request: Request) -> str:
    """Return a digest of the fields that constrain the response, in any JSON layout."""
    options, digest = request.options, hashlib.sha256()
    for name in _FORMAT_FIELDS:
        if (source := bytes(options.get(name, b"null"))) != b"null":
            digest.update(name.encode() + _hash_cached_json(source))
    return digest.hexdigest()[:16]


def read_input(request: Request, includes_system_prompt: bool) -> str:
    """Return the text of the conversation, which may include fixed text."""
    texts: list[str] = []
    system_texts = []
    for message in request.messages:
        if message.role not in _SYSTEM_ROLES:
            texts.append(message.text)
        elif includes_system_prompt:
            system_texts.append(message.text)
    return truncate_middle("\n".join(system_texts + texts), _MAX_INPUT_LENGTH)


def split_segments(text: str) -> Sequence[tuple[int, str]]:
    """Return each sentence or line of `text` with its hash."""
    segments = _SEGMENT.findall(mask_numbers(text))
    return [(hash_text(segment.strip()), segment) for segment in segments]


def remove_segments(text: str, hashes: Collection[int]) -> str:
    if not hashes:
        return text
    return " ".join([segment for digest, segment in split_segments(text) if digest not in hashes])


def build_class_key(response: ModelResponse) -> str | None:
    """Return a key that is equal for spellings of one class; None if `response` is no class."""
    calls = response.tool_calls
    size = len(response.text) + sum(len(call.arguments) for call in calls)
    if response.refusal or response.is_empty or len(calls) > 1 or size > MAX_CLASS_LENGTH:
        return None
    if calls:
        return _build_key("", calls[0].name, calls[0].arguments)
    return _build_key(response.text, None, "")


def _build_key(text: str, function: str | None, arguments: str) -> str:
    source = (arguments if function else text).strip()
    if (value := parse_json(source)) is not None:
        return f"{function or ''}({msgspec.json.encode(value, order='sorted').decode()})"
    return f"{function or ''}:{source.removesuffix('.').casefold()}"
