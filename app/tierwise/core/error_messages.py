"""Sanitizes an upstream's error message, so that it can be stored without the request's text."""

import re
from collections.abc import Iterator

import msgspec

from tierwise.core.request import Request

MAX_MESSAGE_CHARACTERS = 240
REDACTED = "[…]"
# A larger request is not searched: every word outside `_ERROR_VOCABULARY` is redacted.
MAX_SEARCHED_BYTES = 128 * 2**10
_ECHO_WORD_COUNT = 3

# These occur in prompts by chance, so each is redacted only as part of an echoed phrase.
_ERROR_VOCABULARY = frozenset(
    re.findall(
        r"\w+",
        """a access account again allowed an and answered api are argument at authentication
        available bad balance be been before billing by can cannot check connection content context
        credit credits current denied deployment deprecated details do does down endpoint error
        exceeded exceeds exist expired failed field for forbidden format found from gateway has have
        however in incorrect input insufficient internal invalid is it key large later length limit
        long low max maximum message messages missing model models must name no not of on only or
        organization output overloaded parameter permission plan please project provided quota rate
        reached region request requested requests required response retry role server service status
        stream support supported temperature that the this time timeout to token tokens too tool
        tools try type unauthorized unavailable unknown unsupported upstream use valid value was
        with you your""",
    )
)
_WORD = re.compile(r"[^\W_]+")
_STATUS_PREFIX = re.compile(r"^it answered \d{3}: ")
_UNICODE_ESCAPE = re.compile(r"\\+u([0-9a-fA-F]{4})")
_OPAQUE_TEXT = re.compile(
    r"""
    (?<!\w)(["'`])(?:(?!\1)\S)*(?:\s+(?:(?!\1)\S)+){3,}\s*(?:\1|$)  # a quotation of 4 words or more
    | \b(?:sk|pk|gsk|xai|hf)[-_][\w*.-]+ | \bAIza[\w-]+ | \S*\*{3}\S*  # a key, masked or not
    | (?i:\bbearer\s+\S+) | [\w+=]{24,}  # a token, an identifier or base64
    | \S*(?:%[0-9A-Fa-f]{2}|\\+x[0-9A-Fa-f]{2}|&\#\w+;)\S*  # text in another encoding
    """,
    re.VERBOSE,
)
_REDACTED_RUN = re.compile(r"\0(?:[\W_]*\0)*")


def sanitize_error_message(message: str, request: Request) -> str:
    """Return one printable line of `message`, without credentials or words from `request`."""
    message = _STATUS_PREFIX.sub("", message[: 4 * MAX_MESSAGE_CHARACTERS])
    message = _UNICODE_ESCAPE.sub(lambda match: chr(int(match[1], 16)), message)
    message = re.sub(r"\\+[nrt]", " ", message)
    message = " ".join("".join(c if c.isprintable() else " " for c in message).split())
    message = _redact_echoes(_OPAQUE_TEXT.sub("\0", message), _get_request_words(request))
    message = _REDACTED_RUN.sub(REDACTED, message)
    if len(message) > MAX_MESSAGE_CHARACTERS:
        return message[: MAX_MESSAGE_CHARACTERS - 1] + "…"
    return message


def _redact_echoes(message: str, request_words: str | None) -> str:
    words = [word.casefold() for word in _WORD.findall(message)]
    is_echo = [
        word not in _ERROR_VOCABULARY
        and (request_words is None or _is_in_request(word, request_words))
        for word in words
    ]
    for start in range(len(words) - _ECHO_WORD_COUNT + 1 if request_words else 0):
        end = start + _ECHO_WORD_COUNT
        if f" {' '.join(words[start:end])} " in (request_words or ""):
            is_echo[start:end] = [True] * _ECHO_WORD_COUNT
    flags = iter(is_echo)
    return _WORD.sub(lambda match: "\0" if next(flags) else match[0], message)


def _is_in_request(word: str, request_words: str) -> bool:
    """Match substrings, because an echo can be truncated or joined to the upstream's own words."""
    if len(word) < 3 and word.isascii():
        return f" {word}" in request_words
    size = min(len(word), 6 if word.isascii() else 2)
    return any(word[i : i + size] in request_words for i in range(len(word) - size + 1))


def _get_request_words(request: Request) -> str | None:
    """Return the request's words joined by spaces, or None if it cannot be searched."""
    sources = [request, request.original] if request.original else [request]
    values = [value for s in sources for name, value in s.fields.items() if name != "model"]
    if sum(map(len, values)) > MAX_SEARCHED_BYTES:
        return None
    try:
        text = " ".join(part for v in values for part in _iterate_text(msgspec.json.decode(v)))
    except msgspec.MsgspecError, UnicodeError, RecursionError:
        return None
    # Tool arguments are JSON inside a string, and have escapes of their own.
    text = _UNICODE_ESCAPE.sub(lambda match: chr(int(match[1], 16)), text)
    return f" {' '.join(_WORD.findall(text)).casefold()} "


def _iterate_text(value: object) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            yield from _iterate_text(item)
    else:
        yield str(value)
