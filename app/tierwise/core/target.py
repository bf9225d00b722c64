"""The upstream properties that request serialization depends on."""

import re
from collections.abc import Callable
from functools import cached_property
from typing import Any, Literal

from tierwise.core.request import DialectName
from tierwise.core.settings import Settings


class ParameterRestriction(Settings):
    """A request parameter that a model rejects. config/presets.yaml documents the keys."""

    field: str
    action: Literal["drop", "skip", "reject"]
    api: DialectName | None = None
    values: tuple[Any, ...] = ()
    allowed: tuple[Any, ...] = ()
    minimum: int | None = None
    maximum: float | None = None
    max_items: int | None = None
    unless: dict[str, tuple[Any, ...]] = {}
    substitute: dict[str, Any] = {}

    @property
    def is_value_dependent(self) -> bool:
        limits = (self.minimum, self.maximum, self.max_items)
        return bool(self.values or self.allowed) or limits != (None, None, None)

    def rejects_value(self, value: object) -> bool:
        if self.minimum is not None:
            return isinstance(value, int | float) and value < self.minimum
        if self.maximum is not None:
            return isinstance(value, int | float) and value > self.maximum
        if self.max_items is not None:
            return isinstance(value, list) and len(value) > self.max_items
        return value in self.values if self.values else value not in self.allowed

    def is_exempt(self, get_value: Callable[[str], object]) -> bool:
        """Whether every condition of `unless` holds. `get_value` reads a request parameter."""
        return bool(self.unless) and all(
            get_value(name) in values for name, values in self.unless.items()
        )


class ChatRules(Settings):
    """How a provider's Chat Completions API differs from OpenAI's. The defaults change nothing."""

    dropped_fields: tuple[str, ...] = ()  # hints that it lacks, which cannot change the output
    renamed_fields: dict[str, str] = {}
    # If set, it rejects any other top-level field, so a request that uses one skips a cheap tier.
    known_fields: frozenset[str] = frozenset()
    # If set, other fields are removed from messages, and from their tool calls any field that is
    # neither standard nor in `tool_call_fields`.
    message_fields: frozenset[str] = frozenset()
    tool_call_fields: frozenset[str] = frozenset()
    developer_role: bool = True  # if false, the role is sent as `system`
    single_system_message: bool = False  # it accepts one, at index 0
    reasoning_field: Literal["reasoning_content", "reasoning"] | None = None  # in the history
    reasoning_placeholder: str | None = None  # for assistant turns of a tool loop that have none
    unsigned_call_fields: dict[str, Any] = {}  # set on the calls of a turn that has none of them
    tool_id_pattern: re.Pattern[str] | None = None  # other ids are replaced
    # The assistant message to insert where a user message would directly follow a tool result.
    tool_result_acknowledgement: str | None = None

    @cached_property
    def has_message_rules(self) -> bool:
        """Whether a history without tool results can need a change."""
        has_role_rules = self.single_system_message or not self.developer_role
        return bool(has_role_rules or self.message_fields or self.reasoning_field)


class UpstreamTarget(Settings):
    api: DialectName = "chat"
    model: str = ""
    issuer: str = "0"  # equal for the models of one account at one vendor
    max_output_tokens: int | None = None
    omit: tuple[str, ...] = ()  # unsupported fields that the user configured to be dropped
    # The token limit field that it accepts; None keeps the client's field name.
    token_limit_field: Literal["max_tokens", "max_completion_tokens"] | None = None
    # Sent with a logprobs request. By default llama.cpp adds 20 alternatives per token.
    logprob_fields: dict[str, Any] = {"top_logprobs": 1}
    # False if streams always include usage, and the upstream rejects the option for it.
    stream_usage_option: bool = True
    # Set on every call. `resolve_targets` converts Chat Completions fields to those of `api`.
    params: dict[str, Any] = {}
    restrictions: tuple[ParameterRestriction, ...] = ()
    # Chat Completions fields that enable logprobs, for a signal's own call that needs them.
    logprob_check_params: dict[str, Any] = {}
    chat_rules: ChatRules | None = None
    # A request with a longer prompt skips a cheap tier: the server may truncate it silently.
    context_tokens: int | None = None
    # If its logprobs include reasoning tokens: the texts that end the reasoning.
    reasoning_end_markers: tuple[str, ...] = ()
    inline_system_messages: bool = False  # on Messages, it accepts one after a user turn
    reads_billing_header: bool = False  # it removes Claude Code's header from the prompt itself
