"""Fits simulated examples, and checks each certificate by serving it through the cascade."""

from itertools import chain, compress
from random import Random
from typing import NamedTuple

import msgspec
import pytest
from msgspec.structs import replace

from tests.autopilot.traffic import (
    ACCURATE,
    CONNECTION_FAILURE,
    OVERCONFIDENT,
    SimulatedModel,
    build_outcome,
    build_request,
    build_route,
    generate_traffic,
)
from tierwise.auditing.audit import AuditSample, run_audit
from tierwise.autopilot.learning.fit_job import TRAINING_STRIDE, FitJob
from tierwise.core.audit_records import (
    AuditSelection,
    DraftExample,
    FeatureVector,
    PlanVersion,
    TrainingExample,
)
from tierwise.core.commands import run_flow
from tierwise.routing.cascade import run_cascade
from tierwise.routing.certificate import Certificate
from tierwise.routing.plan import Plan, build_policy
from tierwise.stats.certificates import DELTA
from tierwise.training.campaign import fit_cascade, run_fit_job, select_training_rows
from tierwise.training.certifier import build_certificate, get_failure_reason, run_trial

LEARNING = Plan("bound", PlanVersion(1, 1, learning=True))
UNHASHED = TrainingExample(FeatureVector(), ())
SCORED = [{"model": "small", "signal": "logprob"}, "large"]


def route_case(route, plan, case):
    policy = build_policy(route, plan, route.resolve_group(case.request.extension.group))
    return run_flow(run_cascade(policy, case.request), case.perform_call)


def build_example(route, case):
    group = route.resolve_group(case.request.extension.group)
    decision = route_case(route, LEARNING, case)
    sample = AuditSample(
        case.request, decision, AuditSelection(1.0, label=True), LEARNING.stamp, group
    )
    return run_flow(run_audit(route, LEARNING, sample, 1.0), case.perform_call).result.label


class OnePassResult(NamedTuple):
    certificate: Certificate | None
    failure_reason: str | None


def propose_trial(route, examples, **options):
    job = FitJob(route.model_dump(mode="json"), "bound", 1, 0, len(examples), **options)
    return run_fit_job(job, examples).trial


def fit_examples(route, examples):
    """Fit on a third of each group's examples, and test on the rest."""
    mask = select_training_rows(examples, TRAINING_STRIDE)
    cascade, groups = fit_cascade(route, examples, mask), {e.group for e in examples}
    holdout = list(compress(examples, ~mask))
    trials = {
        group: run_trial(
            cascade.build_trial(DELTA / len(groups), group),
            route,
            [example for example in holdout if example.group == group],
        )
        for group in groups
    }
    reasons = (get_failure_reason(trial, route) for trial in trials.values())
    return OnePassResult(build_certificate(trials, route, "bound"), next(reasons, None))


def fit_cases(route, cases):
    # The simulated responses are numbers, which would otherwise be tested as classes.
    examples = [replace(build_example(route, case), reference_class=None) for case in cases]
    return fit_examples(route, examples)


def serve_cases(route, certificate, cases):
    """Return each case with its decision, after a JSON round trip of `certificate`."""
    stored = msgspec.json.decode(msgspec.json.encode(certificate), type=Certificate)
    policies = {
        group: build_policy(route, Plan("bound", certificate=stored), group)
        for group in ("", *route.groups)
    }
    return [
        (
            case,
            run_flow(
                run_cascade(
                    policies[route.resolve_group(case.request.extension.group)], case.request
                ),
                case.perform_call,
            ),
        )
        for case in cases
    ]


def shuffle_cases(*streams):
    cases = list(chain(*streams))
    Random(1).shuffle(cases)
    return cases


def assert_certificate_matches_serving(route, certificate, cases):
    holdout = list(compress(cases, ~select_training_rows([UNHASHED] * len(cases), TRAINING_STRIDE)))
    cheap = [
        (case, decision)
        for case, decision in serve_cases(route, certificate, holdout)
        if decision.cheap
    ]
    certified_groups = certificate.groups.values()
    assert len(cheap) == sum(group.labels for group in certified_groups)
    disagreement_count = sum(decision.served.tier in case.disagreeing for case, decision in cheap)
    assert disagreement_count == sum(group.disagreements for group in certified_groups)


