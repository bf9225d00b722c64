"""Decodes JSON as loggers write it, and splits a stream of JSON values of any size."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

import msgspec

_CHUNK_LENGTH = 2**20  # characters
_MAX_TOKEN_LENGTH = 12  # characters of a literal or an escape that the end of a chunk may split
_DELIMITERS = re.compile(r"[\s,\[\]\ufeff]*")
_find_value = json.JSONDecoder(parse_int=str).raw_decode  # `int` limits the number of digits


class JsonStreamError(ValueError):
    def __init__(self, line: int, reason: str, is_truncated: bool = False) -> None:
        super().__init__(reason)
        self.line, self.is_truncated = line, is_truncated


def decode_json(text: str) -> Any:
    """Decode `text`, with `NaN` and `Infinity` as null, and a lone surrogate as U+FFFD."""
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError:
        normalized = json.dumps(json.loads(text, parse_constant=lambda _: None), ensure_ascii=False)
        return msgspec.json.decode(
            normalized.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        )


def split_json_values(
    buffer: str, file: TextIO, line: int, max_length: int
) -> Iterator[tuple[int, str]]:
    """Yield the line and text of each top-level value or array item in `buffer`, then `file`."""
    position = depth = 0
    while True:
        delimiters = _DELIMITERS.match(buffer, position)
        assert delimiters
        line += delimiters[0].count("\n")
        depth += delimiters[0].count("[") - delimiters[0].count("]")
        position = delimiters.end()
        try:
            end = _find_value(buffer, position)[1]
        except RecursionError:
            raise JsonStreamError(line, "it is nested too deeply") from None
        except json.JSONDecodeError as error:
            is_unterminated = error.msg.startswith("Unterminated string")
            if not is_unterminated and error.pos < len(buffer) - _MAX_TOKEN_LENGTH:
                line += buffer.count("\n", position, error.pos)
                raise JsonStreamError(line, error.msg) from None
            buffer, position = buffer[position:], 0
            if len(buffer) > max_length:
                raise JsonStreamError(line, f"a value exceeds {max_length} characters") from None
            if chunk := file.read(max(_CHUNK_LENGTH, len(buffer))):
                buffer += chunk
                continue
            if buffer or depth > 0:
                raise JsonStreamError(line, "the file ends inside a JSON value", True) from None
            return
        yield line, buffer[position:end]
        line += buffer.count("\n", position, end)
        position = end
