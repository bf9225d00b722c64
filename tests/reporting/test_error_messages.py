import json
import random

import pytest

from tierwise.core.error_messages import (
    MAX_MESSAGE_CHARACTERS,
    MAX_SEARCHED_BYTES,
    sanitize_error_message,
)
from tierwise.dialects import registry

PROMPT = "Patient Zoë Quillfeather, PIN 4921, has 糖尿病. Is the model of care right for you?"


def build_request(prompt=PROMPT, **fields):
    body = {"model": "auto", "messages": [{"role": "user", "content": prompt}], **fields}
    return registry.get_dialect("chat").parse_request(json.dumps(body).encode(), {})


@pytest.mark.parametrize(
    "message",
    [
        "The model `gpt-5-nano` does not exist or you do not have access to it.",
        "Your credit balance is too low to access the Anthropic API.",
        "Unsupported parameter: 'top_k' is not supported with this model.",
        "This model's maximum context length is 8192 tokens.",
    ],
)
def test_message_without_echo_is_unchanged(message):
    assert sanitize_error_message(f"it answered 400: {message}", build_request()) == message


@pytest.mark.parametrize(
    ("echo", "expected"),
    [
        (PROMPT, "[…]?"),
        ("QUILLFEATHER", "[…]"),
        ("Quillfe...", "[…]..."),
        ("4921", "[…]"),
        ("内容糖尿病无效", "[…]"),
        (json.dumps("Zoë 糖尿病"), '"[…]"'),
        ("%E7%B3%96%E5%B0%BF", "[…]"),
        ("UGF0aWVudCBab8OrIFF1aWxsZmVhdGhlcg==", "[…]"),
        ("'text from an earlier stored turn'", "[…]"),
        ("sk-proj-abc123", "[…]"),
        ("abcd********wxyz", "[…]"),
        ("Bearer abc.def", "[…]"),
    ],
)
def test_echoes_and_credentials_are_redacted(echo, expected):
    sanitized = sanitize_error_message(f"Invalid input: {echo}", build_request())
    assert sanitized == f"Invalid input: {expected}"


def test_no_substring_of_prompt_keeps_private_word():
    generator, request = random.Random(1), build_request()
    for _ in range(300):
        start, end = sorted(generator.sample(range(len(PROMPT) + 1), 2))
        echo = generator.choice([str, repr, json.dumps, str.upper])(PROMPT[start:end])
        sanitized = sanitize_error_message(f"Bad value {echo}", request).lower()
        assert not any(word in sanitized for word in ("pati", "zo", "quil", "ather", "49", "尿"))


def test_tool_definitions_are_request_text():
    tools = [{"type": "function", "function": {"name": "fire_employee"}}]
    sanitized = sanitize_error_message("Unknown tool fire_employee", build_request(tools=tools))
    assert sanitized == "Unknown tool […]"


def test_large_request_keeps_only_error_vocabulary():
    request = build_request("x " * MAX_SEARCHED_BYTES + "Quillfeather")
    assert sanitize_error_message("Too long: Quillfeather", request) == "Too long: […]"


def test_result_is_one_bounded_printable_line():
    sanitized = sanitize_error_message("\x1b[2J\r\n\0\u202e\\ud800" + "bad " * 900, build_request())
    assert sanitized.isprintable()
    assert len(sanitized) == MAX_MESSAGE_CHARACTERS
