"""A client's request: its raw fields, and a read-only view of them as a chat."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Self

import msgspec
from msgspec import Raw, Struct

from tierwise.core.credentials import has_credentials
from tierwise.core.errors import RequestError
from tierwise.core.tokens import estimate_json_tokens, estimate_tokens

DialectName = Literal["chat", "responses", "messages", "embeddings"]

# A JSON object whose values stay as bytes, so that untouched ones are never parsed.
RawFields = dict[str, Raw]

# From this size, a copy of a prompt dominates the memory that its request uses.
LARGE_PROMPT_BYTES = 32 * 2**10
# The largest request that is stored for an audit, in UTF-8 bytes. A million tokens of text fit.
MAX_STORED_BYTES = 8 * 2**20


def encode_raw(value: object) -> Raw:
    return Raw(msgspec.json.encode(value))


class RequestExtension(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The request's `tierwise` object, which is never forwarded."""

    tests: str | None = None
    group: str | None = None


class ContentPart(Struct, frozen=True, omit_defaults=True):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: Any = None
    file: Any = None
    cache_control: Any = None


class FunctionCall(Struct, frozen=True):
    name: str = ""
    arguments: Any = ""


class MessageToolCall(Struct, frozen=True, omit_defaults=True):
    id: str | None = None
    function: FunctionCall = FunctionCall()
    type: str | None = None
    extra_content: Any = None  # Gemini's signed thinking


class ChatMessage(Struct, frozen=True, omit_defaults=True):
    role: str
    content: str | list[ContentPart] | None = None
    tool_calls: list[MessageToolCall] | None = None
    tool_call_id: str | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: Any = None
    reasoning_signature: str | None = None  # see dialects.provenance
    reasoning_details: Any = None  # OpenRouter's signed thinking

    @property
    def text(self) -> str:
        if isinstance(self.content, list):
            return "\n".join(part.text for part in self.content if part.text)
        return self.content or ""


class ChatView(Struct):
    """A request of another dialect as a chat. Its long texts are encoded only when sent."""

    messages: list[ChatMessage]  # empty once `encoded_messages` is set; read `Request.messages`
    options: RawFields
    encoded_messages: Raw | None = None  # set by `Request.compact_messages`


# The issuer of content without a provenance marker: the highest tier with the client's dialect.
DEFAULT_ISSUER = ""


class ProviderConstraints(Struct, frozen=True):
    """What restricts a request to some upstreams. An issuer is one account at one vendor."""

    features: tuple[str, ...] = ()  # those that only the client's own dialect has
    effect: str | None = None  # a hosted tool or a stored conversation, i.e. a side effect
    stored_at: str | None = None  # the issuer that holds the earlier turns or the files
    signed_by: str | None = None  # the issuer of the thinking in the current tool loop
    reasoning_issuers: frozenset[str] = frozenset()  # the issuers of all thinking in the history
    home: str | None = None  # resolves `DEFAULT_ISSUER`; None matches any with the dialect


NO_CONSTRAINTS = ProviderConstraints()

_decode_messages = msgspec.json.Decoder(list[ChatMessage]).decode


class _MessageCache(Struct):
    """The decoded messages, shared by a request and its copies."""

    entry: tuple[Raw, list[ChatMessage]] | None = None  # the JSON, and what it decodes to
    is_released: bool = False


