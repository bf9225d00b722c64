"""Encodes a request as plain text, for a program that reads its prompt on standard input."""

from tierwise.core.commands import Call
from tierwise.core.errors import UnsupportedFeatureError
from tierwise.core.target import UpstreamTarget
from tierwise.dialects.chat.options import get_response_format
from tierwise.dialects.conversion import is_field_active

_UNSUPPORTED_FIELDS = ("tools", "functions", "n", "stop", "logprobs", "audio", "web_search_options")


def encode_prompt(call: Call, target: UpstreamTarget) -> bytes:
    """Encode a single message verbatim, and a conversation with each message's role as a prefix."""
    request = call.request
    messages, options = request.messages, request.options
    unsupported = [
        *request.constraints.features,
        *(f"'{name}'" for name in _UNSUPPORTED_FIELDS if is_field_active(options, name)),
    ]
    if request.dialect == "embeddings":
        unsupported.append("embeddings")
    if get_response_format(options):
        unsupported.append("structured output")
    for message in messages:
        if message.tool_calls:
            unsupported.append("tool calls")
        if isinstance(message.content, list):
            unsupported += [
                f"content of type '{p.type}'" for p in message.content if p.type != "text"
            ]
    if unsupported:
        raise UnsupportedFeatureError(
            f"{target.model} is a program that reads plain text, and has no equivalent of "
            f"{', '.join(dict.fromkeys(unsupported))}.",
            code="unsupported_feature",
        )
    if len(messages) == 1:
        return messages[0].text.encode()
    return "\n\n".join(f"{message.role}: {message.text}" for message in messages).encode()
