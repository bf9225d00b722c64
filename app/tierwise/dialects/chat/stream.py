"""Relays, parses and encodes Chat Completions streams."""

import time
from dataclasses import dataclass, field
from functools import cached_property
from secrets import token_hex

import msgspec
from msgspec.json import encode
from msgspec.structs import replace

from tierwise.core.errors import InvalidResponseError, RequestError
from tierwise.core.request import Request
from tierwise.core.response import ModelResponse, ToolCall, Usage
from tierwise.dialects import provenance, sse, stream_reader, stream_writer
from tierwise.dialects.chat import errors, wire
from tierwise.dialects.chat.request import includes_usage
from tierwise.dialects.chat.response import (
    DONE_EVENT,
    get_finish_reason,
    normalize_finish_reason,
    render_usage,
)
from tierwise.dialects.chat.signatures import SignatureCollector, remove_signatures
from tierwise.dialects.conversion import JsonObject
from tierwise.dialects.reported_errors import build_reported_error
from tierwise.dialects.responses.tools import unwrap_input
from tierwise.dialects.stream_reader import NO_USAGE, parse_finish_reason
from tierwise.dialects.stream_writer import BlockKind

_JSON_DECODER = msgspec.json.Decoder()
_ENVELOPE_FIELDS = ("id", "object", "created", "model")
_DELTA_FIELDS = {
    BlockKind.TEXT: "content",
    BlockKind.REFUSAL: "refusal",
    BlockKind.REASONING: "reasoning_content",
}


@dataclass
class _PartialToolCall:
    id: str
    name: str = ""
    arguments: list[str] = field(default_factory=list)


@dataclass
class _PartialChoice:
    text: list[str] = field(default_factory=list)
    refusal: list[str] = field(default_factory=list)
    calls: list[_PartialToolCall] = field(default_factory=list)
    call_indexes: dict[int | None, int] = field(default_factory=dict)
    finish_reason: str | None = None

    def add_call(self, delta: wire.ChatWireToolCall) -> int:
        """Return the call's corrected index: some servers give distinct calls the same one."""
        index = self.call_indexes.get(delta.index)
        if index is not None and delta.id and self.calls[index].id not in ("", delta.id):
            index = next((i for i, call in enumerate(self.calls) if call.id == delta.id), None)
        if index is None:
            index = len(self.calls)
            self.calls.append(_PartialToolCall(""))
        self.call_indexes[delta.index] = index
        call = self.calls[index]
        call.id = delta.id or call.id
        call.name = delta.function_call.name or call.name
        call.arguments.append(delta.function_call.arguments_text)
        return index

    def build_response(self, usage: Usage, model: str) -> ModelResponse:
        return ModelResponse(
            text="".join(self.text),
            tool_calls=tuple(ToolCall(c.name, "".join(c.arguments), c.id) for c in self.calls),
            refusal="".join(self.refusal) or None,
            finish=parse_finish_reason(self.finish_reason),
            usage=usage,
            model=model,
        )


class ChatStreamRelay:
    """Relays between two Chat Completions streams, with any number of choices."""

    def __init__(self, request: Request) -> None:
        self._includes_usage = includes_usage(request)
        self._choices: dict[int | None, _PartialChoice] = {}
        self._usage = NO_USAGE
        self._service_tier: object = None
        self._model = ""
        self.logprobs: list[float] = []
        self.finished = False

    def feed_event(self, data: bytes) -> bytes:
        """Consume one event's `data`, and return the bytes for the client."""
        if data == b"[DONE]":
            self.finished = True
            return b""
        chunk = wire.parse_body(data)
        self._model = chunk.model or self._model
        modified = False
        for choice in chunk.choices or ():
            modified |= self._add_choice(choice)
            if reason := choice.finish_reason:
                choice.finish_reason = normalize_finish_reason(reason, parse_finish_reason(reason))
                modified |= choice.finish_reason is not None
        if chunk.usage is not None or chunk.service_tier != self._service_tier:
            self._usage, self._service_tier = chunk.read_usage(self._usage), chunk.service_tier
        if chunk.usage is not None and not self._includes_usage:
            return self._rewrite_chunk(data, chunk) if chunk.choices else b""
        return self._rewrite_chunk(data, chunk) if modified else sse.encode_event(data)

    def _add_choice(self, choice: wire.ChatWireChoice) -> bool:
        partial_choice = self._choices.get(choice.index)
        if partial_choice is None:
            partial_choice = self._choices[choice.index] = _PartialChoice()
        if choice.error:
            raise build_reported_error(choice.error)
        if choice.finish_reason:
            partial_choice.finish_reason = _check_finish_reason(choice.finish_reason)
        delta = choice.delta
        if delta is None:
            return False
        if delta.content:
            partial_choice.text.append(delta.text)
        if delta.refusal:
            partial_choice.refusal.append(delta.refusal)
        if not (delta.tool_calls or delta.function_call):
            return False
        renumbered = False
        for call in delta.calls:
            index = partial_choice.add_call(call)
            renumbered |= index != call.index
            call.index = index
        return renumbered

    def _rewrite_chunk(self, data: bytes, chunk: wire.ChatWireBody) -> bytes:
        fields = stream_reader.decode_response(_JSON_DECODER, data, "a chat completion")
        self._patch_chunk(fields, chunk)
        return sse.encode_event(encode(fields))

    def _patch_chunk(self, fields: JsonObject, chunk: wire.ChatWireBody) -> None:
        if not self._includes_usage:
            fields.pop("usage", None)
        for raw_choice, choice in zip(fields["choices"], chunk.choices or (), strict=True):
            if choice.finish_reason:
                raw_choice["finish_reason"] = choice.finish_reason
            for index, call in enumerate((choice.delta and choice.delta.tool_calls) or ()):
                raw_choice["delta"]["tool_calls"][index]["index"] = call.index

    def end_stream(self) -> bytes:
        """Return the final bytes. An unfinished stream raises: SDKs would treat it as complete."""
        if not self._choices or not all(c.finish_reason for c in self._choices.values()):
            raise InvalidResponseError("its stream ended before the answer did")
        return DONE_EVENT

    def encode_error(self, error: RequestError) -> bytes:
        return errors.encode_error_event(error)

    def build_response(self) -> ModelResponse:
        """Build the response from the events received so far."""
        choices = list(self._choices.values()) or [_PartialChoice()]
        first, *others = [choice.build_response(self._usage, self._model) for choice in choices]
        return replace(first, others=tuple(others))


