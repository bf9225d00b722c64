"""The tier that gets its drafts from a configured model."""

from msgspec import Struct
from msgspec.structs import replace

from tierwise.core.commands import Call, Flow
from tierwise.signals.base import Signal
from tierwise.tiers.base import Draft


class ModelTier(Struct, frozen=True):
    name: str
    signal: Signal  # determines what the call requests, such as logprobs or several samples

    is_local = False

    @property
    def requires_logprobs(self) -> bool:
        return self.signal.requires_logprobs()

    def generate_draft(self, call: Call, threshold: float | None) -> Flow[Draft]:
        call = self.signal.prepare_call(call, threshold)
        if (first_tokens := self.signal.get_scored_token_limit()) is not None:
            call = _enable_early_release(call, first_tokens)
        return Draft(call, (yield from self.signal.generate_draft(call)))


def _enable_early_release(call: Call, first_tokens: int) -> Call:
    """Release a streamed draft after `first_tokens`, unless validation needs all of it.

    With no token to score, the certificate has counted invalid drafts as losses.
    """
    request = call.request
    is_structured = not {"tools", "response_format"}.isdisjoint(request.options)
    if (
        (is_structured and first_tokens)
        or request.choices > 1
        or request.requests_logprobs
        or request.constraints.features
    ):
        return call
    return replace(call, first_tokens=first_tokens)
