"""Removes the logprobs of reasoning tokens, for a server that lists them with the content's."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from tierwise.core.response import ModelResponse
from tierwise.dialects.stream_reader import decode_response


class _Token(Struct):
    token: str = ""


class _Logprobs(Struct):
    content: list[_Token] | None = None


class _Choice(Struct):
    logprobs: _Logprobs | None = None


class _Body(Struct):
    choices: list[_Choice]


_BODY_DECODER = msgspec.json.Decoder(_Body)


def remove_reasoning_logprobs(
    response: ModelResponse, body: bytes, end_markers: Sequence[str]
) -> ModelResponse:
    choices = decode_response(_BODY_DECODER, body, "a chat completion").choices
    first, *others = [
        _trim_choice(parsed, choice, end_markers)
        for parsed, choice in zip((response, *response.others), choices, strict=True)
    ]
    return replace(first, others=tuple(others))


def _trim_choice(
    response: ModelResponse, choice: _Choice, end_markers: Sequence[str]
) -> ModelResponse:
    if not (response.reasoning and response.logprobs and choice.logprobs):
        return response
    tokens = [entry.token for entry in choice.logprobs.content or ()]
    text = "".join(tokens)
    offsets = [text.index(marker) + len(marker) for marker in end_markers if marker in text]
    if not offsets:
        return response
    # A marker can span several tokens.
    reasoning_count = bisect_left(list(accumulate(map(len, tokens))), min(offsets)) + 1
    return replace(response, logprobs=response.logprobs[reasoning_count:] or None)
