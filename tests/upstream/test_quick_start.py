"""The README's command, and gates that serve, against an upstream with OpenAI's restrictions."""

import itertools
import re
import shlex
import sys
from pathlib import Path

import anthropic
import msgspec
import pytest
import sqlalchemy as sa

from tests.support.proxy import Proxy, build_gated_route, wait_until
from tests.upstream.strict_openai import (
    CHEAP_MODEL,
    STRONG_MODEL,
    StrictOpenAI,
    classify_call,
    get_effort,
    has_logprobs_option,
)
from tierwise.core.audit_records import AuditResult
from tierwise.store.engine.tables import audits

CLIENT_APIS = ("chat", "responses", "messages")
VARIANTS = ("plain", "tools", "effort", "tools and effort")
CASES = list(itertools.product(CLIENT_APIS, VARIANTS))
REQUEST_NUMBERS = itertools.count()
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_weather", "parameters": SCHEMA}
# Replaces the preset's URL with the first argument. The environment cannot override that URL.
LAUNCHER = """
import runpy, sys
from tierwise.config.presets import load_presets
load_presets()["openai"]["url"] = sys.argv.pop(1)
runpy.run_module("tierwise", run_name="__main__")
"""


def send_chat(proxy, question, variant, model):
    options = {"temperature": 0, "top_p": 0.5, "n": 1}
    if "tools" in variant:
        options["tools"] = [{"type": "function", "function": FUNCTION}]
    if "effort" in variant:
        options["reasoning_effort"] = "low"
    response = proxy.openai.chat.completions.create(
        model=model, messages=[{"role": "user", "content": question}], **options
    )
    message = response.choices[0].message
    return response.model, message.content or message.tool_calls[0].function.arguments


def send_responses(proxy, question, variant, model):
    options = {"temperature": 0, "top_p": 0.5}
    if "tools" in variant:
        options["tools"] = [{"type": "function", **FUNCTION}]
    if "effort" in variant:
        options["reasoning"] = {"effort": "low"}
    response = proxy.openai.responses.create(model=model, input=question, **options)
    return response.model, response.output_text or response.output[-1].arguments


