"""The execution signal, from a prompt and a draft to an attempt."""

import pytest

from benchmarks.signals.execution import iterate_solutions, run_attempt
from tests.support.recorded import load_recorded_rows
from tierwise.core.commands import Outcome, run_flow
from tierwise.core.request import Request
from tierwise.core.response import ModelResponse
from tierwise.routing.cascade import Gate, try_tier
from tierwise.signals.execution import Execution

PROMPT = '''Complete this:
```python
import math

def root(n):
    """
    >>> root(9)
    3
    >>> print(root(16), "x")
    4 x
    >>> root(-1)
    Traceback (most recent call last):
    ValueError: negative
    """
```'''


def run_draft(prompt, draft, execute):
    request = Request.from_messages([{"role": "user", "content": prompt}])
    flow = try_tier(Gate("small", Execution(timeout_s=60), 0.0), request)
    return run_flow(flow, lambda call: Outcome(ModelResponse(draft)), execute)


@pytest.mark.parametrize(
    ("draft", "reason"),
    [
        ("    return math.isqrt(n)", "accepted"),
        ("Here:\r\n```py\r\ndef root(n):\r\n    return math.isqrt(n)\r\n```\r\nDone.", "accepted"),
        ("```\ndef root(n): return math.isqrt(n)\n```\nUse:\n```\nroot(x)\n```", "accepted"),
        ("    return math.isqrt(abs(n))", "check_failed"),
        ("    return 3", "check_failed"),
        ("All tests passed.", "check_failed"),
    ],
)
def test_draft_is_checked_against_prompt_doctests(execute, draft, reason):
    assert run_draft(PROMPT, draft, execute).reason == reason


def test_prompt_code_does_not_substitute_for_draft(execute):
    prompt = "Tidy this:\n```python\ndef one():\n    '''\n    >>> one()\n    1\n    '''\n"
    assert run_draft(f"{prompt}    return 1\n```", "```\nx = 0\n```", execute).reason != "accepted"


def test_score_is_unknown_without_tests_or_sandbox():
    untested = run_draft("Write a parser.", "x = 1", lambda job: pytest.fail("nothing to run"))
    assert untested.score.reasons == ("the request has no tests, and its prompt no doctests",)
    assert (
        untested.reason == run_draft(PROMPT, "    return math.isqrt(n)", None).reason == "no_score"
    )


def get_accepted_flags(pairs, execute):
    return [
        run_attempt(row, a["text"], execute, tests=True).reason == "accepted" for row, a in pairs
    ]


def test_humaneval_serves_passing_solutions_and_no_failing_one(execute):
    pairs = list(iterate_solutions(load_recorded_rows("extras/humaneval")))
    failing = get_accepted_flags([pair for pair in pairs if not pair[1]["correct"]], execute)
    passing = get_accepted_flags([pair for pair in pairs if pair[1]["correct"]][::4], execute)
    assert failing == [False] * 19
    assert sum(passing) >= 0.95 * len(passing)
