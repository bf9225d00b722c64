"""Skips the tiers that do not support a request, or whose drafts could not be served."""

from collections.abc import Container, Mapping
from typing import Protocol

from msgspec import Struct

from tierwise.core.commands import Call, Failure, FailureKind, Flow, Outcome
from tierwise.core.decision import Attempt, AttemptReason, Decision
from tierwise.core.request import Request
from tierwise.tiers.base import Tier

_RESEND_HINT = "Send the whole conversation as 'input', without 'previous_response_id'."


class ModelCapabilities(Protocol):
    def get_unsupported_reason(self, call: Call, /) -> str | None: ...

    def supports_logprobs(self, request: Request, /) -> bool: ...


class Eligibility(Struct, frozen=True):
    """The `Selector` for one request's hard constraints."""

    models: Mapping[str, ModelCapabilities]
    is_auditable: bool
    stateful_tiers: Container[str] = ()  # would store a response that the last tier cannot continue

    def get_skip_reason(self, tier: Tier, request: Request) -> AttemptReason | None:
        if not self._supports_request(tier, request):
            return AttemptReason.UNSUPPORTED
        if not self.is_auditable:
            return AttemptReason.UNAUDITABLE
        if tier.name in self.stateful_tiers:
            return AttemptReason.STATEFUL
        if tier.requires_logprobs and not (
            request.requests_logprobs or self.models[tier.name].supports_logprobs(request)
        ):
            return AttemptReason.NO_LOGPROBS
        return None

    def _supports_request(self, tier: Tier, request: Request) -> bool:
        if not tier.is_local:
            return not self.models[tier.name].get_unsupported_reason(Call(tier.name, request))
        constraints = request.constraints
        return not (constraints.features or constraints.effect) and constraints.signed_by is None


def reject_request(last_model: str, request: Request, reason: str) -> Flow[Decision]:
    """Fail a request that the last tier does not support: no draft could escalate or be audited."""
    message = f"{reason} {_RESEND_HINT}" if request.constraints.stored_at else reason
    outcome = Outcome(failure=Failure(FailureKind.UNSUPPORTED, message, 400))
    return Decision((Attempt(last_model, AttemptReason.UNSUPPORTED, outcome),), cheap=False)
    yield