@pytest.mark.parametrize("signal", [None, "router", "free_gate", "logprob"])
def test_certificate_counts_match_serving(signal):
    route, cases = (
        build_route([{"model": "small", "signal": signal}, "large"]),
        list(generate_traffic(450)),
    )
    certificate = fit_cases(route, cases).certificate
    assert_certificate_matches_serving(route, certificate, cases)
    gate = certificate.gates["small"]
    assert gate.auroc > 0.8
    assert signal in (None, gate.signal["type"])


def test_tied_scores_are_served_or_escalated_together():
    random = Random(2)
    # Half of the drafts tie at a perfect score, and a quarter of those are wrong.
    cases = [
        next(
            generate_traffic(
                1,
                small=build_outcome(
                    f"Answer: {5 if random.random() < 0.25 else 4}", 0.05, -(n % 2)
                ),
            )
        )
        for n in range(900)
    ]
    assert fit_cases(build_route(SCORED), cases).certificate is None


@pytest.mark.parametrize("phase", range(3))
def test_training_split_does_not_alias_with_periodic_traffic(phase):
    responses = [
        build_outcome(f"Answer: {5 if n % 3 == phase else 4}", 0.05, -0.1) for n in range(300)
    ]
    cases = [next(generate_traffic(1, small=response)) for response in responses]
    result = fit_cases(build_route(SCORED), cases)
    assert result.certificate is None
    assert "disagreed 3" in result.failure_reason


def test_copies_of_a_request_are_on_one_side_of_the_split():
    examples = [replace(UNHASHED, content_hash=index % 50 * 7) for index in range(500)]
    sides = select_training_rows(examples, TRAINING_STRIDE).tolist()
    assert sides == sides[:50] * 10
    assert set(sides) == {True, False}


def test_router_uses_word_features_without_logprobs():
    cases = shuffle_cases(
        generate_traffic(300, small=build_outcome("Clearly so.\nAnswer: 4", 0.05)),
        generate_traffic(150, small=build_outcome("Perhaps so.\nAnswer: 5", 0.05)),
    )
    certificate = fit_cases(build_route(), cases).certificate
    assert certificate.gates["small"].signal["type"] == "router"
    assert all(
        decision.cheap != bool(case.disagreeing)
        for case, decision in serve_cases(build_route(), certificate, cases)
    )


def test_logprob_gate_escalates_draft_without_logprobs():
    certificate = fit_cases(build_route(), generate_traffic(450)).certificate
    ((_, decision),) = serve_cases(
        build_route(), certificate, generate_traffic(1, small=build_outcome("Answer: 4"))
    )
    assert decision.served.reason == "no_score"


def test_tolerance_applies_to_all_tiers_jointly():
    route = build_route(["small", "middle", "large"], 0.1)
    models = {
        "small": SimulatedModel(confident_share=0.35),
        "middle": SimulatedModel(confident_share=0.7, cost=0.15),
    }
    cases = list(generate_traffic(900, **models))
    certificate = fit_cases(route, cases).certificate
    assert certificate.groups[""].thresholds.keys() == {"small", "middle"}
    assert_certificate_matches_serving(route, certificate, cases)
    new_decisions = [
        (c, decision)
        for c, decision in serve_cases(route, certificate, generate_traffic(2000, **models))
        if decision.cheap
    ]
    assert len(new_decisions) > 0.75 * 2000
    assert sum(
        decision.served.tier in case.disagreeing for case, decision in new_decisions
    ) < 0.1 * len(new_decisions)


def test_certificate_omits_unprofitable_tier():
    route = build_route(["small", "middle", "large"])
    useless = SimulatedModel(1, 1, 1, cost=0.3)
    certificate = fit_cases(
        route, generate_traffic(600, small=useless, middle=ACCURATE)
    ).certificate
    assert certificate.gates.keys() == {"middle"}


def test_fixed_tier_responses_count_against_tolerance():
    tiers = [{"model": "small", "signal": "logprob", "threshold": 0.8}, "middle", "large"]
    cases = list(generate_traffic(600, small=SimulatedModel(confident_share=0.3), middle=ACCURATE))
    assert_certificate_matches_serving(
        build_route(tiers), fit_cases(build_route(tiers), cases).certificate, cases
    )
    assert not fit_cases(
        build_route(tiers), generate_traffic(600, small=OVERCONFIDENT, middle=ACCURATE)
    ).certificate


