"""The detector with audits that complete out of order, on simulated verdicts."""

import math
from random import Random

import pytest

from tests.autopilot.traffic import build_fixed_route
from tierwise.autopilot.sequencing import MAX_BUFFER_LENGTH
from tierwise.autopilot.state import AuditRow, TrafficSnapshot
from tierwise.autopilot.step import advance_state
from tierwise.core.audit_records import AuditResult, AuditSelection, ComparisonResult, PlanVersion
from tierwise.stats.detector import ALERT_THRESHOLD, BreachDetector

TOLERANCE = 0.05
ROUTE = build_fixed_route(tolerance=TOLERANCE)
AUDITS_PER_SECOND = 10


def create_audit_result(verdict):
    return AuditResult(
        PlanVersion(1, 1), AuditSelection(0.05), ComparisonResult(verdict, "judge"), "small", 0.9
    )


def draw_verdicts(seed, count, rate):
    random = Random(seed)
    return ["disagree" if random.random() < rate else "agree" for _ in range(count)]


def simulate_steps(verdicts, get_latency_s, state=None):
    """Yield each second's step. Audit `seq` completes `get_latency_s(seq)` after its request."""
    due = {seq: seq / AUDITS_PER_SECOND + get_latency_s(seq) for seq in range(len(verdicts))}
    for now in range(math.ceil(max(at for at in due.values() if at < math.inf)) + 1):
        last_seq = max((seq for seq, at in due.items() if at <= now), default=-1)
        rows = [
            AuditRow(seq, create_audit_result(verdicts[seq]) if at <= now else None)
            for seq, at in due.items()
            if seq <= last_seq
        ]
        due = {seq: at for seq, at in due.items() if at > now}
        step_result = advance_state(ROUTE, "binding", state, rows, TrafficSnapshot(now))
        state = step_result.state
        yield step_result


def find_alert_time(verdicts, get_latency_s):
    steps = simulate_steps(verdicts, get_latency_s)
    return next((one.state.stepped_at for one in steps if one.state.incident), None)


def find_crossing_index(verdicts):
    """Return where a detector that has every verdict, in request order, pages."""
    detector = BreachDetector()
    for index, verdict in enumerate(verdicts):
        detector = detector.apply_audit(verdict, 1.0, 1.0, TOLERANCE)
        if detector.evidence >= ALERT_THRESHOLD:
            return index
    return None


def test_hung_audit_does_not_delay_alert_or_surge():
    verdicts = ["disagree"] * 100
    steps = list(simulate_steps(verdicts, lambda seq: math.inf if seq == 0 else 0))
    assert [(one.plan.surge, one.plan.alarm) for one in steps[:3]] == [
        (1, None),
        (8, None),
        (1, "breach"),
    ]
    assert find_alert_time(verdicts, lambda seq: 0) == 2


@pytest.mark.parametrize("agreement_latency_s", [0, 20])
@pytest.mark.parametrize("seed", range(3))
def test_slow_judge_delays_alert_by_its_latency_only(seed, agreement_latency_s):
    verdicts = draw_verdicts(seed, 600, rate=0.3)

    def get_latency_s(seq):
        if seq == 3:
            return math.inf
        return 20 if verdicts[seq] == "disagree" else agreement_latency_s

    immediate_s = find_crossing_index(verdicts) / AUDITS_PER_SECOND
    assert immediate_s < find_alert_time(verdicts, get_latency_s) <= immediate_s + 20 + 2


def test_alert_implies_alert_with_every_verdict_in_request_order():
    alert_count = 0
    for seed in range(60):
        verdicts, random = draw_verdicts(seed, 300, rate=0.1), Random(seed)
        # The worst case for a false page: only agreements are slow or hang.
        latencies = [
            random.choice([0, 5, 20, math.inf]) if verdict == "agree" else 0 for verdict in verdicts
        ]
        if (alerted_at := find_alert_time(verdicts, latencies.__getitem__)) is not None:
            alert_count += 1
            assert find_crossing_index(verdicts) <= alerted_at * AUDITS_PER_SECOND
    assert 0 < alert_count < 60


def test_disagreements_that_complete_together_do_not_alert():
    verdicts = draw_verdicts(0, 1000, rate=0.033)
    assert find_crossing_index(sorted(verdicts)) is not None

    def get_latency_s(seq):
        return 101 - seq / AUDITS_PER_SECOND if verdicts[seq] == "disagree" else 0

    *_, last = simulate_steps(verdicts, get_latency_s)
    expected = BreachDetector()
    for verdict in verdicts:
        expected = expected.apply_audit(verdict, 1.0, 1.0, TOLERANCE)
    assert (last.state.incident, last.state.buffer, last.state.detector) == (None, [], expected)


def test_hung_audit_does_not_delay_resolution():
    rows = [create_audit_result("disagree")] * 20
    state = advance_state(ROUTE, "binding", None, rows, TrafficSnapshot(0)).state
    assert state.incident
    *_, last = simulate_steps(["agree"] * 300, lambda seq: math.inf if seq == 0 else 0, state)
    assert last.state.incident is None


def test_buffer_is_bounded_and_ignores_verdict_of_expired_audit():
    rows = [AuditRow(seq, create_audit_result("agree")) for seq in range(1, MAX_BUFFER_LENGTH + 1)]
    state = advance_state(ROUTE, "binding", None, [AuditRow(0), *rows], TrafficSnapshot(0)).state
    assert (state.buffer, state.expired_seqs) == ([], [0])
    late = advance_state(
        ROUTE, "binding", state, [AuditRow(0, create_audit_result("disagree"))], TrafficSnapshot(1)
    ).state
    assert (late.detector, late.expired_seqs) == (state.detector, [])
    assert late.meter.audit_usd.count == MAX_BUFFER_LENGTH + 1
