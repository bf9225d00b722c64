"""Parses and encodes Responses streams."""

from functools import cached_property

import msgspec

from tierwise.core.errors import RequestError
from tierwise.core.request import Request
from tierwise.core.response import FinishReason, ModelResponse
from tierwise.dialects import provenance, sse, stream_reader, stream_writer
from tierwise.dialects.chat.wire import ChatLogprobs
from tierwise.dialects.conversion import JsonObject
from tierwise.dialects.reported_errors import build_reported_error
from tierwise.dialects.responses import errors, tools, wire
from tierwise.dialects.responses import response as response_codec
from tierwise.dialects.responses.events import ResponsesEventEncoder, get_parts
from tierwise.dialects.stream_writer import BlockKind, OutputBlock

_DELTA_KINDS: dict[str, BlockKind] = {
    "response.output_text.delta": BlockKind.TEXT,
    "response.refusal.delta": BlockKind.REFUSAL,
    "response.reasoning_text.delta": BlockKind.REASONING,
    "response.reasoning_summary_text.delta": BlockKind.REASONING,
}
_TERMINAL_EVENTS = ("response.completed", "response.incomplete", "response.failed")
_ITEM_ID_PREFIXES = {
    BlockKind.TEXT: "msg",
    BlockKind.REFUSAL: "msg",
    BlockKind.REASONING: "rs",
    BlockKind.CALL: "fc",
}
_EVENT_DECODER = msgspec.json.Decoder(wire.ResponsesWireEvent)
_NAMED_KEEP_ALIVE = sse.encode_typed_event("keepalive")


def get_keep_alive(request: Request) -> bytes:
    """Only an event resets Codex's idle timer, yet the SDK allows none before the response."""
    from_codex = request.headers.get("originator", "").lower().startswith("codex")
    return _NAMED_KEEP_ALIVE if from_codex else sse.KEEP_ALIVE


class ResponsesStreamReader(stream_reader.DialectStreamReader):
    def __init__(self, issuer: str, writer: stream_writer.DialectStreamWriter | None) -> None:
        super().__init__(issuer, writer)
        self._response = wire.ResponsesWireBody()
        self._sequence = -1
        self._call_indexes: dict[int | None, int] = {}
        self._has_deltas = False  # whether the current item was streamed in deltas

    def feed_event(self, data: bytes) -> bytes:
        if data == b"[DONE]":
            return b""
        event = stream_reader.decode_response(_EVENT_DECODER, data, "a response event")
        kind = _DELTA_KINDS.get(event.type)
        if kind and isinstance(event.delta, str):
            self._has_deltas = True
            if event.logprobs:
                self.logprobs += ChatLogprobs(event.logprobs).get_values() or ()
            output = self._emit_text(kind, event.delta)
        else:
            output = self._handle_event(event)
        self._sequence = event.sequence_number or self._sequence + 1
        return sse.encode_named_event(event.type, data) if self._verbatim else output

    def encode_error(self, error: RequestError) -> bytes:
        if not self._verbatim:
            return super().encode_error(error)
        response = response_codec.build_envelope({}, self.build_response()) | {
            "id": self._response.id
        }
        return errors.encode_error_event(error, response, self._sequence + 1)

    def _handle_event(self, event: wire.ResponsesWireEvent) -> bytes:
        if event.type == "error" or not event.type.isprintable():
            raise build_reported_error(
                event.error or {"code": event.code, "message": event.message}
            )
        if event.type == "response.function_call_arguments.delta":
            is_known_call = event.output_index in self._call_indexes and isinstance(
                event.delta, str
            )
            return (
                self._emit_arguments(self._call_indexes[event.output_index], event.delta)
                if is_known_call
                else b""
            )
        if event.item and event.type == "response.output_item.added":
            self._has_deltas = False
            return self._open_content(event.output_index, event.item)
        if event.item and event.type == "response.output_item.done":
            return self._close_content(event.output_index, event.item)
        if event.response:
            self._update_response(event.type, event.response)
        return b""

    def _open_content(self, index: int | None, item: wire.ResponsesWireItem) -> bytes:
        if item.type not in wire.TOOL_CALL_TYPES:
            return b""
        self._call_indexes[index] = len(self._calls)
        return self._emit_tool_call(item.tool_call.id, item.tool_call.name)

    def _close_content(self, index: int | None, item: wire.ResponsesWireItem) -> bytes:
        """Some servers send only the complete item, without deltas."""
        had_deltas, self._has_deltas = self._has_deltas, False
        if item.type in wire.TOOL_CALL_TYPES:
            opening = b"" if index in self._call_indexes else self._open_content(index, item)
            call_index = self._call_indexes.pop(index)
            return (
                b""
                if self._calls[call_index][2]
                else opening + self._emit_arguments(call_index, item.tool_call.arguments)
            )
        if item.type == "reasoning":
            output = b"" if had_deltas else self._emit_text(BlockKind.REASONING, item.reasoning)
            if self._verbatim:
                return b""
            reasoning = item.get_signed_reasoning(bool(self._response.store))
            return output + self._emit_signature(
                provenance.encode_signature(self._issuer, reasoning)
            )
        parts = () if had_deltas or item.type != "message" else item.content or ()
        return b"".join(
            [
                self._emit_text(BlockKind.TEXT, p.text)
                + self._emit_text(BlockKind.REFUSAL, p.refusal)
                for p in parts
            ]
        )

    def _update_response(self, name: str, response: wire.ResponsesWireBody) -> None:
        self._response = response
        self._writer.model = response.model or self._writer.model
        self._writer.response_id = provenance.encode_response_id(self._issuer, response.id or "")
        if name in _TERMINAL_EVENTS:
            response.status = name.removeprefix("response.")
            self._usage = response.read_usage()
            self._finish = response.get_finish_reason(bool(self._calls))
            self.finished = True


