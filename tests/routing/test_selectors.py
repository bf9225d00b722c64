"""Selectors skip tiers before generation, and attempts stay in chronological order."""

from tests.signals.drafts import build_request
from tierwise.core.commands import Outcome, run_flow
from tierwise.core.response import ModelResponse
from tierwise.routing.cascade import Gate, Policy, run_cascade
from tierwise.routing.deadline import DEADLINE_EXCEEDED, apply_deadline
from tierwise.signals.logprob import Logprob

GATES = tuple(Gate(name, Logprob(), 0.9) for name in ("small", "medium"))
POLICY = Policy(GATES, "large", contextual=True)
REJECTED = Outcome(ModelResponse("41", logprobs=(-2.0,)))


class NameSelector:
    def __init__(self, *names):
        self.names = names

    def get_skip_reason(self, tier, request):
        return "warm_cache" if tier.name in self.names else None


def build_flow(*skipped_tiers):
    return run_cascade(POLICY, build_request(), [NameSelector(*skipped_tiers)])


def get_reasons(decision):
    return [(attempt.tier, attempt.reason) for attempt in decision.attempts]


def test_skipped_tier_keeps_its_position_and_preserves_rejected_draft():
    decision = run_flow(build_flow("medium"), lambda call: REJECTED)
    expected = [("small", "low_score"), ("medium", "warm_cache"), ("large", "low_score")]
    assert get_reasons(decision) == expected
    assert decision.served.added_tokens > 0


def test_last_tier_reports_skip_reason_when_all_tiers_are_skipped():
    decision = run_flow(build_flow("small", "medium"), lambda call: REJECTED)
    assert get_reasons(decision) == [(name, "warm_cache") for name in ("small", "medium", "large")]


def test_tier_after_accepted_draft_is_not_recorded():
    accepted = Outcome(ModelResponse("42", logprobs=(0.0,)))
    decision = run_flow(build_flow("medium"), lambda call: accepted)
    assert get_reasons(decision) == [("small", "accepted")]


def test_deadline_reason_survives_later_skip():
    def perform_call(call):
        return Outcome(failure=DEADLINE_EXCEEDED) if call.model == "small" else REJECTED

    decision = run_flow(apply_deadline(build_flow("medium"), 1, lambda: 0), perform_call)
    expected = [("small", "max_hold"), ("medium", "warm_cache"), ("large", "max_hold")]
    assert get_reasons(decision) == expected