def test_groups_are_certified_independently():
    cases = shuffle_cases(
        generate_traffic(700, build_request(group="easy"), small=SimulatedModel(confident_share=1)),
        generate_traffic(
            200,
            build_request(group="hard"),
            small=SimulatedModel(confident_share=1, confident_error_rate=0.4),
        ),
    )
    assert fit_cases(build_route(SCORED), cases).certificate.share > 0.95
    grouped = build_route(SCORED, groups=["easy", "hard"])
    certificate = fit_cases(grouped, cases).certificate
    assert certificate.groups.keys() == {"easy"}
    assert_certificate_matches_serving(grouped, certificate, cases)


def test_preflight_skips_prompts_with_predictable_rejection():
    proof = build_request("Prove the following theorem in full. " * 9 + "What is 2 + 2?")
    cases = shuffle_cases(
        generate_traffic(400, small=SimulatedModel(confident_share=0.95, cost=0.3)),
        generate_traffic(
            400, proof, small=SimulatedModel(confident_share=0, unconfident_error_rate=1, cost=0.3)
        ),
    )
    certificate = fit_cases(build_route(SCORED), cases).certificate
    assert_certificate_matches_serving(build_route(SCORED), certificate, cases)
    for case, decision in serve_cases(build_route(SCORED), certificate, cases):
        assert (decision.attempts[0].reason == "preflight") == (case.request is proof)


def test_uninformative_prompts_yield_no_preflight():
    certificate = fit_cases(
        build_route(SCORED), generate_traffic(600, small=SimulatedModel(cost=0.3))
    ).certificate
    assert certificate.gates["small"].preflight is None


def test_missing_verdict_counts_as_disagreement():
    other = build_route(SCORED, audit={"reference": "other"})
    answered = generate_traffic(300, other=build_outcome("Answer: 4"))
    assert (
        fit_cases(
            other, shuffle_cases(answered, generate_traffic(150, other=CONNECTION_FAILURE))
        ).certificate
        is None
    )


def test_free_models_are_certified_by_avoided_calls():
    free = generate_traffic(450, small=SimulatedModel(cost=0), large=build_outcome("Answer: 4"))
    assert fit_cases(build_route(SCORED), free).certificate.saving > 0.5


@pytest.mark.parametrize("count", [40, 200])
def test_proposed_gate_is_tested_only_on_later_requests_that_it_was_not_fitted_on(count):
    route = build_route()
    examples = [
        replace(build_example(route, case), content_hash=index)
        for index, case in enumerate(generate_traffic(count))
    ]
    trial = propose_trial(route, examples)
    assert (trial.tested_count, trial.example_count > 0) == (0, True)
    assert sum(hypothesis.delta for hypothesis in trial.hypotheses) == pytest.approx(1)
    run_trial(trial, route, examples)
    assert trial.tested_count == count - len(trial.training_hashes) <= count / 2


def test_stored_examples_of_an_earlier_release_test_the_gate():
    route = build_route()
    examples = [replace(build_example(route, case), tiers=()) for case in generate_traffic(300)]
    assert propose_trial(route, examples, is_backlog=True).tested_count > 180


@pytest.mark.parametrize("count", [1, 2, 7, 200])
@pytest.mark.parametrize(
    "small", [build_outcome("Answer: 5"), build_outcome("Answer: 5", 1, -1), build_outcome("", 1)]
)
def test_uninformative_examples_yield_no_certificate(count, small):
    result = fit_cases(build_route(), generate_traffic(count, small=small))
    assert result.certificate is None
    assert result.failure_reason or count < 200


def test_always_agreeing_tier_serves_all_requests():
    assert (
        fit_cases(
            build_route(), generate_traffic(200, small=build_outcome("Answer: 4", 0.1))
        ).certificate.share
        == 1
    )


def test_rate_just_above_tolerance_is_rarely_certified():
    random, route = Random(3), build_route(SCORED)

    def generate_draft():
        return DraftExample(
            "disagree" if random.random() < 0.21 else "agree", random.random(), (), 0.05
        )

    results = (
        fit_examples(
            route,
            [TrainingExample(FeatureVector(), (generate_draft(),), last_usd=1) for _ in range(187)],
        )
        for _ in range(100)
    )
    assert sum(bool(result.certificate) for result in results) <= 4
