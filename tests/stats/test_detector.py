import math
from random import Random

import msgspec
import pytest

from tierwise.stats.detector import (
    MAX_SURGE_TOKENS,
    SURGE_MULTIPLIER,
    TOKEN_REFILL_RATE,
    BreachDetector,
)


def apply_verdicts(verdicts, detector=None, surge=1, label=False):
    detector = detector or BreachDetector()
    for verdict in verdicts:
        detector = detector.apply_audit(verdict, 1, surge, 0.05, label)
    return detector


def test_known_wealth_after_five_audits():
    detector = BreachDetector()
    for y, weight, surge in [(0, 1, 1), (1, 1, 1), (1, 1 / 3, 1), (0, 1, 8), (1, 1, 8)]:
        detector = detector.apply_audit("disagree" if y else "agree", weight, surge, 0.05)
    assert detector.breach == pytest.approx((6.882734, 28.440880), abs=1e-6)


def test_disagreements_trigger_surge_then_alert():
    states = [apply_verdicts(["disagree"] * count) for count in range(13)]
    assert [state.get_surge_multiplier(0.05) for state in states[:7]] == [1] * 6 + [
        SURGE_MULTIPLIER
    ]
    assert [state.open for state in states] == [False] * 12 + [True]


def count_pages(worse_rate, better_rate, audit_count, run_count):
    random, page_count = Random(1), 0
    weights = (worse_rate, better_rate, 1 - worse_rate - better_rate)
    for _ in range(run_count):
        detector = BreachDetector()
        for verdict in random.choices(("disagree", "better", "agree"), weights, k=audit_count):
            if (detector := detector.apply_audit(verdict, 1, 1, 0.05)).open:
                page_count += 1
                break
    return page_count


@pytest.mark.parametrize("better_rate", [0, 0.07, 0.4])
def test_false_pages_stay_within_bound_with_signed_losses(better_rate):
    # The bound is 2,000 / ALERT_THRESHOLD, or 2 pages in 100 runs. 6 is its 99.6th percentile.
    assert count_pages(0.05 + better_rate, better_rate, 2000, 100) <= 6


@pytest.mark.parametrize("better_rate", [0.02, 0.1, 0.2, 0.45])
def test_false_pages_before_first_better_verdict_are_rare(better_rate):
    random, page_count = Random(2), 0
    weights = (0.05 + better_rate, better_rate, 0.95 - 2 * better_rate)
    for _ in range(2000):
        detector = BreachDetector()
        while not (detector.has_credit or detector.open):
            verdicts = random.choices(("disagree", "better", "agree"), weights)
            detector = apply_verdicts(verdicts, detector)
        page_count += detector.open
    assert page_count <= 0.01 * 2000


def test_regression_pages_despite_better_verdicts():
    assert count_pages(0.3, 0.1, 1000, 20) == 20


@pytest.mark.parametrize("tolerance", [0.01, 0.05, 0.5])
@pytest.mark.parametrize("better_rate", [0.0, 0.1, 0.25])
def test_expected_wealth_grows_by_one_at_tolerance(tolerance, better_rate):
    worse_rate = tolerance + better_rate
    rates = {"disagree": worse_rate, "better": better_rate, "agree": 1 - worse_rate - better_rate}
    for is_open, field in ((False, "breach"), (True, "recovery")):
        start = BreachDetector((9, 9), (9, 9), open=is_open, has_credit=better_rate > 0)
        wealths = {v: getattr(start.apply_audit(v, 1, 1, tolerance), field) for v in rates}
        for bet in (0, 1):
            assert sum(rates[v] * wealths[v][bet] for v in rates) == pytest.approx(10)
            assert min(wealth[bet] for wealth in wealths.values()) >= 0


def test_pending_audit_counts_as_credit_once_a_verdict_was_better():
    detector = apply_verdicts(["better"] + ["disagree"] * 10)
    lower_bound = detector.skip_pending_audit(0.05).evidence
    assert lower_bound <= apply_verdicts(["better"], detector).evidence < detector.evidence


def test_released_state_loads():
    encoded = b'{"breach":[500.0,900.0],"recovery":[0.0,0.0],"tokens":7.0,"open":false}'
    detector = msgspec.json.decode(encoded, type=BreachDetector)
    assert detector == BreachDetector((500, 900), tokens=7)


def test_resolving_clears_evidence_and_keeps_tokens():
    detector, audits = BreachDetector((2e5, 2e5), tokens=10, open=True), 0
    while detector.open:
        detector, audits = apply_verdicts(["agree"], detector), audits + 1
    assert audits == 162
    assert detector == BreachDetector(tokens=10 + audits / 4)


def test_missing_verdicts_neither_alert_nor_resolve():
    assert apply_verdicts(["missing"] * 500) == apply_verdicts(["agree"] * 500)
    incident = BreachDetector(open=True)
    assert apply_verdicts(["missing"] * 500, incident) == apply_verdicts(
        ["disagree"] * 500, incident
    )


def test_surge_needs_token():
    assert BreachDetector((500, 500), tokens=1).get_surge_multiplier(0.05) == SURGE_MULTIPLIER
    assert BreachDetector((500, 500), tokens=0.9).get_surge_multiplier(0.05) == 1


def test_sustained_surge_is_limited_by_token_bucket():
    detector, base_audits, audits = BreachDetector((2e5, 2e5), open=True), 0, 20_000
    for _ in range(audits):
        surge = detector.get_surge_multiplier(0.05)
        detector = apply_verdicts(["disagree"], detector, surge)
        base_audits += 1 / surge
    assert audits == pytest.approx(TOKEN_REFILL_RATE * base_audits + MAX_SURGE_TOKENS, abs=2)


def test_labels_leave_bucket_full_for_surge():
    assert apply_verdicts(["agree"] * 5000, surge=20, label=True).tokens == MAX_SURGE_TOKENS


def test_token_deficit_is_bounded():
    assert apply_verdicts(["agree"] * 10_000, surge=SURGE_MULTIPLIER).tokens == -MAX_SURGE_TOKENS


@pytest.mark.parametrize("tolerance", [math.ulp(0), 1e-9, 0.05, 0.5, 0.99, math.nextafter(1, 0)])
@pytest.mark.parametrize("risk", [0, 0.05, 0.5, 1])
def test_state_stays_finite_and_survives_json(tolerance, risk):
    random = Random(2)
    for detector in (BreachDetector(), BreachDetector(open=True)):
        for _ in range(3000):
            verdict = "disagree" if random.random() < risk else "agree"
            weight = random.choice([1, 1e-9])
            detector = detector.apply_audit(
                verdict, weight, detector.get_surge_multiplier(tolerance), tolerance
            )
            assert all(0 <= wealth < 1e6 for wealth in detector.breach + detector.recovery)
        assert msgspec.json.decode(msgspec.json.encode(detector), type=BreachDetector) == detector
