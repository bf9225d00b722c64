"""Validates reported token counts, and estimates missing ones."""

import math

import msgspec
from msgspec.structs import asdict, replace

from tierwise.core.request import Request
from tierwise.core.response import ModelResponse, Usage, parse_service_tier
from tierwise.core.tokens import estimate_tokens

_MAX_TOKENS = 2**25  # three times the largest context window
_MAX_TOOL_CALLS = 1000

_decode_scalar = msgspec.json.Decoder[str | int](str | int).decode


def resolve_usage(request: Request, response: ModelResponse) -> Usage:
    """Return the reported usage, or an estimate: an invalid count would corrupt route totals."""
    usage = response.usage
    if not (
        0 <= usage.cached <= usage.cached + usage.cache_written <= usage.prompt
        and 0 < usage.prompt <= _MAX_TOKENS
        and 0 <= usage.completion <= _MAX_TOKENS
        and 0 <= usage.reasoning <= _MAX_TOKENS
    ):
        usage = _sanitize_usage(usage)
    elif _has_details(usage) and (valid := _sanitize_usage(usage)) != usage:
        usage = valid
    elif not usage.estimated and (usage.completion or response.is_empty):
        return usage
    completion_tokens = sum(
        estimate_tokens(text)
        for choice in (response, *response.others)
        for text in (choice.text, choice.reasoning, *(call.arguments for call in choice.tool_calls))
    )
    if not usage.prompt and (response.finish == "unknown" or response.is_empty):
        # The call was interrupted before it could report the tier that it is billed at.
        service_tier, speed = get_requested_tier(request)
        usage = replace(usage, service_tier=usage.service_tier or service_tier, speed=speed)
    # An interrupted stream may already have reported its prompt tokens.
    return replace(
        usage,
        prompt=usage.prompt or request.estimated_tokens,
        completion=max(usage.completion, math.ceil(completion_tokens)),
        estimated=True,
    )


def get_requested_tier(request: Request) -> tuple[str, str]:
    """Return the `service_tier` and `speed` of `request`, normalized as in Usage."""
    service_tier = parse_service_tier(read_scalar(request, "service_tier"))
    return service_tier, "fast" if read_scalar(request, "speed") == "fast" else ""


def read_scalar(request: Request, name: str) -> str | int | None:
    """Decode the top-level field `name`; None if it is absent or has another type."""
    try:
        return _decode_scalar(request.fields[name]) if name in request.fields else None
    except msgspec.DecodeError, UnicodeDecodeError:
        return None


def _has_details(usage: Usage) -> bool:
    return bool(
        usage.cache_written_1h
        or usage.cache_written_12h
        or usage.audio_prompt
        or usage.audio_completion
        or usage.web_searches
        or usage.file_searches
        or usage.iterations
    )


def _sanitize_usage(usage: Usage) -> Usage:
    invalid_counts = {
        name: 0
        for name, count in asdict(usage).items()
        if isinstance(count, int)
        and not 0 <= count <= (_MAX_TOOL_CALLS if name.endswith("_searches") else _MAX_TOKENS)
    }
    sanitized = replace(
        usage, iterations=tuple(map(_sanitize_usage, usage.iterations)), **invalid_counts
    )
    cached = sanitized.cached + sanitized.cache_written
    # Some gateways count as Anthropic does, excluding cached tokens from the prompt.
    return (
        replace(sanitized, prompt=sanitized.prompt + cached)
        if cached > sanitized.prompt
        else sanitized
    )
