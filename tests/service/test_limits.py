"""Memory and open-file limits, stalled clients, and forward proxies."""

import asyncio
import gzip
import json
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from aiohttp import web
from yarl import URL

from tests.support.proxy import Proxy, wait_until
from tests.support.scripted import ScriptedResponse, ScriptedUpstream, build_chunk
from tierwise.core.errors import UsageError
from tierwise.upstream.egress import get_forward_proxy

# The real command, with a low open-file limit and 2 s timeouts.
LOW_LIMITS_SCRIPT = """
import resource
from tierwise.api import connection, server
from tierwise.cli import main
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 124))
connection.TCP_TIMEOUT_S = server._KEEP_ALIVE_S = 2
main()
"""


@pytest.fixture(scope="module")
def proxy(upstream, tmp_path_factory):
    models = {
        "local": upstream.build_model("local"),
        "remote": upstream.build_model("remote") | {"url": "http://models.invalid/v1"},
    }
    config = {"models": models, "limits": {"body_mb": 1, "in_flight_mb": 3}}
    with ScriptedUpstream() as forward_proxy:
        address = forward_proxy.url.removesuffix("/v1").replace("//", "//me:secret@")
        environment = {"http_proxy": address, "no_proxy": ""}
        command = (sys.executable, "-c", LOW_LIMITS_SCRIPT)
        with Proxy(tmp_path_factory.mktemp("p"), config, command=command, **environment) as proxy:
            proxy.forward_proxy = forward_proxy
            proxy.http.headers["connection"] = proxy.admin.headers["connection"] = "close"
            yield proxy


@pytest.fixture
def released(upstream):
    """An event that blocks every upstream response until it is set."""

    async def respond_when_released(received):
        while not event.is_set():  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        return ScriptedResponse()

    event = threading.Event()
    upstream.reset()
    upstream.set_script("local", respond_when_released)
    yield event
    event.set()


def build_body(size, **fields):
    messages = [{"role": "user", "content": "x" * size}]
    return json.dumps({"model": "local", "messages": messages, **fields}).encode()


def test_large_bodies_are_shed_at_memory_limit(proxy, upstream, released):
    def post_body(content, **headers):
        return proxy.http.post("/v1/chat/completions", content=content, headers=headers)

    large_body = build_body(10**6)
    with ThreadPoolExecutor(4) as clients:
        admitted = [clients.submit(post_body, large_body) for _ in range(3)]
        wait_until(lambda: len(upstream.received) == 3)
        for rejected in (
            post_body(large_body),
            post_body(gzip.compress(large_body), **{"content-encoding": "gzip"}),
        ):
            assert (rejected.status_code, rejected.headers["retry-after"]) == (503, "1")
        admitted.append(clients.submit(post_body, build_body(1000)))
        wait_until(lambda: len(upstream.received) == 4)
        released.set()
        assert {future.result().status_code for future in admitted} == {200}
    assert {post_body(large_body).status_code for _ in range(5)} == {200}


def test_concurrency_is_limited_by_open_file_limit(proxy, upstream, released):
    with ThreadPoolExecutor(12) as clients:
        admitted = [clients.submit(proxy.post, "Hi", "local") for _ in range(12)]
        wait_until(lambda: len(upstream.received) == 12)
        assert "12 requests at once" in proxy.post("Hi", "local").text
        released.set()
        assert {future.result().status_code for future in admitted} == {200}
    assert "ulimit" in proxy.log


@pytest.mark.skipif(sys.platform != "linux", reason="requires TCP_USER_TIMEOUT")
def test_client_that_never_reads_stream_is_disconnected(proxy, upstream):
    async def stream_forever(received):
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(received.request)
        event = b"data: %b\n\n" % json.dumps(build_chunk({"content": "x" * 50_000})).encode()
        while True:
            await response.write(event)

    upstream.reset()
    upstream.set_script("local", stream_forever)
    content = build_body(1, stream=True)
    head = b"POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n"
    with socket.create_connection(("127.0.0.1", proxy.port), 60) as connection:
        connection.sendall(head % len(content) + content)
        wait_until(lambda: upstream.received and upstream.received[0].cancelled)
        wait_until(lambda: proxy.get_metric("tierwise_unanswered_total", ending="cancelled"))


def test_incomplete_request_head_times_out(proxy):
    address = ("127.0.0.1", proxy.port)
    with (
        socket.create_connection(address, 60) as idle_connection,
        socket.create_connection(address, 60) as partial_connection,
    ):
        partial_connection.sendall(b"POST /v1/chat/completions HTTP/1.1\r\nhost: local")
        assert (idle_connection.recv(1), partial_connection.recv(1)) == (b"", b"")


def test_only_remote_model_uses_forward_proxy(proxy, upstream):
    upstream.reset()
    assert [proxy.post("Hi", model).status_code for model in ("local", "remote")] == [200, 200]
    (received,) = proxy.forward_proxy.received
    assert (received.model, received.request.host) == ("remote", "models.invalid")
    assert received.request.headers["proxy-authorization"] == "Basic bWU6c2VjcmV0"


def test_forward_proxy_follows_environment_conventions(monkeypatch):
    monkeypatch.setenv("https_proxy", "proxy.invalid:3128")
    monkeypatch.setenv("no_proxy", ".inside.invalid")
    assert get_forward_proxy(URL("https://models.invalid/v1")) == URL("http://proxy.invalid:3128")
    assert get_forward_proxy(URL("https://llm.inside.invalid:8443/v1")) is None
    monkeypatch.setenv("https_proxy", "socks5://me:secret@proxy.invalid")
    with pytest.raises(UsageError, match="HTTPS_PROXY") as raised:
        get_forward_proxy(URL("https://models.invalid/v1"))
    assert "secret" not in str(raised.value)
