"""A small decision tree over features, which a person can read in its gate file."""

from collections.abc import Mapping

from tierwise.core.settings import Settings


class DecisionTree(Settings):
    """Each branch is another tree, or log-odds."""

    feature: str
    up_to: float
    then: DecisionTree | float
    otherwise: DecisionTree | float

    def collect_features(self) -> set[str]:
        branches = (
            branch for branch in (self.then, self.otherwise) if isinstance(branch, DecisionTree)
        )
        return {self.feature}.union(*(branch.collect_features() for branch in branches))

    def predict_log_odds(self, values: Mapping[str, float | None]) -> float | None:
        """Return None if a feature on the path is missing."""
        value = values.get(self.feature)
        if value is None:
            return None
        branch = self.then if value <= self.up_to else self.otherwise
        return branch.predict_log_odds(values) if isinstance(branch, DecisionTree) else branch
