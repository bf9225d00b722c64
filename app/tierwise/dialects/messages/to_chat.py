"""Converts a Messages request to its Chat Completions view."""

import re
from typing import Any

from msgspec import Raw, Struct
from msgspec.json import encode

from tierwise.core.request import ChatView, ContentPart, ProviderConstraints, RawFields, encode_raw
from tierwise.dialects.body import STRING_DECODER, build_optional_decoder, decode_field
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
from tierwise.dialects.messages.client_metadata import normalize_user_id, strip_billing_header

_RULES = build_rules(
    consumed="messages system tools tool_choice thinking output_config output_format "
    "stop_sequences stream metadata cache_control service_tier diagnostics context_management",
    unsupported="inference_geo speed compaction fallbacks fallback_credit_token billing_policy",
)
_HOSTED_FIELDS = ("container", "mcp_servers", "thread", "resumption")
# Anthropic defines these tools, but the client runs them.
_CLIENT_TOOL_TYPE = re.compile(r"(?:bash|text_editor|computer|computer_toolset|memory)_\d{8}")
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_SERVICE_TIERS = {"auto": "auto", "standard_only": "default"}
# Most chat servers accept only the lower efforts.
_EFFORTS = {"xhigh": "high", "max": "high"}


class _Block(Struct):
    """The shape of the `Any` fields depends on `type`."""

    type: str
    text: str = ""
    id: str = ""
    name: str = ""
    input: Raw = ABSENT
    tool_use_id: str = ""
    content: Any = None
    is_error: bool | None = None
    thinking: str = ""
    signature: str | None = None
    source: Any = None
    title: str | None = None
    context: str | None = None
    citations: Any = None
    tool_name: str = ""
    tool: Any = None


class _Source(Struct):
    type: str
    media_type: str = ""
    data: str = ""
    url: str = ""


class _Message(Struct):
    role: str
    content: str | list[_Block]


class _Tool(Struct):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: Raw = ABSENT
    strict: bool | None = None
    input_examples: list[Any] | None = None


class _Choice(Struct):
    type: str
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(Struct):
    type: str
    budget_tokens: int = 0


class _OutputConfig(Struct):
    effort: str | None = None
    format: chat.JsonSchemaFormat | None = None
    task_budget: Any = None


class _ContextEdit(Struct):
    type: str


class _ContextManagement(Struct):
    edits: list[_ContextEdit] = []


THINKING_DECODER = build_optional_decoder(ThinkingConfig)
_MESSAGES_DECODER, _SYSTEM_DECODER, _TOOLS_DECODER = (
    build_optional_decoder(list[_Message]),
    build_optional_decoder(str | list[_Block]),
    build_optional_decoder(list[_Tool]),
)
_CHOICE_DECODER, _OUTPUT_DECODER, _SCHEMA_DECODER = (
    build_optional_decoder(_Choice),
    build_optional_decoder(_OutputConfig),
    build_optional_decoder(chat.JsonSchemaFormat),
)
_METADATA_DECODER = build_optional_decoder(dict[str, Any])
_CONTEXT_DECODER = build_optional_decoder(_ContextManagement)


def convert_request(fields: RawFields) -> tuple[ChatView, ProviderConstraints]:
    options, unsupported = _RULES.partition_fields(fields)
    history = HistoryBuilder(unsupported)
    for name in _HOSTED_FIELDS:
        if options.pop(name, None) is not None and is_field_active(fields, name):
            history.add_hosted_feature(f"'{name}'")
    history.set_effect(find_hosted_field(fields))
    if system := decode_field(fields, "system", _SYSTEM_DECODER):
        _add_message(history, _Message("system", _remove_billing_header(system)))
    turns: list[_Message] = decode_field(fields, "messages", _MESSAGES_DECODER) or []
    for turn in turns:
        _add_message(history, turn)
    if turns and turns[-1].role == "assistant":
        history.unsupported.append("a final assistant message to continue (prefill)")
    if management := decode_field(fields, "context_management", _CONTEXT_DECODER):
        # `clear_thinking` is redundant: thinking is sent only to its issuer.
        edits = [e.type for e in management.edits if not e.type.startswith("clear_thinking")]
        history.unsupported += [f"the context edit '{edit}'" for edit in edits]
    if is_field_active(fields, "stop_sequences"):
        options["stop"] = fields["stop_sequences"]
    converted = _convert_tools(fields, history) | _convert_output_options(fields, history)
    if metadata := decode_field(fields, "metadata", _METADATA_DECODER):
        converted |= omit_none(user=normalize_user_id(metadata.get("user_id")))
    if service_tier := decode_field(fields, "service_tier", STRING_DECODER):
        converted |= omit_none(service_tier=_SERVICE_TIERS.get(service_tier))
    options |= {name: encode_raw(value) for name, value in converted.items()}
    messages, constraints = history.build_history()
    return ChatView(messages, options), constraints


def _remove_billing_header(system: str | list[_Block]) -> list[_Block]:
    blocks = [_Block("text", system)] if isinstance(system, str) else system
    for block in blocks:
        block.text = strip_billing_header(block.text)
    return [block for block in blocks if block.text or block.type != "text"]