class ChatDraftRelay(ChatStreamRelay):
    """Relays a draft with one choice, and replaces its signatures with one that names `issuer`.

    Events are buffered before the first token, while a failure can still be retried, and from the
    finish reason of a signed draft, since a client may stop reading there.
    """

    def __init__(self, request: Request, issuer: str) -> None:
        super().__init__(request)
        self._issuer = issuer
        self._signatures = SignatureCollector()
        self._signature = ""
        self._reasoning: list[str] = []
        self._buffered_events: list[bytes] = []
        self._has_tokens = self._has_finish_reason = self._is_signed = False
        self._last_data = b"{}"  # of the last chunk up to the finish reason

    def feed_event(self, data: bytes) -> bytes:
        if not self._has_finish_reason:
            self._last_data = data
        event = super().feed_event(data)
        if not self._has_tokens or (self._has_finish_reason and self._is_signed):
            self._buffered_events.append(event)
            return b""
        if self._buffered_events:
            event = b"".join([*self._buffered_events, event])
            self._buffered_events.clear()
        return event

    def _add_choice(self, choice: wire.ChatWireChoice) -> bool:
        is_modified = super()._add_choice(choice)
        if choice.finish_reason:
            self._has_finish_reason = True
        if (delta := choice.delta) is None:
            return is_modified
        if not self._has_tokens:
            self._has_tokens = any(
                (delta.text, delta.reasoning_text, delta.refusal_text, delta.calls)
            )
        if delta.reasoning_content or delta.reasoning:
            self._reasoning.append(delta.reasoning_text)
        if delta.reasoning_details:
            self._signatures.add_details(delta, is_fragment=True)
            is_modified = True
        for call in delta.tool_calls or ():
            self._signatures.add_call(call.index or 0, call)
            is_modified |= bool(call.extra_content)
        return is_modified

    def _patch_chunk(self, fields: JsonObject, chunk: wire.ChatWireBody) -> None:
        super()._patch_chunk(fields, chunk)
        for choice in fields["choices"]:
            self._is_signed |= remove_signatures(choice.get("delta") or {})

    def end_stream(self) -> bytes:
        done_event, events = super().end_stream(), self._buffered_events
        self._signature = self._signatures.encode_signature(self._issuer)
        if self._signature:
            delta = {"reasoning_signature": self._signature}
            choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": None}
            events.insert(0, self._encode_chunk(choices=[choice]))
        if self._includes_usage and self._usage.estimated:
            events.append(self._encode_chunk(choices=[], usage=render_usage(self._usage)))
        return b"".join([*events, done_event])

    def _encode_chunk(self, **fields: object) -> bytes:
        source = stream_reader.decode_response(_JSON_DECODER, self._last_data, "a chat completion")
        envelope = {name: source[name] for name in _ENVELOPE_FIELDS if name in source}
        return sse.encode_event(encode(envelope | fields))

    def build_response(self) -> ModelResponse:
        reasoning = "".join(self._reasoning)
        return replace(super().build_response(), reasoning=reasoning, seal=self._signature)


def _check_finish_reason(finish_reason: str) -> str:
    if finish_reason.lower() == "error":
        raise InvalidResponseError("it ended its stream with an error")
    return finish_reason


