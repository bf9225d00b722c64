"""Traces: a task with each model's response, one JSON object per line."""

import math
from collections.abc import Callable, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from tierwise.core.commands import ExecutionResult, Outcome
from tierwise.core.errors import RequestError, UsageError
from tierwise.core.files.table_files import (
    InvalidRow,
    format_location,
    normalize_column_name,
    read_table,
)
from tierwise.core.response import LOGPROB_FLOOR, FinishReason, ModelResponse, ToolCall, Usage
from tierwise.core.tokens import estimate_tokens
from tierwise.features.stated_confidence import split_confidence
from tierwise.lab.tasks import EvaluationTask, LoadedRows, normalize_group_names, parse_task_fields

# A placeholder for traces with only a grade, so that the draft is not invalid as empty.
UNRECORDED_TEXT = "(not recorded)"

TokenCount = Annotated[int, Meta(ge=0, le=10**9)]
NonNegativeFloat = Annotated[float, Meta(ge=0, le=1e9)]
Probability = Annotated[float, Meta(ge=0, le=1.001)]  # sources round upwards


class RecordedResponse(Struct, frozen=True, omit_defaults=True, gc=False):
    """A field is None if it was not recorded."""

    text: str | None = None
    correct: bool | None = None  # against the gold answer
    agrees: bool | None = None  # with the trace's reference
    prompt_tokens: TokenCount | None = None
    completion_tokens: TokenCount | None = None
    mean_logprob: float | None = None
    cost_usd: NonNegativeFloat | None = None
    latency_s: NonNegativeFloat | None = None
    answer_prob: Probability | None = None
    self_check_prob: Probability | None = None
    logprobs: tuple[float, ...] | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    refusal: str | None = None
    finish: FinishReason = "stop"
    samples: tuple[RecordedResponse, ...] = ()  # further responses to the request, in order
    checks: tuple[tuple[str, RecordedResponse], ...] = ()  # a signal's other calls, by digest
    runs: tuple[tuple[str, ExecutionResult], ...] = ()  # code executions, by digest
    better: bool = False  # the judge preferred it to the reference's, so `agrees` is False

    @classmethod
    def from_outcome(cls, outcome: Outcome) -> RecordedResponse:
        response, usage = outcome.response, outcome.usage
        assert response
        return cls(
            text=response.text,
            prompt_tokens=usage.prompt,
            completion_tokens=usage.completion,
            mean_logprob=response.mean_logprob,
            cost_usd=outcome.cost_usd,
            latency_s=round(outcome.latency_s, 4),
            logprobs=response.logprobs,
            tool_calls=response.tool_calls,
            refusal=response.refusal,
            finish=response.finish,
        )

    @property
    def has_content(self) -> bool:
        return self.text is not None or bool(self.tool_calls)

    def get_usage(self, task: EvaluationTask) -> Usage:
        prompt, completion = self.prompt_tokens, self.completion_tokens
        if prompt is None:
            prompt = task.to_request().estimated_tokens
        if completion is None:
            completion = math.ceil(estimate_tokens(self.text or " "))
        return Usage(prompt, completion)

    def to_response(self, task: EvaluationTask, model: str = "") -> ModelResponse:
        text = (self.text or "") if self.has_content else UNRECORDED_TEXT
        logprobs, usage = self._get_logprobs(), self.get_usage(task)
        return ModelResponse(
            text, self.tool_calls, self.refusal, self.finish, logprobs, usage, model
        )

    def find_served_sample(self, served: ModelResponse) -> RecordedResponse:
        """Return the sample that a vote served, or else this response."""
        samples = (self, *self.samples) if self.samples else ()
        return next((sample for sample in samples if sample._matches_response(served)), self)

    def _matches_response(self, served: ModelResponse) -> bool:
        # A signal may have stripped the trailing confidence line.
        text = (self.text or "").rstrip()
        is_same_text = text == served.text.rstrip() or split_confidence(text)[0] == served.text
        return is_same_text and self.tool_calls == served.tool_calls

    def _get_logprobs(self) -> tuple[float, ...] | None:
        # A single value stays one token: averaging copies of it would break ties by rounding.
        if self.logprobs:
            known_values = self.logprobs
        elif self.mean_logprob is not None:
            known_values = (self.mean_logprob,)
        elif self.answer_prob is not None:
            known_values = (math.log(self.answer_prob) if self.answer_prob else LOGPROB_FLOOR,)
        else:
            return None
        return tuple([min(max(logprob, LOGPROB_FLOOR), 0.0) for logprob in known_values])


