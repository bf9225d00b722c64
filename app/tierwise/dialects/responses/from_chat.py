"""Converts a Chat Completions request to a Responses request."""

from typing import Any

from tierwise.core.request import ChatMessage, ContentPart, RawFields, Request
from tierwise.core.target import UpstreamTarget
from tierwise.dialects import provenance
from tierwise.dialects.body import BOOL_DECODER, STRING_DECODER, decode_field
from tierwise.dialects.chat import options as chat
from tierwise.dialects.conversion import JsonObject, build_rules, build_unsupported_error, omit_none

_RULES = build_rules(
    consumed="messages tools tool_choice response_format reasoning_effort verbosity max_tokens "
    "max_completion_tokens stream stream_options prediction",
    unsupported="n seed stop logit_bias frequency_penalty presence_penalty logprobs "
    "top_logprobs audio modalities functions function_call web_search_options",
)


def convert_request(request: Request, target: UpstreamTarget) -> JsonObject:
    options = request.options
    body, unsupported = _RULES.partition_fields(options)
    body["input"] = [
        item for m in request.messages for item in _convert_message(m, target, unsupported)
    ]
    if (request.original or request).dialect != "responses":
        # This API stores when `store` is absent or null. The other dialects do not.
        body["store"] = bool(decode_field(options, "store", BOOL_DECODER))
    body |= _convert_tools(options, unsupported) | _convert_output_options(options)
    if unsupported:
        raise build_unsupported_error(unsupported, target)
    return body


def _convert_message(
    message: ChatMessage, target: UpstreamTarget, unsupported: list[str]
) -> list[Any]:
    parts = chat.get_parts(message)
    is_plain_text = len(parts) <= 1 and all(part.type == "text" for part in parts)
    content: str | list[JsonObject]
    if is_plain_text or message.role == "assistant":
        content = "\n".join([part.text or "" for part in parts])
        unsupported += [f"an assistant's '{part.type}'" for part in parts if part.type != "text"]
    else:
        content = [_convert_part(part, unsupported) for part in parts]
    if message.role == "tool":
        return [
            {"type": "function_call_output", "call_id": message.tool_call_id, "output": content}
        ]
    if message.role not in ("system", "developer", "user", "assistant"):
        unsupported.append(f"messages of role '{message.role}'")
    signature = message.reasoning_signature
    items = provenance.decode_signature(signature, target.issuer) if signature else []
    if content or message.role != "assistant":
        items.append({"type": "message", "role": message.role, "content": content})
    for call in message.tool_calls or ():
        function_fields = {
            "name": call.function.name,
            "arguments": chat.get_arguments(call, unsupported),
        }
        items.append({"type": "function_call", "call_id": call.id, **function_fields})
    return items


def _convert_part(part: ContentPart, unsupported: list[str]) -> JsonObject:
    if part.type == "image_url":
        image = chat.parse_image(part)
        return {"type": "input_image", "image_url": image.url, "detail": image.detail or "auto"}
    if part.type == "file":
        file = chat.parse_file(part)
        return omit_none(
            type="input_file",
            file_data=file.file_data,
            file_id=file.file_id,
            filename=file.filename,
        )
    if part.type != "text":
        unsupported.append(f"content of type '{part.type}'")
    return {"type": "input_text", "text": part.text or ""}


def _convert_tools(options: RawFields, unsupported: list[str]) -> JsonObject:
    tools = [
        omit_none(
            type="function",
            name=function.name,
            description=function.description,
            parameters=function.schema,
            strict=bool(function.strict),  # the default of this API is true
        )
        for function in chat.get_functions(options, unsupported)
    ]
    choice = chat.get_tool_choice(options, unsupported)
    named_choice = (
        {"type": "function", "name": choice.name} if isinstance(choice, chat.FunctionName) else None
    )
    return omit_none(tools=tools or None, tool_choice=named_choice or choice)


def _convert_output_options(options: RawFields) -> JsonObject:
    text_format = None
    if response_format := chat.get_response_format(options):
        text_format = omit_none(type=response_format.type)
        if json_schema := response_format.json_schema:
            text_format |= omit_none(
                name=json_schema.name,
                description=json_schema.description,
                schema=json_schema.schema or None,
                strict=bool(json_schema.strict),
            )
    body = omit_none(
        text=omit_none(
            format=text_format, verbosity=decode_field(options, "verbosity", STRING_DECODER)
        )
        or None
    )
    if effort := decode_field(options, "reasoning_effort", STRING_DECODER):
        body |= {"reasoning": {"effort": effort}, "include": ["reasoning.encrypted_content"]}
    return body
