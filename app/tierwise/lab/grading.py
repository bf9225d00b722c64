"""Grades a response against gold, or else by agreement with the last tier."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

from tierwise.comparison.compare import compare_by_rule
from tierwise.core.audit_records import Verdict
from tierwise.core.errors import UsageError
from tierwise.lab.traces import RecordedResponse, Trace
from tierwise.routing.route import Route

GradingSource = Literal["gold", "reference"]
_VERDICTS = {True: Verdict.AGREE, False: Verdict.DISAGREE, None: Verdict.MISSING}


def get_reference_name(route: Route) -> str:
    return ",".join(route.reference_models)


@dataclass(frozen=True)
class Grader:
    source: GradingSource
    route: Route

    @classmethod
    def from_traces(
        cls, traces: Sequence[Trace], route: Route, source: GradingSource | None = None
    ) -> Self:
        """Without `source`, grade against gold if at least half of the traces have it."""
        graded = len(cls("gold", route).filter_gradable(traces))
        if source == "gold" and not graded:
            raise UsageError("no row was graded against a gold answer; use --labels reference")
        return cls(source or ("gold" if 2 * graded >= len(traces) else "reference"), route)

    def filter_gradable(self, traces: Sequence[Trace]) -> list[Trace]:
        graded = [tier.model for tier in self.route.tiers if self.source == "gold"]
        return [
            trace
            for trace in traces
            if None not in [trace.answers[model].correct for model in graded]
        ]

    def grade_response(self, trace: Trace, recorded: RecordedResponse) -> bool | None:
        """Return whether the response is no loss, or None if there is no verdict."""
        verdict = self.get_verdict(trace, recorded)
        return None if verdict == Verdict.MISSING else verdict != Verdict.DISAGREE

    def get_verdict(self, trace: Trace, recorded: RecordedResponse) -> Verdict:
        """As in an audit, no verdict is `better` under `audit.metric: disagreement`."""
        if self.source == "gold":
            return _VERDICTS[recorded.correct]
        route, reference = self.route, trace.answers[self.route.last_model]
        if recorded is reference:
            return Verdict.AGREE
        if trace.reference == get_reference_name(route):
            is_credited = recorded.better and route.audit.metric == "regression"
            return Verdict.BETTER if is_credited else _VERDICTS[recorded.agrees]
        if not (recorded.has_content and reference.has_content):
            return Verdict.MISSING
        responses = recorded.to_response(trace), reference.to_response(trace)
        comparison = compare_by_rule(route.audit.compare, trace.to_request(), *responses)
        return Verdict.MISSING if comparison is None else comparison.verdict
