"""Token counting, embeddings, the model list, and `api: command` models."""

import asyncio
import json
import sys
from contextlib import closing, suppress
from http.client import HTTPConnection

import psutil
import pytest
from aiohttp import web
from pydantic import ValidationError

from tests.api.clients.sdks import ERRORS, get_sdk_client, send_request
from tests.dialects.vendors import APIS
from tests.support.proxy import wait_until
from tests.support.scripted import ScriptedFailure
from tierwise.config.models import Model
from tierwise.config.schema import Config
from tierwise.service.diagnostics import run_diagnostics

TURNS = [{"role": "user", "content": "word " * 80}]
ESTIMATED_TOKEN_COUNT = 88


def count_tokens(proxy, model):
    send_count_request = get_sdk_client(
        "messages", proxy.url
    ).messages.with_raw_response.count_tokens
    response = send_count_request(model=model, messages=TURNS)
    return response.parse().input_tokens, "x-tierwise-estimated" in response.headers


@pytest.mark.parametrize(
    ("api", "path"), [("messages", "count_tokens"), ("responses", "input_tokens")]
)
def test_token_count_uses_last_tier_or_falls_back_to_estimate(proxy, upstream, api, path):
    upstream.set_script(
        f"large-{api}", lambda _: web.json_response({"input_tokens": 77}), ScriptedFailure(404)
    )
    assert [count_tokens(proxy, api), count_tokens(proxy, api)] == [
        (77, False),
        (ESTIMATED_TOKEN_COUNT, True),
    ]
    received = upstream.received[0]
    assert (received.request.path, len(received.body)) == (f"/v1/{api}/{path}", 2)


def test_token_count_skips_chat_upstream(proxy, upstream):
    assert (count_tokens(proxy, "chat"), upstream.received) == ((ESTIMATED_TOKEN_COUNT, True), [])


def test_embeddings_are_forwarded_and_billed(proxy, upstream):
    data = [{"object": "embedding", "index": 0, "embedding": [0.5]}]
    usage = {"prompt_tokens": 3, "total_tokens": 3}
    body = {"object": "list", "model": "large-chat", "data": data, "usage": usage}
    upstream.set_script("large-chat", lambda _: web.json_response(body))
    request_body = {
        "model": "large-chat",
        "input": ["a"],
        "dimensions": 1,
        "encoding_format": "float",
    }
    response = proxy.openai.embeddings.with_raw_response.create(**request_body)
    assert response.parse().data[0].embedding == [0.5]
    assert (upstream.received[0].request.path, upstream.received[0].body) == (
        "/v1/embeddings",
        request_body,
    )
    entry = proxy.wait_for_details(response).request
    assert (entry.api, entry.cost_usd) == ("embeddings", pytest.approx(6e-6))


@pytest.mark.parametrize(
    ("model", "message"),
    [("chat", "not a route"), ("large-messages", "embeddings"), ("program", "embeddings")],
)
def test_embeddings_reject_unsupported_model(proxy, model, message):
    with pytest.raises(ERRORS, match=message) as raised:
        proxy.openai.embeddings.create(model=model, input="a")
    assert raised.value.status_code == 400


def test_check_accepts_embedding_only_model(upstream, tmp_path):
    def build_response(received):
        return web.json_response({"data": []}) if "input" in received.body else ScriptedFailure(404)

    upstream.set_script("vectors", build_response)
    models = {"vectors": upstream.build_model("vectors")}
    for routes, grade in (({}, "ok"), ({"auto": {"tiers": ["vectors"]}}, "FAIL")):
        results = asyncio.run(
            run_diagnostics(
                Config(database=f"sqlite:///{tmp_path}/db", models=models, routes=routes)
            )
        )
        assert [r.grade for r in results if r.subject == "model vectors"] == [grade]


def test_model_list_supports_both_formats(proxy):
    openai_models, anthropic_models = (
        get_sdk_client("chat", proxy.url).models,
        get_sdk_client("messages", proxy.url).models,
    )
    assert (
        [m.id for m in openai_models.list()]
        == [m.id for m in anthropic_models.list(limit=1000)]
        != []
    )
    assert anthropic_models.retrieve("chat").display_name == "chat"
    with pytest.raises(ERRORS) as raised:
        anthropic_models.retrieve("absent")
    assert raised.value.body["error"]["type"] == "not_found_error"


@pytest.mark.parametrize(("client", "stream"), [(api, api != "chat") for api in APIS])
def test_command_model_reads_prompt_without_shell(proxy, client, stream):
    prompt = "$(touch x); é " * 10_000
    result = send_request(proxy, client, "program", stream, prompt)
    assert (result.text, result.model) == (prompt.upper(), "shout")
    assert not (proxy.directory / "x").exists()


def test_command_model_environment_excludes_other_api_keys(proxy):
    assert send_request(proxy, "chat", "program", turns="key").text == "None"


@pytest.mark.parametrize(
    ("fields", "status", "message"),
    [({"turns": "fail"}, 502, "exited with status 3"), ({"tools": True}, 400, "'tools'")],
)
def test_command_model_reports_failures_and_unsupported_features(proxy, fields, status, message):
    with pytest.raises(ERRORS, match=message) as raised:
        send_request(proxy, "chat", "program", **fields)
    assert raised.value.status_code == status


def test_command_process_terminates_on_client_disconnect(proxy):
    def list_command_processes():
        children = psutil.Process(proxy.process.pid).children()
        return [child for child in children if "-Sc" in _get_arguments(child)]

    body = {"model": "program", "messages": [{"role": "user", "content": "hang"}]}
    with closing(HTTPConnection("127.0.0.1", proxy.port)) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(body))
        wait_until(list_command_processes)
    wait_until(lambda: not list_command_processes(), seconds=30)


def _get_arguments(process):
    with suppress(psutil.Error):
        return process.cmdline()
    return []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"api": "command", "command": "llm -m x"}, "as a list"),
        ({"api": "command", "command": [sys.executable], "provider": "openai"}, "takes no"),
        ({"url": "http://localhost/v1", "model": "m", "command": ["llm"]}, "needs `api: command`"),
    ],
)
def test_command_config_rejects_invalid_settings(settings, message):
    with pytest.raises(ValidationError, match=message):
        Model.model_validate(settings)
