"""Reads the models that the `passthrough` accounts offer."""

import asyncio
from typing import Any

import msgspec

from tierwise.upstream.account import AccountClient
from tierwise.upstream.http import UPSTREAM_ERRORS

_TIMEOUT_S = 10
_MAX_BODY_BYTES = 16 * 2**20


async def fetch_model_ids(account: AccountClient) -> list[str]:
    # Anthropic's list is paginated, and 1000 is its largest page.
    query = [("limit", "1000")] if account.model.api == "messages" else []
    entries = (await _fetch_object(account, "/models", query)).get("data")
    ids = (e.get("id") for e in entries if isinstance(e, dict)) if isinstance(entries, list) else ()
    return [model_id for model_id in ids if isinstance(model_id, str)]


async def has_model(account: AccountClient, model_id: str) -> bool:
    """The list omits aliases, and some servers have only the list."""
    if model_id in await fetch_model_ids(account):
        return True
    return "/" not in model_id and "id" in await _fetch_object(account, f"/models/{model_id}", [])


async def _fetch_object(
    account: AccountClient, path: str, query: list[tuple[str, str]]
) -> dict[str, Any]:
    """Return an empty object on any failure, so that the configured models are still listed."""
    body = bytearray()
    try:
        async with asyncio.timeout(_TIMEOUT_S):
            response, _ = await account.send_request("GET", path, query)
            async with response:
                response.raise_for_status()
                async for chunk in response.content.iter_any():
                    body += chunk
                    if len(body) > _MAX_BODY_BYTES:
                        return {}
        return msgspec.json.decode(body, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, *UPSTREAM_ERRORS):
        return {}
