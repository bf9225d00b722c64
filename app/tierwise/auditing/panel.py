"""The reference responses to one request, and verdicts against them."""

from collections import Counter
from random import Random

from tierwise.comparison.compare import compare_responses, strip_choice_metadata
from tierwise.comparison.control import run_control
from tierwise.core.audit_records import ComparisonResult, Verdict
from tierwise.core.commands import Call, CallPurpose, Flow, Outcome, ParallelCalls
from tierwise.core.decision import AttemptReason
from tierwise.core.request import Request
from tierwise.core.response import ModelResponse
from tierwise.features.validity import get_invalid_reason
from tierwise.routing.route import Route

# A retry cannot succeed if the reference rejects the request itself.
_NON_RETRYABLE_STATUSES = (400, 404, 413, 422)


class ReferenceSet:
    """Calls each reference at most once, and only when a verdict needs it.

    `random` orders the judge's pairs. Without it, or under `audit.metric: disagreement`,
    verdicts are symmetric and never `better`.
    """

    def __init__(
        self,
        route: Route,
        request: Request,
        known: dict[str, Outcome],
        random: Random | None = None,
    ) -> None:
        self._route = route
        self._request = request
        self._random = random if route.audit.metric == "regression" else None
        self._cached_results: dict[tuple[ModelResponse, ...], ComparisonResult] = {}
        self.outcomes = {model: known[model] for model in route.reference_models if model in known}
        self.is_retryable = False
        self.used_judge = False

    @property
    def primary_response(self) -> ModelResponse | None:
        """The first valid response, in the order of the route's references."""
        for model in self._route.reference_models:
            response = self.outcomes[model].response if model in self.outcomes else None
            if response and not get_invalid_reason(response, self._build_call(model)):
                return response
        return None

    def judge_response(self, response: ModelResponse) -> Flow[ComparisonResult]:
        """Return the majority's verdict. Responses with equal content share one comparison."""
        key = strip_choice_metadata(response)
        if key not in self._cached_results:
            yield from self._call_references()
            results = []
            for model in self._route.reference_models:
                results.append((yield from self._compare_with_reference(response, model)))
            self._cached_results[key] = _select_majority(results)
        return self._cached_results[key]

    def check_judge(self) -> Flow[bool | None]:
        """Return whether the judge detects a damaged copy of the primary response."""
        if (reference := self.primary_response) is None:
            return None
        judge, rubric = self._route.judge_model, self._route.audit.compare.rubric
        return (yield from run_control(judge, self._request, reference, rubric))

    def measure_noise(self) -> Flow[ComparisonResult | None]:
        """Compare a second response of the first reference as if it were a draft."""
        call = self._build_call(self._route.reference_models[0])
        outcome: Outcome = yield call
        if outcome.response is None or get_invalid_reason(outcome.response, call):
            return None
        return (yield from self.judge_response(outcome.response))

    def _build_call(self, model: str) -> Call:
        return Call(model, self._request, CallPurpose.REFERENCE)

    def _call_references(self) -> Flow[None]:
        models = [model for model in self._route.reference_models if model not in self.outcomes]
        if models:
            outcomes = yield ParallelCalls(tuple(map(self._build_call, models)))
            self.outcomes.update(zip(models, outcomes, strict=True))

    def _compare_with_reference(
        self, response: ModelResponse, model: str
    ) -> Flow[ComparisonResult]:
        outcome = self.outcomes[model]
        if outcome.response is None:
            failure = outcome.failure
            assert failure
            self.is_retryable |= failure.status not in _NON_RETRYABLE_STATUSES
            return ComparisonResult(
                Verdict.MISSING, "reference", f"{model} failed: {failure.safe_summary}"
            )
        match get_invalid_reason(outcome.response, self._build_call(model)):
            case AttemptReason.REFUSED:
                return ComparisonResult(Verdict.DISAGREE, "refusal", f"{model} refused to answer")
            case str(invalid_reason):
                self.is_retryable = True
                return ComparisonResult(
                    Verdict.MISSING, "reference", f"the answer of {model} was {invalid_reason}"
                )
        route = self._route
        result = yield from compare_responses(
            route.audit.compare,
            self._request,
            response,
            outcome.response,
            route.judge_model,
            self._random,
        )
        self.is_retryable |= result.verdict == Verdict.MISSING
        self.used_judge |= result.by == "judge" and result.verdict != Verdict.MISSING
        return result


def _select_majority(results: list[ComparisonResult]) -> ComparisonResult:
    """Select the median loss. A tie takes the larger loss."""
    counts = Counter(result.verdict for result in results)
    if 2 * counts[Verdict.BETTER] > len(results):
        verdict = Verdict.BETTER
    elif 2 * (counts[Verdict.AGREE] + counts[Verdict.BETTER]) > len(results):
        verdict = Verdict.AGREE
    elif 2 * counts[Verdict.DISAGREE] >= len(results):
        verdict = Verdict.DISAGREE
    else:
        verdict = Verdict.MISSING
    return next(result for result in results if result.verdict == verdict)
