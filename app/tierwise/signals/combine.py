"""Aggregates several signals' scores. A veto by any member applies."""

from statistics import fmean
from typing import Literal, Self

from pydantic import Field, model_validator

from tierwise.core.commands import Call, Flow
from tierwise.core.decision import Score
from tierwise.core.request import Request
from tierwise.core.response import ModelResponse
from tierwise.core.settings import Positive
from tierwise.signals.base import AnySignal, CompositeSignal, Signal


class Combine(CompositeSignal):
    type: Literal["combine"] = "combine"
    signals: tuple[AnySignal, ...] = Field(min_length=2)
    aggregate: Literal["mean", "min", "max"] = "mean"
    weights: tuple[Positive, ...] | None = None
    ignore_missing: bool = False

    @model_validator(mode="after")
    def _validate_weights(self) -> Self:
        if self.weights is not None and self.aggregate != "mean":
            raise ValueError("only `aggregate: mean` has `weights`: remove one of them")
        if self.weights is not None and len(self.weights) != len(self.signals):
            raise ValueError(f"give {len(self.signals)} `weights`, one for each signal")
        return self

    @property
    def members(self) -> tuple[Signal, ...]:
        return self.signals

    def assess_draft(
        self, call: Call, request: Request, response: ModelResponse
    ) -> Flow[tuple[Score, ModelResponse]]:
        scores, response = yield from self.assess_members(call, request, response)
        reasons = tuple(map(_format_score, self.signals, scores, strict=False))
        if scores[-1].veto:
            return Score.from_failure(*reasons), response
        values_by_index = {
            index: score.value for index, score in enumerate(scores) if score.value is not None
        }
        if not values_by_index or (len(values_by_index) < len(scores) and not self.ignore_missing):
            return Score(None, reasons), response
        weights = self.weights and [self.weights[index] for index in values_by_index]
        values = values_by_index.values()
        value = {"mean": fmean(values, weights), "min": min(values), "max": max(values)}
        return Score(value[self.aggregate], reasons), response


def _format_score(signal: Signal, score: Score) -> str:
    value = "unknown" if score.value is None else f"{score.value:.4g}"
    return f"{signal.type} {value}" + (f": {'; '.join(score.reasons)}" if score.reasons else "")
