"""Builds chat messages from another dialect's input, and records unsupported features."""

from dataclasses import dataclass, field

from tierwise.core.request import (
    DEFAULT_ISSUER,
    ChatMessage,
    ContentPart,
    FunctionCall,
    MessageToolCall,
    ProviderConstraints,
)
from tierwise.dialects import provenance


@dataclass
class _PendingMessage:
    """One chat message, merged from consecutive items of another dialect."""

    role: str
    texts: list[str] = field(default_factory=list)
    calls: list[MessageToolCall] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    signatures: list[str] = field(default_factory=list)

    def to_message(self) -> ChatMessage:
        return ChatMessage(
            self.role,
            "\n".join(self.texts),
            self.calls or None,
            reasoning_content="".join(self.reasoning) or None,
            reasoning_signature="".join(self.signatures) or None,
        )


class HistoryBuilder:
    def __init__(self, unsupported: list[str]) -> None:
        self.unsupported = unsupported
        self.stored_at: str | None = None
        self._effect: str | None = None
        self._messages: list[ChatMessage] = []
        self._pending: _PendingMessage | None = None
        self._attachments: list[ContentPart] = []
        self._reasoning_issuers: set[str] = set()
        self._signers: dict[int, str] = {}

    def add_message(self, role: str, parts: list[ContentPart]) -> None:
        # Many chat templates accept only one system message, so consecutive ones are merged too.
        if role != "user":
            texts = [part.text for part in parts if part.text is not None]
            if len(texts) < len(parts):
                self.unsupported.append(f"an image or file in a message of role '{role}'")
            self._get_pending_message(role).texts += texts
            return
        self._flush_pending()
        single_text = parts[0].text if len(parts) == 1 else None
        self._messages.append(
            ChatMessage(role, (parts or "") if single_text is None else single_text)
        )

    def add_tool_call(self, call_id: str, name: str, arguments: str) -> None:
        call = MessageToolCall(call_id, FunctionCall(name, arguments), "function")
        self._get_pending_message("assistant").calls.append(call)

    def add_tool_result(self, call_id: str, parts: list[ContentPart]) -> None:
        """Tool messages are text-only, so images and files follow in a user message."""
        if self._pending:
            self._flush_pending()
        text = "\n".join([part.text for part in parts if part.text is not None])
        self._messages.append(ChatMessage("tool", text, tool_call_id=call_id))
        self._attachments += [part for part in parts if part.text is None]

    def add_reasoning(self, text: str, signature: str | None) -> None:
        message, issuer = self._get_pending_message("assistant"), provenance.get_issuer(signature)
        self._reasoning_issuers.add(issuer)
        if signature and provenance.is_signed(signature):
            self._signers[len(self._messages)] = issuer
        if signature and issuer != DEFAULT_ISSUER:
            message.reasoning.append(text)
            message.signatures.append(signature)

    def add_stored_reference(self, feature: str) -> None:
        """Record a reference to state that is stored upstream."""
        self.unsupported.append(feature)
        self.stored_at = self.stored_at or DEFAULT_ISSUER

    def add_hosted_feature(self, feature: str) -> None:
        self.unsupported.append(feature)
        self.set_effect(feature)

    def set_effect(self, feature: str | None) -> None:
        """Record a side effect without restricting the request to its own dialect."""
        self._effect = self._effect or feature

    def build_history(self) -> tuple[list[ChatMessage], ProviderConstraints]:
        self._flush_pending()
        if self.unsupported and not self._messages:
            # All of the input is stored upstream, or has no equivalent.
            self.add_message("user", [])
        return self._messages, ProviderConstraints(
            tuple(dict.fromkeys(self.unsupported)),
            self._effect,
            self.stored_at,
            provenance.find_tool_loop_signer(self._messages, self._signers)
            if self._signers
            else None,
            frozenset(self._reasoning_issuers),
        )

    def _get_pending_message(self, role: str) -> _PendingMessage:
        if self._pending is None or self._pending.role != role:
            self._flush_pending()
            self._pending = _PendingMessage(role)
        return self._pending

    def _flush_pending(self) -> None:
        if self._pending:
            self._messages.append(self._pending.to_message())
        if self._attachments:
            self._messages.append(ChatMessage("user", self._attachments))
        self._pending, self._attachments = None, []
