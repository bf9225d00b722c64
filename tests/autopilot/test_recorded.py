"""A quick, seeded part of `python -m benchmarks.autopilot`."""

import pytest

from benchmarks.autopilot.__main__ import SCENARIOS


# The targets are medians, and a single pass may certify only at its second fit.
@pytest.mark.parametrize(("name", "shuffles"), [("pass", 5), ("swap", 1), ("hopeless", 1)])
def test_autopilot_meets_its_targets_on_recorded_answers(name, shuffles):
    figures = list(SCENARIOS[name](shuffles))
    assert figures
    assert [figure for figure in figures if not figure.passed] == []
