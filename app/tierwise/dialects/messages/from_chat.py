"""Converts a Chat Completions request to a Messages request."""

import re
from typing import Any

from tierwise.core.request import ChatMessage, ContentPart, RawFields, Request
from tierwise.core.target import UpstreamTarget
from tierwise.dialects import provenance
from tierwise.dialects.body import (
    BOOL_DECODER,
    STRING_DECODER,
    build_optional_decoder,
    decode_field,
)
from tierwise.dialects.chat import options as chat
from tierwise.dialects.conversion import JsonObject, build_rules, build_unsupported_error, omit_none
from tierwise.dialects.messages.client_metadata import normalize_user_id
from tierwise.dialects.messages.response import normalize_tool_id, parse_tool_input

_RULES = build_rules(
    consumed="messages tools tool_choice parallel_tool_calls response_format reasoning_effort stop "
    "max_tokens max_completion_tokens stream stream_options user safety_identifier metadata "
    "prompt_cache_key prompt_cache_options prompt_cache_retention service_tier prediction store",
    unsupported="n seed logit_bias frequency_penalty presence_penalty logprobs top_logprobs audio "
    "modalities functions function_call web_search_options moderation verbosity",
)
_TOOL_CHOICES = {"auto": "auto", "required": "any", "none": "none"}
# `auto` uses priority capacity where the account has it. `flex` has no equivalent.
_SERVICE_TIERS = {"default": "standard_only"} | dict.fromkeys(("auto", "priority", "fast"), "auto")
_METADATA_DECODER = build_optional_decoder(dict[str, Any])
_DATA_URL = re.compile(r"data:([^;,]{1,100})(?:;[^,]{1,200})?;base64,")
_STOP_DECODER = build_optional_decoder(str | list[str])


def convert_request(request: Request, target: UpstreamTarget) -> JsonObject:
    options = request.options
    body, unsupported = _RULES.partition_fields(options)
    system: list[Any] = []
    turns: list[dict[str, Any]] = []
    instructions: list[Any] = []  # of later system messages, until the user turn ends
    for message in request.messages:
        blocks = _convert_message(message, target, unsupported)
        role = "assistant" if message.role == "assistant" else "user"
        if message.role in ("system", "developer"):
            (instructions if turns and target.inline_system_messages else system).extend(blocks)
            continue
        if instructions and role == "assistant" and blocks:
            _add_instructions(turns, instructions)
            instructions = []
        if turns and turns[-1]["role"] == role:
            turns[-1]["content"] += blocks
        elif blocks:
            turns.append({"role": role, "content": blocks})
    if instructions:
        _add_instructions(turns, instructions)
    stop = decode_field(options, "stop", _STOP_DECODER)
    body |= omit_none(
        system=system or None,
        messages=turns,
        stop_sequences=[stop] if isinstance(stop, str) else stop,
        # OpenAI caches by default. Here a write costs extra, and only a tool loop always reads it.
        cache_control={"type": "ephemeral"}
        if request.has_tool_results and not _has_cache_control(request)
        else None,
    )
    body |= _convert_tools(options, unsupported) | _convert_output_options(options, unsupported)
    body |= _convert_metadata(options)
    if unsupported:
        raise build_unsupported_error(unsupported, target)
    return body


def _add_instructions(turns: list[dict[str, Any]], blocks: list[Any]) -> None:
    """A system turn must follow a user turn, and be last or precede an assistant turn."""
    turns.append({"role": "system" if turns[-1]["role"] == "user" else "user", "content": blocks})


def _convert_metadata(options: RawFields) -> JsonObject:
    user_id = normalize_user_id(
        decode_field(options, "safety_identifier", STRING_DECODER)
        or decode_field(options, "user", STRING_DECODER)
        or (decode_field(options, "metadata", _METADATA_DECODER) or {}).get("user_id")
    )
    service_tier = decode_field(options, "service_tier", STRING_DECODER) or ""
    return omit_none(
        metadata=user_id and {"user_id": user_id}, service_tier=_SERVICE_TIERS.get(service_tier)
    )


