"""Decodes the values of a row, which CSV and many loggers store as text."""

import ast
import re
import warnings
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import msgspec

from tierwise.core.files.json_text import decode_json
from tierwise.lab.logs.records import JsonObject

_CONTAINER_START = re.compile(r"""\s*(?:\[\s*)*(?:\{\s*\\*["']|\[\s*["']|\{\s*\}|\[\s*\])|"[\[{]""")
_UNIX_TIME = re.compile(r"\d{9,19}(?:\.\d*)?")
_MAX_UNIX_SECONDS = 1e11  # a larger value is in milliseconds, microseconds or nanoseconds
_MAX_LITERAL_LENGTH = 2**20  # characters; Python's parser needs far more memory than JSON's
# The error values of Excel, Google Sheets and LibreOffice, in English and the commonest locales.
_SPREADSHEET_ERROR = re.compile(
    r"#[¡¿]?(?:DIV/0|NULL|NULO|NUL|NUM|NAME|NOM|NOME|NOMBRE|NAAM|REF|RIF|VALUE|VALEUR|VALOR|VALORE"
    r"|WERT|ZAHL|BEZUG|WAARDE|GETAL|VERW|LEEG|DEEL/0|ДЕЛ/0|ЗНАЧ|ССЫЛКА|ИМЯ|ЧИСЛО|ПУСТО|ERROR"
    r"|SPILL|CALC|FIELD|BLOCKED|CONNECT|UNKNOWN|BUSY|PYTHON|TIMEOUT|EXTERNAL)[!?]"
    r"|#(?:N/[ABD]|NV|Н/Д|GETTING_DATA)|#{5,}|(?:Err|Fehler):[57]\d\d"
)


def check_cell(name: str, value: Any) -> None:
    """Raise ValueError if `value` is what a spreadsheet saves for a formula that failed."""
    if isinstance(value, str) and _SPREADSHEET_ERROR.fullmatch(value.strip()):
        raise ValueError(f"`{name}` is the spreadsheet error {value.strip()}")


def get_first_value(values: JsonObject, *names: str) -> Any:
    for name in names:
        if (value := values.get(name)) is not None and value != "":
            return value
    return None


def decode_cell(value: Any) -> Any:
    """Decode text that holds a JSON object or array. Any other `value` is returned unchanged."""
    if not isinstance(value, str) or not _CONTAINER_START.match(value):
        return value
    try:
        return decode_cell(decode_json(value))
    except ValueError:
        # pandas writes a nested value to CSV as a Python literal.
        if len(value) <= _MAX_LITERAL_LENGTH:
            with (
                suppress(ValueError, SyntaxError, TypeError, MemoryError),
                warnings.catch_warnings(action="ignore", category=SyntaxWarning),  # bad escapes
            ):
                return msgspec.json.decode(msgspec.json.encode(ast.literal_eval(value)))
        return value


def decode_object(value: Any, name: str) -> JsonObject:
    """Decode the JSON object in the field `name`. A missing one is empty."""
    decoded = decode_cell(value)
    if decoded is None or decoded in ("", "null"):
        return {}
    if not isinstance(decoded, dict):
        raise ValueError(f"`{name}` is not a complete JSON object")
    return decoded


def parse_token_count(value: Any, name: str) -> int:
    with suppress(msgspec.ValidationError):
        if 0 <= (count := msgspec.convert(value or 0, int, strict=False)) <= 10**9:
            return count
    raise ValueError(f"`{name}` is not a token count: {str(value)[:40]!r}")


def parse_timestamp(value: Any) -> float:
    """Parse Unix time or ISO 8601, which is in UTC unless it has an offset."""
    text = str(value).strip()
    if _UNIX_TIME.fullmatch(text):
        seconds = float(text)
        while seconds >= _MAX_UNIX_SECONDS:
            seconds /= 1000
        return seconds
    moment = datetime.fromisoformat(text.removesuffix(" UTC"))
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
