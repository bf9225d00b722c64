"""Reads provider keys from the environment, and redacts them from error messages and output."""

import os
import re
from collections.abc import Iterable

from tierwise.config.models import HEADER_VARIABLE, Model
from tierwise.core.errors import UsageError

# Local servers accept placeholders such as `x`, whose redaction would corrupt ordinary text.
_MIN_SECRET_LENGTH = 6
_SECRET_HEADER_NAME = re.compile("auth|key|token|secret|cookie|password")


def read_key(name: str, model: Model) -> str | None:
    if model.key_env is None or model.auth_method != "key":
        return None
    key = os.environ.get(model.key_env, "").strip()
    if not key:
        raise UsageError(
            f"models.{name}.key_env: the environment variable {model.key_env} is not set; "
            "export it, or write `key_env: null` if the server needs no key"
        )
    if not (key.isascii() and key.isprintable()):
        raise UsageError(f"models.{name}.key_env: {model.key_env} has non-ASCII or control bytes")
    return key


def read_headers(name: str, model: Model) -> dict[str, str]:
    """Return `model.headers`, with each `${VARIABLE}` replaced by its value."""

    def read_variable(reference: re.Match[str]) -> str:
        value = os.environ.get(reference[1], "").strip()
        if value and value.isascii() and value.isprintable():
            return value
        problem = "has non-ASCII or control bytes" if value else "is not set"
        raise UsageError(
            f"models.{name}.headers: the environment variable {reference[1]} {problem}"
        )

    return {key: HEADER_VARIABLE.sub(read_variable, value) for key, value in model.headers.items()}


def list_secret_variables(model: Model) -> list[str]:
    names = HEADER_VARIABLE.findall(" ".join(model.headers.values()))
    if model.auth_method != "key":
        names += model.preset["secret_variables"]
    return [*names, model.key_env] if model.key_env else names


def list_secrets(model: Model) -> list[str]:
    """Return the values of the model's variables, and of headers that are named as credentials."""
    literals = (value for key, value in model.headers.items() if _SECRET_HEADER_NAME.search(key))
    return [
        *(os.environ.get(variable, "").strip() for variable in list_secret_variables(model)),
        *(value.rpartition(" ")[2] for value in literals),
    ]


class Redactor:
    def __init__(self, keys: Iterable[str | None]) -> None:
        secrets = sorted({k for k in keys if k and len(k) >= _MIN_SECRET_LENGTH}, key=len)
        # JSON may write a slash as `\/`.
        patterns = [re.escape(key).replace("/", r"\\?/") for key in reversed(secrets)]
        self._pattern = re.compile("|".join(patterns)) if secrets else None

    def __call__(self, text: str) -> str:
        return self._pattern.sub("[redacted]", text) if self._pattern else text
