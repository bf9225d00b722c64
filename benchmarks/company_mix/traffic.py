"""The company mix: recorded answers of real models, in a simulated order, under simulated prompts.

The 11 classification tasks have weight 1 and the three RAG tasks weight 2. Each request draws a
task by weight, then one of its rows with replacement.
"""

import hashlib
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Literal

from benchmarks.company_mix.prompts import render_prompt
from tests.support.recorded import load_recorded_rows

Placement = Literal["system", "user"]

# USD per million input and output tokens, cheapest tier first.
PRICES = {
    "gemini-2.0-flash": (0.10, 0.40),
    "gpt-4o-mini": (0.15, 0.60),
    "gpt-4.1-mini": (0.40, 1.60),
    "gpt-4.1": (2.0, 8.0),
}
TIERS = tuple(PRICES)
REFERENCE_TIER = JUDGE_MODEL = TIERS[-1]
CHARACTERS_PER_TOKEN = 4
HELD_OUT_SHARE = 0.25
RAG_TASKS = ("summary", "qa", "data2txt")

_RECORDED_MODELS = {
    "gemini-2.0-flash": "gemini-2.0-flash",
    "gemini-2.0-flash-001": "gemini-2.0-flash",
    "gpt-4o-mini-2024-07-18": "gpt-4o-mini",
    "gpt-4.1-mini-2025-04-14": "gpt-4.1-mini",
    "gpt-4.1-2025-04-14": "gpt-4.1",
}


@dataclass(frozen=True)
class Row:
    id: str
    task: str
    prompt: str
    answers: dict[str, str]  # by tier
    faithfulness: dict[str, bool]  # by stripped answer text, model-labelled; RAG tasks only

    def is_faithful(self, answer: str) -> bool:
        """Return the recorded verdict. A text that is not a recorded answer is unfaithful."""
        return self.faithfulness.get(answer.strip(), False)

    def compute_loss(self, answer: str) -> int:
        """Return 1 if `answer` is worse than the reference's, -1 if better, and otherwise 0."""
        reference = self.answers[REFERENCE_TIER]
        if self.task in RAG_TASKS:
            return self.is_faithful(reference) - self.is_faithful(answer)
        return int(answer.strip() != reference.strip())


@dataclass(frozen=True)
class MixRequest:
    row: Row
    messages: list[dict[str, str]]

    def compute_cost(self, tier: str) -> float:
        """Return the cost in USD of the recorded answer of `tier`."""
        prompt = "".join(message["content"] for message in self.messages)
        return compute_cost(tier, prompt, self.row.answers[tier])


def count_tokens(text: str) -> int:
    return max(1, math.ceil(len(text) / CHARACTERS_PER_TOKEN))


def compute_cost(tier: str, prompt: str, answer: str) -> float:
    input_price, output_price = PRICES[tier]
    return (count_tokens(prompt) * input_price + count_tokens(answer) * output_price) / 1e6


def _convert_row(record: dict, task: str) -> Row:
    recorded = record["answers"]
    answers = {
        tier: recorded[model]["text"]
        for model, tier in _RECORDED_MODELS.items()
        if model in recorded
    }
    faithfulness = {
        answer["text"].strip(): answer["correct"]
        for answer in recorded.values()
        if task in RAG_TASKS
    }
    return Row(record["id"], task, record["prompt"], answers, faithfulness)


@cache
def load_rows() -> tuple[Row, ...]:
    classification = load_recorded_rows("traces/classify-textclass")
    rag = load_recorded_rows("traces/rag-faithjudge")
    return (
        *(_convert_row(record, record["group"]) for record in classification),
        *(_convert_row(record, record["group"].split("-")[1]) for record in rag),
    )


def select_rows(
    seed: int, *, held_out: bool = False, held_out_share: float = HELD_OUT_SHARE
) -> dict[str, list[Row]]:
    """Return, by task, the rows in the traffic of `seed`, or the rows held out of it."""
    rows_by_task: dict[str, list[Row]] = {}
    for row in load_rows():
        digest = hashlib.blake2b(f"{seed}:{row.prompt}".encode(), digest_size=4).digest()
        if (int.from_bytes(digest) / 2**32 < held_out_share) == held_out:
            rows_by_task.setdefault(row.task, []).append(row)
    return rows_by_task


def build_messages(instructions: str, prompt: str, placement: Placement) -> list[dict[str, str]]:
    if placement == "user":
        return [{"role": "user", "content": f"{instructions}\n\n{prompt}"}]
    return [{"role": "system", "content": instructions}, {"role": "user", "content": prompt}]


def generate_requests(
    request_count: int,
    seed: int = 0,
    *,
    prompt_set: int = 1,
    placement: Placement = "system",
    held_out: bool = False,
    held_out_share: float = HELD_OUT_SHARE,
) -> Iterator[MixRequest]:
    """Yield requests. `prompt_set` and `placement` do not change the sequence of rows."""
    rows_by_task = select_rows(seed, held_out=held_out, held_out_share=held_out_share)
    tasks = sorted(rows_by_task)
    weights = [2 if task in RAG_TASKS else 1 for task in tasks]
    rng = random.Random(f"{seed}:{held_out}")
    for _ in range(request_count):
        row = rng.choice(rows_by_task[rng.choices(tasks, weights)[0]])
        instructions = render_prompt(prompt_set, row.task, rng)
        yield MixRequest(row, build_messages(instructions, row.prompt, placement))
