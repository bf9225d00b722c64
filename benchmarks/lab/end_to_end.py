"""Eval, train, certify, report and serve, on real SmolLM2 at 135M and 360M.

It is an integration check. Neither model can judge, and so few examples certify only a loose
tolerance. First: python -m tests.real_models.prepare
"""

import subprocess
from collections import Counter

from tests.real_models.llama import run_llama_server
from tests.support.programs import CACHE
from tests.support.proxy import TIERWISE, Proxy, build_environment, write_config

OUTPUT_DIRECTORY = CACHE / "end-to-end"
LIMITS = {"temperature": 0, "max_tokens": 7}
COUNTRIES = """
France Japan Italy Spain Germany Egypt Canada China Russia Brazil India Peru Chile Kenya Norway
Sweden Finland Denmark Poland Greece Turkey Iran Iraq Cuba Mexico Portugal Austria Hungary Ireland
Belgium Thailand Vietnam Australia Argentina Colombia Nigeria Ghana Morocco Nepal Pakistan
Indonesia Romania Bulgaria Ukraine Iceland Syria Jordan Lebanon Ethiopia Senegal Uganda Zambia Laos
Bhutan Mongolia Bolivia Ecuador Uruguay Croatia Serbia Latvia Estonia Malta Tunisia Algeria Libya
"""
QUESTION_VARIANTS = ("capital", "capital city")
QUESTIONS = [
    f"What is the {variant} of {country}?"
    for variant in QUESTION_VARIANTS
    for country in COUNTRIES.split()
]
SYSTEM = "Answer briefly."  # under its default prompt, 360M declines most of these
HELD_OUT_COUNT = 6  # kept for the proxy


def run_command(command):
    print(f"$ tierwise {command}", flush=True)
    subprocess.run(
        [*TIERWISE, *command.split()], cwd=OUTPUT_DIRECTORY, env=build_environment(), check=True
    )


def send_question(proxy, question):
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]
    return proxy.post(messages=messages, **LIMITS).raise_for_status()


def main():
    OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    lines = ["system;prompt", *(f"{SYSTEM};{question}" for question in QUESTIONS[HELD_OUT_COUNT:])]
    (OUTPUT_DIRECTORY / "tasks.csv").write_text("\n".join(lines))
    # One slot keeps the shared prefix of the prompts cached.
    with (
        run_llama_server("135M", "-np", "1") as small,
        run_llama_server("360M", "-np", "1") as large,
    ):
        models = {
            name: {"url": url, "model": name, "price": {"input": price, "output": price}}
            for name, url, price in (("small", small, 0.01), ("large", large, 0.2))
        }
        route = {"tiers": ["small", "large"], "tolerance": 0.5, "audit": {"compare": "exact"}}
        config = {"models": models, "routes": {"auto": route}}
        write_config(OUTPUT_DIRECTORY, config)
        run_command(
            "eval tasks.csv --temperature {temperature} --max-tokens {max_tokens}".format(**LIMITS)
        )
        run_command("train traces.jsonl -c tierwise.yaml --gate free_gate")
        route["tiers"][0] = {"model": "small", "signal": {"file": "gate.json"}}
        write_config(OUTPUT_DIRECTORY, config)
        run_command("certify traces.jsonl -c tierwise.yaml")
        run_command("report traces.jsonl -c tierwise.yaml")
        route["certificate"] = "certificate.json"
        with Proxy(OUTPUT_DIRECTORY, config) as proxy:
            responses = [send_question(proxy, question) for question in QUESTIONS[:HELD_OUT_COUNT]]
            print(
                "Served by",
                dict(Counter(response.headers["x-tierwise-tier"] for response in responses)),
            )
            proxy.wait_for_audits(len(responses))
        run_command("status")


if __name__ == "__main__":
    main()
