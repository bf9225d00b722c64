"""Parses an upstream's event stream, and accumulates its `ModelResponse`."""

from contextlib import suppress
from typing import Any

import msgspec

from tierwise.core.errors import InvalidResponseError, RequestError
from tierwise.core.response import FinishReason, ModelResponse, ToolCall, Usage
from tierwise.dialects.reported_errors import build_reported_error, find_error
from tierwise.dialects.stream_writer import BlockKind, DialectStreamWriter

# Not range-checked here: pricing sanitizes an invalid count, so that the request still succeeds.
ReportedCount = int
NO_USAGE = Usage(estimated=True)

# Servers and gateways use each other's finish reasons, in either letter case.
_FINISH_SPELLINGS: dict[FinishReason, str] = {
    "stop": "stop end_turn stop_sequence eos eos_token end end_of_turn complete completed "
    "finished normal",
    "tool_calls": "tool_calls tool_call tool_use function_call",
    "length": "length max_tokens max_output_tokens model_length token_limit "
    "model_context_window_exceeded",
    "content_filter": "content_filter content_filtered refusal safety recitation blocklist "
    "prohibited_content spii sensitive guardrail_intervened",
}
_FINISH_REASONS = {
    name: finish for finish, names in _FINISH_SPELLINGS.items() for name in names.split()
}
# These fields hold tool arguments, where null and 1.0 are values.
_VERBATIM_FIELDS = ("input", "arguments")


def parse_finish_reason(reason: str | None) -> FinishReason:
    return (
        _FINISH_REASONS.get(reason.lower().removeprefix("finish_reason_"), "unknown")
        if reason
        else "unknown"
    )


def decode_response[T](
    decoder: msgspec.json.Decoder[T], data: bytes | msgspec.Raw, description: str
) -> T:
    try:
        return decoder.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        if isinstance(error, msgspec.ValidationError):
            with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                tree = _normalize_values(msgspec.json.decode(data))
                if reported_error := find_error(tree):
                    raise build_reported_error(reported_error) from None
                return decoder.decode(msgspec.json.encode(tree))
        raise InvalidResponseError(f"its response is not {description}: {error}") from None


def _normalize_values(value: Any) -> Any:
    """Drop null fields and convert whole floats to integers: gateways write both."""
    if isinstance(value, dict):
        return {
            name: item if name in _VERBATIM_FIELDS else _normalize_values(item)
            for name, item in value.items()
            if item is not None
        }
    if isinstance(value, list):
        return [_normalize_values(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


class DialectStreamReader:
    """Translates events through `writer`, or forwards them verbatim if it is None."""

    ignores_reasoning_logprobs = False

    def __init__(self, issuer: str, writer: DialectStreamWriter | None) -> None:
        self.finished = False
        self.logprobs: list[float] = []
        self._issuer = issuer
        self._verbatim = writer is None
        self._writer = writer or DialectStreamWriter()
        self._fragments: dict[BlockKind, list[str]] = {
            BlockKind.TEXT: [],
            BlockKind.REFUSAL: [],
            BlockKind.REASONING: [],
        }
        self._calls: list[tuple[str, str, list[str]]] = []
        self._signature = ""
        self._finish: FinishReason | None = None
        self._usage = NO_USAGE

    def feed_event(self, data: bytes) -> bytes:
        """Consume one event's `data`, and return the bytes for the client."""
        raise NotImplementedError

    def end_stream(self) -> bytes:
        """Return the final bytes. An unfinished stream raises: SDKs would treat it as complete."""
        if self._finish is None:
            raise InvalidResponseError("its stream ended before the answer did")
        return b"" if self._verbatim else self._writer.end_stream(self.build_response())

    def encode_error(self, error: RequestError) -> bytes:
        return self._writer.encode_error(error)

    def build_response(self) -> ModelResponse:
        """Build the response from the events received so far."""
        return ModelResponse(
            text="".join(self._fragments[BlockKind.TEXT]),
            tool_calls=tuple(
                ToolCall(name, "".join(fragments), call_id)
                for call_id, name, fragments in self._calls
            ),
            refusal="".join(self._fragments[BlockKind.REFUSAL]) or None,
            finish=self._finish or "unknown",
            logprobs=tuple(self.logprobs) or None,
            usage=self._usage,
            model=self._writer.model,
            reasoning="".join(self._fragments[BlockKind.REASONING]),
            seal=self._signature,
        )

    def _emit_text(self, kind: BlockKind, text: str | None) -> bytes:
        if not text:
            return b""
        self._fragments[kind].append(text)
        return self._writer.write_text(kind, text)

    def _emit_signature(self, signature: str) -> bytes:
        self._signature += signature
        return self._writer.write_signature(signature)

    def _emit_tool_call(self, call_id: str, name: str) -> bytes:
        self._calls.append((call_id, name, []))
        return self._writer.write_tool_call(len(self._calls) - 1, call_id, name)

    def _emit_arguments(self, index: int, text: str | None) -> bytes:
        if not text:
            return b""
        self._calls[index][2].append(text)
        return self._writer.write_arguments(index, text)
