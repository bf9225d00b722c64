"""The application under ASGI callers other than `tierwise serve`."""

import asyncio
import gzip
import json
import socket
import sys
from contextlib import closing

import httpx
import pytest
import sqlalchemy as sa
from starlette.applications import Starlette
from starlette.routing import Mount

from tests.support.proxy import Proxy, wait_until, write_config
from tests.support.scripted import ScriptedResponse
from tierwise.api.app import Application
from tierwise.cli.startup import prepare_startup
from tierwise.config.load import ConfigSource
from tierwise.store.engine import tables

CHAT_PATH = "/v1/chat/completions"
PLAIN_UVICORN = """
import sys, uvicorn
from tierwise.api.app import Application
from tierwise.cli.startup import prepare_startup
from tierwise.config.load import ConfigSource
uvicorn.run(Application(prepare_startup(ConfigSource(), True, "info")), port=int(sys.argv[-1]))
"""


@pytest.fixture
def app(configured, tmp_path, monkeypatch):
    monkeypatch.setattr("tierwise.core.log.configure_logging", lambda level: None)
    limits = {"body_mb": 1, "in_flight_mb": 2}
    config = configured(database=f"sqlite:///{tmp_path}/tierwise.db", limits=limits)
    return Application(prepare_startup(ConfigSource(write_config(tmp_path, config)), True, "info"))


def build_body(content="Hi", **fields):
    return {"model": "large", "messages": [{"role": "user", "content": content}], **fields}


def create_client(app, base_url="http://localhost"):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url=base_url)


def read_endings(app):
    with closing(app.state.service.database) as database, database.open_connection() as connection:
        return list(connection.scalars(sa.select(tables.requests.c.ending)))


@pytest.mark.parametrize("is_mounted", [False, True])
def test_asgi_transport_serves_and_records_without_lifespan_events(app, is_mounted):
    async def send_requests():
        outer = Starlette(routes=[Mount("/llm", app)]) if is_mounted else app
        async with create_client(outer, "http://localhost" + "/llm" * is_mounted) as client:
            # Together they exceed `in_flight_mb`, so each must be released when it ends.
            for _ in range(4):
                response = await client.post(CHAT_PATH, json=build_body("x" * 900_000))
                assert response.json()["choices"][0]["message"]["content"] == "4"
            stream = await client.post(CHAT_PATH, json=build_body(stream=True))
            assert stream.text.endswith("data: [DONE]\n\n")
            feedback = {"id": response.headers["x-tierwise-id"], "correct": True}
            assert (await client.post("/v1/feedback", json=feedback)).status_code == 200

    asyncio.run(send_requests())
    assert read_endings(app) == ["served"] * 5


def test_caller_cancellation_cancels_upstream_call(app, upstream):
    async def cancel_request():
        async with create_client(app) as client:
            task = asyncio.create_task(client.post(CHAT_PATH, json=build_body()))
            await asyncio.to_thread(wait_until, lambda: upstream.received)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            await asyncio.to_thread(wait_until, lambda: upstream.received[0].cancelled)

    upstream.set_script("large", ScriptedResponse(delay_s=600))
    asyncio.run(cancel_request())


def test_plain_uvicorn_detects_disconnect(configured, upstream, tmp_path):
    upstream.set_script("large", ScriptedResponse(delay_s=600))
    content = json.dumps(build_body()).encode()
    head = f"POST {CHAT_PATH} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(content)}\r\n\r\n"
    with Proxy(tmp_path, configured(), command=(sys.executable, "-c", PLAIN_UVICORN)) as proxy:
        assert proxy.post(model="small").status_code == 200
        with socket.create_connection(("127.0.0.1", proxy.port), 60) as connection:
            connection.sendall(head.encode() + content)
            wait_until(lambda: upstream.get_requests("large"))
        wait_until(lambda: upstream.get_requests("large")[0].cancelled)
        wait_until(lambda: proxy.get_metric("tierwise_unanswered_total", ending="cancelled"))


@pytest.mark.parametrize(
    "path", ["chat/completions", "responses", "messages", "messages/count_tokens", "embeddings"]
)
def test_every_api_enforces_item_limit(app, path):
    async def send_request():
        content = gzip.compress(b'{"model":"large","input":[%b{}]}' % (b"{}," * 300_000))
        async with create_client(app) as client:
            headers = {"content-encoding": "gzip"}
            return await client.post(f"/v1/{path}", content=content, headers=headers)

    response = asyncio.run(send_request())
    assert response.status_code == 400
    assert "400000 JSON items" in response.json()["error"]["message"]


def test_item_dense_body_counts_as_decoded_size(app, upstream):
    async def send_requests():
        async with create_client(app) as client:
            body = build_body(unknown_field=[[]] * 30_000)
            tasks = [asyncio.create_task(client.post(CHAT_PATH, json=body)) for _ in range(3)]
            rejected = await next(asyncio.as_completed(tasks, timeout=60))
            await asyncio.to_thread(wait_until, lambda: len(upstream.received) == 2)
            return rejected.status_code

    upstream.set_script("large", ScriptedResponse(delay_s=600))
    assert asyncio.run(send_requests()) == 503
