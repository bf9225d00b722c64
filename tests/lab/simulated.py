"""Simulated traces, in which a tier's confidence is its probability of being correct."""

import json
import math
import random

PRICES = {"small": 0.1, "middle": 0.3, "large": 2.0}


def simulate_rows(count, seed=0, models=("small", "large"), gold=True):
    rng, rows = random.Random(seed), []
    for index in range(count):
        responses = {}
        for model in models:
            confidence = (
                0.97 if model == "large" else rng.choice([0.3, 0.5, 0.7, 0.9, 0.99, 1, 1, 1])
            )
            is_correct = rng.random() < confidence or (model == "large" and not gold)
            responses[model] = {
                "text": "7" if is_correct else str(8 + models.index(model)),
                "correct": is_correct if gold else None,
                "prompt_tokens": 99,
                "completion_tokens": 1,
                "mean_logprob": math.log(confidence),
                "cost_usd": PRICES[model] / 1e4,
                "latency_s": PRICES[model],
            }
        prompt, group = f"How many are in box {seed}-{index}?", ("sales", "legal")[index % 2]
        rows.append({"id": f"t{index}", "prompt": prompt, "group": group, "answers": responses})
    return rows


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def build_config(url, routes):
    models = {
        name: {"url": url, "model": name, "price": {"input": price, "output": price}}
        for name, price in PRICES.items()
    }
    return {"simulated": True, "models": models, "routes": routes}
