"""The decider's classifier on simulated traffic, through the real proxy and the official SDKs."""

import json
from concurrent.futures import ThreadPoolExecutor

import anthropic
import pytest

from tests.support.proxy import Proxy, wait_until
from tests.support.scripted import ScriptedResponse
from tests.tiers.classification_traffic import (
    FIELDS_BY_FORMAT,
    SCHEMA,
    SYSTEM_PROMPT,
    build_response,
    generate_tickets,
)

TICKETS = generate_tickets(3000)
CLASSES_BY_TEXT = dict(TICKETS)
BATCH_SIZE = 100


def respond_with_class(received):
    name = CLASSES_BY_TEXT.get(received.question, "other")
    if "tools" in received.body:
        call = build_response(name, "tool").tool_calls[0]
        return ScriptedResponse(None, calls=[(call.name, call.arguments)])
    return ScriptedResponse(name)


def build_messages(text):
    return [{"role": "system", "content": SYSTEM_PROMPT}, {"role": "user", "content": text}]


def is_training(proxy):
    with proxy.database.open_connection() as connection:
        return any(connection.exec_driver_sql("SELECT training_until FROM routes").scalars())


@pytest.fixture(scope="module")
def proxy(upstream, tmp_path_factory):
    # A wide tolerance needs few training examples.
    route = {"tiers": ["decider", "large"], "tolerance": 0.2}
    config = {"models": {"large": upstream.build_model("large", 2)}, "routes": {"auto": route}}
    with Proxy(tmp_path_factory.mktemp("classifier"), config) as proxy:
        yield proxy


def train_workloads(proxy):
    """Send both formats until the decider serves each, and return a ticket that it serves."""
    pending, sent_count = {"text", "tool"}, 0

    def get_tier(text, response_format):
        response = proxy.post(messages=build_messages(text), **FIELDS_BY_FORMAT[response_format])
        return response.headers["x-tierwise-tier"]

    for start in range(0, len(TICKETS), BATCH_SIZE):
        texts = [text for text, _ in TICKETS[start : start + BATCH_SIZE]]
        for response_format in sorted(pending):
            with ThreadPoolExecutor(4) as pool:
                tiers = list(pool.map(get_tier, texts, [response_format] * BATCH_SIZE))
            sent_count += BATCH_SIZE
            if "decider" in tiers:
                pending.remove(response_format)
        proxy.wait_for_audits(sent_count)
        wait_until(lambda: not is_training(proxy), seconds=120)
        if not pending:
            break
    assert not pending
    return next(
        ticket
        for ticket in reversed(TICKETS)
        if get_tier(ticket[0], "text") == get_tier(ticket[0], "tool") == "decider"
    )


@pytest.mark.timeout(600)
def test_decider_serves_each_workload_on_every_api(proxy, upstream):
    upstream.set_script("large", respond_with_class)
    text, name = train_workloads(proxy)
    arguments = json.loads(build_response(name, "tool").tool_calls[0].arguments)
    results = []

    chat = {"model": "auto", "messages": build_messages(text)}
    for fields in ({}, FIELDS_BY_FORMAT["tool"]):
        with proxy.openai.chat.completions.stream(**chat, **fields) as stream:
            streamed = stream.get_final_completion()
        for completion in (streamed, proxy.openai.chat.completions.create(**chat, **fields)):
            message = completion.choices[0].message
            value = (
                json.loads(message.tool_calls[0].function.arguments) if fields else message.content
            )
            results.append((completion.model, value))

    responses = {"model": "auto", "instructions": SYSTEM_PROMPT, "input": text}
    tool = {"type": "function", "name": "route"}
    for fields in ({}, {"tools": [tool | {"parameters": SCHEMA}], "tool_choice": tool}):
        with proxy.openai.responses.stream(**responses, **fields) as stream:
            streamed = stream.get_final_response()
        for response in (streamed, proxy.openai.responses.create(**responses, **fields)):
            value = json.loads(response.output[0].arguments) if fields else response.output_text
            results.append((response.model, value))

    client = anthropic.Anthropic(base_url=proxy.url, api_key="unused", max_retries=0)
    messages = {"model": "auto", "system": SYSTEM_PROMPT, "max_tokens": 100}
    messages["messages"] = build_messages(text)[1:]
    tools = [{"name": "route", "input_schema": SCHEMA}]
    with client:
        for fields in ({}, {"tools": tools, "tool_choice": {"type": "tool", "name": "route"}}):
            with client.messages.stream(**messages, **fields) as stream:
                streamed = stream.get_final_message()
            for message in (streamed, client.messages.create(**messages, **fields)):
                (block,) = message.content
                results.append((message.model, block.input if fields else block.text))

    assert results == [("tierwise-decider", v) for v in (name, name, arguments, arguments)] * 3
    unfamiliar = proxy.post(messages=build_messages("Где мой заказ?"))
    assert unfamiliar.headers["x-tierwise-reason"] == "abstained"
