"""Encodes a streaming response, from any dialect, in the client's dialect."""

from dataclasses import dataclass, field
from enum import StrEnum

from tierwise.core.errors import RequestError
from tierwise.core.request import Request
from tierwise.core.response import FinishReason, ModelResponse
from tierwise.dialects import provenance, sse


class BlockKind(StrEnum):
    TEXT = "text"
    REFUSAL = "refusal"
    REASONING = "reasoning"
    CALL = "call"


# While a long tool call is deferred, a keep-alive is sent once per this many fragments.
_FRAGMENTS_PER_KEEP_ALIVE = 64


class DialectStreamWriter:
    """Each method returns the bytes for the client. This base returns none, for pass-through."""

    model = ""
    response_id = ""  # the upstream's id, tagged with its issuer, if the client can reuse it

    def write_text(self, kind: BlockKind, text: str) -> bytes:
        return b""

    def write_signature(self, signature: str) -> bytes:
        """End a reasoning block."""
        return b""

    def write_tool_call(self, index: int, call_id: str, name: str) -> bytes:
        return b""

    def write_arguments(self, index: int, text: str) -> bytes:
        return b""

    def end_stream(self, response: ModelResponse) -> bytes:
        return b""

    def encode_error(self, error: RequestError) -> bytes:
        raise NotImplementedError

    def get_keep_alive(self) -> bytes:
        return sse.KEEP_ALIVE


@dataclass(eq=False)
class OutputBlock:
    kind: BlockKind
    call_id: str = ""
    name: str = ""
    signature: str = ""
    fragments: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.fragments)


class BlockWriter(DialectStreamWriter):
    """For dialects that finish one block before the next.

    A chat stream may interleave tool calls, and none is known to be complete before it ends. So
    the first call is streamed, and every later block is deferred.
    """

    def __init__(self, request: Request, issuer: str) -> None:
        self._request = request
        self._empty_signature = provenance.encode_signature(issuer)
        self._has_started = False
        self._current_block: OutputBlock | None = None
        self._deferred_blocks: list[OutputBlock] = []
        self._calls: dict[int, OutputBlock] = {}

    def write_text(self, kind: BlockKind, text: str) -> bytes:
        block = self._current_block
        if (
            block is not None
            and block.kind == kind
            and not (block.signature or self._deferred_blocks)
        ):
            block.fragments.append(text)
            return self._write_delta(text)
        block, opening = self._get_or_add_block(kind)
        return opening + self._extend_block(block, text)

    def write_signature(self, signature: str) -> bytes:
        block, opening = self._get_or_add_block(BlockKind.REASONING)
        block.signature = signature
        return opening

    def write_tool_call(self, index: int, call_id: str, name: str) -> bytes:
        block = self._calls[index] = OutputBlock(BlockKind.CALL, call_id, name)
        return self._add_block(block)

    def write_arguments(self, index: int, text: str) -> bytes:
        return self._extend_block(self._calls[index], text)

    def end_stream(self, response: ModelResponse) -> bytes:
        output = [self._ensure_started()]
        for block in self._deferred_blocks:
            output += [self._switch_block(block), self._write_delta(self._get_full_text(block))]
        if self._current_block:
            output.append(self._close_block(self._current_block, response.finish))
        return b"".join([*output, self._write_end(response)])

    def _get_or_add_block(self, kind: BlockKind) -> tuple[OutputBlock, bytes]:
        latest = self._deferred_blocks[-1] if self._deferred_blocks else self._current_block
        if latest and latest.kind == kind and not latest.signature:
            return latest, b""
        block = OutputBlock(kind)
        return block, self._add_block(block)

    def _add_block(self, block: OutputBlock) -> bytes:
        if (
            self._deferred_blocks
            or (self._current_block and self._current_block.kind == BlockKind.CALL)
            or self._is_deferred(block)
        ):
            self._deferred_blocks.append(block)
            return self._ensure_started()
        return self._ensure_started() + self._switch_block(block)

    def _extend_block(self, block: OutputBlock, text: str) -> bytes:
        block.fragments.append(text)
        if block is self._current_block:
            return self._write_delta(text)
        return b"" if len(block.fragments) % _FRAGMENTS_PER_KEEP_ALIVE else self.get_keep_alive()

    def _switch_block(self, block: OutputBlock) -> bytes:
        closing = self._close_block(self._current_block, "stop") if self._current_block else b""
        self._current_block = block
        return closing + self._open_block(block)

    def _ensure_started(self) -> bytes:
        had_started, self._has_started = self._has_started, True
        return b"" if had_started else self._write_start()

    def _is_deferred(self, block: OutputBlock) -> bool:
        """Whether `block` can be written only once it is complete."""
        return False

    def _get_full_text(self, block: OutputBlock) -> str:
        return block.text

    def _write_start(self) -> bytes:
        raise NotImplementedError

    def _open_block(self, block: OutputBlock) -> bytes:
        raise NotImplementedError

    def _write_delta(self, text: str) -> bytes:
        raise NotImplementedError

    def _close_block(self, block: OutputBlock, finish: FinishReason) -> bytes:
        raise NotImplementedError

    def _write_end(self, response: ModelResponse) -> bytes:
        raise NotImplementedError
