"""Detects chat-template markup that a server failed to parse out of a model's text."""

import re
from collections.abc import Collection

# A marker that directly follows a backtick is quoted as inline code.
_CALL_MARKER = re.compile(
    r"""
    <(?<!`<)(?:
        /?(?:\w+:)?(?:tool_calls?|toolcall|tool_use|function_calls?)[\s>]   # Hermes, Qwen, MiniMax
      | function=|invoke\s+name=                                            # Llama, Qwen Coder
      | start_function_call>                                                # Gemma
      | \|(?:python_tag|python_start|tool_?calls?\w*|start_action|action_start)\|?>
      | /?\s?[|\uff5c]\s?(?:DSML|tool\u2581)                                # DeepSeek
      | \|(?:channel|message|constrain|call)\|>                             # harmony
    )
    | \[(?<!`\[)(?:TOOL_CALLS|TOOL_REQUEST)\]                               # Mistral, LM Studio
    """,
    re.VERBOSE | re.IGNORECASE,
)
# Harmony with its special tokens removed, and Gemini's code form.
_BARE_CALL_MARKER = re.compile(r"\bto=functions\.\w|```tool_(?:code|call)\b")
# A whole text that starts as `{"name": "f"`, `[f(` or `f({`, with or without a code fence.
_LEADING_CALL = re.compile(
    r"""\s*(?:```\w*\s*)?(?:
        \[?\s*\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?(?:"function"\s*:\s*\{\s*)?
        "(?:name|tool|function)"\s*:\s*"([^"]+)"\s*,\s*"(?:arguments|parameters|args|input)"
      | \[([\w.-]+)\(
      | ([\w.-]+)\(\s*(?:\{|\w+=)
    )""",
    re.VERBOSE,
)
_REASONING_TAGS = (
    ("<think>", "</think>"),
    ("<thinking>", "</thinking>"),
    ("<thought>", "</thought>"),
    ("<seed:think>", "</seed:think>"),
    ("[THINK]", "[/THINK]"),
    ("◁think▷", "◁/think▷"),
)
_OPENING_TAGS, _CLOSING_TAGS = zip(*_REASONING_TAGS, strict=True)


def find_call_marker(text: str) -> str | None:
    match = _CALL_MARKER.search(text) if "<" in text or "[" in text else None
    if not match and text.startswith("analysis") and "assistantfinal" in text:
        return "assistantfinal"
    return match[0] if match else None


def has_plain_text_call(text: str, tool_names: Collection[str]) -> bool:
    """Return whether `text` holds a call that has no special tokens around it."""
    if (match := _LEADING_CALL.match(text)) and match[match.lastindex or 0] in tool_names:
        return True
    return ("to=" in text or "```tool_" in text) and bool(_BARE_CALL_MARKER.search(text))


def is_reasoning_only(text: str) -> bool:
    """Return whether `text` is an unclosed reasoning block, or one that nothing follows."""
    text = text.strip()
    # The opening tag may be missing: some chat templates put it in the prompt.
    if text.endswith(_CLOSING_TAGS):
        opening = next(start for start, end in _REASONING_TAGS if text.endswith(end))
        return text.find(opening) <= 0
    if not text.startswith(_OPENING_TAGS):
        return False
    opening, closing = next(tags for tags in _REASONING_TAGS if text.startswith(tags[0]))
    _, is_closed, remainder = text.rpartition(closing)
    return not is_closed or remainder.lstrip().startswith(opening)
