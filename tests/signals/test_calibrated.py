import math

import numpy as np
import pytest
from sklearn.isotonic import IsotonicRegression

from tests.signals.drafts import run_gate
from tierwise.core.response import ModelResponse
from tierwise.signals.base import read_signal


def build_calibrated(signal="logprob", knots=((0.2, 0.1), (0.6, 0.9))):
    return {"type": "calibrated", "signal": signal, "knots": knots}


def test_calibration_matches_isotonic_regression():
    generator = np.random.default_rng(0)
    scores = generator.uniform(0.1, 0.9, 300)
    fit = IsotonicRegression(out_of_bounds="clip").fit(scores, generator.random(300) < scores)
    knots = np.c_[fit.X_thresholds_, fit.y_thresholds_].tolist()
    signal, grid = read_signal(build_calibrated(knots=knots)), [*np.linspace(0, 1, 101), *scores]
    assert [signal.calibrate_score(x) for x in grid] == pytest.approx(fit.predict(grid))


def test_calibrated_score_decides_and_raw_score_is_reported():
    attempt, calls = run_gate(build_calibrated(), ModelResponse("42", logprobs=(math.log(0.45),)))
    assert (attempt.reason, attempt.score.value) == ("accepted", pytest.approx(0.6))
    assert attempt.score.reasons == ("calibrated from a logprob score of 0.45",)
    assert calls[0].logprobs


def test_unknown_score_remains_unknown():
    assert run_gate(build_calibrated(), "42", threshold=0)[0].reason == "no_score"


def test_token_cap_applies_only_below_threshold():
    gate = {"type": "free_gate", "pin": "qwen2.5-1.5b"}
    caps = [
        run_gate(build_calibrated(gate), "42", threshold=t)[1][0].max_tokens for t in (0.05, 0.5)
    ]
    assert caps == [None, run_gate(gate, "42", threshold=0.2)[1][0].max_tokens]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (build_calibrated(knots=[[0.5, 0.1], [0.5, 0.2]]), "by rising score"),
        (build_calibrated(knots=[[0.1, 0.9], [0.5, 0.2]]), "no chance falling"),
        (build_calibrated(knots=[]), "at least 1"),
        (build_calibrated("free_gate"), "`free_gate` cannot feed `calibrated` yet"),
    ],
)
def test_invalid_settings_report_cause(options, message):
    with pytest.raises(ValueError, match=message):
        read_signal(options)
