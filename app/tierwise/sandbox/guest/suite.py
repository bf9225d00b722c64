"""Runs tests of any style: bare assertions, `test_` functions or `unittest` cases."""

import builtins
import re
import sys
from collections.abc import Callable, Iterator
from importlib import import_module
from types import FunctionType, ModuleType, TracebackType
from typing import Any

from .verdicts import PASSED, TESTS_FILE, UNTESTED, GuestResult, classify_error


class _TestNamespace(dict[str, Any]):
    """Resolves a name to a Python built-in, or else to the draft's definition."""

    def __init__(self, tests: str, resolve_name: Callable[[str], Any]) -> None:
        super().__init__(vars(builtins))
        self._modules = set(re.findall(r"(?<![.\w])(\w+)\.\w", tests)) & sys.stdlib_module_names
        self._resolve_name = resolve_name
        self.used_draft = False

    def __missing__(self, name: str) -> Any:
        # Tests often rely on the draft's `import math`, but its `math.isclose` is untrusted.
        if name in self._modules:
            return import_module(name)
        value = self._resolve_name(name)
        self.used_draft = True
        return value


class _UnsupportedTestError(Exception):
    pass


def run_tests(tests: str, resolve_name: Callable[[str], Any]) -> GuestResult:
    try:
        program = compile(tests, TESTS_FILE, "exec")
    except SyntaxError, ValueError, RecursionError, MemoryError:
        return "unknown", "the tests are not valid Python"
    names = _TestNamespace(tests, resolve_name)
    module = sys.modules["__main__"] = ModuleType("__main__")
    vars(module)["__builtins__"] = names
    try:
        try:
            exec(program, vars(module))
        except SystemExit as stop:  # as `unittest.main()` ends
            if stop.code:
                return "failed", "the tests reported a failure"
        for test in _collect_tests(vars(module), tests):
            if hasattr(test(), "send"):
                raise _UnsupportedTestError(
                    "the sandbox cannot run asynchronous or generator tests"
                )
    except _UnsupportedTestError as error:
        return "unknown", str(error)
    except BaseException as error:
        return classify_error(type(error), _find_test_line(error.__traceback__))
    return PASSED if names.used_draft else UNTESTED


def _collect_tests(namespace: dict[str, Any], tests: str) -> Iterator[Callable[[], object]]:
    unittest = sys.modules.get("unittest")
    for name, value in list(namespace.items()):
        if isinstance(value, FunctionType) and name.startswith("test"):
            if value.__code__.co_argcount == len(value.__defaults__ or ()):
                yield value
            elif len(re.findall(rf"\b{name}\b", tests)) == 1:
                raise _UnsupportedTestError("a test takes arguments, and nothing calls it")
        elif isinstance(value, type) and value.__module__ == "__main__":
            if unittest and issubclass(value, unittest.TestCase):
                yield unittest.defaultTestLoader.loadTestsFromTestCase(value).debug
            elif name.startswith("Test"):
                yield from (getattr(value(), m) for m in dir(value) if m.startswith("test"))


def _find_test_line(traceback: TracebackType | None) -> int | None:
    line = None
    while traceback:
        if traceback.tb_frame.f_code.co_filename == TESTS_FILE:
            line = traceback.tb_lineno
        traceback = traceback.tb_next
    return line
