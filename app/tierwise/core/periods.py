"""Parses dates as people type them into a period of whole UTC days."""

import calendar
import re
from contextlib import suppress
from datetime import date, timedelta

from tierwise.core.errors import UsageError

_DAY_FORMATS = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %m %Y", "%m %d %Y")
_MONTH_FORMATS = ("%Y %m", "%m %Y", "%b %Y", "%B %Y")
_MIN_YEAR = 1970
_COMPACT_DATE = re.compile(r"^(\d{4})(\d\d)(\d\d)$")
_MIDNIGHT_SUFFIX = re.compile(r"[t ]00:00(:00(\.0+)?)?(z|\+00:?00)?$")
_ORDINAL_SUFFIX = re.compile(r"(?<=\d)(st|nd|rd|th)\b")
_SEPARATORS = re.compile(r"[\s,./\-\u2010-\u2013]+")


def parse_period(start: str | None, end: str | None, today: date) -> tuple[date, date]:
    """Return the first and last day, inclusive. The default is the current month to date."""
    last_day = today if end is None else _parse_days("to", end, today)[1]
    first_day = last_day.replace(day=1) if start is None else _parse_days("from", start, today)[0]
    if first_day > last_day:
        raise UsageError(f"`from` ({first_day}) is after `to` ({last_day})")
    return first_day, last_day


def _parse_days(parameter: str, text: str, today: date) -> tuple[date, date]:
    """Return the first and last day of the day or month that `text` names."""
    words = _ORDINAL_SUFFIX.sub("", _MIDNIGHT_SUFFIX.sub("", text.strip().lower()))
    words = _SEPARATORS.sub(" ", _COMPACT_DATE.sub(r"\1 \2 \3", words)).strip()
    words = re.sub(r"\bsept\b", "sep", words)
    relative_days = {"today": today, "yesterday": today - timedelta(days=1)}
    relative_months = {"this month": today, "last month": today - timedelta(days=today.day)}
    days = [relative_days[words]] if words in relative_days else _match_formats(words, _DAY_FORMATS)
    if len(days) > 1:
        raise UsageError(f"`{parameter}`: {text!r} is ambiguous; write {days[0]} or {days[1]}")
    if days:
        return days[0], days[0]
    months = _match_formats(words, _MONTH_FORMATS)
    if month := months[0] if months else relative_months.get(words):
        day_count = calendar.monthrange(month.year, month.month)[1]
        return month.replace(day=1), month.replace(day=day_count)
    raise UsageError(
        f"`{parameter}`: {text[:100]!r} is not a valid day or month; "
        f"write a day such as {today}, or a month such as {today:%Y-%m}"
    )


def _match_formats(words: str, formats: tuple[str, ...]) -> list[date]:
    matches = set()
    for date_format in formats:
        with suppress(ValueError):
            matches.add(date.strptime(words, date_format))
    return sorted(match for match in matches if match.year >= _MIN_YEAR)
