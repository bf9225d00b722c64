"""Tests the judge on a control pair: a response against a damaged copy of it."""

from tierwise.comparison.extraction import strip_thinking
from tierwise.comparison.judge import query_control_pair
from tierwise.core.commands import Flow
from tierwise.core.request import Request
from tierwise.core.response import ModelResponse

_MAX_EXCERPT_LENGTH = 60
_LOOP_LENGTH, _LOOP_COUNT = 7, 12


def damage_response(response: ModelResponse) -> ModelResponse | None:
    """Return an excerpt that degenerates into a loop, or None if `response` has that loop too.

    The excerpt omits the start and the end, where a result is stated, and makes no tool call.
    """
    text = strip_thinking(response.text) + "".join(call.call_text for call in response.tool_calls)
    text = " ".join(text.split())
    start = len(text) * 2 // 5
    excerpt = text[start : start + max(2, min(len(text) // 5, _MAX_EXCERPT_LENGTH))]
    loop = excerpt[-_LOOP_LENGTH:]
    return None if loop * 3 in text else ModelResponse(excerpt + loop * _LOOP_COUNT)


def run_control(
    judge: str, request: Request, reference: ModelResponse, rubric: str | None
) -> Flow[bool | None]:
    """Return whether the judge detects the damage; None if there is no pair or no verdict."""
    if (damaged := damage_response(reference)) is None:
        return None
    return (yield from query_control_pair(judge, request, damaged, reference, rubric))
