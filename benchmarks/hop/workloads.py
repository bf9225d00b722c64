"""The simulated traffic. A prompt opens with a tag that tells the mock how to respond."""

import random
import re
from dataclasses import dataclass, replace
from typing import Self

CHEAP, STRONG = "small", "large"
FIRST_TOKEN = "Certainly"

_WORDS = (
    *("the", "of", "a", "to", "in", "is", "that", "for", "with", "each", "order", "total"),
    *("invoice", "because", "customer", "shipped", "late,", "twice.", "café", '"paid"', "done.\n"),
)
_TAG = re.compile(rb"<<(\d+) (\d+) (\d) ([\d.]+) (\d)>>")


@dataclass(frozen=True)
class Workload:
    prompt_bytes: int
    tokens: int
    logprobs: bool = False
    token_interval_s: float = 0.0  # seconds that the model takes over each token
    low_confidence: bool = False  # the cheap model gives a different response, with low logprobs
    stream: bool = False

    def scale_sizes(self, scale: float, rng: random.Random | None) -> Self:
        def scale_size(nominal: int) -> int:
            return max(1, round(nominal * scale * (2 ** rng.uniform(-0.5, 0.5) if rng else 1)))

        return replace(
            self, prompt_bytes=scale_size(self.prompt_bytes), tokens=scale_size(self.tokens)
        )

    def build_prompt(self) -> str:
        tag = (
            f"<<{self.prompt_bytes} {self.tokens} {self.logprobs:d} "
            f"{self.token_interval_s:f} {self.low_confidence:d}>>"
        )
        words = random.Random(self.prompt_bytes).choices(_WORDS, k=self.prompt_bytes)
        return tag + " ".join(words)[: max(0, self.prompt_bytes - len(tag))]

    @classmethod
    def from_messages(cls, messages: memoryview) -> Self | None:
        """Return the workload of this prompt, or None if the prompt is missing or truncated."""
        tag = _TAG.search(messages)
        if tag is None or len(messages) < int(tag[1]):
            return None
        return cls(int(tag[1]), int(tag[2]), tag[3] == b"1", float(tag[4]), tag[5] == b"1")

    def build_response_tokens(self, model: str = STRONG) -> list[str]:
        first = "Perhaps" if self.low_confidence and model == CHEAP else FIRST_TOKEN
        words = random.Random(self.tokens).choices(_WORDS, k=self.tokens - 1)
        # No space at the end, which a gateway would be free to trim.
        return [first, *(f" {word}" for word in words[:-1]), " end."][: self.tokens]


WORKLOADS = {
    "small": Workload(200, 20),
    "long": Workload(200, 300, logprobs=True),
    "big": Workload(200_000, 20),
    "burst": Workload(200, 200, stream=True),
    "paced": Workload(200, 200, token_interval_s=0.005, stream=True),
}
