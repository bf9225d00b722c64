"""Builds a tier's request from the client's, its template and the rejected draft."""

import math
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from tierwise.comparison.transcript import truncate_text
from tierwise.core.decision import Attempt, AttemptReason
from tierwise.core.request import Request
from tierwise.core.settings import Settings
from tierwise.core.tokens import estimate_tokens
from tierwise.features.validity import describe_format_error

QUESTION_PLACEHOLDER = "{question}"
_MAX_DRAFT_LENGTH, _MAX_REASON_LENGTH = 16_000, 1000
_RETRY_PROMPT = """\
That reply was a draft. It was withheld, and no tool in it was run, after an automatic check: \
{reasons}. The check can be mistaken. Give your own complete reply to what came before the \
draft, in the form asked for there, without mentioning the draft or the check."""

MessageDict = dict[str, Any]


class PromptTemplate(Settings):
    system: Annotated[str, Field(min_length=1)] | None = None  # follows the client's own
    user: str | None = None  # wraps the last user message

    @model_validator(mode="after")
    def _validate_placeholder(self) -> Self:
        if self.system is None and self.user is None:
            raise ValueError("give `system`, `user` or both")
        if self.user is not None and self.user.count(QUESTION_PLACEHOLDER) != 1:
            raise ValueError(
                f"`user` must hold {QUESTION_PLACEHOLDER} once, where the client's message goes"
            )
        return self

    def apply_to_messages(self, messages: list[MessageDict]) -> float:
        """Edit `messages` in place, and return the estimated number of tokens added."""
        added_tokens = 0.0
        user_message = next((m for m in reversed(messages) if m["role"] == "user"), None)
        if self.user and user_message:
            before, _, after = self.user.partition(QUESTION_PLACEHOLDER)
            _wrap_content(user_message, before, after)
            added_tokens += estimate_tokens(before + after)
        if self.system:
            # Many chat templates accept only one system message, at index 0.
            if messages[0]["role"] in ("system", "developer"):
                _wrap_content(messages[0], "", f"\n\n{self.system}")
            else:
                messages.insert(0, {"role": "system", "content": self.system})
            added_tokens += estimate_tokens(self.system)
        return added_tokens


def build_tier_request(
    request: Request, template: PromptTemplate | None, rejected: Attempt | None
) -> tuple[Request, int]:
    """Return the request to send, and the estimated number of tokens added."""
    retry_messages = _build_retry_messages(request, rejected) if rejected else []
    # Features that only the client's own dialect has would not survive a rewrite.
    if not (template or retry_messages) or request.constraints.features:
        return request, 0
    messages = request.decode_field("messages")
    added_tokens = template.apply_to_messages(messages) if template else 0
    # A final assistant message is a prefill, which the response must continue.
    if messages[-1]["role"] != "assistant":
        messages += retry_messages
        added_tokens += sum(estimate_tokens(turn["content"]) for turn in retry_messages)
    if not added_tokens:
        return request, 0
    return request.replace_fields(messages=messages), math.ceil(added_tokens)


def _build_retry_messages(request: Request, rejected: Attempt) -> list[MessageDict]:
    """Return the draft and its rejection reasons, if it is complete and failed a check."""
    response = rejected.response
    if response is None or rejected.reason not in (
        AttemptReason.LOW_SCORE,
        AttemptReason.CHECK_FAILED,
        AttemptReason.MALFORMED,
    ):
        return []
    if rejected.score is None:
        reasons = (
            describe_format_error(response, request) or "it does not have the requested format"
        )
    else:
        reasons = "; ".join(rejected.score.reasons) or "confidence in it was low"
    # As text, since a real tool call would have to be followed by its result.
    calls = (f"[call {call.call_text}]" for call in response.tool_calls)
    draft = "\n".join((response.text, *calls)).strip()
    return [
        {"role": "assistant", "content": truncate_text(draft, _MAX_DRAFT_LENGTH)},
        {"role": "user", "content": _RETRY_PROMPT.format(reasons=reasons[:_MAX_REASON_LENGTH])},
    ]


def _wrap_content(message: MessageDict, before: str, after: str) -> None:
    content = message.get("content") or ""
    if isinstance(content, str):
        message["content"] = f"{before}{content}{after}"
    else:
        first, last = ([{"type": "text", "text": t}] if t.strip() else [] for t in (before, after))
        message["content"] = [*first, *content, *last]
