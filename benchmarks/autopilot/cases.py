"""Recorded responses as the cases of a route from `small` to `large`."""

import json
import math
from functools import cache

from benchmarks.autopilot.simulation import JUDGE, SimulatedCase
from tests.support.recorded import load_recorded_rows
from tierwise.core.commands import Outcome
from tierwise.core.request import Request
from tierwise.core.response import ModelResponse, Usage

# For a file that records no costs: gpt-4o-mini's prices over gpt-4o's.
COST_RATIO = 0.06


@cache
def load_recorded_cases(
    name: str, small: str, large: str, logprobs: bool = True
) -> tuple[SimulatedCase, ...]:
    return tuple(_build_case(row, small, large, logprobs) for row in _load_rows(name))


@cache
def _load_rows(name: str) -> list[dict]:
    return load_recorded_rows(f"traces/{name}")


def _build_case(row: dict, small: str, large: str, logprobs: bool) -> SimulatedCase:
    records = {"small": row["answers"][small], "large": row["answers"][large]}
    messages = [
        {"role": role, "content": row[field]}
        for role, field in (("system", "system"), ("user", "prompt"))
        if row.get(field)
    ]
    outcomes = {
        model: Outcome(
            _build_response(record, logprobs), cost_usd=record["cost_usd"] or relative_cost
        )
        for (model, record), relative_cost in zip(records.items(), (COST_RATIO, 1.0), strict=True)
    }
    letters = [record.get("final_answer", record["text"].strip()) for record in records.values()]
    agree = letters[0] is not None and letters[0] == letters[1]
    # No judge was recorded. Where rules cannot decide, this one compares the recorded letters,
    # and each call to it costs as much as a response of the last tier.
    verdict_json = json.dumps({"verdict": "agree" if agree else "disagree"})
    outcomes[JUDGE] = Outcome(ModelResponse(verdict_json), cost_usd=outcomes["large"].cost_usd)
    return SimulatedCase(
        Request.from_messages(messages),
        outcomes,
        frozenset() if agree else frozenset({"small"}),
        frozenset(model for model, record in records.items() if record["correct"]),
    )


def _build_response(record: dict, logprobs: bool) -> ModelResponse:
    text, probability = record["text"], record.get("answer_prob")
    logprob = math.log(probability) if probability else record["mean_logprob"]
    tokens = record["completion_tokens"] or max(len(text) // 4, 1)
    token_logprobs = (logprob,) if logprobs and logprob is not None else None
    return ModelResponse(text, logprobs=token_logprobs, usage=Usage(completion=tokens))
