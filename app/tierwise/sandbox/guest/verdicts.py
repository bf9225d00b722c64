"""Execution results. Their reasons contain no value from the tests."""

import builtins
import json
import re

GuestResult = tuple[str, str]

PASSED = ("passed", "")
UNTESTED = ("unknown", "the tests never use the draft's code")
EXITED = ("failed", "the code exited before the tests ended")
MAX_OUTPUT_SIZE = 1 << 20
OUTPUT_LIMIT_EXCEEDED = ("failed", "the code printed over 1 MB")
TESTS_FILE = "<tests>"


def encode_result(result: GuestResult) -> bytes:
    return json.dumps({"result": result[0], "reason": result[1]}).encode() + b"\n"


def classify_error(error_type: type[BaseException], line: int | None) -> GuestResult:
    """An error's message may quote an expected value, so only its built-in type is named."""
    name = next(base.__name__ for base in error_type.__mro__ if base in vars(builtins).values())
    location = f" at line {line} of the tests" if line else ""
    if issubclass(error_type, ImportError):
        return "unknown", f"the sandbox lacks a module that is imported{location}"
    if issubclass(error_type, MemoryError):
        return "failed", "the code ran out of memory"
    if issubclass(error_type, AssertionError):
        return "failed", f"an assertion failed{location}"
    return "failed", f"the code raised {name}{location}"


def find_identifiers(tests: str) -> set[str]:
    return set(re.findall(r"(?<![.\w])\w+", tests))


def check_builtin_shadowing(defined_names: list[str], tests: str) -> GuestResult | None:
    """`abs` in a test may be Python's or the draft's, and either choice can pass bad code."""
    used_names = find_identifiers(tests)
    for name in defined_names:
        if name in used_names and name in vars(builtins) and not name.startswith("_"):
            return "unknown", f"the draft redefines the built-in `{name}`, which the tests use"
    return None
