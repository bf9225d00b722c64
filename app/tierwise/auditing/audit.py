"""Audits one sampled request, making the calls that serving it did not make."""

from functools import cached_property
from random import Random

from msgspec import Struct
from msgspec.structs import replace

from tierwise.auditing.examples import GradedDraft, build_training_example
from tierwise.auditing.panel import ReferenceSet
from tierwise.comparison.classes import compute_response_class
from tierwise.core.audit_records import (
    AuditResult,
    AuditSelection,
    BaselineSample,
    ComparisonResult,
    DraftExample,
    PlanVersion,
    ShadowTrial,
    Verdict,
)
from tierwise.core.commands import Call, FailureKind, Flow, Outcome, T
from tierwise.core.decision import Attempt, AttemptReason, Decision
from tierwise.core.request import Request
from tierwise.core.response import ModelResponse
from tierwise.routing.cascade import Gate, try_tier
from tierwise.routing.certificate import UNGROUPED
from tierwise.routing.plan import Plan, build_gates
from tierwise.routing.prompting import build_tier_request
from tierwise.routing.route import Route, TierSettings
from tierwise.signals.router import Router, get_feature_extractor
from tierwise.signals.ungated import Ungated
from tierwise.stats.saving import compute_net_saving
from tierwise.tiers.base import is_training_input


class AuditSample(Struct, frozen=True):
    request: Request
    decision: Decision
    selection: AuditSelection
    stamp: PlanVersion
    group: str = UNGROUPED
    content_hash: int | None = None


class AuditOutput(Struct, frozen=True):
    result: AuditResult
    # By model, for review. They contain user text, so they expire with it.
    drafts: dict[str, ModelResponse]
    references: dict[str, ModelResponse]
    reasons: dict[str, str] = {}  # by tier, for each draft of an example that is worse or better


def run_audit(route: Route, plan: Plan, sample: AuditSample, uniform: float) -> Flow[AuditOutput]:
    """`plan` is the current plan, and `uniform` a fresh draw from [0, 1)."""
    session = _AuditSession(route.replace_signals(plan.taught), plan, sample, uniform)
    audit_result, cost = yield from _measure_cost(session.build_result())
    retry = session.reference_set.is_retryable and Verdict.MISSING in audit_result.verdicts
    drafts = {
        tier: attempt.response for tier, attempt in session.attempts.items() if attempt.response
    } | session.judged_drafts
    references = {
        model: o.response for model, o in session.reference_set.outcomes.items() if o.response
    }
    last = session.reference_set.outcomes.get(route.last_model)
    audit_result = replace(
        audit_result,
        cost_usd=cost,
        retry=retry,
        reference_failed=Verdict.MISSING in audit_result.verdicts and _is_outage(last),
        draft_failures=session.draft_failures,
    )
    return AuditOutput(audit_result, drafts, references, session.reasons)


def _is_outage(outcome: Outcome | None) -> bool:
    """Return whether a call failed because of its model, and not because of the request."""
    failure = outcome.failure if outcome else None
    return bool(
        failure
        and failure.kind != FailureKind.UNSUPPORTED
        and failure.status not in (400, 413, 422)
    )


def attach_baseline(
    audit_result: AuditResult, baseline: BaselineSample, reference_caches: bool
) -> AuditResult:
    """Certification then prices the request as status does, not by the audit's own cache."""
    example = audit_result.label
    if example and baseline.measured:
        example = replace(example, last_usd=baseline.measured.get_total(reference_caches))
    return replace(audit_result, baseline=baseline, label=example)


def build_abandoned_result(
    stamp: PlanVersion,
    selection: AuditSelection,
    tier: str | None,
    score: float | None,
    reason: str,
) -> AuditResult:
    """Return the result of a sample that cannot be audited. `tier` is None unless cheap."""
    comparison = ComparisonResult(Verdict.MISSING, "abandoned", reason) if tier else None
    return AuditResult(stamp, selection, comparison, tier, score)


