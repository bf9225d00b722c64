"""Failover through a real proxy with default settings: one of two scripted deployments returns
500, then hangs, then returns 429. Half of the requests are streamed.

python -m benchmarks.failover [REQUESTS]
"""

import asyncio
import sys
import tempfile
import time
from pathlib import Path

import aiohttp

from tests.support.proxy import Proxy
from tests.support.scripted import ScriptedFailure, ScriptedResponse, ScriptedUpstream

CONCURRENCY = 16
FAULTS = {
    "500": ScriptedFailure(500),
    "hang": ScriptedResponse(delay_s=3600),
    "429": ScriptedFailure(429, headers={"retry-after": "1"}),
}


async def send_requests(url, model, request_count):
    """Return the latency of each successful request."""
    indexes, latencies = iter(range(request_count)), []

    async def run_client(session):
        for index in indexes:
            messages = [{"role": "user", "content": f"Question {index}"}]
            body = {"model": model, "messages": messages, "stream": bool(index % 2)}
            started_at = time.monotonic()
            async with session.post(f"{url}/v1/chat/completions", json=body) as response:
                content = await response.read()
            if response.status == 200 and b'"4"' in content and b'"error"' not in content:
                latencies.append(time.monotonic() - started_at)

    async with aiohttp.ClientSession() as session:
        await asyncio.gather(*(run_client(session) for _ in range(CONCURRENCY)))
    return latencies


def main(request_count=10_000):
    deployments = [{"model": "bad"}, {"model": "good"}]
    with tempfile.TemporaryDirectory() as directory, ScriptedUpstream() as upstream:
        # A model for each fault, so that each starts with closed breakers.
        models = {f"m{name}": upstream.build_model("m", deployments=deployments) for name in FAULTS}
        with Proxy(Path(directory), {"models": models}) as proxy:
            print("fault  requests  failed  to bad  over 5 s  slowest (s)")
            for index, (name, fault) in enumerate(FAULTS.items()):
                upstream.reset()
                upstream.set_script("bad", fault)
                count = len(range(index, request_count, len(FAULTS)))
                latencies = asyncio.run(send_requests(proxy.url, f"m{name}", count))
                print(
                    f"{name:5}  {count:8}  {count - len(latencies):6}  "
                    f"{len(upstream.get_requests('bad')):6}  {sum(s > 5 for s in latencies):8}  "
                    f"{max(latencies, default=0):11.1f}"
                )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
