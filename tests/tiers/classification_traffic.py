"""Simulated classification traffic, in which each class has its own words."""

import json
import random

from tierwise.core.request import Request
from tierwise.core.response import ModelResponse, ToolCall, Usage

CLASSES = ("billing", "delivery", "login")
SYSTEM_PROMPT = f"Classify the ticket as one of: {', '.join(CLASSES)}."
SCHEMA = {
    "type": "object",
    "properties": {"topic": {"enum": list(CLASSES)}, "urgent": {"type": "boolean"}},
    "required": ["topic", "urgent"],
}
FIELDS_BY_FORMAT = {
    "text": {},
    "json": {
        "response_format": {"type": "json_schema", "json_schema": {"name": "t", "schema": SCHEMA}}
    },
    "tool": {
        "tools": [{"type": "function", "function": {"name": "route", "parameters": SCHEMA}}],
        "tool_choice": {"type": "function", "function": {"name": "route"}},
    },
}
# The first code point of the letters, and the separator of words.
_SCRIPTS = {
    "latin": (0x61, " "),
    "cyrillic": (0x430, " "),
    "han": (0x4E00, ""),
    "thai": (0xE01, ""),
}


def generate_tickets(count, script="latin", seed=0):
    """Return pairs of a text and its class."""
    start, separator = _SCRIPTS[script]
    generator = random.Random(script)
    words = ["".join(chr(start + generator.randrange(26)) for _ in range(5)) for _ in range(70)]
    generator, tickets = random.Random(seed), []
    for _ in range(count):
        index = generator.randrange(len(CLASSES))
        selected = generator.sample(words[10 * index : 10 * index + 10], 3)
        selected += generator.sample(words[30:], 5)
        generator.shuffle(selected)
        tickets.append((separator.join(selected), CLASSES[index]))
    return tickets


def build_request(text, response_format="text", system=SYSTEM_PROMPT, **fields):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": text}]
    return Request.from_messages(messages, **FIELDS_BY_FORMAT[response_format] | fields)


def build_response(name, response_format="text"):
    value, usage = json.dumps({"topic": name, "urgent": name == "login"}), Usage(completion=3)
    if response_format == "tool":
        return ModelResponse(tool_calls=(ToolCall("route", value),), finish="tool_calls")
    return ModelResponse(value if response_format == "json" else name, usage=usage)


def generate_pairs(count, response_format="text", **options):
    return [
        (build_request(text, response_format), build_response(name, response_format))
        for text, name in generate_tickets(count, **options)
    ]
