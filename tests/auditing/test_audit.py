"""The calls and the result of one audit."""

import json
import re

import pytest
from msgspec.structs import replace

from tests.autopilot.traffic import (
    CONNECTION_FAILURE,
    build_fixed_route,
    build_outcome,
    build_request,
    build_route,
)
from tierwise.auditing.audit import AuditSample, run_audit
from tierwise.core.audit_records import AuditSelection, PlanVersion
from tierwise.core.commands import Failure, Outcome, run_flow
from tierwise.routing.cascade import run_cascade
from tierwise.routing.plan import Plan, build_policy, get_effective_plan

FOUR, FIVE = build_outcome("Answer: 4", 1.0, -0.01), build_outcome("Answer: 5", 1.0, -0.01)
LEARNING = Plan("bound", PlanVersion(1, 1, learning=True))


def audit_request(route, plan=LEARNING, label=False, later=None, **outcomes):
    """Return one request's audit result and the models that the audit called."""
    called = []

    def perform(call):
        called.append(call.model)
        return outcomes[call.model]

    decision = run_flow(run_cascade(build_policy(route, plan), build_request()), perform)
    called.clear()
    sample = AuditSample(build_request(), decision, AuditSelection(1.0, label=label), plan.stamp)
    return run_flow(run_audit(route, later or plan, sample, 0.5), perform).result, called


def test_audit_calls_reference_once_and_records_cost():
    audit_result, called = audit_request(build_fixed_route(), small=FIVE, large=FOUR)
    assert (audit_result.judgement.verdict, audit_result.tier) == ("disagree", "small")
    assert (called, audit_result.cost_usd) == (["large"], 1)


def test_training_example_costs_only_one_draft():
    audit_result, called = audit_request(build_route(), label=True, small=FOUR, large=FOUR)
    assert (called, audit_result.judgement) == (["small"], None)
    assert audit_result.label.drafts[0].verdict == "agree"


def test_training_example_contains_no_text():
    secret = build_outcome("The password is swordfish. Answer: 4", logprob=-0.1)
    audit_result, _ = audit_request(build_route(), label=True, small=secret, large=FOUR)
    assert audit_result.label.drafts[0].choices
    assert "swordfish" not in repr(audit_result)


def test_training_example_covers_every_cheap_tier():
    three = build_route(["small", "middle", "large"])
    audit_result, _ = audit_request(three, label=True, small=FIVE, middle=FOUR, large=FOUR)
    assert [draft.verdict for draft in audit_result.label.drafts] == ["disagree", "agree"]


@pytest.mark.parametrize(
    "draft",
    [
        build_outcome("Answer: 4", finish="length"),
        build_outcome(""),
        build_outcome("", refusal="No"),
    ],
)
def test_invalid_draft_gets_no_verdict(draft):
    audit_result, _ = audit_request(build_route(), label=True, small=draft, large=FOUR)
    assert audit_result.label.drafts[0].verdict is None


def test_sample_of_ended_campaign_costs_nothing():
    later = Plan("bound", PlanVersion(2, 1, learning=True))
    audit_result, called = audit_request(
        build_route(), label=True, later=later, small=FOUR, large=FOUR
    )
    assert (audit_result.label, called) == (None, [])


@pytest.mark.parametrize(
    ("answers", "verdict"),
    [
        ((FOUR, FOUR, FIVE), "agree"),
        ((FOUR, FIVE, FIVE), "disagree"),
        ((FOUR, FOUR, CONNECTION_FAILURE), "agree"),
        ((FOUR, FIVE, CONNECTION_FAILURE), "missing"),
        ((FOUR, FIVE), "disagree"),
    ],
)
def test_panel_agreement_requires_majority_of_all_members(answers, verdict):
    panel = dict(zip("abc", answers, strict=False))
    audit_result, called = audit_request(
        build_fixed_route(audit={"reference": [*panel]}), small=FOUR, **panel
    )
    assert (audit_result.judgement.verdict, called) == (verdict, [*panel])
    assert audit_result.retry == (verdict == "missing")


@pytest.mark.parametrize(("status", "retry"), [(503, True), (400, False)])
def test_failed_reference_yields_missing_verdict_without_message(status, retry):
    failed = Outcome(failure=Failure("status", "it quotes the request", status))
    audit_result, _ = audit_request(build_fixed_route(), small=FOUR, large=failed)
    assert (audit_result.judgement.verdict, audit_result.retry) == ("missing", retry)
    assert "quotes" not in audit_result.judgement.reason


