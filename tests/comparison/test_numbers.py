from fractions import Fraction

import pytest

from tierwise.comparison.numbers import find_numbers, parse_number


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *((text, "1234567.8") for text in ("1,234,567.8", "12,34,567.8", "1.234.567,8")),
        *((text, "1234567") for text in ("1 234 567", "1'234'567", "1\u202f234\u202f567")),
        *((text, "-1161.33") for text in ("$(1,161.33)", "($1,161.33)", "-$1,161.33")),
        *((text, "-512") for text in ("(512)", "−512", "$-512", "–512")),
        *((text, "2500000") for text in ("2.5 million", "$2.5m", "€2,5 million", "25 lakh")),
        *((text, "0.125") for text in ("12.5%", "12.5 per cent", "12,5 %", ".125", "1.25e-1")),
        ("(3.2)%", "-0.032"),
        ("Rs. 3 crore", "30000000"),
        ("１２", "12"),
    ],
)
def test_number_formats_are_parsed(text, value):
    assert parse_number(text).value == Fraction(value)


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("INV-2026", [2026]),
        ("2018-2019", [2018, 2019]),
        ("1,2,3", [1, 2, 3]),
        ("5 m of rope", [5]),
        ("(see 12)", [12]),
        ("Q4 of FY2019", []),
    ],
)
def test_surrounding_text_is_excluded_from_numbers(text, values):
    assert [number.value for number in find_numbers(text)] == values