class _AuditSession:
    """Shares drafts and verdicts between a sample's audit, shadow trial and training example."""

    def __init__(self, route: Route, plan: Plan, sample: AuditSample, uniform: float) -> None:
        self._route, self._plan, self._sample = route, plan, sample
        # Every other draw derives from `uniform`, so equal arguments give an equal audit.
        self._uniform, self._random = uniform, Random(uniform)
        decision = sample.decision
        served_outcome = None if decision.cheap else decision.served.outcome
        self._served_outcome = (
            served_outcome if served_outcome and served_outcome.response else None
        )
        # A reference responds to the client's original request, with no template or draft.
        reusable_outcome = None if decision.served.added_tokens else self._served_outcome
        known_outcomes = {decision.served.tier: reusable_outcome} if reusable_outcome else {}
        self.reference_set = ReferenceSet(route, sample.request, known_outcomes, self._random)
        # A draft with no score may have been truncated by its gate's token cap.
        draft_attempts = decision.attempts if decision.cheap else decision.attempts[:-1]
        self.attempts = {
            attempt.tier: attempt for attempt in draft_attempts if _is_complete_attempt(attempt)
        }
        self._costs: dict[str, float] = {}
        self.draft_failures: dict[str, str] = {}
        self.judged_drafts: dict[str, ModelResponse] = {}
        self.reasons: dict[str, str] = {}

    @cached_property
    def _gates(self) -> tuple[Gate, ...]:
        return build_gates(self._route, self._plan.certificate, self._sample.group)

    def build_result(self) -> Flow[AuditResult]:
        sample, plan = self._sample, self._plan
        audit_result = AuditResult(sample.stamp, sample.selection)
        if sample.decision.cheap:
            audit_result = yield from self._record_verdict(audit_result, sample.decision.served)
        is_current_campaign = sample.stamp.campaign == plan.stamp.campaign
        if is_current_campaign and sample.selection.label and self._route.mode != "bypass":
            # If a gate ran, the escalated requests alone would be a biased sample.
            is_gated = sample.decision.cheap or len(sample.decision.attempts) > 1
            if not is_gated and sample.decision.served.reason in (
                AttemptReason.OBSERVE,
                AttemptReason.BREACH,
                AttemptReason.BLIND,
            ):
                audit_result = yield from self._run_shadow_gates(audit_result)
            if sample.stamp.learning:
                audit_result = yield from self._record_example(audit_result)
        audit_result = yield from self._record_judge_use(audit_result)
        # Once gates serve, the relevant noise floor is that of the requests that they accept.
        is_relevant = audit_result.judgement or (audit_result.verdicts and not plan.certificate)
        if (
            is_relevant
            and self._uniform < plan.noise_rate
            and Verdict.MISSING not in audit_result.verdicts
        ):
            noise = yield from self.reference_set.measure_noise()
            audit_result = replace(audit_result, noise=noise.verdict if noise else None)
        return audit_result

    def _record_verdict(self, audit_result: AuditResult, attempt: Attempt) -> Flow[AuditResult]:
        comparison = yield from self._judge_attempt(attempt)
        score = attempt.score.value if attempt.score else None
        request, reference = self._sample.request, self.reference_set.primary_response
        return replace(
            audit_result,
            judgement=comparison,
            tier=attempt.tier,
            score=score,
            reference_class=compute_response_class(request, reference),
            response_class=compute_response_class(request, attempt.response),
        )

    def _record_judge_use(self, audit_result: AuditResult) -> Flow[AuditResult]:
        if not self.reference_set.used_judge:
            return audit_result
        control = None
        if self._random.random() < self._plan.control_rate:
            control = yield from self.reference_set.check_judge()
        return replace(audit_result, used_judge=True, control=control)

    def _judge_attempt(self, attempt: Attempt) -> Flow[ComparisonResult]:
        assert attempt.response
        return (yield from self.reference_set.judge_response(attempt.response))

    def _generate_draft(self, gate: Gate, previous: Attempt | None = None) -> Flow[Attempt]:
        attempt, cost = yield from _measure_cost(try_tier(gate, self._sample.request, previous))
        self._costs[gate.model] = cost
        failure = attempt.outcome.failure if attempt.outcome else None
        if failure and failure.kind != FailureKind.UNSUPPORTED:
            self.draft_failures[gate.model] = failure.safe_summary
        return attempt

    def _run_shadow_gates(self, audit_result: AuditResult) -> Flow[AuditResult]:
        """Run the suspended gates without serving their drafts."""
        gates = self._gates
        if not self._served_outcome or not (gates or self._plan.certificate):
            return audit_result
        baseline_usd, spent_usd = self._served_outcome.cost_usd, 0.0
        attempt = None
        for gate in gates:
            attempt = yield from self._generate_draft(gate, attempt)
            spent_usd += self._costs[gate.model]
            if attempt.score:
                self.attempts[gate.model] = attempt
            if attempt.reason == AttemptReason.ACCEPTED:
                assert attempt.score and attempt.score.value is not None
                comparison, cost = yield from _measure_cost(self._judge_attempt(attempt))
                audit_usd = cost + baseline_usd * (
                    self._route.last_model in self._route.reference_models
                )
                saving_usd = compute_net_saving(
                    baseline_cost=baseline_usd,
                    serving_cost=spent_usd,
                    audit_cost=audit_usd,
                    audit_rate=self._route.audit.get_base_rate(attempt.score.value),
                )
                if self._route.mode == "observe":
                    audit_result = yield from self._record_verdict(audit_result, attempt)
                trial = ShadowTrial(comparison.verdict, saving_usd, baseline_usd)
                return replace(audit_result, trial=trial)
        return replace(audit_result, trial=ShadowTrial(None, -spent_usd, baseline_usd))

    def _record_example(self, audit_result: AuditResult) -> Flow[AuditResult]:
        sample, candidates = self._sample, self._plan.candidates
        drafts: dict[str, GradedDraft] = {}
        for tier in self._route.cheap_tiers:
            if candidates is None or tier.model in candidates:
                drafts[tier.model] = yield from self._grade_tier(tier)
        # An outage is no evidence about a model's responses.
        if not any(draft.response for draft in drafts.values()):
            return audit_result
        last = self.reference_set.outcomes.get(self._route.last_model) or self._served_outcome
        example = build_training_example(
            sample.request,
            drafts,
            self.reference_set.primary_response,
            group=sample.group,
            last_usd=last.cost_usd if last and last.response else None,
            content_hash=sample.content_hash,
        )
        for name, draft in drafts.items():
            if draft.response and name in self.reasons and name != audit_result.tier:
                self.judged_drafts[name] = draft.response
        worse_tiers = tuple(
            name for name, draft in drafts.items() if draft.example.verdict == Verdict.DISAGREE
        )
        return replace(
            audit_result,
            label=example,
            reference_class=example.reference_class,
            worse_tiers=worse_tiers,
        )

    def _grade_tier(self, tier: TierSettings) -> Flow[GradedDraft]:
        """A draft that its tier's gate could never accept gets no verdict, and costs no judge."""
        extractor = get_feature_extractor(tier.signal)
        signal = extractor or tier.signal
        if signal is None or (signal.get_untrained_reason() and not extractor):
            return GradedDraft(DraftExample(is_failed=True))
        attempt = self.attempts.get(tier.model)
        # A router's members may have edited the served draft, and their scores are not kept.
        # A draft that was served ungated has no score from the tier's own signal.
        is_stale = extractor.signals if extractor else self._is_ungated(tier)
        # A certificate may serve an earlier fit of a taught signal.
        if attempt is None or is_stale or tier.model in self._plan.taught:
            attempt = yield from self._generate_draft(
                Gate(tier.model, signal, None, template=tier.template)
            )
            self.attempts.setdefault(tier.model, attempt)
        # A router alone makes no checks, so a draft made while serving cost only its own call.
        call_usd = attempt.outcome.cost_usd if extractor and attempt.outcome else None
        example = DraftExample(
            cost_usd=self._costs.get(tier.model, call_usd),
            is_failed=attempt.reason == AttemptReason.DRAFT_FAILED,
            is_training_copy=is_training_input(tier.signal, self._sample.request),
        )
        draft = GradedDraft(example, attempt.response)
        if attempt.score is None or attempt.score.veto:
            return draft
        if extractor:
            draft = yield from self._extract_features(extractor, tier, draft)
        else:
            draft = replace(draft, example=replace(example, score=attempt.score.value))
        if not draft.example.choices and draft.example.score is None:
            return draft
        assert draft.response
        comparison = yield from self.reference_set.judge_response(draft.response)
        if comparison.verdict in (Verdict.DISAGREE, Verdict.BETTER):
            self.reasons[tier.model] = comparison.reason or f"decided by: {comparison.by}"
        return replace(draft, example=replace(draft.example, verdict=comparison.verdict))

    def _is_ungated(self, tier: TierSettings) -> bool:
        gates = self._gates
        return not isinstance(tier.signal, Ungated) and any(
            gate.model == tier.model and isinstance(gate.signal, Ungated) for gate in gates
        )

    def _extract_features(
        self, extractor: Router, tier: TierSettings, draft: GradedDraft
    ) -> Flow[GradedDraft]:
        """Return `draft` with its `choices`, which stay empty if a member vetoes it."""
        request, example, response = self._sample.request, draft.example, draft.response
        assert response
        tier_request, _ = build_tier_request(request, tier.template, None)
        call = extractor.prepare_call(Call(tier.model, tier_request), None)
        extractions = []
        for choice in (response, *response.others):
            extraction, cost = yield from _measure_cost(
                extractor.extract_features(call, request, choice)
            )
            if example.cost_usd is not None:
                example = replace(example, cost_usd=example.cost_usd + cost)
            if extraction.veto:
                return GradedDraft(example, response)
            extractions.append(extraction)
        if extractor.signals:
            response = replace(
                extractions[0].response, others=tuple(r.response for r in extractions[1:])
            )
        choices = tuple(extraction.features for extraction in extractions)
        return GradedDraft(replace(example, choices=choices), response)


def _is_complete_attempt(attempt: Attempt) -> bool:
    return bool(attempt.score and not (attempt.response and attempt.response.partial))


def _measure_cost(flow: Flow[T]) -> Flow[tuple[T, float]]:
    """Return the result of `flow` and the total cost of its calls."""
    cost, result = 0.0, None
    while True:
        try:
            command = flow.send(result)
        except StopIteration as stop:
            return stop.value, cost
        result = yield command
        outcomes = result if isinstance(result, list | tuple) else [result]
        cost += sum(outcome.cost_usd for outcome in outcomes if isinstance(outcome, Outcome))