def _add_message(history: HistoryBuilder, turn: _Message) -> None:
    blocks = [_Block("text", turn.content)] if isinstance(turn.content, str) else turn.content
    parts: list[ContentPart] = []
    for block in blocks:
        if block.type == "tool_use":
            history.add_tool_call(block.id, block.name, bytes(block.input).decode() or "{}")
        elif block.type == "tool_result":
            history.add_tool_result(block.tool_use_id, _convert_tool_result(history, block))
        elif block.type in ("thinking", "redacted_thinking"):
            signature = block.signature if block.type == "thinking" else block.type
            history.add_reasoning(block.thinking, signature)
        elif part := _convert_block(history, block):
            parts.append(part)
    if parts:
        history.add_message(turn.role, parts)


def _convert_tool_result(history: HistoryBuilder, result: _Block) -> list[ContentPart]:
    parts = [ContentPart("text", "The tool failed:")] if result.is_error else []
    if isinstance(result.content, str):
        return [*parts, ContentPart("text", result.content)]
    blocks = convert_value(result.content or [], list[_Block], "messages")
    return parts + [part for block in blocks if (part := _convert_block(history, block))]


def _convert_block(history: HistoryBuilder, block: _Block) -> ContentPart | None:
    if block.type == "text":
        return ContentPart("text", block.text)
    # A chat request declares every tool from the start, including deferred ones.
    if block.type == "tool_reference":
        return ContentPart("text", f"The tool {block.tool_name} is available.")
    if block.type == "tool_addition" and isinstance(block.tool, dict) and "name" in block.tool:
        return ContentPart("text", f"The tool {block.tool['name']} is available.")
    if block.type == "tool_addition" and isinstance(block.tool, dict):
        definition = block.tool.get("definition")
        if isinstance(definition, dict) and definition.get("type") not in (None, "custom"):
            _record_vendor_tool(history, str(definition["type"]))
    if block.type in ("image", "document"):
        return _convert_attachment(history, block)
    history.unsupported.append(f"content of type '{block.type}'")
    return None


def _convert_attachment(history: HistoryBuilder, block: _Block) -> ContentPart | None:
    source = convert_value(block.source, _Source, "messages")
    if isinstance(block.citations, dict) and block.citations.get("enabled"):
        history.unsupported.append("'citations'")
    url = source.url or f"data:{source.media_type};base64,{source.data}"
    match block.type, source.type:
        case "image", "base64" | "url":
            return ContentPart("image_url", image_url={"url": url})
        case "document", "base64" if not block.context:
            return ContentPart(
                "file", file={"filename": block.title or "document.pdf", "file_data": url}
            )
        case "document", "text":
            return ContentPart(
                "text", "\n".join(filter(None, (block.title, block.context, source.data)))
            )
        case _, "file":
            history.add_stored_reference("an uploaded file")
        case _:
            history.unsupported.append(f"this kind of {block.type} (source '{source.type}')")
    return None


def _convert_tools(fields: RawFields, history: HistoryBuilder) -> JsonObject:
    tools = []
    for tool in decode_field(fields, "tools", _TOOLS_DECODER) or ():
        if tool.type in (None, "custom"):
            description = tool.description
            if tool.input_examples:
                description = (
                    f"{description or ''}\nExamples: {encode(tool.input_examples).decode()}"
                )
            function = chat.FunctionDefinition(
                tool.name, description, tool.input_schema, tool.strict
            )
            tools.append(chat.ChatTool("function", function))
        else:
            _record_vendor_tool(history, tool.type)
    choice: _Choice | None = decode_field(fields, "tool_choice", _CHOICE_DECODER)
    if not (tools and choice):
        return omit_none(tools=tools or None)
    return omit_none(
        tools=tools,
        tool_choice=_TOOL_CHOICES.get(choice.type)
        or chat.ChatToolChoice("function", chat.FunctionName(choice.name)),
        parallel_tool_calls=False if choice.disable_parallel_tool_use else None,
    )


def _record_vendor_tool(history: HistoryBuilder, tool_type: str) -> None:
    if _CLIENT_TOOL_TYPE.fullmatch(tool_type):
        history.unsupported.append(f"the tool '{tool_type}'")
    else:
        history.add_hosted_feature(f"the hosted tool '{tool_type}'")


def _convert_output_options(fields: RawFields, history: HistoryBuilder) -> JsonObject:
    output: _OutputConfig = (
        decode_field(fields, "output_config", _OUTPUT_DECODER) or _OutputConfig()
    )
    if output.task_budget:
        history.unsupported.append("'output_config.task_budget'")
    effort = output.effort and _EFFORTS.get(output.effort, output.effort)
    thinking: ThinkingConfig | None = decode_field(fields, "thinking", THINKING_DECODER)
    if not effort and thinking and (budget := thinking.budget_tokens):
        effort = "low" if budget < 4096 else "medium" if budget < 16384 else "high"
    schema = output.format or decode_field(fields, "output_format", _SCHEMA_DECODER)
    return omit_none(
        reasoning_effort=effort,
        response_format=schema and chat.ResponseFormat("json_schema", _build_named_schema(schema)),
    )


def _build_named_schema(schema: chat.JsonSchemaFormat) -> chat.JsonSchemaFormat:
    # Not strict: OpenAI's strict mode rejects the optional properties that Anthropic allows.
    return chat.JsonSchemaFormat("output", schema=schema.schema)