class ChatStreamReader(stream_reader.DialectStreamReader):
    """Parses the first choice, for a writer."""

    def __init__(self, issuer: str, writer: stream_writer.DialectStreamWriter | None) -> None:
        super().__init__(issuer, writer)
        self._choice = _PartialChoice()
        self._call_indexes: dict[int, int] = {}
        self._signatures = SignatureCollector()
        self._service_tier: object = None

    def feed_event(self, data: bytes) -> bytes:
        if data == b"[DONE]":
            self.finished = True
            return b""
        chunk = wire.parse_body(data)
        if chunk.model:
            self._writer.model = chunk.model
        if chunk.usage is not None or chunk.service_tier != self._service_tier:
            self._usage, self._service_tier = chunk.read_usage(self._usage), chunk.service_tier
        if not chunk.choices:
            return b""
        choice = chunk.choices[0]
        if choice.error:
            raise build_reported_error(choice.error)
        if choice.finish_reason:
            self._finish = parse_finish_reason(_check_finish_reason(choice.finish_reason))
        delta = choice.delta
        if choice.logprobs and not (
            self.ignores_reasoning_logprobs and delta and delta.reasoning_text
        ):
            self.logprobs += choice.logprobs.get_values() or ()
        if delta is None:
            return b""
        if delta.reasoning_details:
            self._signatures.add_details(delta, is_fragment=True)
        if delta.tool_calls or delta.function_call or delta.refusal or delta.reasoning_text:
            return self._add_delta(delta)
        if isinstance(delta.content, list):
            return self._add_delta(delta)
        return self._emit_text(BlockKind.TEXT, delta.content)

    def end_stream(self) -> bytes:
        signature = self._signatures.encode_signature(self._issuer)
        return (self._emit_signature(signature) if signature else b"") + super().end_stream()

    def _add_delta(self, delta: wire.ChatWireMessage) -> bytes:
        output = [
            self._emit_text(BlockKind.REASONING, delta.reasoning_text),
            self._emit_text(BlockKind.TEXT, delta.text),
            self._emit_text(BlockKind.REFUSAL, delta.refusal_text),
        ]
        for fragment in delta.calls:
            index = self._choice.add_call(fragment)
            call = self._choice.calls[index]
            self._signatures.add_call(index, fragment)
            # A call can be emitted only once its name has arrived.
            if call.name:
                if index not in self._call_indexes:
                    self._call_indexes[index] = len(self._calls)
                    output.append(self._emit_tool_call(call.id, call.name))
                output.append(
                    self._emit_arguments(self._call_indexes[index], "".join(call.arguments))
                )
                call.arguments.clear()
        return b"".join(output)


class ChatStreamWriter(stream_writer.DialectStreamWriter):
    def __init__(self, request: Request, issuer: str) -> None:
        self._includes_usage = includes_usage(request)
        self._role_delta = b'{"role":"assistant"}'
        self._custom_tools = request.custom_tools
        # By index, the arguments of custom tools' calls, which are unwrapped once complete.
        self._deferred_arguments: dict[int, list[str]] = {}

    def write_text(self, kind: BlockKind, text: str) -> bytes:
        return self._encode_chunk(encode({_DELTA_FIELDS[kind]: text}))

    def write_signature(self, signature: str) -> bytes:
        return (
            self._encode_chunk(encode({"reasoning_signature": signature}))
            if provenance.is_signed(signature)
            else b""
        )

    def write_tool_call(self, index: int, call_id: str, name: str) -> bytes:
        if name in self._custom_tools:
            self._deferred_arguments[index] = []
        call = {"index": index, "id": call_id or f"call_{token_hex(12)}", "type": "function"}
        function = {"name": name, "arguments": ""}
        return self._encode_chunk(encode({"tool_calls": [{**call, "function": function}]}))

    def write_arguments(self, index: int, text: str) -> bytes:
        if index in self._deferred_arguments:
            self._deferred_arguments[index].append(text)
            return sse.KEEP_ALIVE
        return self._encode_arguments(index, text)

    def _encode_arguments(self, index: int, text: str) -> bytes:
        call = {"index": index, "function": {"arguments": text}}
        return self._encode_chunk(encode({"tool_calls": [call]}))

    def end_stream(self, response: ModelResponse) -> bytes:
        final_events = b""
        for index, fragments in self._deferred_arguments.items():
            final_events += self._encode_arguments(index, unwrap_input("".join(fragments)))
        final_events += self._encode_chunk(b"{}", encode(get_finish_reason(response)))
        if self._includes_usage:
            final_events += b'%b[],"usage":%b}\n\n' % (
                self._chunk_prefix,
                encode(render_usage(response.usage)),
            )
        return final_events + DONE_EVENT

    def encode_error(self, error: RequestError) -> bytes:
        return errors.encode_error_event(error)

    @cached_property
    def _chunk_prefix(self) -> bytes:
        envelope = {
            "id": f"chatcmpl-{token_hex(12)}",
            "object": "chat.completion.chunk",
            "created": int(time.time()),
            "model": self.model,
        }
        return b'data: %b,"choices":' % encode(envelope)[:-1]

    def _encode_chunk(self, delta: bytes, finish: bytes = b"null") -> bytes:
        if self._role_delta:
            opening, self._role_delta = self._role_delta, b""
            return self._encode_chunk(opening) + self._encode_chunk(delta, finish)
        choice = b'%b[{"index":0,"delta":%b,"logprobs":null,"finish_reason":%b}]}\n\n'
        return choice % (self._chunk_prefix, delta, finish)
