"""Four simulated applications, and two simulated models that answer their questions."""

import asyncio
import math
import random
import re
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from aiohttp import web

from tierwise.core.response import ModelResponse, Usage
from tierwise.dialects.chat.response import render_message, render_usage

PRICES = {"small": {"input": 0.125, "output": 0.5}, "large": {"input": 2.5, "output": 10}}
# Simulates a page of instructions in each prompt.
_USAGE = Usage(prompt=900, completion=60)


@dataclass(frozen=True)
class SimulatedTopic:
    template: str
    solve: Callable[[int, int], int]
    small_error_rate: float
    is_small_calibrated: bool = True  # its logprobs fall when it is wrong


@dataclass(frozen=True)
class SimulatedApplication:
    name: str
    system_prompt: str
    topic: SimulatedTopic
    traffic_weight: float


APPLICATIONS = (
    SimulatedApplication(
        "orders",
        "You total the items of customer orders for the checkout service. State only the total.",
        SimulatedTopic(
            "An order has {} items and {} more are added. How many items are there?",
            int.__add__,
            small_error_rate=0.003,
        ),
        traffic_weight=2,
    ),
    SimulatedApplication(
        "stock",
        "Track parcel inventory across our depots, and reply with the remaining count.",
        SimulatedTopic(
            "A depot holds {} parcels and ships {}. How many parcels remain?",
            int.__sub__,
            small_error_rate=0.003,
        ),
        traffic_weight=3,
    ),
    SimulatedApplication(
        "pallets",
        "Act as a freight planner who works out pallet loads. Give one number of units.",
        SimulatedTopic(
            "A pallet takes {} boxes of {} units. How many units is that?",
            int.__mul__,
            small_error_rate=0.2,
        ),
        traffic_weight=4,
    ),
    SimulatedApplication(
        "customs",
        "Compute import duty under the current tariff schedule, exactly and in cents.",
        SimulatedTopic(
            "Customs levies duty on goods worth {} euros at {} per cent. How many cents are owed?",
            int.__mul__,
            small_error_rate=0.6,
            is_small_calibrated=False,
        ),
        traffic_weight=1,
    ),
)
DRIFT_APPLICATION = APPLICATIONS[1]
DRIFT_TOPIC = SimulatedTopic(
    "Returns bring {} crates of {} parcels each. How many parcels is that?",
    int.__mul__,
    small_error_rate=0.7,
    is_small_calibrated=False,
)
_TOPICS = (*(application.topic for application in APPLICATIONS), DRIFT_TOPIC)


def choose_application(rng: random.Random) -> SimulatedApplication:
    weights = [application.traffic_weight for application in APPLICATIONS]
    return rng.choices(APPLICATIONS, weights)[0]


def generate_messages(
    rng: random.Random, application: SimulatedApplication, is_drifting: bool
) -> list[dict[str, str]]:
    topic = DRIFT_TOPIC if is_drifting and application is DRIFT_APPLICATION else application.topic
    question = topic.template.format(rng.randrange(100, 1000), rng.randrange(11, 100))
    return [
        {"role": "system", "content": application.system_prompt},
        {"role": "user", "content": question},
    ]


def simulate_response(model: str, question: str) -> tuple[str, float]:
    """Return the text and its mean logprob, deterministic for a model and question."""
    numbers = [int(digits) for digits in re.findall(r"\d{1,9}", question)]
    topic = next((topic for topic in _TOPICS if question[:12] == topic.template[:12]), None)
    if topic is None or len(numbers) != 2:
        return "This model is simulated, and knows only the demo's questions.", -3.0
    rng = random.Random(f"{model} {question}")
    is_wrong = rng.random() < (topic.small_error_rate if model == "small" else 0.002)
    log_surprisal = rng.gauss(-0.8 if is_wrong and topic.is_small_calibrated else -3.6, 0.8)
    value = topic.solve(*numbers) + is_wrong * rng.choice((-100, -10, 10, 100))
    return f"The answer is {value}.", -math.exp(log_surprisal)


async def _handle_completion(request: web.Request) -> web.Response:
    body = await request.json()
    model = body["model"].removeprefix("simulated-")
    text, logprob = simulate_response(model, str(body["messages"][-1]["content"]))
    await asyncio.sleep(0.01 if model == "small" else 0.04)
    tokens = [{"token": word, "logprob": logprob} for word in text.split()]
    choice = {
        "index": 0,
        "message": render_message(ModelResponse(text)),
        "finish_reason": "stop",
        "logprobs": {"content": tokens} if body.get("logprobs") else None,
    }
    envelope = {"id": "chatcmpl-simulated", "object": "chat.completion", "created": 0}
    response = {"model": body["model"], "choices": [choice], "usage": render_usage(_USAGE)}
    return web.json_response(envelope | response)


@asynccontextmanager
async def serve_simulated_models() -> AsyncIterator[dict[str, object]]:
    """Serve both models on loopback, and yield the configuration's `models`."""
    app = web.Application()
    app.router.add_post("/v1/chat/completions", _handle_completion)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
        yield {
            name: {"url": url, "model": f"simulated-{name}", "price": price}
            for name, price in PRICES.items()
        }
    finally:
        await runner.cleanup()
