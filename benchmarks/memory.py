"""Peak RSS of a proxy with default limits, under twelve concurrent 20 MB images. Linux only.

The models are simulated. Run `python -m benchmarks.memory [COMMAND ...]`, where COMMAND replaces
`python -m tierwise`.
"""

import asyncio
import itertools
import json
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

import aiohttp
from aiohttp import web

from tests.support.proxy import TIERWISE, Proxy, build_gated_route

CLIENT_COUNT = 12
IMAGE_BYTES = 20 * 10**6
AUDITABLE_IMAGE_BYTES = 8 * 10**6  # a request over 8 MiB is not stored for audit
PATHS = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}
TRANSLATION_TARGETS = {"chat": "messages", "responses": "messages", "messages": "chat"}
_USAGE = {"input_tokens": 100, "output_tokens": 1}
_TEXT = {"type": "output_text", "text": "4"}
RESPONSES = {
    "chat": {
        "choices": [{"message": {"role": "assistant", "content": "4"}, "finish_reason": "stop"}],
        "usage": {"prompt_tokens": 100, "completion_tokens": 1},
    },
    "responses": {
        "id": "resp_1",
        "status": "completed",
        "output": [{"type": "message", "role": "assistant", "content": [_TEXT]}],
        "usage": _USAGE,
    },
    "messages": {
        "type": "message",
        "role": "assistant",
        "content": [{"type": "text", "text": "4"}],
        "stop_reason": "end_turn",
        "usage": _USAGE,
    },
}


def build_body(api, model, image_bytes):
    data = "A" * image_bytes
    url = f"data:image/png;base64,{data}"
    source = {"type": "base64", "media_type": "image/png", "data": data}
    part = {
        "chat": {"type": "image_url", "image_url": {"url": url}},
        "responses": {"type": "input_image", "image_url": url},
        "messages": {"type": "image", "source": source},
    }[api]
    messages = [{"role": "user", "content": [part]}]
    fields = {"input": messages} if api == "responses" else {"messages": messages, "max_tokens": 99}
    return json.dumps({"model": model, **fields}).encode()


class SlowUpstream:
    """Responds only after every client's request has reached it or been refused."""

    def __init__(self):
        self.request_count = 0
        self.may_respond = asyncio.Event()

    async def handle_request(self, request):
        async for _ in request.content.iter_any():
            pass
        self.request_count += 1
        await self.may_respond.wait()
        api = next(api for api, path in PATHS.items() if path == request.path)
        return web.json_response(RESPONSES[api])


async def send_requests(url, body, upstream):
    statuses = Counter()

    async def send_request(session):
        async with session.post(url, data=body) as response:
            await response.read()
            statuses[response.status] += 1

    async with aiohttp.ClientSession() as session, asyncio.TaskGroup() as tasks:
        for _ in range(CLIENT_COUNT):
            tasks.create_task(send_request(session))
        while upstream.request_count + statuses.total() < CLIENT_COUNT:  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        upstream.may_respond.set()
    return statuses


def read_peak_rss_mib(pid):
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) // 1024


async def measure_peak_rss(directory, api, upstream_api, audited, image_bytes, command=TIERWISE):
    """Return the proxy's peak RSS in MiB, and the count of each response status."""
    upstream, app = SlowUpstream(), web.Application()
    app.router.add_post("/{path:.*}", upstream.handle_request)
    runner = web.AppRunner(app, shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    model = {"url": f"http://127.0.0.1:{runner.addresses[0][1]}/v1", "api": upstream_api}
    models = {
        name: model | {"model": name, "price": {"input": price, "output": price}}
        for name, price in (("small", 0.1), ("large", 2))
    }
    route = build_gated_route(threshold=0, signal="verbal", audit={"rate": 1})
    proxy = Proxy(directory, {"models": models, "routes": {"auto": route}}, command=command)
    await asyncio.to_thread(proxy.__enter__)
    try:
        body = memoryview(build_body(api, "auto" if audited else "large", image_bytes))
        statuses = await send_requests(proxy.url + PATHS[api], body, upstream)
        if audited:
            await asyncio.to_thread(proxy.wait_for_audits, statuses[200])
        return read_peak_rss_mib(proxy.process.pid), statuses
    finally:
        await asyncio.to_thread(proxy.stop)
        await runner.cleanup()


def main():
    workloads = (False, IMAGE_BYTES), (True, IMAGE_BYTES), (True, AUDITABLE_IMAGE_BYTES)
    for (audited, size), translated, api in itertools.product(workloads, (True, False), PATHS):
        upstream_api = TRANSLATION_TARGETS[api] if translated else api
        with tempfile.TemporaryDirectory() as directory:
            arguments = Path(directory), api, upstream_api, audited, size, sys.argv[1:] or TIERWISE
            peak_mib, statuses = asyncio.run(measure_peak_rss(*arguments))
        case = f"{api} -> {upstream_api}, {size // 10**6} MB, {audited=}"
        print(f"{case}: {peak_mib} MiB, {dict(statuses)}", flush=True)


if __name__ == "__main__":
    main()
