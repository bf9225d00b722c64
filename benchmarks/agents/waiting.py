"""Time to first token under each draft buffering setting, on simulated models.

python -m benchmarks.agents.waiting
"""

import tempfile
import time
from pathlib import Path
from statistics import median

from tests.dialects.vendors import VendorResponse
from tests.support.proxy import Proxy, build_gated_route
from tests.support.scripted import HIGH_LOGPROB, LOW_LOGPROB, ScriptedUpstream

TOKENS, TOKEN_S, CHEAP_FIRST_S, LAST_FIRST_S = 200, 0.01, 0.2, 0.5
ROUNDS = 5
NO_AUDITS = {"audit": {"rate": 1e-12}}
ROUTES = {
    "The last tier alone": {"tiers": ["large"]},
    "A fully buffered draft": build_gated_route(**NO_AUDITS),
    "`max_hold_s: 1`": build_gated_route(max_hold_s=1, **NO_AUDITS),
    "`first_tokens: 16`": build_gated_route(
        signal={"type": "logprob", "first_tokens": 16}, **NO_AUDITS
    ),
}


def measure_first_token(proxy, route):
    body = {"model": route, "stream": True, "messages": [{"role": "user", "content": "Hi"}]}
    started_at = time.monotonic()
    with proxy.http.stream("POST", "/v1/chat/completions", json=body) as response:
        next(line for line in response.iter_lines() if "word" in line)
        return time.monotonic() - started_at, response.headers["x-tierwise-tier"]


def main():
    print(f"Simulated: {TOKENS} tokens, {TOKEN_S} s apart. The cheap tier begins after")
    print(f"{CHEAP_FIRST_S} s and the last after {LAST_FIRST_S} s. Medians of {ROUNDS}.\n")
    print("| Route | A high-score draft | A low-score draft |\n|---|---|---|")
    text = " ".join(["word"] * TOKENS)
    with tempfile.TemporaryDirectory() as directory, ScriptedUpstream() as upstream:
        models = {name: upstream.build_model(name) for name in ("small", "large")}
        routes = {f"route-{n}": route for n, route in enumerate(ROUTES.values())}
        upstream.set_script(
            "large", VendorResponse(text, first_token_s=LAST_FIRST_S, token_interval_s=TOKEN_S)
        )
        with Proxy(Path(directory), {"models": models, "routes": routes}) as proxy:
            for title, route in zip(ROUTES, routes, strict=True):
                cells = []
                for logprob in (HIGH_LOGPROB, LOW_LOGPROB):
                    upstream.set_script(
                        "small",
                        VendorResponse(
                            text, logprob, first_token_s=CHEAP_FIRST_S, token_interval_s=TOKEN_S
                        ),
                    )
                    latencies, tiers = zip(
                        *(measure_first_token(proxy, route) for _ in range(ROUNDS)), strict=True
                    )
                    cells.append(f"{median(latencies):.2f} s, from {tiers[-1]}")
                print(f"| {title} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
