"""A set of audits by verdict, and the rates that follow from it."""

from msgspec import Struct
from msgspec.structs import astuple

from tierwise.stats import intervals
from tierwise.stats.intervals import Estimate, RegressionEstimate, WeightedCount


class VerdictCounts(Struct, frozen=True):
    """Each field is named after its verdict."""

    agree: WeightedCount = WeightedCount()
    disagree: WeightedCount = WeightedCount()
    missing: WeightedCount = WeightedCount()
    better: WeightedCount = WeightedCount()

    def __add__(self, other: VerdictCounts) -> VerdictCounts:
        return VerdictCounts(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    @property
    def audit_count(self) -> int:
        return self.agree.count + self.disagree.count + self.missing.count + self.better.count

    def estimate_disagreement(self) -> Estimate | None:
        """Estimate the share of responses that were worse or better."""
        different = self.disagree + self.better
        return intervals.estimate_disagreement(self.agree, different, self.missing)

    def estimate_regression(self, *, is_signed: bool) -> RegressionEstimate | None:
        return intervals.estimate_regression(
            self.agree, self.disagree, self.missing, self.better, is_signed=is_signed
        )
