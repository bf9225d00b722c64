"""The verbal signal on a real SmolLM2, asked seeded products of mixed difficulty."""

import argparse
from collections import defaultdict
from functools import partial
from random import Random

import httpx

from tests.real_models.llama import run_llama_server
from tierwise.comparison.compare import extract_answer_key
from tierwise.core.commands import Call, Outcome, run_flow
from tierwise.core.request import Request
from tierwise.core.target import UpstreamTarget
from tierwise.dialects import registry
from tierwise.routing.cascade import Gate, try_tier
from tierwise.signals.verbal import Verbal


def perform_call(client: httpx.Client, call: Call) -> Outcome:
    body = b"".join(registry.encode_upstream_body(call, UpstreamTarget(), live=False))
    response = client.post("/chat/completions", content=body).raise_for_status()
    return Outcome(registry.parse_response(call, UpstreamTarget(), response.content))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="1.7B")
    parser.add_argument("--questions", type=int, default=24)
    options, random = parser.parse_args(), Random(0)
    correctness_by_score = defaultdict(list)
    with (
        run_llama_server(options.size, "--n-predict", "48") as url,
        httpx.Client(base_url=url, timeout=600, trust_env=False) as client,
    ):
        for index in range(options.questions):
            a, b = (random.randrange(2, 10 ** (1 + index % 3)) for _ in range(2))
            messages = [{"role": "user", "content": f"What is {a} times {b}?"}]
            request = Request.from_messages(messages, temperature=0)
            attempt = run_flow(
                try_tier(Gate("small", Verbal(), 0), request), partial(perform_call, client)
            )
            is_correct = extract_answer_key(request, attempt.outcome.response) == str(a * b)
            correctness_by_score[attempt.score and attempt.score.value].append(is_correct)
    for score, results in correctness_by_score.items():
        print(
            f"score {'unknown' if score is None else score}: {sum(results)}/{len(results)} correct"
        )


if __name__ == "__main__":
    main()
