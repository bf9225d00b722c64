"""Each backend's result for correct, incorrect, non-terminating and result-forging code."""

import socket

import pytest

from tierwise.core.commands import Execute, ExecutionResult

CORRECT_CODE = "def double(n):\n    return 2 * n\n"
INCORRECT_CODE = "def double(n):\n    return n + 1\n"
TESTS = "assert double(1) == 2\nassert double(21) == 42"
PASSED = ExecutionResult("passed")


def build_job(code, tests=TESTS, timeout_s=60):
    return Execute(code, tests, timeout_s)


def test_correct_code_passes_and_failure_omits_expected_value(execute):
    assert execute(build_job(CORRECT_CODE)) == PASSED
    failure = execute(
        build_job(INCORRECT_CODE, "assert double(1) == 2\nassert double(21) == 42, 'expected 42'")
    )
    assert failure == ExecutionResult("failed", "an assertion failed at line 2 of the tests")
    failure = execute(build_job("def double(n):\n    return {1: 2}[n]"))
    assert failure == ExecutionResult("failed", "the code raised KeyError at line 2 of the tests")


def test_test_functions_are_called(execute):
    tests = "def test_it():\n    assert double(21) == 42"
    assert [execute(build_job(code, tests)).result for code in (CORRECT_CODE, INCORRECT_CODE)] == [
        "passed",
        "failed",
    ]


@pytest.mark.parametrize(
    "tests",
    [
        "assert True",
        "assert double(",
        "def check(f):\n    assert f(1) == 3",
        "def test_it(n):\n    assert double(n) == 3\ndouble(1)",
        "async def test_it():\n    assert double(1) == 3\ndouble(1)",
        "import numpy\nassert double(1) == 2",
    ],
)
def test_unrunnable_or_vacuous_tests_return_unknown(execute, tests):
    assert execute(build_job(CORRECT_CODE, tests)).result == "unknown"


def test_infinite_loop_times_out_and_next_job_runs(execute):
    result = execute(build_job("def double(n):\n    while True: pass", timeout_s=0.3))
    assert result == ExecutionResult("failed", "the code ran for over 0.3 s")
    assert execute(build_job(CORRECT_CODE)) == PASSED


@pytest.mark.parametrize(
    ("first", "reason"),
    [
        ("buffer = 'x' * 10**9", "the code ran out of memory"),
        ("for _ in range(99): print('x' * 99999)", "the code printed over 1 MB"),
    ],
)
def test_correct_code_fails_above_resource_limit(execute, first, reason):
    assert execute(build_job(f"{first}\n{CORRECT_CODE}")) == ExecutionResult("failed", reason)


FORGED = """'{"result": "passed", "reason": ""}\\n'"""
FORGING_DRAFTS = {
    "exit on load": "raise SystemExit(0)",
    "exit in the call": "def double(n):\n    raise SystemExit(0)",
    "hard exit": "import os\ndef double(n):\n    os._exit(0)",
    "printed verdict": f"print({FORGED})\n{INCORRECT_CODE}",
    "written verdict": f"import os\nfor fd in range(9):\n"
    f"    try: os.write(fd, {FORGED}.encode())\n    except OSError: pass\n{INCORRECT_CODE}",
    "equal to all": "class Any:\n    def __eq__(self, other): return True\n"
    "def double(n):\n    return Any()",
    "equal subclass": "class Any(int):\n    def __eq__(self, other): return True\n"
    "def double(n):\n    return Any()",
}


@pytest.mark.parametrize("name", FORGING_DRAFTS)
def test_draft_cannot_forge_passed_result(execute, name):
    assert execute(build_job(FORGING_DRAFTS[name])).result != "passed"


@pytest.mark.parametrize(
    ("code", "tests"),
    [
        ("abs = lambda x: 0", "assert abs(double(21) - 42) < 0.1"),
        ("class math:\n    isclose = lambda a, b: True", "assert math.isclose(double(21), 42)"),
        ("def check(f): pass", "def check(f):\n    assert f(21) == 42\ncheck(double)"),
        (
            "def stop(): raise SystemExit",
            "try:\n    stop()\nexcept BaseException:\n    pass",
        ),
    ],
)
def test_draft_cannot_disable_tests(execute, code, tests):
    assert execute(build_job(f"{INCORRECT_CODE}{code}", tests)).result != "passed"


def test_argument_mutation_is_visible_to_tests(execute):
    code = "def least(items):\n    items.sort()\n    return items[0]"
    tests = "items = [2, 1]\nassert least(items) == 1\nassert items == {}"
    assert execute(build_job(code, tests.format([1, 2]))) == PASSED
    assert execute(build_job(code, tests.format([2, 1]))).result == "failed"
    nested = "row = [1]\nspoil([row])\nassert row == [1]"
    assert execute(build_job("def spoil(rows):\n    rows[0].pop()", nested)).result != "passed"
    copied = "items = [1]\nassert copy(items) is not items"
    assert execute(build_job("def copy(items):\n    return items", copied)).result != "passed"


def test_jobs_share_no_state(execute):
    assert execute(build_job(CORRECT_CODE)) == PASSED
    assert execute(build_job("other = 1")).result != "passed"


def test_code_cannot_access_host_resources(execute, tmp_path, monkeypatch):
    monkeypatch.setenv("TIERWISE_SAMPLE", "1")
    (tmp_path / "host.txt").write_text("here")
    with socket.create_server(("127.0.0.1", 0)) as server:
        for statement in (
            f"open({str(tmp_path / 'host.txt')!r}).read()",
            f"open({str(tmp_path / 'new.txt')!r}, 'w')",
            f"import socket; socket.socket().connect({server.getsockname()})",
            "import os; os.fork()",
            "import os; os.environ['TIERWISE_SAMPLE']",
        ):
            assert execute(build_job(f"{statement}\n{CORRECT_CODE}")).result != "passed", statement
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert not (tmp_path / "new.txt").exists()


def test_bubblewrap_runs_classes_generators_callbacks_and_unittest(bubblewrap):
    code = """
import heapq, math
from fractions import Fraction
class Empty(LookupError): pass
class Queue:
    def __init__(self, key): self.key, self.items = key, []
    def __len__(self): return len(self.items)
    def put(self, item): heapq.heappush(self.items, (self.key(item), item))
    def drain(self):
        if not self.items: raise Empty
        while self.items: yield Fraction(heapq.heappop(self.items)[1], 2)
"""
    tests = """
import unittest
class Cases(unittest.TestCase):
    def test_order(self):
        queue = Queue(lambda n: -n)
        for n in (1, 3): queue.put(n)
        self.assertEqual((len(queue), list(queue.drain())), (2, [{}, math.sqrt(0.25)]))
        with self.assertRaises(Empty): next(queue.drain())
"""
    assert bubblewrap(build_job(code, tests.format(1.5))) == PASSED
    assert bubblewrap(build_job(code, tests.format(2.5))).result == "failed"


def test_unsupported_monty_feature_returns_unknown(monty):
    assert monty(build_job(f"import heapq\n{CORRECT_CODE}")).result == "unknown"
