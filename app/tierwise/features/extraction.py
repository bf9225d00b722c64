"""Extracts numeric features from a prompt and a response, for learned gates.

Only the end of a text is read, where the question or the conclusion is, so a long one costs
no more than a short one. Certificates depend on these definitions: add features, change none.
"""

import math
import re
from zlib import crc32

from tierwise.core.audit_records import FeatureVector
from tierwise.core.request import Request
from tierwise.core.response import ModelResponse
from tierwise.features.stated_confidence import extract_confidence_feature

BUCKET_COUNT = 2048

PROMPT_FEATURE_NAMES = (
    *("question_size", "context_size", "messages", "tools", "after_tool", "question_digits"),
    *("asks_arithmetic", "asks_count", "asks_span"),
)
RESPONSE_FEATURE_NAMES = (
    *("tokens", "mean_logprob", "mean_doubt", "worst_doubt", "reply_size", "lines", "digits"),
    *("structure", "answer_present", "conciseness", "hedging", "wavering", "abstains"),
    *("citations", "confidence", "tool_calls"),
)

_QUESTION_TAIL_LENGTH, _RESPONSE_TAIL_LENGTH, _WORDS_TAIL_LENGTH, _LOGPROBS_TAIL_LENGTH = (
    300,
    1000,
    500,
    512,
)

_ARITHMETIC_PHRASES = (b"calculat", b"how much", b"percent", b"average", b"total", b"solve")
_COUNT_PHRASES = (b"how many", b"number of")
_SPAN_PHRASES = (b"who ", b"when ", b"where ", b"which ")
_STRUCTURE_PHRASES = (
    b"therefore",
    b"thus",
    b"because",
    b"calculat",
    b"step",
    b"equals",
    b"=",
    b"%",
)
_ANSWER_MARKERS = (b"final answer", b"answer:", b"answer =", b"answer is")
_HEDGING_PHRASES = (
    *(b"approx", b"estimate", b"unclear", b"assum", b"uncertain", b"roughly", b"likely"),
    *(b"probably", b"might be"),
)
_UNCERTAINTY_PHRASES = (b"however", b"closest", b"may ", b"could ", b"none of", b"seems")
_ABSTENTIONS = (b"cannot determine", b"cannot be determined", b"don't know", b"not enough inform")
_CITATION = re.compile(rb"\[[\w .:-]{1,30}\]")


def extract_prompt_features(request: Request) -> FeatureVector:
    question = _strip_tagged_blocks(request.question)
    tail = _normalize_tail(question, _QUESTION_TAIL_LENGTH)
    messages = request.messages
    values = (
        math.log1p(len(question)),
        math.log(_compute_prompt_size(request)),
        math.log1p(len(messages)),
        float("tools" in request.options),
        float(bool(messages) and messages[-1].role == "tool"),
        _compute_digit_ratio(tail),
        *(
            _score_phrase_matches(tail, phrases, 1)
            for phrases in (_ARITHMETIC_PHRASES, _COUNT_PHRASES, _SPAN_PHRASES)
        ),
    )
    return FeatureVector(values, _hash_words(tail))


def _compute_prompt_size(request: Request) -> int:
    """Characters divided by four. Stored gates were fitted on this, so it must not change."""
    length = len(request.fields.get("tools", b""))
    for message in request.messages:
        length += len(message.text)
        length += sum(len(str(call.function.arguments)) for call in message.tool_calls or ())
    return max(1, length // 4)


def extract_response_features(response: ModelResponse) -> FeatureVector:
    calls = response.tool_calls
    text = (
        f"{calls[-1].arguments[-_WORDS_TAIL_LENGTH:]} {calls[-1].name}" if calls else response.text
    )
    tail = _normalize_tail(text, _RESPONSE_TAIL_LENGTH)
    mean = response.mean_logprob
    marker = max(tail.rfind(phrase) for phrase in _ANSWER_MARKERS)
    values = (
        float(response.token_count),
        mean,
        None if mean is None else _compute_log_surprisal(mean),
        _compute_log_surprisal(min(response.logprobs[-_LOGPROBS_TAIL_LENGTH:]))
        if response.logprobs
        else None,
        math.log1p(len(response.text) + sum(len(call.arguments) for call in calls)),
        math.log1p(tail.count(b"\n")),
        _compute_digit_ratio(tail),
        _score_phrase_matches(tail, _STRUCTURE_PHRASES, 4),
        float(marker >= 0),
        _compute_conciseness(tail, marker),
        _score_phrase_matches(tail, _HEDGING_PHRASES, 2),
        _score_phrase_matches(tail, _UNCERTAINTY_PHRASES, 4),
        _score_phrase_matches(tail, _ABSTENTIONS, 1),
        min(len(_CITATION.findall(tail)) / 2, 1.0),
        extract_confidence_feature(tail),
        float(len(calls)),
    )
    return FeatureVector(values, _hash_words(tail[-_WORDS_TAIL_LENGTH:]))


def _strip_tagged_blocks(question: str) -> str:
    """Return the text after the tagged blocks that agents prepend to a request."""
    tag = question.rfind("</", -_QUESTION_TAIL_LENGTH)
    rest = question[tag:].partition(">\n")[2] if tag >= 0 else ""
    return rest.strip() or question


def _normalize_tail(text: str, characters: int) -> bytes:
    return text[-characters:].encode(errors="replace")[-characters:].lower().strip()


def _hash_words(text: bytes) -> tuple[int, ...]:
    # Sorted, so that a sum over them rounds alike in every process.
    return tuple(sorted({digest % BUCKET_COUNT for digest in map(crc32, text.split())}))


def _compute_digit_ratio(text: bytes) -> float:
    return 1 - len(text.translate(None, b"0123456789")) / len(text) if text else 0.0


def _score_phrase_matches(text: bytes, phrases: tuple[bytes, ...], max_matches: int) -> float:
    return min(sum(map(text.__contains__, phrases)) / max_matches, 1.0)


def _compute_log_surprisal(logprob: float) -> float:
    """Confident models differ in the order of magnitude of a logprob, not in its size."""
    return math.log(1e-12 - min(logprob, 0.0))


def _compute_conciseness(text: bytes, marker: int) -> float:
    """Return 1 for a result line of up to ten words, decreasing to 0 at 35."""
    start = text.rfind(b"\n", 0, marker if marker >= 0 else None) + 1
    words = len(text[start:].partition(b"\n")[0].split(None, 35))
    return min(max((35 - words) / 25, 0.0), 1.0)