@dataclass
class Request:
    """Treated as immutable: `replace_fields` returns a copy."""

    fields: RawFields
    model: str = ""
    dialect: DialectName = "chat"
    stream: bool = False
    requests_logprobs: bool = False
    max_tokens: int | None = None
    choices: int = 1
    extension: RequestExtension = field(default_factory=RequestExtension)
    # Client headers that an upstream of the same dialect should see.
    headers: Mapping[str, str] = field(default_factory=dict)
    view: ChatView | None = None  # None where `fields` are those of a chat already
    constraints: ProviderConstraints = NO_CONSTRAINTS
    original: Request | None = None  # what the client sent, if this is a modified copy
    subject: Request | None = None  # the client's request, if this is a judge request about it
    # In a Responses body on the Chat Completions path: the tools whose input is free text.
    custom_tools: frozenset[str] = frozenset()
    is_replay: bool = False  # read back from storage, so no client receives a response to it
    _cache: _MessageCache = field(default_factory=_MessageCache, repr=False, compare=False)

    @classmethod
    def from_messages(cls, messages: list[dict[str, Any]], **chat_fields: object) -> Self:
        """Build an internal request, such as a judge request."""
        values = {"messages": messages, **chat_fields}
        return cls({name: encode_raw(value) for name, value in values.items()})

    @cached_property
    def chat_fields(self) -> RawFields:
        if self.view is None:
            return self.fields
        encoded = self.view.encoded_messages or encode_raw(self.view.messages)
        return {**self.view.options, "messages": encoded}

    @property
    def options(self) -> RawFields:
        """The Chat Completions fields, for a caller that does not need `messages`."""
        return self.view.options if self.view else self.fields

    @property
    def messages(self) -> list[ChatMessage]:
        if self.view and self.view.encoded_messages is None:
            return self.view.messages
        encoded, entry = self.chat_fields["messages"], self._cache.entry
        if entry is None or entry[0] is not encoded:
            try:
                entry = self._cache.entry = encoded, _decode_messages(encoded)
            except (msgspec.DecodeError, UnicodeDecodeError) as error:
                raise RequestError(f"Invalid 'messages': {error}", param="messages") from None
        return entry[1]

    @cached_property
    def is_auditable(self) -> bool:
        """Whether the request may be stored and replayed. If not, it is never served cheaply."""
        if self.constraints.effect is not None or self.size_bytes > MAX_STORED_BYTES:
            return False
        return not has_credentials(self.fields)

    @property
    def size_bytes(self) -> int:
        """The UTF-8 size of the field names, the JSON values and `tierwise.tests`."""
        size = len("".join(self.fields).encode()) + sum(map(len, self.fields.values()))
        return size + len(self.extension.tests.encode()) if self.extension.tests else size

    @property
    def is_large(self) -> bool:
        return sum(map(len, self.fields.values())) > LARGE_PROMPT_BYTES

    @cached_property
    def has_tool_results(self) -> bool:
        return any(message.role == "tool" for message in self.messages)

    def release_messages(self) -> None:
        """Declare that only encoding for an upstream still reads `messages`."""
        self._cache.is_released = True

    def compact_messages(self) -> None:
        """Keep only the JSON of released or replayed messages. `messages` decodes it on demand."""
        if self.original:
            self.original.compact_messages()
        # No client waits for a replay, and many audits can wait for their upstreams at once.
        if not (self._cache.is_released or (self.is_replay and self.is_large)):
            return
        _ = self.has_tool_results  # cached, so that an escalation needs no decoding
        if self.view and "chat_fields" in vars(self):
            self.view.messages, self.view.encoded_messages = [], self.chat_fields["messages"]
        self._cache.entry = None

    @property
    def question(self) -> str:
        """The text of the last user message."""
        return next((m.text for m in reversed(self.messages) if m.role == "user"), "")

    @property
    def estimated_tokens(self) -> int:
        token_count = sum(estimate_tokens(message.text) for message in self.messages)
        for message in self.messages:
            for call in message.tool_calls or ():
                token_count += estimate_tokens(str(call.function.arguments))
        if extra_field := self.fields.get("input" if self.dialect == "embeddings" else "tools"):
            token_count += estimate_json_tokens(extra_field)
        return max(1, int(token_count))

    def decode_field(self, name: str) -> Any:
        """Decode one Chat Completions field, such as `tools`; None if it is absent."""
        fields = self.chat_fields if name == "messages" else self.options
        try:
            return msgspec.json.decode(fields[name]) if name in fields else None
        except msgspec.ValidationError as error:  # a number such as 1e999
            raise RequestError(f"Invalid '{name}': {error}", param=name) from None

    def replace_fields(self, **chat_fields: object) -> Request:
        """Return a chat request with `chat_fields` replaced; None removes a field."""
        fields = {
            name: value for name, value in self.chat_fields.items() if name not in chat_fields
        }
        fields |= {
            name: encode_raw(value) for name, value in chat_fields.items() if value is not None
        }
        original = self.original or self
        cache = _MessageCache() if "messages" in chat_fields else self._cache
        return replace(
            self, fields=fields, dialect="chat", view=None, original=original, _cache=cache
        )