def send_messages(proxy, question, variant, model):
    options = {"max_tokens": 1000, "extra_body": {"temperature": 0, "top_p": 0.5}}
    if "tools" in variant:
        options["tools"] = [{"name": FUNCTION["name"], "input_schema": SCHEMA}]
    if "effort" in variant:
        options |= {"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}}
    response = proxy.anthropic.messages.create(
        model=model, messages=[{"role": "user", "content": question}], **options
    )
    block = response.content[-1]
    return response.model, block.text if block.type == "text" else block.input["city"]


SENDERS = {"chat": send_chat, "responses": send_responses, "messages": send_messages}


def attach_anthropic_client(proxy):
    proxy.anthropic = anthropic.Anthropic(base_url=proxy.url, api_key="unused", max_retries=0)
    return proxy.anthropic


def find_calls(upstream, question, model, kind="generation"):
    calls = upstream.get_requests(model)
    return [c for c in calls if question in str(c.body) and classify_call(c.body) == kind]


def read_verdicts(proxy):
    query = sa.select(audits.c.finding).where(audits.c.state != "pending").order_by(audits.c.seq)
    with proxy.database.open_connection() as connection:
        audit_results = [
            msgspec.json.decode(row, type=AuditResult) for row in connection.scalars(query)
        ]
    return [verdict for audit_result in audit_results for verdict in audit_result.verdicts]


@pytest.fixture(scope="module")
def strict_openai(upstream):
    return StrictOpenAI(upstream)


@pytest.fixture(scope="module")
def readme_proxy(upstream, strict_openai, tmp_path_factory):
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    (options,) = re.findall(r"tierwise serve (--tier .*)", readme)
    directory = tmp_path_factory.mktemp("readme")
    proxy = Proxy(
        directory,
        None,
        *shlex.split(options),
        command=(sys.executable, "-c", LAUNCHER, upstream.url),
        OPENAI_API_KEY="sk-scripted",
        TIERWISE_DATABASE=f"sqlite:///{directory}/tierwise.db",
    )
    with proxy, attach_anthropic_client(proxy), proxy.openai:
        yield proxy


@pytest.mark.parametrize(("client_api", "variant"), CASES)
def test_readme_command_serves_drafts_and_judges(
    readme_proxy, upstream, strict_openai, client_api, variant
):
    question = f"Tell me about the capital of France ({client_api}, {variant})."
    previous_count = len(read_verdicts(readme_proxy))

    def send_until_drafted():
        # Requests with tools draw examples only once distinct ones have formed a workload.
        distinct_question = (
            f"{question} {next(REQUEST_NUMBERS)}" if "tools" in variant else question
        )
        model, text = SENDERS[client_api](readme_proxy, distinct_question, variant, "auto")
        assert (model, "Paris" in text) == (STRONG_MODEL, True)
        return find_calls(upstream, question, CHEAP_MODEL)

    wait_until(send_until_drafted)
    if "tools" not in variant:  # equal tool calls agree by rule
        wait_until(lambda: find_calls(upstream, question, STRONG_MODEL, "judge"))
    verdicts = wait_until(lambda: read_verdicts(readme_proxy)[previous_count:])
    assert set(verdicts) == {"agree"}
    assert strict_openai.rejections == []


@pytest.fixture(scope="module")
def gated_proxy(upstream, strict_openai, tmp_path_factory):
    model = {"provider": "openai", "url": upstream.url}
    audit = {"rate": 1}
    config = {
        "models": {
            "small": model | {"model": CHEAP_MODEL},
            "large": model | {"model": STRONG_MODEL},
            "quick": model | {"model": STRONG_MODEL, "params": {"reasoning_effort": "none"}},
        },
        "routes": {
            "self": build_gated_route(cheap="quick", audit=audit),
            "monitor": build_gated_route(
                signal={"type": "monitor", "method": "logprob"}, audit=audit
            ),
            "vote": build_gated_route(0.5, {"type": "vote", "temperature": 0.9}, audit=audit),
        },
    }
    proxy = Proxy(tmp_path_factory.mktemp("gated"), config, OPENAI_API_KEY="sk-scripted")
    with proxy, attach_anthropic_client(proxy), proxy.openai:
        yield proxy


@pytest.mark.parametrize("route", ["monitor", "vote"])
@pytest.mark.parametrize(("client_api", "variant"), CASES)
def test_cheap_response_is_served_and_audited(
    gated_proxy, upstream, strict_openai, route, client_api, variant
):
    question = f"Tell me about the capital of France ({route}, {client_api}, {variant})."
    model, text = SENDERS[client_api](gated_proxy, question, variant, route)
    assert (model, "Paris" in text) == (CHEAP_MODEL, True)
    wait_until(lambda: find_calls(upstream, question, STRONG_MODEL))
    if "tools" not in variant:
        wait_until(lambda: find_calls(upstream, question, STRONG_MODEL, "judge"))
    assert strict_openai.rejections == []


@pytest.mark.parametrize("client_api", CLIENT_APIS)
def test_same_model_serves_both_tiers_with_different_params(
    gated_proxy, upstream, strict_openai, client_api
):
    question = f"Tell me about the capital of France (self, {client_api})."
    SENDERS[client_api](gated_proxy, question, "effort", "self")
    draft, reference, *_ = wait_until(
        lambda: len(calls := find_calls(upstream, question, STRONG_MODEL)) > 1 and calls
    )
    assert (get_effort(draft.body), has_logprobs_option(draft.body)) == ("none", True)
    assert (get_effort(reference.body), has_logprobs_option(reference.body)) == ("low", False)
    assert gated_proxy.get_status("self")["served_by"].keys() == {"quick"}
    assert strict_openai.rejections == []


def test_stop_skips_cheap_tier_and_selects_chat_api(gated_proxy, upstream, strict_openai):
    question = "Count until END."
    response = gated_proxy.post(question, "monitor", stop=["END"], seed=7)
    assert response.json()["model"] == STRONG_MODEL
    (call,) = find_calls(upstream, question, STRONG_MODEL)
    assert (call.body["stop"], call.body["seed"]) == (["END"], 7)
    assert not find_calls(upstream, question, CHEAP_MODEL)
    assert strict_openai.rejections == []


@pytest.mark.parametrize("model", ["large", "monitor"])
def test_streamed_chat_tool_loop_continues_on_responses(
    gated_proxy, upstream, strict_openai, model
):
    question = f"What is the weather in Paris ({model})?"
    messages = [{"role": "user", "content": question}]
    options = {"model": model, "tools": [{"type": "function", "function": FUNCTION}]}
    with gated_proxy.openai.chat.completions.stream(messages=messages, **options) as stream:
        first = stream.get_final_completion()
    message = first.choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "21 degrees"}
    gated_proxy.openai.chat.completions.create(messages=[*messages, message, result], **options)
    second_call = find_calls(upstream, question, first.model)[-1]
    item_types = [item["type"] for item in second_call.body["input"]]
    assert item_types == ["message", "reasoning", "function_call", "function_call_output"]
    assert strict_openai.rejections == []
