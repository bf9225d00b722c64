"""Sends batches of requests to a running proxy, and waits for its worker between them."""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

import aiohttp

from tests.support.proxy import Proxy, wait_until

_CONNECTION_COUNT = 8
_TRAINING_TIMEOUT_S = 300


class CompletedRequest(NamedTuple):
    tier: str
    workload: str | None
    text: str


def send_requests(proxy: Proxy, conversations: Sequence[list]) -> list[CompletedRequest]:
    """Return the responses in the order of `conversations`."""

    async def send_request(session: aiohttp.ClientSession, messages: list) -> CompletedRequest:
        body = {"model": "auto", "messages": messages}
        async with session.post("/v1/chat/completions", json=body) as response:
            text = (await response.json())["choices"][0]["message"]["content"]
        headers = response.headers
        return CompletedRequest(
            headers["x-tierwise-tier"], headers.get("x-tierwise-workload"), text
        )

    async def send_batch() -> list[CompletedRequest]:
        connector = aiohttp.TCPConnector(limit=_CONNECTION_COUNT)
        async with aiohttp.ClientSession(
            proxy.url, connector=connector, raise_for_status=True
        ) as session:
            return await asyncio.gather(*(send_request(session, m) for m in conversations))

    return asyncio.run(send_batch())


def wait_for_worker(proxy: Proxy, request_count: int) -> None:
    """Return once `request_count` requests are recorded, and no audit or fit is running."""
    proxy.wait_for_status(
        lambda status: status["requests"] >= request_count and not status["audits"]["pending"]
    )
    wait_until(lambda: not _is_training(proxy), seconds=_TRAINING_TIMEOUT_S)


def _is_training(proxy: Proxy) -> bool:
    with proxy.database.open_connection() as connection:
        return any(connection.exec_driver_sql("SELECT training_until FROM routes").scalars())
