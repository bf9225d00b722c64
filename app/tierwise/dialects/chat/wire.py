"""The parts of Chat Completions bodies and chunks that are parsed. Other fields are skipped."""

from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from tierwise.core.response import LOGPROB_FLOOR, Usage, parse_service_tier
from tierwise.dialects.reported_errors import build_reported_error
from tierwise.dialects.stream_reader import NO_USAGE, ReportedCount, decode_response

_REASONING_PART_TYPES = ("thinking", "reasoning", "reasoning_text")


class ChatWirePart(Struct, gc=False):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None


class TokenLogprob(Struct, gc=False):
    logprob: float | None = None  # JSON has no minus infinity, so some servers write null


class ChatLogprobs(Struct, gc=False):
    content: list[TokenLogprob] | None = None
    token_logprobs: list[float | None] | None = None  # Together's parallel array

    def get_values(self) -> tuple[float, ...] | None:
        logprobs = [t.logprob for t in self.content] if self.content else self.token_logprobs
        if not logprobs:
            return None
        return tuple(
            [
                LOGPROB_FLOOR if p is None or p < LOGPROB_FLOOR else p if p < 0.0 else 0.0
                for p in logprobs
            ]
        )


class ChatWireFunction(Struct, gc=False):
    name: str | None = None
    arguments: Any = None

    @property
    def arguments_text(self) -> str:
        if self.arguments is None or isinstance(self.arguments, str):
            return self.arguments or ""
        return msgspec.json.encode(self.arguments).decode()


class ChatWireCustomCall(Struct, gc=False):
    name: str | None = None
    input: str | None = None


class ChatWireToolCall(Struct, gc=False):
    index: int | None = None
    id: str | None = None
    function: ChatWireFunction | None = None
    custom: ChatWireCustomCall | None = None
    extra_content: Any = None

    @property
    def function_call(self) -> ChatWireFunction:
        if self.custom:
            return ChatWireFunction(self.custom.name, self.custom.input)
        return self.function or ChatWireFunction()


class ChatWireMessage(Struct, gc=False):
    content: str | list[ChatWirePart] | None = None
    refusal: str | None = None
    tool_calls: list[ChatWireToolCall] | None = None
    function_call: ChatWireFunction | None = None
    # The name of this field varies by server.
    reasoning_content: Any = None
    reasoning: Any = None
    reasoning_details: Any = None

    @property
    def reasoning_text(self) -> str:
        text = self.reasoning_content or self.reasoning
        return text if isinstance(text, str) else ""

    @property
    def text(self) -> str:
        if isinstance(self.content, list):
            parts = [part for part in self.content if part.type not in _REASONING_PART_TYPES]
            return "".join(part.text for part in parts if part.text)
        return self.content or ""

    @property
    def refusal_text(self) -> str | None:
        if not self.refusal and isinstance(self.content, list):
            return "".join(part.refusal for part in self.content if part.refusal) or None
        return self.refusal or None

    @property
    def calls(self) -> list[ChatWireToolCall]:
        if self.function_call and (self.function_call.name or self.function_call.arguments):
            return [ChatWireToolCall(0, None, self.function_call)]
        return self.tool_calls or []


class ChatWireChoice(Struct, gc=False):
    index: int | None = 0
    message: ChatWireMessage | None = None
    delta: ChatWireMessage | None = None
    finish_reason: str | None = None
    logprobs: ChatLogprobs | None = None
    error: Any = None  # OpenRouter, for a failure during generation


class CacheWriteDetails(Struct, gc=False):
    ttl_12h_tokens: ReportedCount | None = None


class TokenDetails(Struct, gc=False):
    cached_tokens: ReportedCount | None = None
    cache_write_tokens: ReportedCount | None = None
    cache_write_tokens_details: CacheWriteDetails | None = None
    reasoning_tokens: ReportedCount | None = None
    audio_tokens: ReportedCount | None = None


class ServerToolUse(Struct, gc=False):
    web_search_requests: ReportedCount | None = None


_NO_DETAILS = TokenDetails()


def build_usage(
    prompt_tokens: int,
    completion_tokens: int,
    prompt_details: TokenDetails | None,
    completion_details: TokenDetails | None,
    service_tier: object,
    *,
    cached_tokens: int | None = None,
    web_searches: int | None = None,
    file_searches: int = 0,
) -> Usage:
    """Build a Usage from the fields that Chat Completions and Responses have in common."""
    prompt, completion = prompt_details or _NO_DETAILS, completion_details or _NO_DETAILS
    writes = prompt.cache_write_tokens_details
    return Usage(
        prompt=prompt_tokens,
        completion=completion_tokens,
        cached=prompt.cached_tokens or cached_tokens or 0,
        cache_written=prompt.cache_write_tokens or 0,
        reasoning=completion.reasoning_tokens or 0,
        service_tier=parse_service_tier(service_tier),
        cache_written_12h=(writes and writes.ttl_12h_tokens) or 0,
        audio_prompt=prompt.audio_tokens or 0,
        audio_completion=completion.audio_tokens or 0,
        web_searches=web_searches or 0,
        file_searches=file_searches,
    )


class ChatWireUsage(Struct, gc=False):
    prompt_tokens: ReportedCount | None = None
    completion_tokens: ReportedCount | None = None
    total_tokens: ReportedCount | None = None
    prompt_tokens_details: TokenDetails | None = None
    completion_tokens_details: TokenDetails | None = None
    prompt_cache_hit_tokens: ReportedCount | None = None  # DeepSeek
    server_tool_use: ServerToolUse | None = None  # OpenRouter

    def to_usage(self, service_tier: object = None) -> Usage:
        if self.prompt_tokens is None:
            return Usage(estimated=True, service_tier=parse_service_tier(service_tier))
        return build_usage(
            self.prompt_tokens,
            # Gemini bills reasoning as output, yet counts it only in the total.
            max(self.completion_tokens or 0, (self.total_tokens or 0) - self.prompt_tokens),
            self.prompt_tokens_details,
            self.completion_tokens_details,
            service_tier,
            cached_tokens=self.prompt_cache_hit_tokens,
            web_searches=self.server_tool_use.web_search_requests if self.server_tool_use else 0,
        )


class ChatWireBody(Struct, gc=False):
    choices: list[ChatWireChoice] | None = None
    usage: ChatWireUsage | None = None
    model: str | None = None
    error: Any = None
    service_tier: Any = None

    def read_usage(self, previous: Usage = NO_USAGE) -> Usage:
        """Merge into `previous`: a stream may send its tier and its counts in different chunks."""
        if self.usage is not None:
            return self.usage.to_usage(self.service_tier or previous.service_tier)
        if not self.service_tier:
            return previous
        return replace(previous, service_tier=parse_service_tier(self.service_tier))


_BODY_DECODER = msgspec.json.Decoder(ChatWireBody)


def parse_body(data: bytes) -> ChatWireBody:
    """Parse a complete response or one chunk. Either can hold an error, with status 200."""
    body = decode_response(_BODY_DECODER, data, "a chat completion")
    if body.error:
        raise build_reported_error(body.error)
    return body
