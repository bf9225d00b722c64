import math

import pytest

from tests.signals.drafts import build_request, run_gate
from tierwise.core.response import ModelResponse
from tierwise.signals.base import read_signal

DRAFT = ModelResponse("42\nCONFIDENCE: 0.9", logprobs=(math.log(0.5),))


def build_combine(*signals, **options):
    return {"type": "combine", "signals": signals or ["logprob", "verbal"], **options}


@pytest.mark.parametrize(
    ("options", "value"),
    [
        ({}, 0.7),
        ({"aggregate": "min"}, 0.5),
        ({"aggregate": "max"}, 0.9),
        ({"weights": [1, 3]}, 0.8),
    ],
)
def test_every_member_scores_same_draft(options, value):
    attempt, [call] = run_gate(build_combine(**options), DRAFT)
    assert attempt.score.value == pytest.approx(value)
    assert attempt.score.reasons == (
        "logprob 0.5",
        "verbal 0.9: the model stated a confidence of 0.9",
    )
    assert (call.logprobs, attempt.outcome.response.text) == (True, "42")


def test_missing_member_score_makes_result_unknown_unless_ignored():
    lenient = build_combine(ignore_missing=True, weights=[3, 1])
    assert run_gate(build_combine(), DRAFT.text)[0].reason == "no_score"
    assert run_gate(lenient, DRAFT.text)[0].score.value == 0.9
    assert run_gate(lenient, "42")[0].reason == "no_score"


def test_veto_overrides_best_score_and_skips_later_calls():
    signal = build_combine("logprob", "verbal", "monitor", aggregate="max")
    attempt, calls = run_gate(signal, ModelResponse("CONFIDENCE: 1", logprobs=(0.0,)), threshold=0)
    assert (attempt.reason, len(calls)) == ("check_failed", 1)


@pytest.mark.parametrize("signals", [("vote", "verbal"), ("verbal", "vote")])
def test_members_score_winning_sample_in_either_order(signals):
    samples = ["So it is 41.\nCONFIDENCE: 1", *(f"So it is 42.\nCONFIDENCE: .{n}" for n in "6789")]
    attempt, _ = run_gate(build_combine(*signals), *samples)
    assert attempt.outcome.response.text == "So it is 42."
    assert attempt.score.value == pytest.approx((0.8 + 0.6) / 2)


def test_router_uses_and_exposes_members():
    checker = {"type": "monitor", "model": "checker"}
    fit = {"bias": -1.5, "reply": {"values": {"combine_1": 1, "vote_2": 1}}}
    router = {"type": "router", "signals": [build_combine("verbal", checker), "vote"], "fit": fit}
    attempt, _ = run_gate(router, *[DRAFT] * 3, '{"probability": 0.1}', request=build_request())
    assert (attempt.score.value, attempt.outcome.response.text) == (pytest.approx(0.5), "42")
    assert read_signal(router).get_model_names() == {"checker"}
    assert not read_signal(router).runs_code()
    assert read_signal(
        {"type": "router", "signals": [build_combine("logprob", "execution")]}
    ).runs_code()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (build_combine(weights=[1]), "give 2 `weights`"),
        (build_combine(weights=[1, 1], aggregate="min"), "only `aggregate: mean`"),
        (build_combine("vote", build_combine("vote", "verbal")), "each choose the draft"),
    ],
)
def test_invalid_settings_report_cause(options, message):
    with pytest.raises(ValueError, match=message):
        read_signal(options)
