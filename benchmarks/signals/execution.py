"""The execution signal on recorded HumanEval solutions, in each sandbox that works here."""

import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from tests.support.recorded import load_recorded_rows
from tierwise.core.commands import Execute, ExecutionResult, Outcome, run_flow
from tierwise.core.decision import Attempt
from tierwise.core.request import Request, RequestExtension
from tierwise.core.response import ModelResponse
from tierwise.routing.cascade import Gate, try_tier
from tierwise.sandbox import open_blocking_sandbox
from tierwise.sandbox.backends import BACKENDS
from tierwise.signals.execution import Execution

Row = dict[str, Any]


def iterate_solutions(rows: list[Row]) -> Iterator[tuple[Row, Row]]:
    return (
        (row, response) for row in rows for response in row["answers"].values() if response["text"]
    )


def run_attempt(
    row: Row, text: str, execute: Callable[[Execute], ExecutionResult], *, tests: bool
) -> Attempt:
    request = Request.from_messages([{"role": "user", "content": row["prompt"]}])
    if tests:
        request = replace(
            request, extension=RequestExtension(f"{row['test']}\ncheck({row['entry_point']})")
        )
    flow = try_tier(Gate("small", Execution(), 1.0), request)
    return run_flow(flow, lambda call: Outcome(ModelResponse(text)), execute)


def measure_backend(
    rows: list[Row], execute: Callable[[Execute], ExecutionResult], *, tests: bool
) -> str:
    served: Counter[bool] = Counter()
    total: Counter[bool] = Counter()
    durations_ms = []
    for row, response in iterate_solutions(rows):
        started_at = time.perf_counter()
        reason = run_attempt(row, response["text"], execute, tests=tests).reason
        durations_ms.append(1000 * (time.perf_counter() - started_at))
        served[response["correct"]] += reason == "accepted"
        total[response["correct"]] += 1
    return (
        f"served {served[True]}/{total[True]} passing and {served[False]}/{total[False]} failing; "
        f"back to back, median {statistics.median(durations_ms):.1f} ms, "
        f"95th percentile {statistics.quantiles(durations_ms, n=20)[-1]:.1f} ms"
    )


def main() -> None:
    rows = load_recorded_rows("extras/humaneval")
    with_doctests = [row for row in rows if ">>>" in row["prompt"]]
    for backend in BACKENDS:
        with open_blocking_sandbox([backend]) as execute:
            print(f"{backend.name}, tests:", measure_backend(rows, execute, tests=True))
            print(
                f"{backend.name}, doctests:", measure_backend(with_doctests, execute, tests=False)
            )


if __name__ == "__main__":
    main()
