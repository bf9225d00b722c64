"""Accepts a Responses body on the Chat Completions path, as Cursor sends it.

Cursor reads the response as Chat Completions. It expects a custom tool's call as a function call
whose `arguments` is the free text, and may send that form back in the history.
"""

from msgspec.structs import replace

from tierwise.core.errors import RequestError
from tierwise.core.request import ChatMessage, MessageToolCall, RawFields, encode_raw
from tierwise.core.response import ModelResponse
from tierwise.dialects.responses import to_chat, tools

_CHAT_FIELDS = ("stream", "stream_options", "store")


def convert_body(fields: RawFields) -> tuple[RawFields, frozenset[str]]:
    """Return the Chat Completions fields, and the names of the custom tools."""
    # `truncation` only permits shortening the input.
    ignored_names = (*_CHAT_FIELDS, "truncation")
    view, constraints = to_chat.convert_request(
        {name: value for name, value in fields.items() if name not in ignored_names}
    )
    if constraints.features:
        raise RequestError(
            f"Chat Completions has no equivalent of {', '.join(constraints.features)}. "
            "Send this body to /v1/responses.",
            code="unsupported_feature",
        )
    declared_tools = tools.get_declared_tools(fields)
    custom_tools = frozenset(name for name, tool in declared_tools.items() if tool.custom)
    messages = [_wrap_history_calls(message, custom_tools) for message in view.messages]
    chat_fields = {name: fields[name] for name in _CHAT_FIELDS if name in fields}
    return {**view.options, **chat_fields, "messages": encode_raw(messages)}, custom_tools


def _wrap_history_calls(message: ChatMessage, custom_tools: frozenset[str]) -> ChatMessage:
    def wrap_call(call: MessageToolCall) -> MessageToolCall:
        if call.function.name not in custom_tools:
            return call
        arguments = tools.wrap_input(tools.unwrap_input(call.function.arguments))
        return replace(call, function=replace(call.function, arguments=arguments))

    if not (custom_tools and message.tool_calls):
        return message
    return replace(message, tool_calls=[wrap_call(call) for call in message.tool_calls])


def unwrap_custom_calls(response: ModelResponse, custom_tools: frozenset[str]) -> ModelResponse:
    if not any(call.name in custom_tools for call in response.tool_calls):
        return response
    calls = tuple(
        replace(call, arguments=tools.unwrap_input(call.arguments))
        if call.name in custom_tools
        else call
        for call in response.tool_calls
    )
    return replace(response, tool_calls=calls, body=None)
