"""Simulated judges. Each reads the product's real judge request, and costs what gpt-4.1 does."""

import json
from collections.abc import Callable, Mapping

from benchmarks.company_mix.traffic import JUDGE_MODEL, compute_cost
from tierwise.comparison.transcript import render_response
from tierwise.core.commands import Call, Outcome
from tierwise.core.response import ModelResponse

# The qualities of `answer_1` and `answer_2`, to the verdict and the better answer.
type Verdicts = Callable[[int, int], tuple[str, str | None]]

_UNRECORDED_QUALITY = -2
_REASON = "One answer makes a claim that the conversation does not support, and the other does not."


def compare_qualities(first: int, second: int) -> tuple[str, str | None]:
    if first == second:
        return "agree", None
    return "disagree", "answer_1" if first > second else "answer_2"


def agree_always(first: int, second: int) -> tuple[str, str | None]:
    return "agree", None


def prefer_first(first: int, second: int) -> tuple[str, str | None]:
    return "disagree", "answer_1"


def report_conflict(first: int, second: int) -> tuple[str, str | None]:
    """For labels: the conversation does not show which of two is right."""
    return "disagree", None


def _format_key(view: Mapping[str, str]) -> str:
    return view["text"].strip() + view.get("tool_calls", "")


def get_response_key(response: ModelResponse) -> str:
    """Return the key under which `run_judge` looks up the quality of `response`."""
    return _format_key(render_response(response))


def run_judge(qualities: Mapping[str, int], verdicts: Verdicts, call: Call) -> Outcome:
    """A text that is not in `qualities` is worse than any that is."""
    texts = [message.text for message in call.request.messages]
    case = json.loads(texts[-1])
    first, second = (
        qualities.get(_format_key(case[name]), _UNRECORDED_QUALITY)
        for name in ("answer_1", "answer_2")
    )
    verdict, better = verdicts(first, second)
    text = json.dumps({"reason": _REASON, "verdict": verdict, "better": better})
    return Outcome(ModelResponse(text), cost_usd=compute_cost(JUDGE_MODEL, "".join(texts), text))
