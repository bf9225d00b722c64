"""Scores a draft by running its Python against the request's tests."""

from typing import Annotated, Literal

from pydantic import Field

from tierwise.core.commands import Call, Execute, ExecutionResult, Flow
from tierwise.core.decision import Score
from tierwise.core.request import Request
from tierwise.core.response import ModelResponse
from tierwise.core.settings import Positive
from tierwise.signals.base import Signal
from tierwise.signals.execution.code_extraction import build_program
from tierwise.signals.execution.doctests import extract_assertions

MAX_SOURCE_LENGTH = 1_000_000


class Execution(Signal):
    type: Literal["execution"] = "execution"
    timeout_s: Annotated[Positive, Field(le=60)] = 3.0
    memory_mb: Annotated[int, Field(ge=64, le=16_384)] = 256

    def runs_code(self) -> bool:
        return True

    def assess_draft(
        self, call: Call, request: Request, response: ModelResponse
    ) -> Flow[tuple[Score, ModelResponse]]:
        if response.tool_calls:
            return Score.from_unknown("the draft is a tool call, not code"), response
        tests = request.extension.tests or extract_assertions(request.question)
        if not tests:
            return Score.from_unknown(
                "the request has no tests, and its prompt no doctests"
            ), response
        if max(len(tests), len(response.text)) > MAX_SOURCE_LENGTH:
            return Score.from_unknown("the draft or its tests are over 1 MB"), response
        code = build_program(request.question, response.text)
        execution: ExecutionResult = yield Execute(code, tests, self.timeout_s, self.memory_mb)
        match execution.result:
            case "passed":
                source = "request's tests" if request.extension.tests else "prompt's doctests"
                return Score(1.0, (f"the {source} passed",)), response
            case "failed":
                return Score.from_failure(execution.reason), response
            case "unknown":
                return Score.from_unknown(execution.reason), response