class Trace(EvaluationTask, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    answers: dict[str, RecordedResponse]
    reference: str | None = None  # the model that `agrees` is about


def read_traces(path: Path, models: Sequence[str] = ()) -> LoadedRows[Trace]:
    """Read traces. With `models`, keep only their responses, and require all of them."""
    present_models: dict[str, None] = {}

    def parse_row(values: dict[str, Any]) -> Trace:
        responses = _extract_responses(values)
        present_models.update(dict.fromkeys(responses))
        parsed_responses = {
            model: _parse_response(model, responses.get(model)) for model in models or responses
        }
        reference = values.get("reference")
        trace = Trace(
            **parse_task_fields(values),
            answers=parsed_responses,
            reference=reference and str(reference),
        )
        if trace.chat:
            trace.to_request()  # validates the request while its line number is known
        return trace

    try:
        return _load_traces(path, parse_row)
    except UsageError:
        for model in models:
            if present_models and model not in present_models:
                suggestion = "".join(
                    f"; did you mean {name}?"
                    for name in get_close_matches(model, present_models, 1)
                )
                known_values = ", ".join(present_models)
                raise UsageError(
                    f"{path} has no model {model!r}, only {known_values}{suggestion}"
                ) from None
        raise


def _load_traces(path: Path, parse_row: Callable[[dict[str, Any]], Trace]) -> LoadedRows[Trace]:
    traces, parse_errors = [], []
    for row in read_table(path, ["answers"]):
        try:
            if isinstance(row, InvalidRow):
                raise ValueError(row.reason)
            traces.append(parse_row(row.values))
        except (ValueError, RequestError, RecursionError) as error:
            parse_errors.append(f"{format_location(path, row)}: {error}")
    if not traces:
        raise UsageError("\n".join([f"{path} has no usable row", *parse_errors[:3]]))
    return LoadedRows(normalize_group_names(traces), parse_errors)


def _extract_responses(values: dict[str, Any]) -> dict[str, Any]:
    samples = values.get("samples")
    if isinstance(samples, list) and samples and isinstance(samples[0], dict):
        return {str(values.get("model", "model")): samples[0] | {"samples": samples[1:]}}
    responses = values.get("answers")
    if not isinstance(responses, dict) or not responses:
        raise ValueError("it has no `answers`; `tierwise eval` collects them")
    return responses


def _parse_response(model: str, recorded: object) -> RecordedResponse:
    if not recorded or not isinstance(recorded, dict):
        raise ValueError(f"it has no answer from {model}")
    try:
        fields = {normalize_column_name(key): value for key, value in recorded.items()}
        return msgspec.convert(fields, RecordedResponse, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(f"the answer of {model}: {error}") from None


def reprice_trace(trace: Trace, prices: Mapping[str, tuple[float, float]]) -> Trace:
    """Recompute costs from `prices`, in USD per million input and output tokens."""

    def reprice_response(
        recorded: RecordedResponse, price: tuple[float, float]
    ) -> RecordedResponse:
        usage = recorded.get_usage(trace)
        cost = (usage.prompt * price[0] + usage.completion * price[1]) / 1e6
        return replace(
            recorded,
            cost_usd=cost,
            samples=tuple(reprice_response(sample, price) for sample in recorded.samples),
        )

    responses = {
        name: reprice_response(sample, prices[name]) if name in prices else sample
        for name, sample in trace.answers.items()
    }
    return replace(trace, answers=responses)
