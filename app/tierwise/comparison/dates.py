"""Parses calendar dates."""

import re
from collections.abc import Iterator
from datetime import date

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)\.?"
)
_DAY = r"[0-9]{1,2}(?:st|nd|rd|th)?"
DATE = re.compile(
    r"\b(?:[0-9]{4}[-/][0-9]{1,2}[-/][0-9]{1,2}|[0-9]{1,2}[-/.][0-9]{1,2}[-/.][0-9]{4}"
    rf"|(?:{_MONTH} {_DAY}|{_DAY} (?:of )?{_MONTH}),? [0-9]{{4}})\b",
    re.IGNORECASE,
)


def parse_date_candidates(text: str, question: str) -> tuple[str, ...]:
    """Return the ISO dates that a `DATE` match can mean: two if day and month are ambiguous."""
    return tuple(dict.fromkeys(_generate_valid_dates(text, question.upper())))


def _generate_valid_dates(text: str, question: str) -> Iterator[str]:
    parts = [int(part) for part in re.findall("[0-9]+", text)]
    if month_name := re.search(_MONTH, text, re.IGNORECASE):
        orders = [(parts[1], _MONTHS.index(month_name[0][:3].casefold()) + 1, parts[0])]
    elif text[:4].isdigit():
        orders = [(parts[0], parts[1], parts[2])]
    else:
        orders = [(parts[2], parts[0], parts[1]), (parts[2], parts[1], parts[0])]
        if "MM/DD" in question:
            del orders[1]
        elif "DD/MM" in question:
            del orders[0]
    for order in orders:
        try:
            yield date(*order).isoformat()
        except ValueError:
            continue
