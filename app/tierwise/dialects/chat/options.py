"""The parts of a Chat Completions request that are converted to the other dialects."""

from typing import Any

from msgspec import Raw, Struct
from msgspec.json import encode

from tierwise.core.request import ChatMessage, ContentPart, MessageToolCall, RawFields
from tierwise.dialects.body import build_optional_decoder, decode_field
from tierwise.dialects.conversion import ABSENT, NO_PARAMETERS, convert_value


class FunctionDefinition(Struct, omit_defaults=True):
    name: str
    description: str | None = None
    parameters: Raw = ABSENT
    strict: bool | None = None

    @property
    def schema(self) -> Raw:
        return self.parameters if len(self.parameters) > len("null") else NO_PARAMETERS


class ChatTool(Struct):
    type: str
    function: FunctionDefinition | None = None


class FunctionName(Struct):
    name: str


class ChatToolChoice(Struct):
    type: str
    function: FunctionName | None = None


class JsonSchemaFormat(Struct, omit_defaults=True):
    name: str = "response"
    description: str | None = None
    schema: Raw = ABSENT
    strict: bool | None = None


class ResponseFormat(Struct, omit_defaults=True):
    type: str
    json_schema: JsonSchemaFormat | None = None


class ImageUrl(Struct):
    url: str
    detail: str | None = None


class FileAttachment(Struct):
    file_data: str | None = None
    file_id: str | None = None
    filename: str | None = None


_TOOLS_DECODER, _CHOICE_DECODER, _FORMAT_DECODER = (
    build_optional_decoder(list[ChatTool]),
    build_optional_decoder(str | ChatToolChoice),
    build_optional_decoder(ResponseFormat),
)


def get_functions(options: RawFields, unsupported: list[str]) -> list[FunctionDefinition]:
    tools: list[ChatTool] = decode_field(options, "tools", _TOOLS_DECODER) or []
    unsupported += [f"tools of type '{tool.type}'" for tool in tools if not tool.function]
    return [tool.function for tool in tools if tool.function]


def get_tool_choice(options: RawFields, unsupported: list[str]) -> str | FunctionName | None:
    choice: str | ChatToolChoice | None = decode_field(options, "tool_choice", _CHOICE_DECODER)
    if not isinstance(choice, ChatToolChoice):
        return choice
    if choice.function is None:
        unsupported.append(f"a 'tool_choice' of type '{choice.type}'")
    return choice.function


def get_response_format(options: RawFields) -> ResponseFormat | None:
    response_format: ResponseFormat | None = decode_field(
        options, "response_format", _FORMAT_DECODER
    )
    return None if response_format and response_format.type == "text" else response_format


def get_parts(message: ChatMessage) -> list[ContentPart]:
    """Return all content of `message`. Only Chat Completions has `name`, so it becomes text."""
    content = message.content or []
    parts = [ContentPart("text", content)] if isinstance(content, str) else content
    if message.role == "assistant":
        parts = [ContentPart("text", part.refusal) if part.refusal else part for part in parts]
        return [*parts, ContentPart("text", message.refusal)] if message.refusal else parts
    if message.name and message.role == "user":
        return [ContentPart("text", f"{message.name}:"), *parts]
    return parts


def parse_image(part: ContentPart) -> ImageUrl:
    if isinstance(part.image_url, str):
        return ImageUrl(part.image_url)
    return convert_value(part.image_url, ImageUrl, "messages")


def parse_file(part: ContentPart) -> FileAttachment:
    return convert_value(part.file, FileAttachment, "messages")


def get_arguments(call: MessageToolCall, unsupported: list[str]) -> str:
    if call.type not in (None, "function"):
        unsupported.append(f"tool calls of type '{call.type}'")
    arguments: Any = call.function.arguments
    return arguments if isinstance(arguments, str) else encode(arguments).decode()
