"""Executes the calls of one example from the cache, or upstream within the spend cap."""

from collections import Counter

from tierwise.core.commands import Call, Failure, FailureKind, Outcome
from tierwise.lab.collecting.budget import SPEND_CAP_FAILURE, EvaluationBudget
from tierwise.lab.replay import compute_call_digest
from tierwise.runtime.executor import CommandExecutor, SandboxExecutor

_MAX_REPEATS = 1000  # of one call in one example, such as a vote's samples


class ExampleExecutor(CommandExecutor):
    """`copy_index` counts earlier copies of the request, so that each gets drafts of its own."""

    def __init__(
        self, budget: EvaluationBudget, execute: SandboxExecutor | None, copy_index: int
    ) -> None:
        super().__init__({}, execute=execute)
        self.is_over_budget = False
        self.failures: list[tuple[str, Failure]] = []  # each with its model
        self._budget, self._first_repeat_index = budget, copy_index * _MAX_REPEATS
        self._repeat_counts: Counter[str] = Counter()

    async def _execute_call(self, call: Call) -> Outcome:
        if self.is_over_budget:
            return Outcome(failure=SPEND_CAP_FAILURE)
        self._repeat_counts[digest := compute_call_digest(call)] += 1
        repeat_index = self._first_repeat_index + self._repeat_counts[digest]
        outcome = await self._budget.execute_call(call, repeat_index)
        if outcome is None:
            self.is_over_budget = True
            return Outcome(failure=SPEND_CAP_FAILURE)
        if outcome.failure and outcome.failure.kind != FailureKind.UNSUPPORTED:
            self.failures.append((call.model, outcome.failure))
        return outcome