class ResponsesStreamWriter(stream_writer.BlockWriter):
    def __init__(self, request: Request, issuer: str) -> None:
        super().__init__(request, issuer)
        self._encoder = ResponsesEventEncoder()
        self._response: JsonObject | None = None
        self._output: list[JsonObject] = []
        self._item_id = ""

    def encode_error(self, error: RequestError) -> bytes:
        return errors.encode_error_event(error, self._response, self._encoder.sequence)

    def get_keep_alive(self) -> bytes:
        return get_keep_alive(self._request)

    @cached_property
    def _declared_tools(self) -> dict[str, tools.DeclaredTool]:
        return tools.get_declared_tools(self._request.fields)

    def _get_tool(self, block: OutputBlock) -> tools.DeclaredTool:
        return self._declared_tools.get(block.name) or tools.DeclaredTool(block.name)

    def _is_deferred(self, block: OutputBlock) -> bool:
        return block.kind == BlockKind.CALL and self._get_tool(block).custom

    def _get_full_text(self, block: OutputBlock) -> str:
        return tools.unwrap_input(block.text) if self._is_deferred(block) else block.text

    def _write_start(self) -> bytes:
        self._response = response_codec.build_envelope(
            self._request.fields, ModelResponse(model=self.model)
        )
        if self.response_id:
            self._response["id"] = self.response_id
            self._response["store"] = self._request.fields.get("store", True)
        return self._encoder.encode_start(self._response)

    def _open_block(self, block: OutputBlock) -> bytes:
        self._item_id = response_codec.generate_item_id(_ITEM_ID_PREFIXES[block.kind])
        if block.kind == BlockKind.CALL:
            block.call_id = block.call_id or response_codec.generate_item_id("call")
        item = self._build_item(block)
        return self._encoder.open_item(item) + self._encoder.open_part(item, get_parts(item)[0], 0)

    def _write_delta(self, text: str) -> bytes:
        return self._encoder.encode_delta(text)

    def _close_block(self, block: OutputBlock, finish: FinishReason) -> bytes:
        item = self._build_item(block)
        response_codec.mark_if_incomplete(item, finish)
        self._output.append(item)
        return self._encoder.close_part(item, get_parts(item)[0], 0) + self._encoder.close_item(
            item
        )

    def _write_end(self, response: ModelResponse) -> bytes:
        assert self._response
        return self._encoder.encode_end(
            self._response | response_codec.build_final_fields(response) | {"output": self._output}
        )

    def _build_item(self, block: OutputBlock) -> JsonObject:
        if block.kind == BlockKind.CALL:
            return tools.build_call_item(
                self._get_tool(block), self._item_id, block.call_id, block.text
            )
        if block.kind == BlockKind.REASONING:
            return response_codec.build_reasoning_item(
                self._item_id, block.text, block.signature or self._empty_signature
            )
        build_part = (
            response_codec.build_text_part
            if block.kind == BlockKind.TEXT
            else response_codec.build_refusal_part
        )
        return response_codec.build_message_item(self._item_id, [build_part(block.text)])
