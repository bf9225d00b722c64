"""Tests each default limit on a proxy capped at 2 GB, on Linux: `python -m benchmarks.fuzz.limits`.

Prints the response statuses, and the proxy's CPU time and peak memory.
"""

import asyncio
import gzip
import json
import resource
import sqlite3
import sys
import tempfile
import time
from collections import Counter
from compression import zstd
from contextlib import closing, suppress
from pathlib import Path

import aiohttp
import psutil
from aiohttp import web

from tests.support.proxy import Proxy, build_gated_route
from tests.support.scripted import ScriptedResponse, ScriptedUpstream, build_chunk
from tierwise.config.load import ConfigSource
from tierwise.core.errors import UsageError

MB = 2**20
USER_MESSAGE = b'{"role":"user","content":"Hi"}'


def build_body(messages=USER_MESSAGE, extra_fields=b"", model=b"auto"):
    return b'{"model":"%b","messages":[%b]%b}' % (model, messages, extra_fields)


def build_text_body(size, model=b"auto"):
    return build_body(USER_MESSAGE.replace(b"Hi", b"word " * (size // 5)), model=model)


def build_infinite_response(chunk, content_type, first=b""):
    async def respond(received):
        response = web.StreamResponse(headers={"content-type": content_type})
        await response.prepare(received.request)
        await response.write(first)
        while True:
            await response.write(chunk)

    return respond


def generate_cases():
    """Yield each case's name, body, content encoding, concurrency and repeat count."""
    yield "body of 31 MB, audited", build_text_body(31 * MB), "identity", 1, 1
    yield "body of 200 MB", build_text_body(200 * MB), "identity", 1, 1
    yield "1 GB in gzip", gzip.compress(b" " * 2**30, 1), "gzip", 1, 1
    yield "1 GB in zstd, 50 at once", zstd.compress(b" " * 2**30), "zstd", 50, 1
    yield "31 MB of open brackets", b"[" * 31 * MB, "identity", 1, 1
    yield (
        "31 MB of empty lists",
        build_body(extra_fields=b',"x":[%b0]' % (b"[]," * 10 * MB)),
        "identity",
        1,
        1,
    )
    yield "a million messages", build_body(b",".join([USER_MESSAGE] * 10**6)), "identity", 1, 1
    yield "60 bodies of 30 MB at once", build_text_body(30 * MB, b"slow"), "identity", 60, 1
    yield "4,500 requests at once", build_body(model=b"slow"), "identity", 4500, 1
    yield "infinite body", build_body(model=b"body"), "identity", 1, 1
    for model in (b"event", b"stream"):
        name = f"infinite {model.decode()}"
        yield name, build_body(extra_fields=b',"stream":true', model=model), "identity", 1, 1
    yield "25,000 requests, database locked", build_body(model=b"large"), "identity", 50, 500


async def send_requests(url, content, encoding, concurrency, repeat_count):
    async def run_client():
        for _ in range(repeat_count):
            try:
                async with session.post(url, data=content, headers=headers) as response:
                    tail = b""
                    async for chunk in response.content.iter_any():
                        tail = (tail + chunk)[-300:]
                results[f"{response.status}{' error' * (b'upstream_' in tail)}"] += 1
            except aiohttp.ClientError as error:
                results[type(error).__name__] += 1

    results, headers = Counter(), {"content-encoding": encoding}
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await asyncio.gather(*(run_client() for _ in range(concurrency)))
    return dict(results)


def run_case(directory, upstream, name, *traffic):
    models = {
        m: upstream.build_model(m) for m in ("small", "large", "slow", "body", "event", "stream")
    }
    config = {"models": models, "routes": {"auto": build_gated_route(audit={"rate": 1})}}
    with (
        Proxy(directory, config) as proxy,
        closing(sqlite3.connect(directory / "tierwise.db")) as lock,
    ):
        process = psutil.Process(proxy.process.pid)
        process.rlimit(resource.RLIMIT_DATA, (2048 * MB, 2048 * MB))
        if "locked" in name:
            lock.execute("BEGIN IMMEDIATE")
        before = sum(process.cpu_times()[:2])
        results = asyncio.run(send_requests(f"{proxy.url}/v1/chat/completions", *traffic))
        lock.rollback()
        time.sleep(0.5)
        proxy.wait_for_audits(0)
        peak = Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0]
        cpu_s, dropped_count = (
            sum(process.cpu_times()[:2]) - before,
            proxy.get_metric("tierwise_dropped_total"),
        )
        print(
            f"{name}: {results}, {cpu_s:.2f} s, {int(peak) // 1024} MB, {dropped_count:.0f} dropped"
        )
    upstream.received.clear()


def measure_config_limits(directory):
    aliases = "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))
    for name, content in {
        "of 100 MB": "#" * 100 * MB,
        "of open brackets": "[" * MB,
        "of one long list": "- 1\n" * (MB // 4),
        "that doubles 60 times": f"a0: &a0 [x]\n{aliases}",
    }.items():
        (file := directory / "invalid.yaml").write_text(content)
        before, result = time.process_time(), "refused"
        with suppress(UsageError):
            result = ConfigSource(file).load_config()
        print(f"configuration {name}: {result}, {time.process_time() - before:.2f} s")


def main(name_filter=""):
    event = b"data: %b\n\n" % json.dumps(build_chunk({"content": "x" * 1000})).encode()
    with ScriptedUpstream() as upstream:
        upstream.set_script("slow", ScriptedResponse(delay_s=20))
        upstream.set_script("body", build_infinite_response(b" " * MB, "application/json"))
        upstream.set_script(
            "event", build_infinite_response(b"x" * MB, "text/event-stream", b"data: ")
        )
        upstream.set_script("stream", build_infinite_response(event * 100, "text/event-stream"))
        for case in generate_cases():
            if name_filter in case[0]:
                with tempfile.TemporaryDirectory() as directory:
                    run_case(Path(directory), upstream, *case)
    with tempfile.TemporaryDirectory() as directory:
        measure_config_limits(Path(directory))


main(*sys.argv[1:])
