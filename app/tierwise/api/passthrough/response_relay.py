"""Sends a provider's response to the client as it arrives."""

import re
from collections.abc import Callable

import aiohttp

from tierwise.api.responder import ResponseSender
from tierwise.core.errors import RequestError
from tierwise.upstream.response_headers import select_response_headers
from tierwise.upstream.secrets import Redactor

type Rewriter = Callable[[bytes], bytes]

_MAX_ERROR_BYTES, _MAX_LINE_BYTES = 2**20, 8 * 2**20
_FORWARDED_HEADERS = frozenset(
    {b"content-type", b"content-disposition", b"content-range", b"accept-ranges"}
    | {b"retry-after", b"retry-after-ms", b"x-should-retry", b"openai-poll-after-ms"}
)
# A stored file is served from the dashboard's origin, so a browser must not run it.
_SECURITY_HEADERS = (
    (b"x-content-type-options", b"nosniff"),
    (b"content-security-policy", b"sandbox"),
    (b"x-accel-buffering", b"no"),
)
_RESULTS_URL = re.compile(rb'("results_url"\s*:\s*")[^"]*?\\?/messages\\?/batches')


def rewrite_results_url(data: bytes) -> bytes:
    """Anthropic's SDKs fetch `results_url` with the client's key, so it must lead to the proxy."""
    return _RESULTS_URL.sub(rb"\1/v1/messages/batches", data)


def create_id_rewriter(upstream_id: str, client_id: str) -> Rewriter:
    return lambda data: data.replace(f'"{upstream_id}"'.encode(), f'"{client_id}"'.encode())


async def relay_error(
    response: aiohttp.ClientResponse, redact: Redactor, sender: ResponseSender
) -> None:
    if response.status == 401:
        # Forwarded, a 401 would blame the client's key and quote part of the upstream key.
        message, headers = "The provider refused the proxy's key.", {"x-should-retry": "false"}
        raise RequestError(message, status=502, code="upstream_key_refused", headers=headers)
    if not 400 <= response.status < 600:
        message = f"The provider returned status {response.status}; redirects are not followed."
        raise RequestError(message, status=502, code="upstream_status")
    body = bytearray()
    async for chunk in response.content.iter_any():
        body += chunk
        if len(body) > _MAX_ERROR_BYTES:
            message = f"The provider's error body exceeds {_MAX_ERROR_BYTES} bytes."
            raise RequestError(message, status=response.status, code="upstream_status")
    await sender.start_response(response.status, _select_headers(response))
    await sender.send_chunk(redact(body.decode(errors="replace")).encode(), is_last=True)


async def relay_body(
    response: aiohttp.ClientResponse,
    sender: ResponseSender,
    observe_chunk: Callable[[bytes], None],
    rewrite: Rewriter | None,
) -> None:
    """`rewrite` is applied to whole lines. Without it, no chunk is held back."""
    headers, size = _select_headers(response), response.content_length
    is_verbatim = not rewrite and "content-encoding" not in response.headers
    if is_verbatim and size is not None and response.status != 204:
        headers.append((b"content-length", b"%d" % size))
    await sender.start_response(response.status, headers)
    pending = bytearray()
    async for chunk in response.content.iter_any():
        observe_chunk(chunk)
        if rewrite:
            pending += chunk
            if len(pending) > _MAX_LINE_BYTES:
                end = len(pending)
            elif b"\n" in chunk:
                end = pending.rfind(b"\n") + 1
            else:
                continue
            await sender.send_chunk(rewrite(bytes(pending[:end])))
            del pending[:end]
        else:
            await sender.send_chunk(chunk)
    await sender.send_chunk(rewrite(bytes(pending)) if rewrite else b"", is_last=True)


def _select_headers(response: aiohttp.ClientResponse) -> list[tuple[bytes, bytes]]:
    headers = ((name.lower(), value) for name, value in response.raw_headers)
    return [
        *(header for header in headers if header[0] in _FORWARDED_HEADERS),
        *select_response_headers(response.raw_headers),
        *_SECURITY_HEADERS,
    ]
