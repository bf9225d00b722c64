"""One conversation with every portable feature, as each dialect writes it."""

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
IMAGE_URL, PDF_URL = "data:image/png;base64,AAAA", "data:application/pdf;base64,BBBB"
_OSLO, _ROME = '{"city": "Oslo"}', '{"city": "Rome"}'
_FUNCTION = {"name": "weather", "description": "Today's", "parameters": SCHEMA}


def _build_tool_call(call_id, arguments):
    return {
        "id": call_id,
        "type": "function",
        "function": {"name": "weather", "arguments": arguments},
    }


CHAT = {
    "messages": [
        {"role": "system", "content": "Be brief."},
        {
            "role": "user",
            "content": [
                {"type": "text", "text": "Where?"},
                {"type": "image_url", "image_url": {"url": IMAGE_URL}},
                {"type": "file", "file": {"filename": "a.pdf", "file_data": PDF_URL}},
            ],
        },
        {
            "role": "assistant",
            "content": "Looking.",
            "tool_calls": [_build_tool_call("a", _OSLO), _build_tool_call("b", _ROME)],
        },
        {"role": "tool", "tool_call_id": "a", "content": "rain"},
        {"role": "tool", "tool_call_id": "b", "content": "sun"},
    ],
    "tools": [{"type": "function", "function": _FUNCTION}],
    "tool_choice": {"type": "function", "function": {"name": "weather"}},
    "parallel_tool_calls": False,
    "response_format": {"type": "json_schema", "json_schema": {"name": "output", "schema": SCHEMA}},
    "reasoning_effort": "low",
    "max_tokens": 100,
    "temperature": 0.5,
}

RESPONSES = {
    "input": [
        {"type": "message", "role": "system", "content": "Be brief."},
        {
            "type": "message",
            "role": "user",
            "content": [
                {"type": "input_text", "text": "Where?"},
                {"type": "input_image", "image_url": IMAGE_URL, "detail": "auto"},
                {"type": "input_file", "filename": "a.pdf", "file_data": PDF_URL},
            ],
        },
        {"type": "message", "role": "assistant", "content": "Looking."},
        {"type": "function_call", "call_id": "a", "name": "weather", "arguments": _OSLO},
        {"type": "function_call", "call_id": "b", "name": "weather", "arguments": _ROME},
        {"type": "function_call_output", "call_id": "a", "output": "rain"},
        {"type": "function_call_output", "call_id": "b", "output": "sun"},
    ],
    "tools": [{"type": "function", "strict": False, **_FUNCTION}],
    "tool_choice": {"type": "function", "name": "weather"},
    "parallel_tool_calls": False,
    "text": {
        "format": {"type": "json_schema", "name": "output", "schema": SCHEMA, "strict": False}
    },
    "reasoning": {"effort": "low"},
    "include": ["reasoning.encrypted_content"],
    "store": False,
    "max_output_tokens": 100,
    "temperature": 0.5,
}


def _build_text_block(text):
    return {"type": "text", "text": text}


def _build_source(media_type, data):
    return {"source": {"type": "base64", "media_type": media_type, "data": data}}


MESSAGES = {
    "system": [_build_text_block("Be brief.")],
    "messages": [
        {
            "role": "user",
            "content": [
                _build_text_block("Where?"),
                {"type": "image", **_build_source("image/png", "AAAA")},
                {"type": "document", "title": "a.pdf", **_build_source("application/pdf", "BBBB")},
            ],
        },
        {
            "role": "assistant",
            "content": [
                _build_text_block("Looking."),
                {"type": "tool_use", "id": "a", "name": "weather", "input": {"city": "Oslo"}},
                {"type": "tool_use", "id": "b", "name": "weather", "input": {"city": "Rome"}},
            ],
        },
        {
            "role": "user",
            "content": [
                {"type": "tool_result", "tool_use_id": "a", "content": [_build_text_block("rain")]},
                {"type": "tool_result", "tool_use_id": "b", "content": [_build_text_block("sun")]},
            ],
        },
    ],
    "tools": [{"name": "weather", "description": "Today's", "input_schema": SCHEMA}],
    "tool_choice": {"type": "tool", "name": "weather", "disable_parallel_tool_use": True},
    "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}, "effort": "low"},
    "thinking": {"type": "adaptive"},
    "cache_control": {"type": "ephemeral"},
    "max_tokens": 100,
    "temperature": 0.5,
}

CONVERSATIONS = {"chat": CHAT, "responses": RESPONSES, "messages": MESSAGES}
