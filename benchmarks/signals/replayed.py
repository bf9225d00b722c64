"""Scores recorded responses with a signal, and formats the AUROC of the scores."""

import math
from collections.abc import Sequence
from typing import Any

from tierwise.core.commands import Call, Outcome, run_flow
from tierwise.core.request import Request
from tierwise.core.response import ModelResponse, Usage
from tierwise.routing.cascade import Gate, try_tier
from tierwise.signals.base import Signal
from tierwise.stats.ranking import compute_auroc

Row = dict[str, Any]


def build_request(row: Row) -> Request:
    return Request.from_messages([{"role": "user", "content": row["prompt"]}])


def build_draft(row: Row, model: str) -> ModelResponse:
    record = row["answers"][model]
    text, mean = record["text"] or "", record["mean_logprob"]
    tokens = record["completion_tokens"] or len(text) // 4
    return ModelResponse(
        text, logprobs=None if mean is None else (mean,) * tokens, usage=Usage(0, tokens)
    )


def score_draft(signal: Signal, row: Row, model: str) -> float:
    """An unknown score escalates, so it ranks lowest."""

    def perform_call(call: Call) -> Outcome:
        if call.purpose == "check":
            return Outcome(_build_monitor_response(row["answers"][model]["self_check_prob"]))
        return Outcome(build_draft(row, model))

    score = run_flow(try_tier(Gate(model, signal, None), build_request(row)), perform_call).score
    return (score and score.value) or 0.0


def _build_monitor_response(yes_probability: float) -> ModelResponse:
    """Return the greedy response of a monitor that gives Y `yes_probability`."""
    if yes_probability >= 0.5:
        return ModelResponse("Y", logprobs=(math.log(yes_probability),))
    return ModelResponse("N", logprobs=(math.log1p(-yes_probability),))


def get_correctness(rows: list[Row], model: str) -> list[bool]:
    return [row["answers"][model]["correct"] for row in rows]


def format_auroc(scores: Sequence[float], correctness: Sequence[bool]) -> str:
    auroc = compute_auroc(scores, correctness)
    return f"AUROC {auroc.value:.3f} ({auroc.low:.3f} to {auroc.high:.3f})" if auroc else "no AUROC"
