"""Converts a Responses request to its Chat Completions view."""

from typing import Any

from msgspec import Raw, Struct

from tierwise.core.request import ChatView, ContentPart, ProviderConstraints, RawFields, encode_raw
from tierwise.dialects import provenance
from tierwise.dialects.body import (
    BOOL_DECODER,
    STRING_DECODER,
    build_optional_decoder,
    decode_field,
)
from tierwise.dialects.chat import options as chat
from tierwise.dialects.conversion import (
    ABSENT,
    JsonObject,
    build_rules,
    convert_value,
    is_field_active,
    omit_none,
)
from tierwise.dialects.history import HistoryBuilder
from tierwise.dialects.hosted_tools import find_hosted_field
from tierwise.dialects.responses import tools

LOGPROBS_INCLUDE = "message.output_text.logprobs"

_RULES = build_rules(
    consumed="input instructions tools tool_choice parallel_tool_calls text reasoning include "
    "stream stream_options max_output_tokens max_tool_calls metadata client_metadata "
    "storage_routing previous_response_id conversation prompt background background_options",
    unsupported="store truncation context_management top_logprobs access_programs",
)
# A stored prompt may declare hosted tools of its own.
_HOSTED_FIELDS = ("conversation", "prompt", "background")


class _Content(Struct):
    type: str
    text: str = ""
    refusal: str = ""
    image_url: str | None = None
    detail: str | None = None
    file_data: str | None = None
    file_id: str | None = None
    filename: str | None = None


class _Item(Struct):
    """The shape of the `Any` fields depends on `type`."""

    type: str | None = None
    id: str | None = None
    role: str | None = None
    content: str | list[_Content] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: Any = None
    input: Any = None
    output: Any = None
    summary: Any = None
    encrypted_content: str | None = None
    tools: Raw = ABSENT


class _Choice(Struct):
    type: str
    name: str = ""


class _Format(chat.JsonSchemaFormat):
    type: str = "text"


class _Text(Struct):
    format: _Format | None = None
    verbosity: str | None = None


class _Reasoning(Struct):
    effort: str | None = None
    mode: str | None = None


INCLUDE_DECODER = build_optional_decoder(list[str])
_INPUT_DECODER, _CHOICE_DECODER = (
    build_optional_decoder(str | list[_Item]),
    build_optional_decoder(str | _Choice),
)
_TEXT_DECODER, _REASONING_DECODER = (
    build_optional_decoder(_Text),
    build_optional_decoder(_Reasoning),
)


def convert_request(fields: RawFields) -> tuple[ChatView, ProviderConstraints]:
    options, unsupported = _RULES.partition_fields(fields)
    history = HistoryBuilder(unsupported)
    _record_stored_state(fields, history)
    history.set_effect(find_hosted_field(fields))
    if instructions := decode_field(fields, "instructions", STRING_DECODER):
        history.add_message("system", [ContentPart("text", instructions)])
    input_value = decode_field(fields, "input", _INPUT_DECODER)
    for item in (
        [_Item(role="user", content=input_value)]
        if isinstance(input_value, str)
        else input_value or ()
    ):
        _add_item(history, item)
    if LOGPROBS_INCLUDE in (decode_field(fields, "include", INCLUDE_DECODER) or ()):
        history.unsupported.append(f"'{LOGPROBS_INCLUDE}'")
    if is_field_active(fields, "max_output_tokens"):
        options["max_tokens"] = fields["max_output_tokens"]
    converted = _convert_tools(fields, history) | _convert_output_options(fields, history)
    options |= {name: encode_raw(value) for name, value in converted.items()}
    messages, constraints = history.build_history()
    return ChatView(messages, options), constraints


def _record_stored_state(fields: RawFields, history: HistoryBuilder) -> None:
    if previous := decode_field(fields, "previous_response_id", STRING_DECODER):
        history.unsupported.append("'previous_response_id'")
        history.stored_at = provenance.decode_response_id(previous)[0]
    for name in _HOSTED_FIELDS:
        if is_field_active(fields, name):
            history.add_hosted_feature(f"'{name}'")
            history.add_stored_reference(f"'{name}'")


