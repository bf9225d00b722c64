"""What `check` sends and reports, and how often a request with a hosted tool is sent."""

import asyncio

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from tests.dialects.wire import build_request
from tests.support.scripted import ScriptedFailure, ScriptedResponse
from tests.upstream.strict_openai import CHEAP_MODEL, STRONG_MODEL, StrictOpenAI, classify_call
from tierwise.config.models import Model
from tierwise.config.schema import Config
from tierwise.core.commands import Call
from tierwise.service.diagnostics import run_diagnostics
from tierwise.upstream.client import create_upstreams
from tierwise.upstream.http import open_session


async def run_check(models, tmp_path):
    routes = {"auto": {"tiers": list(models)}}
    database = f"sqlite:///{tmp_path}/tierwise.db"
    results = await run_diagnostics(Config(models=models, routes=routes, database=database))
    return [f"{result.grade} {result.subject}: {result.message}" for result in results]


def test_check_sends_draft_and_judge_calls(upstream, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-scripted")
    strict_openai = StrictOpenAI(upstream)
    model = {"provider": "openai", "url": upstream.url}
    models = {
        "small": model | {"model": CHEAP_MODEL, "params": {"reasoning_effort": "none"}},
        "large": model | {"model": STRONG_MODEL},
    }
    lines = asyncio.run(run_check(models, tmp_path))
    assert all(line.startswith("ok") for line in lines), lines
    assert any("small" in line and "logprobs returned" in line for line in lines)
    call_kinds = [classify_call(call.body) for call in upstream.get_requests(STRONG_MODEL)]
    assert (call_kinds, strict_openai.rejections) == (["generation", "judge", "judge"], [])


@pytest.mark.parametrize(
    ("judge_step", "expected"),
    [
        (ScriptedFailure(400, "no system role"), "FAIL judge large"),
        (ScriptedResponse("Yes."), "warn judge large"),
    ],
)
def test_check_reports_unusable_judge(upstream, tmp_path, judge_step, expected):
    upstream.reset()
    upstream.set_script("large", ScriptedResponse(), judge_step)
    models = {name: upstream.build_model(name) for name in ("small", "large")}
    assert any(line.startswith(expected) for line in asyncio.run(run_check(models, tmp_path)))


def test_check_names_unsupported_params(upstream, tmp_path):
    small = upstream.build_model("small", api="messages", params={"seed": 1})
    lines = asyncio.run(
        run_check({"small": small, "large": upstream.build_model("large")}, tmp_path)
    )
    assert any(line.startswith("FAIL") and "params" in line and "'seed'" in line for line in lines)


def test_check_warns_of_each_shutdown_date(tmp_path):
    entries = [{"id": "listed", "shutdown_date": "2027-01-14"}, {"id": "current"}]
    bodies = {
        "/v1/models": {"data": entries},
        "/v1/models/alias": {"id": "dated", "retires_at": "2027-03-01T00:00:00Z"},
    }

    async def handle_request(http_request):
        choice = {"index": 0, "message": {"content": "OK"}, "finish_reason": "stop"}
        return web.json_response(bodies.get(http_request.path, {"choices": [choice]}))

    async def check_models():
        application = web.Application()
        application.router.add_route("*", "/{path:.*}", handle_request)
        async with TestServer(application) as server:
            model = {"url": str(server.make_url("/v1")), "price": {"input": 1, "output": 1}}
            names = ("listed", "alias", "current")
            return await run_check({name: model | {"model": name} for name in names}, tmp_path)

    assert [line for line in asyncio.run(check_models()) if line.startswith("warn model")] == [
        "warn model listed: its provider shuts listed down on 2027-01-14; change `model`",
        "warn model alias: its provider shuts alias down on 2027-03-01; change `model`",
    ]


def drop_connection(seen):
    seen.request.transport.close()
    return web.Response()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "step", [ScriptedFailure(500), ScriptedFailure(429), ScriptedFailure(400), drop_connection]
)
def test_hosted_tool_request_is_sent_once(upstream, step, stream):
    upstream.reset()
    upstream.set_script("large", step)
    tool = {"type": "mcp", "server_label": "mail", "server_url": "https://mail.example"}
    call = Call("large", build_request("responses", tools=[tool]), "answer", logprobs=True)

    async def send_call():
        async with open_session() as session:
            model = Model(**upstream.build_model("large", api="responses"))
            client = create_upstreams({"large": model}, session)["large"]
            return await (client.open_stream(call) if stream else client.execute_call(call))

    assert asyncio.run(send_call()).failure
    assert len(upstream.get_requests("large")) == 1
