"""Selects the upstream's response headers that the client receives."""

from collections.abc import Iterable

# The OpenAI SDK reads the first name, and the Anthropic SDK the second.
_REQUEST_ID_NAMES = (b"x-request-id", b"request-id")
_CLOUD_REQUEST_ID_NAMES = (b"x-amzn-requestid", b"apim-request-id")
_FORWARDED_PREFIXES = (
    *(b"x-ratelimit-", b"anthropic-ratelimit-", b"ratelimit"),
    *_REQUEST_ID_NAMES,
    *_CLOUD_REQUEST_ID_NAMES,
)


def select_response_headers(
    raw_headers: Iterable[tuple[bytes, bytes]],
) -> list[tuple[bytes, bytes]]:
    """Return the rate-limit headers, and the request id under both SDKs' names."""
    selected = {
        name: value
        for raw_name, value in raw_headers
        if (name := raw_name.lower()).startswith(_FORWARDED_PREFIXES)
        and value.isascii()
        and value.decode().isprintable()
    }
    if not selected:
        return []
    for source_name in (*_REQUEST_ID_NAMES, *_CLOUD_REQUEST_ID_NAMES):
        if source_name in selected:
            selected = dict.fromkeys(_REQUEST_ID_NAMES, selected[source_name]) | selected
            break
    return list(selected.items())
