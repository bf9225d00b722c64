"""Verifies each number in a response against the numbers in its context."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from functools import cached_property

from tierwise.comparison.numbers import ParsedNumber

QUOTED_SCORE, DERIVED_SCORE, IMPLIED_SCORE = 1.0, 0.9, 0.8
_MAX_PAIRS, _MAX_SUM_TERMS, _RECENT_VALUE_COUNT, _NEIGHBOR_COUNT = 1200, 6, 8, 10

# How reports name a scale, in a heading as much as beside a number.
_SCALE_PATTERNS = {
    3: re.compile(r"thousand|['’$£€(]000|[0-9$£€] ?k\b"),
    5: re.compile(r"lakh"),
    6: re.compile(r"million|[0-9$£€(] ?m[mn]?\b"),
    7: re.compile(r"crore"),
    9: re.compile(r"billion|[0-9$£€(] ?bn?\b"),
    12: re.compile(r"trillion"),
}


class NumberVerifier:
    """Signs are ignored, since prose gives them in words such as "a fall of"."""

    def __init__(self, context: str, context_numbers: Sequence[ParsedNumber]) -> None:
        self._context = context
        self._context_numbers = context_numbers
        self._quoted_values = sorted({abs(float(number.value)) for number in context_numbers})
        self._verified_values: list[float] = []

    def compute_support(self, number: ParsedNumber) -> float:
        """Return a score from 0 (no source) to 1. Pass a response's numbers in order."""
        interpretations = list(self._iter_interpretations(number))
        for amount, _ in interpretations:
            if _contains_rounded(self._quoted_values, amount, 0):
                return self._record_value(number, amount, QUOTED_SCORE)
        best, best_amount = 0.0, 0.0
        for max_score, results in self._iter_derivations():
            for amount, step in interpretations:
                if max_score > best and _contains_rounded(results, amount, step):
                    support = max_score * (1 - _estimate_false_match_rate(results, amount, step))
                    best, best_amount = max((best, best_amount), (support, amount))
            if best >= IMPLIED_SCORE:
                break
        return self._record_value(number, best_amount, best) if best else 0.0

    def accept_number(self, number: ParsedNumber) -> None:
        """Accept `number` unverified, so that later numbers may be derived from it."""
        self._record_value(number, abs(float(number.value)), QUOTED_SCORE)

    def _record_value(self, number: ParsedNumber, amount: float, support: float) -> float:
        if amount not in self._verified_values and not is_year(number):
            self._verified_values.append(amount)
        return support

    def _iter_interpretations(self, number: ParsedNumber) -> Iterator[tuple[float, float]]:
        """Yield each value that the context might use, with the unit of its last digit."""
        powers = [number.power]
        if number.is_percent:
            powers.append(0)
        elif number.power:
            powers += [number.power - scale for scale in self._scale_exponents or [number.power]]
        else:
            powers += [-2, *self._scale_exponents, *(-scale for scale in self._scale_exponents)]
        for power in powers:
            yield abs(float(number.written)) * 10.0**power, 10.0 ** (power - number.decimals)

    def _iter_derivations(self) -> Iterator[tuple[float, list[float]]]:
        yield DERIVED_SCORE, self._quoted_values  # by rounding
        recent = self._verified_values[-_RECENT_VALUE_COUNT:]
        yield DERIVED_SCORE, _derive_values(recent, len(recent))
        yield IMPLIED_SCORE, self._implied_values

    @cached_property
    def _scale_exponents(self) -> list[int]:
        text = self._context.lower()
        return [power for power, pattern in _SCALE_PATTERNS.items() if pattern.search(text)]

    @cached_property
    def _implied_values(self) -> list[float]:
        """Values one operation from nearby numbers, for a response with no intermediate steps."""
        amounts = [
            abs(float(number.value)) for number in self._context_numbers if not is_year(number)
        ]
        return _derive_values(amounts, _MAX_PAIRS // len(amounts)) if amounts else []


def is_year(number: ParsedNumber) -> bool:
    return number.end - number.start == 4 and not number.power and 1900 <= number.written < 2100


def _derive_values(amounts: list[float], max_distance: int) -> list[float]:
    """Return sums, means, differences, products and ratios within `max_distance` indexes."""
    results: list[float] = []
    for index, a in enumerate(amounts if max_distance else ()):
        for b in amounts[index + 1 : index + 1 + max_distance]:
            difference = abs(a - b)
            results += (a + b, difference, (a + b) / 2, a * b)
            if a and b:
                results += (a / b, b / a, difference / a, difference / b)
            rate, base = sorted((a, b))
            if rate < 1:
                results += (base * (1 + rate), base * (1 - rate), base * rate / 2)
        for count in range(3, min(_MAX_SUM_TERMS, len(amounts) - index) + 1):
            total = sum(amounts[index : index + count])
            results += (total, total / count)
    return sorted(results)


def _contains_rounded(amounts: list[float], amount: float, step: float) -> bool:
    """Return whether any of `amounts` rounds to `amount`."""
    tolerance = step / 2 + abs(amount) * 1e-13
    return bisect_left(amounts, amount - tolerance) < bisect_right(amounts, amount + tolerance)


def _estimate_false_match_rate(amounts: list[float], amount: float, step: float) -> float:
    """Return the share of neighboring values that would also match, by coincidence."""
    neighbors = [
        amount + sign * n * step for n in range(1, _NEIGHBOR_COUNT + 1) for sign in (-1, 1)
    ]
    return sum(_contains_rounded(amounts, neighbor, step) for neighbor in neighbors) / (
        len(neighbors) + 1
    )
