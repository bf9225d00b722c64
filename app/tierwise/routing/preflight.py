"""Skips a tier when the prompt predicts that its draft will be rejected."""

from typing import Self

from pydantic import model_validator

from tierwise.core.audit_records import FeatureVector
from tierwise.core.decision import AttemptReason
from tierwise.core.request import Request
from tierwise.core.settings import Proportion, Settings
from tierwise.features.extraction import PROMPT_FEATURE_NAMES, extract_prompt_features
from tierwise.features.weights import FeatureWeights
from tierwise.stats.logistic import compute_sigmoid
from tierwise.tiers.base import Tier


class Preflight(Settings):
    prompt: FeatureWeights
    bias: float
    floor: Proportion  # the minimum acceptance probability at which a draft is generated

    @model_validator(mode="after")
    def _validate_features(self) -> Self:
        self.prompt.validate_names(PROMPT_FEATURE_NAMES)
        return self

    def get_skip_reason(self, tier: Tier, request: Request) -> AttemptReason | None:
        return AttemptReason.PREFLIGHT if self.skips_request(request) else None

    def skips_request(self, request: Request) -> bool:
        return self.rejects_prompt(extract_prompt_features(request))

    def rejects_prompt(self, prompt: FeatureVector) -> bool:
        total = self.prompt.compute_dot_product(PROMPT_FEATURE_NAMES, prompt)
        return total is not None and compute_sigmoid(self.bias + total) < self.floor
