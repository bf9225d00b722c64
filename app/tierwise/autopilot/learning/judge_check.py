"""Decides from control pairs whether a workload's judge can be trusted."""

from tierwise.autopilot.learning.campaign_state import JudgeRecord
from tierwise.stats.intervals import compute_wilson_limits

_MIN_DETECTION_RATE = 0.7  # seven detections with no miss show this rate
_CONFIDENCE = 0.9
_MAX_CONTROL_COUNT = 40  # older controls are discounted, so that a changed judge is noticed
_UNVERIFIED_CONTROL_RATE, _FAILING_CONTROL_RATE, _CONTROL_RATE = 1.0, 0.25, 0.05


def record_control(judge: JudgeRecord, is_detected: bool) -> None:
    retention = min((_MAX_CONTROL_COUNT - 1) / (judge.control_count or 1), 1.0)
    judge.control_count = judge.control_count * retention + 1
    judge.detected_count = min(judge.detected_count * retention + is_detected, judge.control_count)


def _compute_detection_limits(judge: JudgeRecord) -> tuple[float, float]:
    if not judge.control_count:
        return 0.0, 1.0
    rate = judge.detected_count / judge.control_count
    return compute_wilson_limits(rate, judge.control_count, _CONFIDENCE)


def is_judge_verified(judge: JudgeRecord) -> bool:
    return _compute_detection_limits(judge)[0] >= _MIN_DETECTION_RATE


def is_judge_failing(judge: JudgeRecord) -> bool:
    return _compute_detection_limits(judge)[1] < _MIN_DETECTION_RATE


def get_control_rate(judge: JudgeRecord) -> float:
    if is_judge_verified(judge):
        return _CONTROL_RATE
    return _FAILING_CONTROL_RATE if is_judge_failing(judge) else _UNVERIFIED_CONTROL_RATE


def format_judge_failure(judge: JudgeRecord) -> str:
    return (
        f"the judge detected only {judge.detected_count:.0f} of {judge.control_count:.0f} "
        "deliberately damaged responses; set `audit.judge` to a stronger model"
    )
