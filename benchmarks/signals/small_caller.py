"""Has a real SmolLM2 write one function call, freely or with its decoding constrained."""

import hashlib
import json

import httpx

from tests.support.programs import CACHE

MAX_TOKENS = 80
_RESPONSE_CACHE = CACHE / "answers"
_INSTRUCTION = (
    'Answer with one function call as JSON, {"name": ..., "arguments": {...}}, and nothing else.'
)
_EXAMPLE = (
    "Functions:\nget_time(city: string)  # Tell the time in a city.\n\n"
    "Question: What time is it in Oslo?",
    '{"name": "get_time", "arguments": {"city": "Oslo"}}',
)


def generate_call(url, request, permitted=None):
    """Return the model's text. If `permitted` is given, decoding is constrained to those tools."""
    signatures = "\n".join(
        _format_signature(tool["function"]) for tool in request.decode_field("tools")
    )
    body = {
        "messages": [
            {"role": "system", "content": _INSTRUCTION},
            {"role": "user", "content": _EXAMPLE[0]},
            {"role": "assistant", "content": _EXAMPLE[1]},
            {
                "role": "user",
                "content": f"Functions:\n{signatures}\n\nQuestion: {request.question}",
            },
        ],
        "temperature": 0,
        "max_tokens": MAX_TOKENS,
    }
    if permitted:
        schema = {"anyOf": [_build_call_schema(tool["function"]) for tool in permitted]}
        body["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
    # Decoding is greedy, so responses are cached, and an interrupted run resumes.
    cache_path = _RESPONSE_CACHE / hashlib.sha256(json.dumps(body).encode()).hexdigest()
    if not cache_path.exists():
        response = httpx.post(f"{url}/chat/completions", json=body, timeout=900, trust_env=False)
        _RESPONSE_CACHE.mkdir(exist_ok=True)
        cache_path.write_text(
            response.raise_for_status().json()["choices"][0]["message"]["content"]
        )
    return cache_path.read_text()


def _format_signature(function):
    """Without the arguments' descriptions, which would triple the time spent on prompts."""
    parameters = ", ".join(
        f"{name}: {'|'.join(map(json.dumps, schema.get('enum', ()))) or schema.get('type', 'any')}"
        for name, schema in function["parameters"]["properties"].items()
    )
    return f"{function['name']}({parameters})  # {function['description']}"


def _build_call_schema(function):
    arguments = function["parameters"] | {"additionalProperties": False}
    return {
        "type": "object",
        "properties": {"name": {"const": function["name"]}, "arguments": arguments},
        "required": ["name", "arguments"],
        "additionalProperties": False,
    }