def _add_item(history: HistoryBuilder, item: _Item) -> None:
    name = tools.flatten_name(item.name or "", item.namespace)
    match item.type or ("message" if item.role else "item_reference"):
        case "message":
            role = item.role if item.role in ("user", "assistant") else "system"
            history.add_message(role, _convert_content(history, item.content))
        case "function_call":
            history.add_tool_call(
                item.call_id or "", name, convert_value(item.arguments, str, "input")
            )
        case "custom_tool_call":
            history.add_tool_call(
                item.call_id or "", name, tools.wrap_input(convert_value(item.input, str, "input"))
            )
        case "function_call_output" | "custom_tool_call_output":
            output = item.output
            content = (
                output
                if isinstance(output, str)
                else convert_value(output, list[_Content], "input")
            )
            history.add_tool_result(item.call_id or "", _convert_content(history, content))
        case "reasoning":
            summary = convert_value(item.summary or [], list[_Content], "input")
            # With no encrypted content, the id refers to what the upstream has stored.
            history.add_reasoning(
                "".join([s.text for s in summary]), item.encrypted_content or item.id
            )
        case "item_reference" | "compaction" as kind:
            history.add_stored_reference(f"input of type '{kind}'")
        case "additional_tools" | "mcp_approval_response" as kind:
            history.add_hosted_feature(f"input of type '{kind}'")
        case kind if item.tools and kind != "mcp_list_tools":
            # A tool search's output defines tools, of which some may be hosted.
            history.unsupported.append(f"input of type '{kind}'")
            tools.convert_tools(
                decode_field({"input": item.tools}, "input", tools.TOOLS_DECODER) or [], history
            )
        case kind:
            history.unsupported.append(f"input of type '{kind}'")


def _convert_content(
    history: HistoryBuilder, content: str | list[_Content] | None
) -> list[ContentPart]:
    if isinstance(content, str):
        return [ContentPart("text", content)]
    parts = []
    for part in content or ():
        if part.type in ("input_text", "output_text", "text", "refusal"):
            parts.append(ContentPart("text", part.text or part.refusal))
        elif part.file_id:
            history.add_stored_reference("an uploaded file")
        elif part.image_url:
            parts.append(
                ContentPart(
                    "image_url", image_url=omit_none(url=part.image_url, detail=part.detail)
                )
            )
        elif part.file_data:
            parts.append(
                ContentPart(
                    "file", file=omit_none(file_data=part.file_data, filename=part.filename)
                )
            )
        else:
            history.unsupported.append(f"this kind of '{part.type}'")
    return parts


def _convert_tools(fields: RawFields, history: HistoryBuilder) -> JsonObject:
    functions = tools.convert_tools(
        decode_field(fields, "tools", tools.TOOLS_DECODER) or [], history
    )
    if not functions:
        return {}
    choice = decode_field(fields, "tool_choice", _CHOICE_DECODER)
    if isinstance(choice, _Choice):
        if choice.type not in ("function", "custom"):
            history.unsupported.append(f"a 'tool_choice' of type '{choice.type}'")
        choice = chat.ChatToolChoice("function", chat.FunctionName(choice.name))
    parallel = decode_field(fields, "parallel_tool_calls", BOOL_DECODER)
    return omit_none(tools=functions, tool_choice=choice, parallel_tool_calls=parallel)


def _convert_output_options(fields: RawFields, history: HistoryBuilder) -> JsonObject:
    text: _Text = decode_field(fields, "text", _TEXT_DECODER) or _Text()
    reasoning: _Reasoning = decode_field(fields, "reasoning", _REASONING_DECODER) or _Reasoning()
    if reasoning.mode not in (None, "standard"):
        history.unsupported.append("'reasoning.mode'")
    text_format, response_format = text.format, None
    if text_format and text_format.type == "json_schema":
        schema = chat.JsonSchemaFormat(
            text_format.name, text_format.description, text_format.schema, text_format.strict
        )
        response_format = chat.ResponseFormat(text_format.type, schema)
    elif text_format and text_format.type != "text":
        response_format = chat.ResponseFormat(text_format.type)
    return omit_none(
        response_format=response_format, verbosity=text.verbosity, reasoning_effort=reasoning.effort
    )
