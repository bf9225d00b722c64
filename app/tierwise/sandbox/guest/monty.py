"""The runner for hosts without namespaces: Monty, an interpreter with no access to the system.

The draft and the tests each get a session. Only plain data passes between them.
"""

import ast
import json
import os
import re
import sys
from typing import Any

from pydantic_monty import (
    Monty,
    MontyError,
    MontyRuntimeError,
    MontySession,
    MontySyntaxError,
    ResourceLimits,
)

from .verdicts import (
    EXITED,
    MAX_OUTPUT_SIZE,
    OUTPUT_LIMIT_EXCEEDED,
    PASSED,
    UNTESTED,
    GuestResult,
    check_builtin_shadowing,
    classify_error,
    encode_result,
    find_identifiers,
)

UNSUPPORTED = ("unknown", "the code or its tests need more of Python than the monty sandbox has")
_SCALAR_TYPES = (type(None), bool, int, float, complex, str, bytes)
# Proxies a draft function in the test session, and replicates its mutations of lists.
_PROXY_FACTORY_SOURCE = """
def _create_proxy(name):
    def call(*arguments, **keywords):
        value, changes = _draft(name, arguments, keywords)
        for index, items in changes:
            arguments[index].clear()
            arguments[index].extend(items)
        return value
    return call
"""


def main() -> None:
    with Monty(min_processes=2, max_processes=2) as pool:
        while True:
            os.write(1, b"ready\n")
            if not (line := sys.stdin.readline()):
                return
            os.write(1, encode_result(_run_job(pool, **json.loads(line))))


def _run_job(pool: Monty, code: str, tests: str, timeout_s: float, memory_mb: int) -> GuestResult:
    limits: ResourceLimits = {
        "max_memory": memory_mb << 20,
        "max_feed_duration_secs": timeout_s + 1,  # if the proxy's timeout fails
        "max_suspensions": 1_000_000,
    }
    try:
        calls = _generate_test_calls(tests)
    except SyntaxError, ValueError, RecursionError, MemoryError:
        return "unknown", "the tests are not valid Python"
    if calls is None:
        return UNSUPPORTED
    with pool.checkout(limits=limits) as session, pool.checkout(limits=limits) as test_session:
        draft = _DraftSession(session)
        try:
            session.feed_run(code, print_callback=draft.record_output)
        except MontyError as error:
            return draft.failure or _classify_monty_error(error, None)
        defined_names = re.findall(r"(?m)^(?:def +|class +|(?=\w+ *=))(\w+)", code)
        if shadowing := check_builtin_shadowing(defined_names, tests):
            return shadowing
        used_names = sorted(set(defined_names) & find_identifiers(tests))
        try:
            test_session.feed_run(
                _PROXY_FACTORY_SOURCE
                + "".join(f"{name} = _create_proxy({name!r})\n" for name in used_names)
            )
            test_session.feed_run(
                tests + calls,
                external_lookup={"_draft": draft.call_function},
                print_callback=draft.record_output,
            )
        except MontyError as error:
            frames = error.traceback() if isinstance(error, MontyRuntimeError) else []
            lines = [frame.line for frame in frames if frame.filename == frames[0].filename]
            return draft.failure or _classify_monty_error(error, lines[-1] if lines else None)
        return draft.failure or (PASSED if draft.was_called else UNTESTED)


def _generate_test_calls(tests: str) -> str | None:
    """Return code that calls each `test_` function; None if a test cannot be run that way."""
    calls = ""
    tree = ast.parse(tests)
    if any(map(_compares_identity, ast.walk(tree))):
        return None
    for node in tree.body:
        if not getattr(node, "name", "").lower().startswith("test"):
            continue
        if not isinstance(node, ast.FunctionDef):
            return None
        if len(node.args.args) == len(node.args.defaults):
            calls += f"\n{node.name}()"
        elif len(re.findall(rf"\b{node.name}\b", tests)) == 1:
            return None
    return calls


def _compares_identity(node: ast.AST) -> bool:
    """Every value arrives as a copy, so `is not` would always hold."""
    return isinstance(node, ast.Compare) and any(
        isinstance(operator, ast.Is | ast.IsNot) and not isinstance(other, ast.Constant)
        for operator, other in zip(node.ops, node.comparators, strict=True)
    )


class _DraftSession:
    def __init__(self, session: MontySession) -> None:
        self._session = session
        self._output_size = 0
        self.was_called = False
        # Stored separately from the raised exception, which the tests may catch.
        self.failure: GuestResult | None = None

    def record_output(self, stream: str, text: str) -> None:
        self._output_size += len(text)
        if self._output_size > MAX_OUTPUT_SIZE:
            raise self._record_failure(OUTPUT_LIMIT_EXCEEDED)

    def call_function(
        self, name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> list[Any]:
        """Return the function's value, and the new items of each list that it mutated."""
        self.was_called = True
        inputs = [arguments, keywords]
        if not _is_plain_data(inputs):
            raise self._record_failure(UNSUPPORTED)
        try:
            value, inputs_after = self._session.feed_run(
                f"[{name}(*_inputs[0], **_inputs[1]), _inputs]",
                inputs={"_inputs": inputs},
                print_callback=self.record_output,
            )
        except MontyRuntimeError as error:
            if isinstance(cause := error.exception(), Exception):
                raise cause from None
            raise self._record_failure(EXITED) from None
        except MontyError:
            raise self._record_failure(EXITED) from None
        changes = [
            (index, after)
            for index, (before, after) in enumerate(zip(arguments, inputs_after[0], strict=False))
            if repr(before) != repr(after)
        ]
        # Any other mutation would be invisible to the tests, which may assert its absence.
        is_replicable = all(
            _is_flat_list(arguments[index]) and _is_flat_list(after) for index, after in changes
        )
        if not (
            is_replicable and _is_plain_data(value) and repr(inputs_after[1]) == repr(keywords)
        ):
            raise self._record_failure(UNSUPPORTED)
        return [value, changes]

    def _record_failure(self, result: GuestResult) -> Exception:
        self.failure = self.failure or result
        return RuntimeError(result[1])


def _is_flat_list(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, _SCALAR_TYPES) for item in value)


def _is_plain_data(value: object) -> bool:
    if isinstance(value, dict):
        return all(map(_is_plain_data, value.items()))
    if isinstance(value, list | tuple | set | frozenset):
        return all(map(_is_plain_data, value))
    return isinstance(value, _SCALAR_TYPES)


def _classify_monty_error(error: MontyError, line: int | None) -> GuestResult:
    if not isinstance(error, MontyRuntimeError | MontySyntaxError):
        return EXITED
    cause = error.exception()
    # A name or method that Monty lacks looks the same as a bug in the draft.
    if isinstance(cause, NotImplementedError | AttributeError | NameError):
        return UNSUPPORTED
    return classify_error(type(cause), line)