GOOD, BAD = "Take the early train to the coast.", "Swim there, since no train runs."


def judge_by_record(case):
    """Any text but `GOOD` is bad."""
    is_good = {name: case[name]["text"] == GOOD for name in ("answer_1", "answer_2")}
    if len(set(is_good.values())) == 1:
        return {"verdict": "agree"}
    return {"reason": "No train.", "verdict": "disagree", "better": max(is_good, key=is_good.get)}


def audit_prose(texts, judge=judge_by_record, uniform=0.5, **plan_fields):
    """Return a training example's audit output, and its judge calls."""
    route, plan, judge_calls = build_route([*texts]), replace(LEARNING, **plan_fields), []

    def perform(call):
        if call.purpose == "judge":
            judge_calls.append(call)
            return build_outcome(json.dumps(judge(json.loads(call.request.question))))
        text = texts[call.model]
        return build_outcome(text, 1.0, -0.01) if isinstance(text, str) else text

    decision = run_flow(run_cascade(build_policy(route, plan), build_request()), perform)
    selection = AuditSelection(1.0, label=True)
    sample = AuditSample(build_request(), decision, selection, plan.stamp, content_hash=7)
    return run_flow(run_audit(route, plan, sample, uniform), perform), judge_calls


def test_only_candidates_are_drafted():
    output, _ = audit_prose({"small": None, "middle": BAD, "large": GOOD}, candidates=("middle",))
    example = output.result.label
    assert (example.tiers, example.content_hash, len(example.drafts)) == (("middle",), 7, 1)


def test_identical_drafts_share_one_judge_call_and_keep_their_reasons():
    output, judge_calls = audit_prose({"small": BAD, "middle": BAD, "large": GOOD})
    assert len(judge_calls) == 1
    assert (output.result.worse_tiers, output.result.used_judge) == (("small", "middle"), True)
    assert output.reasons["middle"].startswith("No train.")
    assert output.drafts["middle"].text == BAD
    assert not re.search(r"train(?!ing)", repr(output.result))


def test_better_draft_is_not_listed_as_worse():
    result = audit_prose({"small": GOOD, "large": BAD})[0].result
    assert (result.label.drafts[0].verdict, result.worse_tiers) == ("better", ())


def test_failed_draft_differs_from_invalid_draft_and_neither_is_judged():
    truncated = build_outcome(BAD, finish="length")
    texts = {"small": CONNECTION_FAILURE, "middle": truncated, "large": GOOD}
    output, judge_calls = audit_prose(texts)
    drafts = output.result.label.drafts
    assert [(d.verdict, d.is_failed) for d in drafts] == [(None, True), (None, False)]
    assert judge_calls == []


@pytest.mark.parametrize(
    ("judge", "expected"),
    [
        (judge_by_record, True),
        (lambda case: {"verdict": "agree"}, False),
        (lambda case: {"verdict": "disagree", "better": "answer_1"}, False),
    ],
)
def test_control_pair_exposes_useless_judge(judge, expected):
    for uniform in (0.1, 0.4, 0.7, 0.9):
        output, _ = audit_prose({"small": BAD, "large": GOOD}, judge, uniform, control_rate=1)
        assert output.result.control is expected


def test_control_pairs_follow_their_rate_and_need_a_judged_audit():
    outputs = [
        audit_prose({"small": BAD, "large": GOOD}, uniform=i / 200, control_rate=0.25)[0]
        for i in range(200)
    ]
    assert 35 <= sum(output.result.control is not None for output in outputs) <= 65
    output, judge_calls = audit_prose({"small": GOOD, "large": GOOD}, control_rate=1)
    assert (output.result.control, output.result.used_judge, judge_calls) == (None, False, [])


def test_audit_of_served_response_records_both_classes():
    same, _ = audit_request(build_fixed_route(), small=FOUR, large=FOUR)
    different, _ = audit_request(build_fixed_route(), small=FIVE, large=FOUR)
    assert same.response_class == same.reference_class == different.reference_class is not None
    assert different.response_class not in (None, different.reference_class)


def test_plan_with_other_binding_is_ignored():
    stored = Plan("other", PlanVersion(3, 4), alarm="breach", label_rate=1.0)
    assert get_effective_plan("other", stored) is stored
    assert get_effective_plan("bound", stored) == Plan("bound", PlanVersion(0, 0), alarm="breach")
