"""The runner inside bubblewrap: one process for the tests, and one for the draft."""

import json
import os
import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, BinaryIO, NoReturn

from .bridge import CapturedOutput, RpcBridge
from .confinement import ProcessLimits
from .suite import run_tests
from .verdicts import (
    EXITED,
    OUTPUT_LIMIT_EXCEEDED,
    GuestResult,
    check_builtin_shadowing,
    classify_error,
    encode_result,
)


def main() -> None:
    confinement = ProcessLimits()
    from_tests, to_draft = os.pipe()
    from_draft, to_tests = os.pipe()
    # The fork comes before the job is read, so the draft's memory never holds the tests.
    if os.fork() == 0:
        for descriptor in (0, 1, 2, to_draft, from_draft):
            os.close(descriptor)
        _run_draft_process((os.fdopen(from_tests, "rb"), os.fdopen(to_tests, "wb")), confinement)
    os.close(from_tests)
    os.close(to_tests)
    _exit_with_result(
        _run_test_process((os.fdopen(from_draft, "rb"), os.fdopen(to_draft, "wb")), confinement)
    )


def _run_draft_process(pipes: tuple[BinaryIO, BinaryIO], confinement: ProcessLimits) -> NoReturn:
    module = sys.modules["solution"] = ModuleType("solution")

    def load_code(code: str) -> list[str]:
        exec(compile(code, "<draft>", "exec"), vars(module))
        return list(vars(module))

    def terminate(result: GuestResult) -> NoReturn:
        if result == OUTPUT_LIMIT_EXCEEDED:
            bridge.send_message(["output_limit"])
        os._exit(1)

    sys.stdout, sys.stderr = (output := CapturedOutput(terminate)), CapturedOutput(terminate)
    operations: dict[str, Callable[..., Any]] = {
        "confine": confinement.apply_limits,
        "load": load_code,
        "name": vars(module).__getitem__,
    }
    bridge = RpcBridge(pipes, operations, terminate, output.drain_buffer)
    try:
        bridge.serve_requests()
    finally:
        terminate(EXITED)


def _run_test_process(pipes: tuple[BinaryIO, BinaryIO], confinement: ProcessLimits) -> GuestResult:
    guards: dict[str, Callable[..., Any]] = {
        "getattr": partial(_access_public_attribute, getattr),
        "setattr": partial(_access_public_attribute, setattr),
    }
    bridge = RpcBridge(pipes, guards, _exit_with_result)
    os.write(1, b"ready\n")
    job = json.loads(sys.stdin.readline())
    sys.stdout, sys.stderr = CapturedOutput(_exit_with_result), CapturedOutput(_exit_with_result)
    try:
        confinement.apply_limits(job["timeout_s"], job["memory_mb"])
        bridge.call_remote("confine", job["timeout_s"], job["memory_mb"])
    except (OSError, ValueError) as error:
        return "unknown", f"the limits could not be set: {error}"
    try:
        defined_names = bridge.call_remote("load", job["code"])
    except Exception as error:
        return classify_error(type(error), None)
    tests = job["tests"]
    return check_builtin_shadowing(defined_names, tests) or run_tests(
        tests, partial(bridge.call_remote, "name")
    )


def _access_public_attribute(
    access: Callable[..., Any], target: object, name: str, *value: object
) -> Any:
    """Most objects expose frames and globals, so allow only objects that the tests define."""
    if type(target).__module__ != "__main__" or type(name) is not str or name.startswith("_"):
        raise AttributeError(name)
    return access(target, name, *value)


def _exit_with_result(result: GuestResult) -> NoReturn:
    os.write(1, encode_result(result))
    os._exit(0)
