"""The bill of a simulated 30-turn tool loop with prompt caching, through a real proxy.

python -m benchmarks.agents.bill
"""

import json
import random
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import mean

from tests.support.proxy import Proxy, build_gated_route
from tests.support.scripted import HIGH_LOGPROB, LOW_LOGPROB, ScriptedResponse, ScriptedUpstream

TURN_COUNT, RESULT_TOKENS, RESPONSE_TOKENS = 30, 1000, 200
CONVERSATION_COUNT = 10
HIGH_PASS_RATE = 0.8
TOOLS = [{"type": "function", "function": {"name": "run"}}]


@dataclass(frozen=True)
class PriceRatios:
    """Prices, as multiples of the last tier's input price."""

    cheap: float
    read: float
    write: float
    output: float

    def build_price(self, scale):
        rates = {"input": 1, "output": self.output, "cached_input": self.read}
        return {name: scale * rate for name, rate in (rates | {"cache_write": self.write}).items()}


PRICE_RATIOS = {
    "a twentieth": PriceRatios(1 / 20, read=0.25, write=1, output=4),
    "a fifth": PriceRatios(1 / 5, read=0.25, write=1, output=4),
    "a third": PriceRatios(1 / 3, read=0.1, write=1.25, output=5),
}


class CachingModel:
    """Caches its last prompt, and accumulates its own cost in `usd`."""

    def __init__(self, price, passes_gate=lambda: True):
        self.price, self.passes_gate = price, passes_gate
        self.usd, self._last_prompt = 0.0, ""

    def __call__(self, received):
        text = json.dumps(received.body["messages"])
        shared = self._last_prompt[:-1]  # without the list's closing bracket
        prompt, cached = len(text) // 4, len(shared) // 4 if text.startswith(shared) else 0
        cached, self._last_prompt = cached if cached >= 1024 else 0, text
        price = self.price
        self.usd += cached * price["cached_input"] + (prompt - cached) * price["cache_write"]
        self.usd += RESPONSE_TOKENS * price["output"]
        details = {"cached_tokens": cached, "cache_write_tokens": prompt - cached}
        usage = {"prompt_tokens": prompt, "completion_tokens": RESPONSE_TOKENS}
        return ScriptedResponse(
            "Next.",
            HIGH_LOGPROB if self.passes_gate() else LOW_LOGPROB,
            calls=(("run", json.dumps({"code": "x" * 4 * RESPONSE_TOKENS})),),
            usage=usage | {"prompt_tokens_details": details},
        )


def build_config(upstream, ratios, routes):
    models = {"small": upstream.build_model("small") | {"price": ratios.build_price(ratios.cheap)}}
    models["large"] = upstream.build_model("large") | {"price": ratios.build_price(1)}
    return {
        "models": models,
        "routes": {name: build_gated_route(audit={"rate": 1e-12}) for name in routes},
    }


def measure_cost(proxy, upstream, ratios, route, system_tokens, pass_rate, seed=0):
    """Return the upstream cost of one conversation, in millionths of a dollar."""
    rng = random.Random(seed)
    small = CachingModel(ratios.build_price(ratios.cheap), lambda: rng.random() < pass_rate)
    large = CachingModel(ratios.build_price(1))
    upstream.reset()
    upstream.set_script("small", small)
    upstream.set_script("large", large)
    messages = [
        {"role": "system", "content": "rule" * system_tokens},
        {"role": "user", "content": f"Task {seed}"},
    ]
    for turn in range(TURN_COUNT):
        response = proxy.post(model=route, messages=messages, tools=TOOLS)
        message = response.json()["choices"][0]["message"]
        result = f"{turn:04}" * RESULT_TOKENS
        messages += [message, {"role": "tool", "tool_call_id": "call_0", "content": result}]
    return small.usd + large.usd


def main():
    print("Simulated. Cost relative to the baseline cost, on a route's first conversation")
    print(f"and over its first {CONVERSATION_COUNT}.\n")
    print(
        "| Cheap tier's price | System prompt | None pass: first | mean | 80% pass: mean | worst |"
    )
    print("|---|---|---|---|---|---|")
    missed, sizes = False, (2000, 20000)
    for name, ratios in PRICE_RATIOS.items():
        routes = [f"{size}-{rate}" for size in sizes for rate in (0, HIGH_PASS_RATE)]
        with (
            tempfile.TemporaryDirectory() as directory,
            ScriptedUpstream() as upstream,
            Proxy(Path(directory), build_config(upstream, ratios, routes)) as proxy,
        ):
            for size in sizes:
                baseline_cost = measure_cost(proxy, upstream, ratios, "large", size, 0)
                none_pass, most_pass = (
                    [
                        measure_cost(proxy, upstream, ratios, f"{size}-{rate}", size, rate, seed)
                        / baseline_cost
                        - 1
                        for seed in range(CONVERSATION_COUNT)
                    ]
                    for rate in (0, HIGH_PASS_RATE)
                )
                cells = (
                    f"{f:+.1%}"
                    for f in (none_pass[0], mean(none_pass), mean(most_pass), max(most_pass))
                )
                print(f"| {name} | {size:,} tokens | {' | '.join(cells)} |", flush=True)
                missed |= max(none_pass) > 0.02 or mean(most_pass) >= 0
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
