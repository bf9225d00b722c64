"""Formats a validation error so that it names the key, the value and the fix."""

import re
from collections.abc import Iterator
from difflib import get_close_matches
from types import UnionType
from typing import Annotated, Any, TypeAliasType, get_args, get_origin

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from tierwise.core.settings import Settings

_SENSITIVE_KEY = re.compile(r"key|secret|password|token$|url|database|redis")


def format_validation_error(
    error: ValidationError, source: str, document: yaml.Node | None = None
) -> str:
    errors = error.errors()
    # pydantic also reports a list with invalid items as too short, which is misleading.
    causes = [
        entry
        for entry in errors
        if not any(e is not entry and e["loc"][: len(entry["loc"])] == entry["loc"] for e in errors)
    ]
    return "\n".join(
        _format_error(entry, error.title, source, document) for entry in causes or errors
    )


def _format_error(
    error: ErrorDetails, root_name: str, source: str, document: yaml.Node | None
) -> str:
    path = [step for step in error["loc"] if step != "[key]"]
    key = "".join(f"[{s}]" if isinstance(s, int) else f".{s}" for s in path).lstrip(".")
    line = _find_line_number(document, path)
    location = f"{source}:{line}" if line else source
    if error["type"] == "extra_forbidden":
        known_keys = _find_unused_keys(root_name, document, path[:-1])
        description = f"unknown key; {_suggest_key(str(path[-1]), known_keys)}"
    else:
        description = _describe_error(error)
    return ": ".join(filter(None, (location, key, description)))


def _describe_error(error: ErrorDetails) -> str:
    name = str(error["loc"][-1]) if error["loc"] else ""
    value = error["input"]
    if error["type"] == "missing":
        return "this key is required; add it"
    message = error["msg"].removeprefix("Value error, ")
    message = re.sub(r"^(Input|String|Tuple|Dictionary) should", "it should", message)
    message = re.sub(r"a valid dictionary( or instance of \w+)?", "a mapping of keys", message)
    message = message.replace("a valid tuple", "a list, such as [a, b]")
    if isinstance(value, dict | list):
        return message
    if isinstance(value, str) and re.fullmatch(r"[\d.,]+ ?%|\d+,\d+", value):
        message = "write a plain decimal with a point, such as 0.05 for 5%"
    value_text = "this value" if _SENSITIVE_KEY.search(name) else repr(value)[:80]
    return f"{value_text} is not allowed: {message}"


def _suggest_key(name: str, known_keys: set[str]) -> str:
    if name in ("key", "api_key") and "key_env" in known_keys:
        return "put the key in an environment variable, and name that with `key_env`"
    matches = get_close_matches(name.lower(), known_keys - {name}, 1, cutoff=0.7)
    return f"did you mean `{matches[0]}`?" if matches else "remove it, or check its indentation"


def _find_unused_keys(root_name: str, node: yaml.Node | None, path: list[str | int]) -> set[str]:
    """Return the keys that the mapping at `path` accepts and does not have yet."""
    types: list[Any] = [cls for cls in _iter_subclasses(Settings) if cls.__name__ == root_name]
    for step in path:
        _, node = _find_child(node, step)
        types = [child for parent in types for child in _get_child_types(parent, step)]
        # A signal's keys depend on its `type`.
        if type_node := _find_child(node, "type")[1]:
            types = _select_subclasses(types, str(type_node.value).lower()) or types
    keys = {key for cls in types for key in getattr(cls, "model_fields", ())}
    return {key for key in keys if _find_child(node, key)[0] is None}


def _get_child_types(parent: Any, step: str | int) -> Iterator[Any]:
    if field := getattr(parent, "model_fields", {}).get(step):
        yield from _unwrap_annotation(field.annotation)
    elif arguments := get_args(parent):
        yield from _unwrap_annotation(arguments[0 if isinstance(step, int) else -1])


def _unwrap_annotation(annotation: Any) -> Iterator[Any]:
    if isinstance(annotation, TypeAliasType):
        yield from _unwrap_annotation(annotation.__value__)
    elif get_origin(annotation) is Annotated:
        yield from _unwrap_annotation(get_args(annotation)[0])
    elif isinstance(annotation, UnionType):
        for member in get_args(annotation):
            yield from _unwrap_annotation(member)
    else:
        yield annotation


def _select_subclasses(bases: list[Any], type_name: str) -> list[type[Settings]]:
    return [
        cls
        for cls in _iter_subclasses(Settings)
        if any(base in cls.__mro__ for base in bases)
        and cls.__name__.lower() == type_name.replace("_", "")
    ]


def _iter_subclasses(settings: type[Settings]) -> Iterator[type[Settings]]:
    for subclass in settings.__subclasses__():
        yield subclass
        yield from _iter_subclasses(subclass)


def _find_child(node: yaml.Node | None, step: str | int) -> tuple[int | None, yaml.Node | None]:
    """Return the line number and the value of the key or index `step` in `node`."""
    if isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            if str(key.value).lower() == str(step).lower():
                return key.start_mark.line + 1, value
    elif isinstance(node, yaml.SequenceNode) and isinstance(step, int) and step < len(node.value):
        return node.value[step].start_mark.line + 1, node.value[step]
    return None, None


def _find_line_number(node: yaml.Node | None, path: list[str | int]) -> int | None:
    """Return the line number of the deepest element of `path` that is in the file."""
    line = None
    for step in path:
        child_line, node = _find_child(node, step)
        line = child_line or line
    return line
