"""What the ledger and key budgets charge, through the real proxy and a simulated upstream."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from aiohttp import web

from tests.dialects.vendors import VendorResponse, detect_api, encode_event
from tests.support.proxy import Proxy, wait_until
from tests.support.scripted import ScriptedResponse, ScriptedStream, ScriptedUpstream
from tierwise.core.client import ApiClient
from tierwise.store import keys

MODELS = {
    "chat": ("openai", "chat", "gpt-5.4"),
    "audio": ("openai", "chat", "gpt-audio"),
    "responses": ("openai", "responses", "gpt-5.4"),
    "sol": ("openai", "responses", "gpt-6.2-sol"),
    "sonnet": ("anthropic", "messages", "claude-sonnet-5-6"),
    "opus": ("anthropic", "messages", "claude-opus-5-5"),
}
CHAT_USAGE = {"prompt_tokens": 3000, "completion_tokens": 500}
USAGE = {"input_tokens": 3000, "output_tokens": 500}
SEARCH = {"type": "web_search_call", "id": "ws_1", "action": {"type": "search"}}
OPEN_PAGE = SEARCH | {"action": {"type": "open_page"}}
FILE_SEARCH = {"type": "file_search_call", "id": "fs_1"}
AUDIO_USAGE = {
    "prompt_tokens": 10_000,
    "completion_tokens": 1000,
    "prompt_tokens_details": {"audio_tokens": 10_000},
    "completion_tokens_details": {"audio_tokens": 1000},
}
WRITE_1H_USAGE = {
    "input_tokens": 0,
    "output_tokens": 100,
    "cache_creation_input_tokens": 100_000,
    "cache_creation": {"ephemeral_1h_input_tokens": 100_000, "ephemeral_5m_input_tokens": 0},
}
WRITE_12H_USAGE = {
    "input_tokens": 100_000,
    "output_tokens": 100,
    "input_tokens_details": {
        "cache_write_tokens": 100_000,
        "cache_write_tokens_details": {"ttl_12h_tokens": 100_000, "ttl_30m_tokens": 0},
    },
}
MESSAGE_ITERATION = {"type": "message", **USAGE}
COMPACTION = {"type": "compaction", "input_tokens": 100_000, "output_tokens": 1000}
ADVISOR = {"type": "advisor_message", "model": "claude-opus-5-5", **USAGE}

# Model, usage, other top-level fields, and the cost in USD at list prices.
CASES = {
    "standard": ("chat", CHAT_USAGE, {"service_tier": "default"}, 0.015),
    "priority": ("chat", CHAT_USAGE, {"service_tier": "priority"}, 0.03),
    "flex": ("chat", CHAT_USAGE, {"service_tier": "flex"}, 0.0075),
    "responses_priority": ("responses", USAGE, {"service_tier": "priority"}, 0.03),
    "fast": ("opus", {"input_tokens": 25_000, "output_tokens": 1000, "speed": "fast"}, {}, 0.24),
    "write_1h": ("sonnet", WRITE_1H_USAGE, {}, 0.401),
    "write_12h": ("sol", WRITE_12H_USAGE, {}, 0.401),
    "audio": ("audio", AUDIO_USAGE, {}, 0.384),
    "searches": ("sonnet", USAGE | {"server_tool_use": {"web_search_requests": 5}}, {}, 0.061),
    "search_items": ("responses", USAGE, {"output": [*[SEARCH] * 5, OPEN_PAGE]}, 0.065),
    "file_searches": ("responses", USAGE, {"output": [FILE_SEARCH] * 2}, 0.02),
    "compaction": ("sonnet", USAGE | {"iterations": [COMPACTION, MESSAGE_ITERATION]}, {}, 0.221),
    "advisor": ("sonnet", USAGE | {"iterations": [MESSAGE_ITERATION, ADVISOR]}, {}, 0.033),
    "tool_loop": ("sonnet", USAGE | {"iterations": [MESSAGE_ITERATION]}, {}, 0.011),
}


@pytest.fixture(scope="module")
def server():
    with ScriptedUpstream() as scripted:
        yield scripted


@pytest.fixture(scope="module")
def billing_proxy(server, tmp_path_factory):
    models = {
        name: {"provider": provider, "api": api, "model": model, "url": server.url}
        for name, (provider, api, model) in MODELS.items()
    }
    models |= {name: server.build_model(name, 250) for name in ("configured", "priority_account")}
    config = {"models": models, "routes": {"auto": {"tiers": ["chat", "sol"]}}}
    variables = dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "TIERWISE_API_KEY"), "secret")
    with Proxy(tmp_path_factory.mktemp("billing"), config, **variables) as proxy:
        yield proxy


def build_step(usage, fields):
    def patch_body(body):
        if "output" in fields:
            return body | {"usage": usage, "output": fields["output"] + body["output"]}
        return body | fields | {"usage": usage}

    def patch_event(event):
        match event:
            case {"type": "message_start"}:
                initial = {k: v for k, v in usage.items() if k not in final_fields}
                return event | {"message": event["message"] | {"usage": initial}}
            case {"type": "message_delta"}:
                return event | {"usage": {k: v for k, v in usage.items() if k in final_fields}}
            case {"type": "response.completed"}:
                return event | {"response": patch_body(event["response"])}
            case {"choices": []}:
                return event | {"usage": usage}
            case {"choices": _}:
                return event | fields
        return event

    def respond(received):
        api = detect_api(received)
        if not received.body.get("stream"):
            return web.json_response(patch_body(VendorResponse().build_body(api, received.body)))
        return ScriptedStream(
            *[
                encode_event(api, patch_event(e))
                for e in VendorResponse().build_events(api, received.body)
            ]
        )

    final_fields = ("output_tokens", "server_tool_use", "iterations")
    return respond


@pytest.mark.parametrize("client_api", ["chat", "messages"])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_ledger_records_list_price(server, billing_proxy, case, stream, client_api):
    model, usage, fields, expected_usd = CASES[case]
    server.set_script(MODELS[model][2], build_step(usage, fields))
    body = {"model": model, "stream": stream, "max_tokens": 1000}
    body["messages"] = [{"role": "user", "content": "Hello"}]
    path = "/v1/messages" if client_api == "messages" else "/v1/chat/completions"
    response = billing_proxy.http.post(path, json=body).raise_for_status()
    assert billing_proxy.wait_for_details(response).request.cost_usd == pytest.approx(expected_usd)


def create_client(proxy, name, budget_usd):
    secret = keys.create_key(proxy.database, ApiClient(name, budget_usd=budget_usd), time.time())
    client = proxy.create_client(secret)
    wait_until(lambda: client.get("/v1/models").is_success)
    return client


def post_completion(client, model, **fields):
    body = {"model": model, "messages": [{"role": "user", "content": "Hi"}], **fields}
    return client.post("/v1/chat/completions", json=body)


def respond_at_priority(received):
    limit = received.body.get("max_tokens") or received.body["max_completion_tokens"]
    usage = {"prompt_tokens": 10, "completion_tokens": limit}
    return ScriptedResponse(usage=usage, extra={"service_tier": "priority"}, delay_s=0.2)


@pytest.mark.parametrize("limit", [{}, {"max_tokens": 200}])
def test_priority_requests_do_not_exceed_budget(server, billing_proxy, limit):
    server.set_script("configured", respond_at_priority)
    client = create_client(billing_proxy, f"priority-{len(limit)}", 1.0)
    fields = {"service_tier": "priority", **limit}
    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(post_completion, client, "configured", **fields) for _ in range(4)]
    responses = [future.result() for future in futures]
    assert {response.status_code for response in responses} == {200, 429}
    spent_usd = sum(
        billing_proxy.wait_for_details(r).request.cost_usd for r in responses if r.is_success
    )
    assert 0.75 < spent_usd <= 1.0


def test_reservation_uses_default_service_tier(server, billing_proxy):
    server.set_script("priority_account", respond_at_priority)
    client = create_client(billing_proxy, "default-tier", 1.0)
    billing_proxy.wait_for_details(post_completion(client, "priority_account", max_tokens=10))
    assert post_completion(client, "priority_account", max_tokens=600).status_code == 429
    assert post_completion(client, "priority_account", max_tokens=400).status_code == 200


@pytest.mark.parametrize(
    ("model", "fields"),
    [
        ("chat", {"web_search_options": {}}),
        ("audio", {"modalities": ["text", "audio"]}),
    ],
)
def test_reservation_covers_fees_and_audio(server, billing_proxy, model, fields):
    server.reset()
    client = create_client(billing_proxy, f"fees-{model}", 0.05)
    assert post_completion(client, model, max_tokens=1000, **fields).status_code == 429
    assert post_completion(client, model, max_tokens=1000).status_code == 200
