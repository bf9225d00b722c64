"""Parses and encodes Messages streams."""

import msgspec
from msgspec.json import encode
from msgspec.structs import replace

from tierwise.core.errors import InvalidResponseError, RequestError
from tierwise.core.request import Request
from tierwise.core.response import FinishReason, ModelResponse
from tierwise.dialects import provenance, sse, stream_reader, stream_writer
from tierwise.dialects.messages import errors, wire
from tierwise.dialects.messages import response as response_codec
from tierwise.dialects.reported_errors import build_reported_error
from tierwise.dialects.stream_writer import BlockKind, OutputBlock

PING_EVENT = sse.encode_typed_event("ping")

_EVENT_DECODER = msgspec.json.Decoder(wire.MessagesWireEvent)


class MessagesStreamReader(stream_reader.DialectStreamReader):
    def __init__(self, issuer: str, writer: stream_writer.DialectStreamWriter | None) -> None:
        super().__init__(issuer, writer)
        self._blocks: dict[int, wire.MessagesWireBlock] = {}
        self._call_indexes: dict[int, int] = {}
        self._reasoning_start = 0

    def feed_event(self, data: bytes) -> bytes:
        event = stream_reader.decode_response(_EVENT_DECODER, data, "a message event")
        delta = event.delta
        if delta and delta.text:
            output = self._emit_text(BlockKind.TEXT, delta.text)
        elif delta and event.type == "content_block_delta":
            output = self._add_delta(event.index, delta)
        else:
            output = self._handle_event(event)
        return sse.encode_named_event(event.type, data) if self._verbatim else output

    def end_stream(self) -> bytes:
        final_events = super().end_stream()
        return (
            sse.encode_typed_event("message_stop")
            if self._verbatim and not self.finished
            else final_events
        )

    def encode_error(self, error: RequestError) -> bytes:
        return errors.encode_error_event(error) if self._verbatim else super().encode_error(error)

    def _add_delta(self, index: int, delta: wire.MessagesWireDelta) -> bytes:
        if index in self._call_indexes:
            return self._emit_arguments(self._call_indexes[index], delta.partial_json)
        if delta.signature and index in self._blocks:
            self._blocks[index].signature = delta.signature
        return self._emit_text(BlockKind.REASONING, delta.thinking)

    def _handle_event(self, event: wire.MessagesWireEvent) -> bytes:
        if event.error or not event.type.isprintable():
            raise build_reported_error(event.error or "an event with no type")
        if event.content_block:
            return self._open_content(event.index, event.content_block)
        if event.type == "content_block_stop" and event.index in self._blocks:
            return self._close_content(event.index, self._blocks.pop(event.index))
        if event.message:
            self._writer.model = event.message.model or ""
            if event.message.usage:
                # The output token count arrives only at the end.
                self._usage = replace(event.message.usage.to_usage(self._usage), estimated=True)
        if event.usage:
            self._usage = event.usage.to_usage(self._usage)
        if event.delta and event.delta.stop_reason:
            self._finish = stream_reader.parse_finish_reason(event.delta.stop_reason)
        if event.type == "message_stop":
            if self._finish is None:
                raise InvalidResponseError("its stream ended before the answer did")
            self.finished = True
        return self._writer.get_keep_alive() if event.type == "ping" and self._blocks else b""

    def _open_content(self, index: int, block: wire.MessagesWireBlock) -> bytes:
        self._blocks[index] = block
        if block.type == "tool_use":
            self._call_indexes[index] = len(self._calls)
            return self._emit_tool_call(block.id, block.name)
        self._reasoning_start = len(self._fragments[BlockKind.REASONING])
        return self._emit_text(BlockKind.TEXT, block.text) + self._emit_text(
            BlockKind.REASONING, block.thinking
        )

    def _close_content(self, index: int, block: wire.MessagesWireBlock) -> bytes:
        call_index = self._call_indexes.get(index)
        if call_index is not None and not self._calls[call_index][2]:
            return self._emit_arguments(call_index, response_codec.get_arguments(block))
        block.thinking = "".join(self._fragments[BlockKind.REASONING][self._reasoning_start :])
        if block.signed_reasoning and not self._verbatim:
            return self._emit_signature(
                provenance.encode_signature(self._issuer, block.signed_reasoning)
            )
        return b""


class MessagesStreamWriter(stream_writer.BlockWriter):
    def __init__(self, request: Request, issuer: str) -> None:
        super().__init__(request, issuer)
        self._index = -1
        self._template = b""
        self._includes_thinking = response_codec.includes_thinking(request)

    def write_signature(self, signature: str) -> bytes:
        return super().write_signature(signature) if self._includes_thinking else b""

    def encode_error(self, error: RequestError) -> bytes:
        return errors.encode_error_event(error)

    def get_keep_alive(self) -> bytes:
        return PING_EVENT

    def _get_or_add_block(self, kind: BlockKind) -> tuple[OutputBlock, bytes]:
        if kind == BlockKind.REASONING and not self._includes_thinking:
            return OutputBlock(kind), b""
        return super()._get_or_add_block(kind)

    def _write_start(self) -> bytes:
        return response_codec.encode_message_start(
            response_codec.build_envelope(ModelResponse(model=self.model))
        )

    def _open_block(self, block: OutputBlock) -> bytes:
        self._index += 1
        if block.kind == BlockKind.CALL:
            content_block = response_codec.build_tool_use_block(block.call_id, block.name, {})
        elif block.kind == BlockKind.REASONING:
            content_block = response_codec.build_thinking_block("", "")
        else:
            content_block = {"type": "text", "text": ""}
        _, kind, key = response_codec.STREAMED_BLOCKS[content_block["type"]]
        delta = {"type": kind, key: msgspec.Raw(b"%b")}
        self._template = sse.encode_typed_event(
            "content_block_delta", index=self._index, delta=delta
        )
        return response_codec.encode_block_start(self._index, content_block)

    def _write_delta(self, text: str) -> bytes:
        return self._template % encode(text)

    def _close_block(self, block: OutputBlock, finish: FinishReason) -> bytes:
        signature = (
            (block.signature or self._empty_signature)
            if block.kind == BlockKind.REASONING
            else None
        )
        return response_codec.encode_block_stop(self._index, signature)

    def _write_end(self, response: ModelResponse) -> bytes:
        if not response_codec.has_valid_arguments(response):
            raise InvalidResponseError(response_codec.INVALID_ARGUMENTS_MESSAGE)
        return response_codec.encode_message_stop(response_codec.build_envelope(response))
