"""Parses numerals with digit grouping, scale words, currencies, percentages or parentheses."""

import re
from collections.abc import Iterator
from fractions import Fraction

from msgspec import Struct

SCALES = {
    "hundred": 2,
    "thousand": 3,
    "lakh": 5,
    "million": 6,
    "crore": 7,
    "billion": 9,
    "trillion": 12,
    "k": 3,
    "m": 6,
    "mm": 6,
    "mn": 6,
    "mln": 6,
    "cr": 7,
    "b": 9,
    "bn": 9,
    "t": 12,
    "tn": 12,
}
_CURRENCY_CODES = {
    "$": "USD",
    "US$": "USD",
    "€": "EUR",
    "£": "GBP",
    "¥": "JPY",
    "₹": "INR",
    "Rs": "INR",
}
_CURRENCY = r"(?:(?:US|[ACS]|HK|NZ)?\$|[€£¥₹]|Rs\.?|USD|EUR|GBP|JPY|INR|CHF|CNY|RMB|CAD|AUD)"

# Each character maps to one character, so positions hold for the original text.
_ASCII_EQUIVALENTS = str.maketrans(
    "−–‒‐‑－\u00a0\u202f\u2009’％＄（）０１２３４５６７８９", "------   '%$()0123456789"
)

# Every repeat is bounded, so a scan is linear in the text.
_NUMBER = re.compile(
    rf"""
    (?=[-+(.0-9$€£¥₹ACEGHIJNRSU])
    (?:(?<![\w)%-])(?P<sign>[-+]))?
    (?:(?<![A-Za-z])(?P<currency>{_CURRENCY})\ {{0,3}})?
    (?:(?<![0-9a-z)])(?P<open>\()\ ?(?P<inner_currency>{_CURRENCY}\ ?)?)?
    (?(currency)(?P<inner_sign>-)?)
    (?(currency)|(?(inner_currency)|(?<![\w.])))
    (?:
        (?P<european>
            [1-9][0-9]{{0,2}}(?:(?:\.[0-9]{{3}}){{2,9}}(?:,[0-9]{{1,9}})?
                              |(?:[.\ ][0-9]{{3}}){{1,9}},[0-9]{{1,2}})
          | (?<![0-9],)[0-9]{{1,9}},[0-9]{{1,2}}
            (?=\)?(?:\ ?(?:[%€]|EUR|per\ ?cent|[mb]illion|[mb]n\b)|[mMB]\b))
          | (?:(?<=€)|(?<=€\ ))[0-9]{{1,9}},[0-9]{{1,2}}(?!,[0-9])
        )
      | (?P<digits>
            (?:[1-9][0-9]{{0,2}}(?P<group>[,'\ ])[0-9]{{3}}(?:(?P=group)[0-9]{{3}}){{0,9}}
              |[1-9][0-9]?(?:,[0-9]{{2}}){{1,9}},[0-9]{{3}}
              |[0-9]{{1,60}}
            )(?:\.[0-9]{{1,60}})?
          | \.[0-9]{{1,60}}
        )
    )(?![0-9])
    (?:[eE](?P<exponent>[-+]?[0-9]{{1,2}})(?!\w))?
    (?(open)(?P<close>\ ?\))?)
    (?:\ ?(?P<percent>%|(?i:per\ ?cent)\b)
      |[\ -]?(?P<scale>(?i:hundred|thousand|lakh|crore|[mb]illion|trillion|mn|mln|bn|tn))s?\b
      |(?P<letter>[kKMB])\b
      |(?(currency)|(?(inner_currency)|(?!)))\ ?(?P<money_letter>(?i:mm|cr|[kmbt]))\b
    )?
    (?:\ ?(?P<late_currency>[€£¥₹]|(?:USD|EUR|GBP|JPY|INR|CHF)\b)(?!\ ?[0-9]))?
    (?(open)(?(close)|(?P<late_close>\ ?\))?))
    """,
    re.VERBOSE,
)


class ParsedNumber(Struct, frozen=True):
    """One number in a text. `written` is signed, and has no scale or percentage applied."""

    written: Fraction
    decimals: int = 0
    power: int = 0  # 6 for millions, -2 for percent
    currency: str = ""
    bracketed: bool = False  # negative only by the accounting convention
    start: int = 0
    end: int = 0

    @property
    def value(self) -> Fraction:
        return self.written * Fraction(10) ** self.power if self.power else self.written

    @property
    def is_percent(self) -> bool:
        return self.power == -2


def find_numbers(text: str) -> Iterator[ParsedNumber]:
    """Yield every number in `text`, in order."""
    return map(
        _build_number,
        _NUMBER.finditer(text if text.isascii() else text.translate(_ASCII_EQUIVALENTS)),
    )


def parse_number(text: str) -> ParsedNumber | None:
    """Parse `text` as one number; None if it contains anything else."""
    match = _NUMBER.fullmatch(text.strip().translate(_ASCII_EQUIVALENTS))
    return _build_number(match) if match else None


def _build_number(match: re.Match[str]) -> ParsedNumber:
    if european := match["european"]:
        digits = re.sub("[. ]", "", european).replace(",", ".")
    else:
        digits = re.sub("[,' ]", "", match["digits"])
    integer_part, _, decimals = digits.partition(".")
    decimal_count = len(decimals) - int(match["exponent"] or 0)
    written = Fraction(
        int(integer_part + decimals) * 10 ** max(0, -decimal_count), 10 ** max(0, decimal_count)
    )
    minus = "-" in (match["sign"], match["inner_sign"])
    bracketed = bool(match["close"] or match["late_close"]) and not minus
    scale = match["scale"] or match["letter"] or match["money_letter"] or ""
    symbol = (match["currency"] or match["inner_currency"] or match["late_currency"] or "").strip(
        ". "
    )
    return ParsedNumber(
        -written if minus or bracketed else written,
        decimal_count,
        -2 if match["percent"] else SCALES.get(scale.lower(), 0),
        _CURRENCY_CODES.get(symbol, symbol),
        bracketed,
        *match.span(),
    )


def format_canonical(value: Fraction) -> str:
    """Format `value` canonically: integers in full, others to twelve significant digits."""
    return str(value.numerator) if value.denominator == 1 else f"{float(value):.12g}"


def to_json_number(value: Fraction) -> float:
    return int(value) if value.denominator == 1 else float(value)
