"""SmolLM2 at 135M and 360M on llama-server. TIERWISE_REAL_QUESTIONS=36 asks every question."""

import os
from collections import Counter

import pytest

from tests.real_models.installation import build_wheel, get_git_url, install_product
from tests.real_models.llama import is_prepared, run_llama_server
from tests.support.programs import skip_missing_dependency
from tests.support.proxy import Proxy, build_gated_route

COUNTRIES = ("France", "Japan", "Italy", "Spain", "Germany", "Egypt")
QUESTION_GROUPS = (
    [f"What is the capital of {country}?" for country in COUNTRIES],
    [f"Invent a name for a {thing}." for thing in ("ship", "cat", "band", "cafe", "town", "game")],
    [f"What is {n} + {n + 1}?" for n in range(1, 7)],
    [f"What is {n * 37} times {n + 58}?" for n in range(3, 9)],
    [f"What language is spoken in {country}?" for country in COUNTRIES],
    [f"Who won the chess olympiad of {year}?" for year in range(1950, 1962, 2)],
)
QUESTIONS = [question for round_ in zip(*QUESTION_GROUPS, strict=True) for question in round_]


def request_completion(proxy, question, stream):
    response = proxy.openai.chat.completions.with_raw_response.create(
        model="auto",
        messages=[{"role": "user", "content": question}],
        temperature=0,
        max_tokens=12,
        stream=stream,
    )
    parts = list(response.parse()) if stream else [response.parse()]
    choices = [part.choices[0] for part in parts if part.choices]
    text = "".join((c.delta if stream else c.message).content or "" for c in choices)
    assert (
        parts[-1].model
        == {"small": "smollm2-135M", "large": "smollm2-360M"}[response.headers["x-tierwise-tier"]]
    )
    assert text.strip()
    assert not any(choice.logprobs for choice in choices)
    return response.headers["x-tierwise-tier"], text


@pytest.mark.timeout(900)
@pytest.mark.parametrize("get_requirement", [build_wheel, get_git_url])
def test_installed_product_serves_escalates_and_audits(get_requirement, tmp_path):
    if not is_prepared("135M", "360M"):
        skip_missing_dependency("llama.cpp with SmolLM2 (python -m tests.real_models.prepare)")
    command = install_product(get_requirement(tmp_path), tmp_path / "venv")
    questions = QUESTIONS[: int(os.environ.get("TIERWISE_REAL_QUESTIONS", 4))]
    with run_llama_server("135M") as small, run_llama_server("360M") as large:
        models = {
            name: {"provider": "llama.cpp", "url": url, "model": name, "price": price}
            for name, url, price in (
                ("small", small, {"input": 0.01, "output": 0.01}),
                ("large", large, {"input": 0.1, "output": 0.1}),
            )
        }
        # Neither model can judge, so responses are compared as text.
        route = build_gated_route(
            0.7, audit={"rate": 1, "compare": "normalised"}, on_breach="alert"
        )
        config = {"models": models, "routes": {"auto": route}}
        with Proxy(tmp_path, config, command=[command], PYTHONPATH="") as proxy:
            served = Counter()
            for question in questions:
                for stream in (False, True):
                    tier, text = request_completion(proxy, question, stream)
                    served[tier, stream] += 1
                    print(f"{tier}: {question} {text!r}")
            status = proxy.wait_for_audits(2 * len(questions))
    print(served, status["audits"], status["disagreement"], status["cost_usd"])
    assert len(served) == 4, served
    assert status["audits"]["done"] == status["served_by"]["small"]
    assert status["estimated_usage"] == 0
