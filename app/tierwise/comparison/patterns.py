"""Regular expressions from the configuration, which RE2 runs in time linear in the text."""

from functools import lru_cache
from typing import Annotated, Any

from pydantic import AfterValidator
lazy import re2


def find_matches(pattern: str, text: str) -> list[str]:
    """Return each match, or its first group if `pattern` has groups."""
    compiled = _compile_pattern(pattern)
    return [match.group(min(1, compiled.groups)) or "" for match in compiled.finditer(text)]


@lru_cache(maxsize=256)
def _compile_pattern(pattern: str) -> Any:
    options = re2.Options()
    options.log_errors = False
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        raise ValueError(
            f"write a regular expression in RE2 syntax, which has no look-around or "
            f"back-references ({error.args[0].decode()})"
        ) from None


def _validate_pattern(pattern: str) -> str:
    _compile_pattern(pattern)
    return pattern


Re2Pattern = Annotated[str, AfterValidator(_validate_pattern)]
