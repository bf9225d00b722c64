"""Scores a draft by its length and mean logprob, with no further call.

The method and the pinned coefficients, fitted on MATH-500, are confgate's.
"""

import math
from typing import Literal, Self

from msgspec.structs import replace
from pydantic import model_validator

from tierwise.core.commands import Call
from tierwise.core.decision import Score
from tierwise.core.request import Request
from tierwise.core.response import ModelResponse
from tierwise.core.settings import Positive, Settings
from tierwise.signals.base import Signal
from tierwise.signals.logprob import NO_LOGPROBS
from tierwise.stats.logistic import compute_logit, compute_sigmoid

# A higher cap saves nothing, and some models reject a limit above their own.
MAX_TOKEN_CAP = 4096

# Mean, scale and weight for tokens; the same for mean logprob; then the bias.
PINNED_COEFFICIENTS = {
    "qwen2.5-1.5b": (575.292, 260.330, -1.520137, -0.118859, 0.063121, 0.919003, -0.187077),
    "qwen2.5-7b": (560.426, 243.694, -1.957304, -0.051525, 0.023675, 0.969341, 1.717458),
    "smollm2-1.7b": (425.870, 279.522, -1.868966, -0.140200, 0.059546, 0.676540, -1.922326),
    "gemma-2-2b": (407.508, 219.455, -1.244849, -0.203258, 0.107078, 1.191848, -1.671435),
    "olmo-2-1b": (549.364, 325.418, -1.636942, -0.141956, 0.072519, 0.705836, -2.093918),
}


class RegressionTerm(Settings):
    """One standardised feature of a logistic regression."""

    mean: float
    scale: Positive
    weight: float

    def compute_contribution(self, value: float) -> float:
        return self.weight * (value - self.mean) / self.scale


class FreeGateFit(Settings):
    tokens: RegressionTerm
    mean_logprob: RegressionTerm | None = None  # None in a gate fitted on length alone
    bias: float


def _build_pinned_fit(coefficients: tuple[float, ...]) -> FreeGateFit:
    tokens, mean_logprob = (
        RegressionTerm(mean=mean, scale=scale, weight=weight)
        for mean, scale, weight in (coefficients[:3], coefficients[3:6])
    )
    return FreeGateFit(tokens=tokens, mean_logprob=mean_logprob, bias=coefficients[6])


_PINNED_FITS = {
    name: _build_pinned_fit(coefficients) for name, coefficients in PINNED_COEFFICIENTS.items()
}


class FreeGate(Signal):
    type: Literal["free_gate"] = "free_gate"
    pin: str | None = None
    fit: FreeGateFit | None = None

    @model_validator(mode="after")
    def _validate_fit_source(self) -> Self:
        if self.pin is not None and self.pin not in PINNED_COEFFICIENTS:
            raise ValueError(f"set `pin` to one of {', '.join(PINNED_COEFFICIENTS)}")
        if self.pin and self.fit:
            raise ValueError("give either `pin` or `fit`, not both")
        return self

    @property
    def _effective_fit(self) -> FreeGateFit | None:
        return _PINNED_FITS[self.pin] if self.pin else self.fit

    def get_untrained_reason(self) -> str | None:
        return (
            None
            if self._effective_fit
            else f"add `pin:` ({', '.join(PINNED_COEFFICIENTS)}) or a fitted `file:`"
        )

    def requires_logprobs(self) -> bool:
        return bool(self._effective_fit and self._effective_fit.mean_logprob)

    def prepare_call(self, call: Call, threshold: float | None) -> Call:
        return replace(
            call, logprobs=True, max_tokens=self._compute_token_cap(threshold) or call.max_tokens
        )

    def _compute_token_cap(self, threshold: float | None) -> int | None:
        """Return the shortest length that is rejected even at a mean logprob of 0."""
        fit = self._effective_fit
        if threshold is None or fit is None or fit.tokens.weight >= 0:
            return None
        if fit.mean_logprob and fit.mean_logprob.weight < 0:
            return None
        max_log_odds = fit.bias + (
            fit.mean_logprob.compute_contribution(0) if fit.mean_logprob else 0
        )
        max_tokens = (
            fit.tokens.mean
            + (compute_logit(threshold) - max_log_odds) * fit.tokens.scale / fit.tokens.weight
        )
        return math.floor(max(max_tokens, 0)) + 1 if max_tokens < MAX_TOKEN_CAP else None

    def score_response(self, request: Request, response: ModelResponse) -> Score:
        if self._effective_fit is None:
            return Score.from_unknown("the gate is not fitted")
        value = self.predict_probability(response.token_count, response.mean_logprob)
        return NO_LOGPROBS if value is None else Score(value)

    def predict_probability(self, tokens: float, mean_logprob: float | None) -> float | None:
        fit = self._effective_fit
        if fit is None:
            return None
        log_odds = fit.bias + fit.tokens.compute_contribution(tokens)
        if fit.mean_logprob:
            if mean_logprob is None:
                return None
            log_odds += fit.mean_logprob.compute_contribution(mean_logprob)
        return compute_sigmoid(log_odds)
