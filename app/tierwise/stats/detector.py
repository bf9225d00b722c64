"""Decides when to alert, when to resolve and when to raise the audit rate.

A Shiryaev-Roberts e-detector (Shin, Ramdas & Rinaldo, "E-detectors"). Each audit settles two
bets against the tolerance, one small and one large. While the tolerance holds, their mean
wealth grows by at most 1 per base audit in expectation, so the probability of a false alert within
n base audits is at most n / ALERT_THRESHOLD.

A bet on a signed loss may not exceed 1 / (1 + tolerance). Rules never find a response better,
and a larger bet detects a severe breach sooner, so that limit applies only after the first `better`
verdict. Where one can occur, this adds a one-time probability of a false alert before it.
"""

import math

from msgspec import Struct
from msgspec.structs import replace

from tierwise.core.audit_records import Verdict, get_loss

ALERT_THRESHOLD = 100_000
RESOLVE_THRESHOLD = 10_000
SURGE_MULTIPLIER = 8.0
MAX_SURGE_TOKENS = 3000.0  # audits that surges may spend beyond their steady allowance
TOKEN_REFILL_RATE = 1.25  # tokens earned per base audit
_LOW_BET_FRACTION, _HIGH_BET_FRACTION = 0.3, 0.8  # shares of the recovery wealth


class BreachDetector(Struct, frozen=True):
    breach: tuple[float, float] = (0.0, 0.0)  # wealth from betting on a rate above the tolerance
    recovery: tuple[float, float] = (0.0, 0.0)  # and on one below it, during an incident
    tokens: float = MAX_SURGE_TOKENS
    open: bool = False  # setting it opens an incident, and clearing it resolves the incident
    has_credit: bool = False  # a verdict has been `better`

    @property
    def evidence(self) -> float:
        """The mean breach wealth. The detector opens at `ALERT_THRESHOLD`."""
        return (self.breach[0] + self.breach[1]) / 2

    def get_surge_multiplier(self, tolerance: float) -> float:
        """Return the factor to apply to the base audit rate."""
        return SURGE_MULTIPLIER if self.evidence >= 10 / tolerance and self.tokens >= 1 else 1.0

    def skip_pending_audit(self, tolerance: float) -> BreachDetector:
        """Return a lower bound on the wealth after an audit whose outcome is not yet known.

        Until a verdict has been `better`, the audit counts as missing: a credit for each pending
        audit would erase the evidence against a workload that rules alone compare.
        """
        if not self.open:
            # An infinite surge adds no wealth, like an audit that has no verdict.
            verdict = Verdict.BETTER if self.has_credit else Verdict.MISSING
            return self.apply_audit(verdict, 1.0, math.inf, tolerance, label=True)
        recovery = (
            self.recovery[0] * (1 - _LOW_BET_FRACTION),
            self.recovery[1] * (1 - _HIGH_BET_FRACTION),
        )
        return replace(self, recovery=recovery)

    def apply_audit(
        self, verdict: Verdict, weight: float, surge: float, tolerance: float, label: bool = False
    ) -> BreachDetector:
        """Apply one audit, with the `weight`, `surge` and `label` of its stored `AuditSelection`.

        Apply audits in request order: disagreements take longer to judge, and so arrive in
        clumps that look like a breach. A missing verdict is a loss of 0 to alert and 1 to resolve.
        """
        # A training example is billed to learning. Audits in flight can make `tokens` negative.
        tokens = self.tokens + TOKEN_REFILL_RATE / surge - (not label)
        tokens = max(-MAX_SURGE_TOKENS, min(MAX_SURGE_TOKENS, tokens))
        has_credit = self.has_credit or verdict == Verdict.BETTER
        if self.open:
            gain = weight * (tolerance - get_loss(verdict)) / (1 - tolerance)
            recovery = (
                (self.recovery[0] + 1) * (1 + _LOW_BET_FRACTION * gain),
                (self.recovery[1] + 1) * (1 + _HIGH_BET_FRACTION * gain),
            )
            if sum(recovery) / 2 >= RESOLVE_THRESHOLD:
                return BreachDetector(tokens=tokens, has_credit=has_credit)
            return BreachDetector(self.breach, recovery, tokens, True, has_credit)
        gain = weight * ((0 if verdict == Verdict.MISSING else get_loss(verdict)) - tolerance)
        # No bet may lose more than half its wealth on one agreement.
        large_bet = 1 / (1 + tolerance) if self.has_credit else min(2, 0.5 / tolerance)
        breach = (
            (self.breach[0] + 1 / surge) * (1 + 0.5 * gain),
            (self.breach[1] + 1 / surge) * max(0.0, 1 + large_bet * gain),
        )
        is_open = sum(breach) / 2 >= ALERT_THRESHOLD
        return BreachDetector(breach, self.recovery, tokens, is_open, has_credit)
