import pytest
from pydantic import ValidationError

from tests.comparison.pairs import get_rule_verdict
from tierwise.comparison.settings import ComparisonSettings

TOTAL = {"comparator": "regex", "pattern": r"Total: (\S+)"}
LABEL = {"comparator": "exact", "extractor": "json_field", "field": "items.0.label"}


@pytest.mark.parametrize(
    ("setting", "a", "b", "expected"),
    [
        ("exact", "Paris", "paris", "disagree"),
        ("normalised", "The Ｅiffel Tower!", "eiffel  tower", "agree"),
        ("normalized", "-8", "8", "disagree"),
        ("normalised", "C#", "C", "disagree"),
        ("normalised", "?", "!", "judge"),
        ("contains", "Paris", "It is Paris.", "agree"),
        ("contains", "8", "18", "disagree"),
        ("numeric", "100.00001", "100", "agree"),
        ("numeric", "3", "3.4", "disagree"),
        ("numeric", "many", "3", "judge"),
        ({"comparator": "numeric", "relative_tolerance": 0.02}, "100", "101", "agree"),
        ({"comparator": "numeric", "absolute_tolerance": 0.5}, "3", "3.4", "agree"),
        ("choice", "Answer: (c)", "C", "agree"),
        ("choice", "C", "D.", "disagree"),
        ("judge", "40", "40.0", "judge"),
        ("judge", "40", "40", "agree"),
        (TOTAL, "Total: 1\nTotal: 7 due", "Total: 7", "agree"),
        (TOTAL, "Total: 7", "Total: 8", "disagree"),
        (TOTAL, "Total: 7", "Seven", "judge"),
        ({"extractor": "final_line"}, "One way.\nspam", "Another.\nspam\n", "agree"),
        ({"extractor": "last_number"}, "3 or so, 1,200", "then 1200 more", "agree"),
        ({"extractor": "choice"}, "The answer is B", "B", "agree"),
        ({"extractor": "regex", "pattern": "<n>(.*)</n>"}, "<n>2</n>", "<n>3</n>", "disagree"),
        (LABEL, '{"items": [{"label": "a"}], "n": 1}', '{"items": [{"label": "a"}]}', "agree"),
        (LABEL, '{"items": [{"label": "a"}]}', '{"items": [{"label": "b"}]}', "disagree"),
        (LABEL, '{"items": []}', '{"items": [], "n": 1}', "judge"),
    ],
)
def test_configured_comparison_is_applied(setting, a, b, expected):
    assert get_rule_verdict("Well?", a, b, setting) == expected


def test_pattern_does_not_backtrack_catastrophically():
    setting = {"comparator": "regex", "pattern": "(a+)+$"}
    assert get_rule_verdict("Well?", "a" * 5000 + "!", "a", setting) == "judge"


@pytest.mark.parametrize(
    ("setting", "expected_message"),
    [
        ("last_number", "is an extractor"),
        ("regex", "regex and pattern go together"),
        ({"comparator": "regex", "pattern": "(?=a)"}, "RE2 syntax"),
        ({"extractor": "json_field"}, "json_field and field go together"),
        ({"relative_tolerance": 0.1}, "add comparator: numeric"),
        (3, "write a name"),
    ],
)
def test_invalid_setting_reports_the_correction(setting, expected_message):
    with pytest.raises(ValidationError, match=expected_message):
        ComparisonSettings.model_validate(setting)
