import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from tierwise.core.audit_records import AuditSelection
from tierwise.routing.sampling import SamplingFactors, SamplingRates, ScoreStratum, draw_selection
from tierwise.stats.detector import BreachDetector

shares = st.floats(1e-6, 1)
any_rates = st.builds(
    SamplingRates,
    rate=shares,
    strata=st.lists(st.builds(ScoreStratum, below=shares, rate=shares), max_size=4).map(tuple),
)
efforts = st.builds(
    SamplingFactors,
    pace=st.sampled_from([0.0, 1.0]) | shares,
    surge=st.sampled_from([1.0, 8.0]),
    label_rate=st.just(0.0) | shares,
)
scores = st.floats(0, 1)
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)

STRATA = SamplingRates(
    rate=0.02, strata=(ScoreStratum(below=0.8, rate=0.04), ScoreStratum(below=0.5, rate=0.06))
)


@pytest.mark.parametrize(("score", "rate"), [(0, 0.06), (0.5, 0.04), (0.8, 0.02), (1, 0.02)])
def test_lowest_stratum_above_score_sets_rate(score, rate):
    assert draw_selection(STRATA, SamplingFactors(), score, 0) == AuditSelection(rate, 0.02 / rate)


def test_surge_is_capped_when_highest_rate_reaches_one():
    rates = SamplingRates(rate=0.125, strata=(ScoreStratum(below=0.5, rate=0.5),))
    assert draw_selection(rates, SamplingFactors(surge=8), 0.1, 0) == AuditSelection(1, 0.25, 2)
    assert draw_selection(rates, SamplingFactors(surge=8), 0.9, 0) == AuditSelection(0.25, 1, 2)
    assert draw_selection(rates, SamplingFactors(surge=8, pace=0.25), 0.9, 0) == AuditSelection(
        0.25, 1, 8
    )


def test_exhausted_budget_selects_nothing():
    assert draw_selection(STRATA, SamplingFactors(pace=0, surge=8), 0.1, 0) is None


@pytest.mark.parametrize("bad", [{"pace": 2}, {"pace": -1}, {"surge": 0}, {"label_rate": math.nan}])
def test_invalid_sampling_effort_is_rejected(bad):
    with pytest.raises(ValidationError, match=next(iter(bad))):
        SamplingFactors(**bad)


@seeded
@given(any_rates, efforts, scores | st.none(), st.floats(0, 1, exclude_max=True))
def test_stored_probability_matches_sampling_frequency(rates, effort, score, uniform):
    first = draw_selection(rates, effort, score, 0)
    stored = first.probability if first else 0
    assert 0 <= stored <= 1
    for number in (uniform, stored, math.nextafter(stored, 0)):
        selection = draw_selection(rates, effort, score, number)
        assert (selection.probability if selection else None) == (
            stored if number < stored else None
        )


@seeded
@given(any_rates, efforts, scores | st.none(), st.floats(0, 1, exclude_max=True))
def test_label_probability_is_uniform(rates, effort, score, uniform):
    selection = draw_selection(rates, effort, score, uniform)
    assert bool(selection and selection.label) == (uniform < effort.label_rate)


@seeded
@given(
    any_rates,
    efforts,
    st.lists(st.tuples(scores, shares, st.floats(0.001, 0.999)), min_size=1, max_size=5),
    st.floats(0, 5000),
)
def test_at_tolerance_no_bet_gains_more_than_base_rate(rates, effort, kinds, wealth):
    """The false-page bound follows from this, however risk is spread over the scores."""
    total = sum(share for _, share, _ in kinds)
    tolerance = sum(share * risk for _, share, risk in kinds) / total
    base = sum(share * rates.get_base_rate(score) for score, share, _ in kinds) / total
    for is_open, bets in ((False, "breach"), (True, "recovery")):
        start = BreachDetector((wealth, wealth), (wealth / 2, wealth / 2), open=is_open)
        gains, audited = [0.0, 0.0], 0.0
        for score, share, risk in kinds:
            if not (sampled := draw_selection(rates, effort, score, 0)):
                continue
            assert 0 < sampled.weight <= 1
            audited += share / total * sampled.probability
            for verdict, probability in (("disagree", risk), ("agree", 1 - risk)):
                # Scaled so that a single step cannot resolve, which would reset the wealth.
                weight = sampled.weight / (1000 if is_open else 1)
                end = start.apply_audit(verdict, weight, sampled.surge, tolerance)
                for bet in (0, 1):
                    gain = getattr(end, bets)[bet] - getattr(start, bets)[bet]
                    gains[bet] += share / total * sampled.probability * probability * gain
        assert max(gains) <= (audited if is_open else base) + 1e-9
