"""The cascade's scores, attempts and decision for a request."""

from enum import StrEnum

from msgspec import Struct

from tierwise.core.commands import Outcome
from tierwise.core.response import ModelResponse


class AttemptReason(StrEnum):
    """Why a tier served a request, or did not.

    Stored reason fields are typed `str`, since older rows hold retired codes such as `pinned`.
    """

    ACCEPTED = "accepted"
    LOW_SCORE = "low_score"
    NO_SCORE = "no_score"
    CHECK_FAILED = "check_failed"
    DRAFT_FAILED = "draft_failed"
    REFUSED = "refused"
    EMPTY = "empty"
    TRUNCATED = "truncated"
    MALFORMED = "malformed"
    TOO_FEW_CHOICES = "too_few_choices"
    GATE_FAILED = "gate_failed"
    ABSTAINED = "abstained"
    MAX_HOLD = "max_hold"
    PREFLIGHT = "preflight"
    NO_LOGPROBS = "no_logprobs"
    WARM_CACHE = "warm_cache"
    UNSUPPORTED = "unsupported"
    LEARNING = "learning"
    UNCERTIFIED = "uncertified"
    BYPASSED = "bypassed"
    OBSERVE = "observe"
    BYPASS = "bypass"
    BREACH = "breach"
    BLIND = "blind"
    STATEFUL = "stateful"
    UNAUDITABLE = "unauditable"
    CACHED = "cached"
    DIRECT = "direct"


class Score(Struct, frozen=True):
    """Confidence from 0 to 1. Unknown is None, never zero."""

    value: float | None
    # Stored in the ledger, and may be sent to a later tier. They may name a tool or a field that
    # the request declares, and contain no other user or model text.
    reasons: tuple[str, ...] = ()
    veto: bool = False  # a failed check, which rejects the draft at any threshold

    @classmethod
    def from_unknown(cls, reason: str) -> Score:
        return cls(None, (reason,))

    @classmethod
    def from_failure(cls, *reasons: str) -> Score:
        return cls(0.0, reasons, veto=True)

    def meets_threshold(self, threshold: float) -> bool:
        return self.value is not None and not self.veto and self.value >= threshold


class Attempt(Struct, frozen=True):
    """One tier's result for a request. `outcome` is None if the tier was skipped."""

    tier: str
    reason: str  # an `AttemptReason`, or a retired code in a stored request
    outcome: Outcome | None = None
    score: Score | None = None
    threshold: float | None = None
    added_tokens: int = 0  # to the client's prompt, by a template or a rejected draft

    @property
    def response(self) -> ModelResponse | None:
        return self.outcome.response if self.outcome else None


class Decision(Struct, frozen=True):
    """The client receives the last attempt's response or error."""

    attempts: tuple[Attempt, ...]
    cheap: bool  # a gate accepted it

    @property
    def served(self) -> Attempt:
        return self.attempts[-1]
