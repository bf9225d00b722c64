"""Scores a draft by a final confidence line, which is removed before serving."""

from typing import Literal

from msgspec.structs import replace

from tierwise.core.commands import Call, Flow
from tierwise.core.decision import Score
from tierwise.core.request import Request
from tierwise.core.response import ModelResponse, Usage
from tierwise.core.tokens import estimate_tokens
from tierwise.features.stated_confidence import mentions_confidence, split_confidence
from tierwise.signals.base import Signal

INSTRUCTION = (
    "\n\nAfter your answer, add one last line in exactly this form:\n"
    "CONFIDENCE: <the probability, from 0 to 1, that your answer is correct>"
)


class Verbal(Signal):
    type: Literal["verbal"] = "verbal"

    def prepare_call(self, call: Call, threshold: float | None) -> Call:
        request = call.request
        if _get_unsupported_reason(request):
            return call
        messages = request.decode_field("messages")
        last_message = messages[-1]
        if isinstance(last_message.get("content"), list):
            last_message["content"].append({"type": "text", "text": INSTRUCTION})
        else:
            last_message["content"] = (last_message.get("content") or "") + INSTRUCTION
        return replace(call, request=request.replace_fields(messages=messages))

    def assess_draft(
        self, call: Call, request: Request, response: ModelResponse
    ) -> Flow[tuple[Score, ModelResponse]]:
        text, value = split_confidence(response.text)
        if INSTRUCTION in call.request.question and INSTRUCTION not in request.question:
            # Its reasoning may mention our request for a confidence line.
            usage = _estimate_response_usage(response, text)
            response = replace(response, text=text, reasoning="", usage=usage, body=None)
            # A veto, because a signal that wraps this one may serve a draft of unknown score.
            if response.finish == "length" or mentions_confidence(text) or not text.strip():
                return Score.from_failure(
                    "the answer cannot be parted from its confidence line"
                ), response
        if value is None or response.finish == "length":
            reason = (
                _get_unsupported_reason(request) or "the draft ends with no readable confidence"
            )
            return Score.from_unknown(reason), response
        return Score(value, (f"the model stated a confidence of {value:.4g}",)), response
        yield


def _estimate_response_usage(response: ModelResponse, text: str) -> Usage:
    """Estimate the usage without the confidence line, which must not count as a saving."""
    usage = response.usage
    prompt = usage.prompt - int(estimate_tokens(INSTRUCTION))
    line_tokens = (len(response.text) - len(text)) // 2  # capitals and digits make short tokens
    return replace(
        usage,
        prompt=max(prompt, usage.cached + usage.cache_written),
        completion=max(usage.completion - line_tokens, min(usage.reasoning + 1, usage.completion)),
    )


def _get_unsupported_reason(request: Request) -> str | None:
    """Return why a confidence line cannot be requested, or None."""
    if any(request.decode_field(name) for name in ("tools", "functions")):
        return "no confidence line is asked for beside tools"
    if request.decode_field("response_format") not in (None, {"type": "text"}):
        return "no confidence line is asked for in structured output"
    if request.requests_logprobs or "audio" in request.options:
        return "a confidence line would show in the client's logprobs or audio"
    if not request.messages or request.messages[-1].role != "user":
        return "the conversation does not end with a user's message"
    if any(mentions_confidence(message.text) for message in request.messages):
        return "the conversation has a confidence line of its own, and the draft ends with none"
    return None
