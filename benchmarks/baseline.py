"""Compares the reported saving with a simulated upstream's own bill, through the real proxy.

python -m benchmarks.baseline [SCENARIO_COUNT]
"""

import math
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from random import Random

from tests.support.proxy import Proxy, build_gated_route
from tests.support.scripted import HIGH_LOGPROB, LOW_LOGPROB, ScriptedResponse, ScriptedUpstream


@dataclass(frozen=True)
class Scenario:
    cheap_price: float = 0.1
    strong_price: float = 2.0
    cheap_output_tokens: int = 50
    strong_output_tokens: int = 50
    output_spread: float = 0.3  # the standard deviation of the logarithm
    system_tokens: int = 20
    tokenizer_ratio: float = 1.0  # the strong model's prompt tokens for each of the cheap model's
    acceptance: float = 0.9
    # The strong model caches the system prompt for this many requests after each call to it.
    cache_lifetime: int = 0
    shared_cache: bool = False  # a draft caches its whole prompt for the strong model

    @classmethod
    def draw_random(cls, random):
        return cls(
            cheap_price=random.choice([0.05, 0.1, 0.4]),
            strong_price=random.choice([1, 2, 5]),
            cheap_output_tokens=random.choice([20, 100, 500, 2000]),
            strong_output_tokens=random.choice([50, 200, 1500]),
            output_spread=random.choice([0.1, 0.3, 0.5]),
            system_tokens=random.choice([20, 2000, 8000]),
            tokenizer_ratio=random.choice([0.8, 1, 1.3]),
            acceptance=random.choice([0.5, 0.8, 1]),
            cache_lifetime=random.choice([0, 12, 1000]),
        )


class BillingUpstream:
    """Bills every call, and what the strong model alone would have billed for each request."""

    def __init__(self, scenario, seed):
        self.scenario, self.seed = scenario, seed
        self.billed_usd = self.baseline_usd = 0.0
        self._draft_count = 0
        self._cached_at = -math.inf

    def build_messages(self, index):
        padding = "word " * Random(f"{self.seed} {index}").randrange(40, 400)
        system = "rule" * self.scenario.system_tokens
        return [
            {"role": "system", "content": system},
            {"role": "user", "content": f"{index} {padding}"},
        ]

    def handle_request(self, received):
        scenario = self.scenario
        random = Random(f"{self.seed} {received.question.split()[0]} output")
        prompt = sum(len(message["content"]) for message in received.body["messages"]) // 4
        shared_factor, cheap_factor, strong_factor = (
            random.lognormvariate(0, scenario.output_spread / math.sqrt(2)) for _ in range(3)
        )
        strong_prompt = round(prompt * scenario.tokenizer_ratio)
        strong_output = math.ceil(scenario.strong_output_tokens * shared_factor * strong_factor)
        cacheable = round(scenario.system_tokens * scenario.tokenizer_ratio)
        cacheable *= bool(scenario.cache_lifetime) and cacheable >= 1024
        if received.model == "small":
            cached = cacheable * (self._draft_count > 0)
            self.baseline_usd += _compute_cost(
                scenario.strong_price, strong_prompt, cached, strong_output
            )
            self._draft_count += 1
            output = math.ceil(scenario.cheap_output_tokens * shared_factor * cheap_factor)
            logprob = HIGH_LOGPROB if random.random() < scenario.acceptance else LOW_LOGPROB
            return self._bill_call(scenario.cheap_price, prompt, 0, output, logprob)
        cached = cacheable * (self._draft_count - self._cached_at <= scenario.cache_lifetime)
        self._cached_at = self._draft_count
        cached = strong_prompt if scenario.shared_cache else cached
        return self._bill_call(
            scenario.strong_price, strong_prompt, cached, strong_output, HIGH_LOGPROB
        )

    def _bill_call(self, price, prompt, cached, output, logprob):
        self.billed_usd += _compute_cost(price, prompt, cached, output)
        usage = {"prompt_tokens": prompt, "completion_tokens": output}
        return ScriptedResponse(
            "4", logprob, usage=usage | {"prompt_tokens_details": {"cached_tokens": cached}}
        )


def _compute_cost(price, prompt, cached, output):
    return price * (prompt - cached + cached / 10 + 4 * output) / 1e6


def measure_saving(scenario, directory, request_count=2000, seed=0, **audit):
    """Return the reported `net_saving`, and the saving by the upstream's bill."""
    billing = BillingUpstream(scenario, seed)
    with ScriptedUpstream() as upstream:
        prices = {"small": scenario.cheap_price, "large": scenario.strong_price}
        for name in prices:
            upstream.set_script(name, billing.handle_request)
        models = {name: upstream.build_model(name, price) for name, price in prices.items()}
        config = {"models": models, "routes": {"auto": build_gated_route(audit=audit)}}
        with Proxy(directory, config) as proxy, ThreadPoolExecutor(4) as pool:

            def send_request(index):
                proxy.post(messages=billing.build_messages(index)).raise_for_status()

            list(pool.map(send_request, range(request_count)))
            status = proxy.wait_for_audits(request_count)
    return status["net_saving"], 1 - billing.billed_usd / billing.baseline_usd


def main(scenario_count):
    within_count = covered_count = 0
    for seed in range(scenario_count):
        scenario = Scenario.draw_random(Random(seed))
        with tempfile.TemporaryDirectory() as directory:
            reported, billed = measure_saving(scenario, Path(directory), seed=seed)
        within_count += abs(reported["share"] - billed) <= 0.03
        covered_count += reported["low"] <= billed <= reported["high"]
        print(
            f"billed {billed:+.1%}, reported {reported['share']:+.1%} "
            f"({reported['low']:+.1%} to {reported['high']:+.1%}): {scenario}",
            flush=True,
        )
    print(f"Of {scenario_count}: {within_count} within 3 points, {covered_count} covered")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 30)