def _has_cache_control(request: Request) -> bool:
    """Whether the client sets its own cache breakpoints."""
    contents = [m.content for m in request.messages if isinstance(m.content, list)]
    return "cache_control" in request.options or any(p.cache_control for c in contents for p in c)


def _convert_message(
    message: ChatMessage, target: UpstreamTarget, unsupported: list[str]
) -> list[Any]:
    if message.role not in ("system", "developer", "user", "assistant", "tool"):
        unsupported.append(f"messages of role '{message.role}'")
    # The API rejects empty text blocks.
    blocks = [
        _convert_part(p, unsupported) for p in chat.get_parts(message) if p.text or p.type != "text"
    ]
    if message.role == "tool":
        tool_use_id = normalize_tool_id(message.tool_call_id)
        return [{"type": "tool_result", "tool_use_id": tool_use_id, "content": blocks}]
    if message.reasoning_signature:
        blocks[:0] = provenance.decode_signature(message.reasoning_signature, target.issuer)
    for call in message.tool_calls or ():
        tool_input = parse_tool_input(chat.get_arguments(call, unsupported))
        if tool_input is None:
            unsupported.append("tool arguments that are not a JSON object")
        name = call.function.name
        blocks.append(
            {
                "type": "tool_use",
                "id": normalize_tool_id(call.id),
                "name": name,
                "input": tool_input,
            }
        )
    return blocks


def _convert_part(part: ContentPart, unsupported: list[str]) -> JsonObject:
    block: JsonObject = {}
    if part.type == "text":
        block = {"type": "text", "text": part.text}
    elif part.type == "image_url":
        block = {"type": "image", "source": _build_source(chat.parse_image(part).url)}
    elif part.type == "file" and (file := chat.parse_file(part)).file_data:
        block = omit_none(
            type="document", source=_build_source(file.file_data), title=file.filename
        )
    else:
        unsupported.append("an uploaded file" if part.file else f"content of type '{part.type}'")
    if part.cache_control:
        block["cache_control"] = part.cache_control
    return block


def _build_source(url: str) -> JsonObject:
    if url_match := _DATA_URL.match(url):
        return {"type": "base64", "media_type": url_match[1], "data": url[url_match.end() :]}
    return {"type": "url", "url": url}


def _convert_tools(options: RawFields, unsupported: list[str]) -> JsonObject:
    tools = [
        omit_none(name=f.name, description=f.description, input_schema=f.schema, strict=f.strict)
        for f in chat.get_functions(options, unsupported)
    ]
    if not tools:
        return {}
    chat_choice = chat.get_tool_choice(options, unsupported) or "auto"
    choice: JsonObject = (
        {"type": _TOOL_CHOICES.get(chat_choice, chat_choice)}
        if isinstance(chat_choice, str)
        else {"type": "tool", "name": chat_choice.name}
    )
    if (
        decode_field(options, "parallel_tool_calls", BOOL_DECODER) is False
        and chat_choice != "none"
    ):
        choice["disable_parallel_tool_use"] = True
    return {"tools": tools, "tool_choice": choice}


def _convert_output_options(options: RawFields, unsupported: list[str]) -> JsonObject:
    output: JsonObject = {}
    if response_format := chat.get_response_format(options):
        if response_format.json_schema and response_format.json_schema.schema:
            output["format"] = {"type": "json_schema", "schema": response_format.json_schema.schema}
        else:
            unsupported.append(
                f"a 'response_format' of type '{response_format.type}' with no schema"
            )
    effort = decode_field(options, "reasoning_effort", STRING_DECODER)
    if effort and effort != "none":
        output["effort"] = "low" if effort == "minimal" else effort
    thinking = {"type": "disabled" if effort == "none" else "adaptive"} if effort else None
    return omit_none(output_config=output or None, thinking=thinking)
