"""Evaluates a short constant expression, in LaTeX or plain text."""

import math
import re
from fractions import Fraction

_MAX_LENGTH = 120
_MAX_BITS = 800
_LAYOUT = re.compile(r"\\(?:left|right|displaystyle|[,;:! ()\[\]])|\$")
_DEGREE = re.compile(r"\^\{?\\circ\}?")
_TEXT = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\s?\{([^{}]{0,80})\}")
_ALIASES = {
    "\\dfrac": "\\frac",
    "\\tfrac": "\\frac",
    "\\cdot": "*",
    "\\times": "*",
    "×": "*",
    "·": "*",
    "\\div": "/",
    "÷": "/",
    "−": "-",
    "π": "\\pi",
    "√": "\\sqrt",
    "{,}": ",",
    "\\%": "%",
}
_TOKEN = re.compile(r"[0-9]+(?:\.[0-9]+)?|\\?(?:frac|sqrt|pi)|\S")
_MIXED_NUMBER = re.compile(r"(-?)([0-9]+)(?: ([0-9]+)/([0-9]+)| ?\\frac\{([0-9]+)\}\{([0-9]+)\})")
_SHORT_FRACTION = re.compile(r"\\frac ?([0-9]) ?([0-9{])")
_CLOSING_BRACKETS = {"(": ")", "{": "}"}


def strip_layout(text: str) -> str:
    """Remove the LaTeX commands that affect only the appearance of `text`."""
    text = re.sub(r"\\{2,}", r"\\", text)
    # A dollar sign is a delimiter only if it is paired.
    currency_marker = "\0" if text.count("$") % 2 else ""
    text = _TEXT.sub(r"\1", text.replace("\\$", "\0").replace("$", currency_marker))
    for alias, canonical in _ALIASES.items():
        text = text.replace(alias, canonical)
    return _LAYOUT.sub("", _DEGREE.sub("°", text)).replace("\0", "$")


def evaluate_expression(text: str) -> Fraction | None:
    """Return the value of `text`, which has no layout commands; None if it is not constant."""
    if len(text) > _MAX_LENGTH:
        return None
    if mixed := _MIXED_NUMBER.fullmatch(text):
        text = f"{mixed[1]}({mixed[2]}+{mixed[3] or mixed[5]}/{mixed[4] or mixed[6]})"
    parser = _Parser(_TOKEN.findall(_SHORT_FRACTION.sub(r"\\frac{\1}\2", text)))
    try:
        value = parser.parse_sum()
        return None if parser.peek_token() else _check_size(value)
    except ValueError, ArithmeticError:
        return None


def _check_size(value: Fraction, exponent: int = 1) -> Fraction:
    if max(value.numerator.bit_length(), value.denominator.bit_length()) * exponent > _MAX_BITS:
        raise OverflowError
    return value


class _Parser:
    def __init__(self, tokens: list[str]) -> None:
        self._tokens = [token.lstrip("\\") or token for token in reversed(tokens)]

    def peek_token(self) -> str:
        return self._tokens[-1] if self._tokens else ""

    def _pop_token(self) -> str:
        return self._tokens.pop() if self._tokens else ""

    def parse_sum(self) -> Fraction:
        value = self._parse_product()
        while self.peek_token() in ("+", "-"):
            value += self._parse_product()
        return value

    def _parse_product(self) -> Fraction:
        value = self._parse_signed()
        while (token := self.peek_token()) in ("*", "/", "(", "frac", "sqrt", "pi"):
            if token in ("*", "/"):
                self._pop_token()
            value = value / self._parse_signed() if token == "/" else value * self._parse_signed()
        return value

    def _parse_signed(self) -> Fraction:
        if self.peek_token() in ("+", "-"):
            return -self._parse_signed() if self._pop_token() == "-" else self._parse_signed()
        base = self._parse_atom()
        if self.peek_token() != "^":
            return base
        self._pop_token()
        exponent = self._parse_signed()
        if exponent.denominator == 1:
            return _check_size(base, abs(exponent.numerator)) ** exponent.numerator
        return Fraction(math.pow(base, exponent))

    def _parse_atom(self) -> Fraction:
        match token := self._pop_token():
            case "(" | "{":
                value = self.parse_sum()
                if self._pop_token() != _CLOSING_BRACKETS[token]:
                    raise ValueError(token)
                return value
            case "frac":
                return self._parse_atom() / self._parse_atom()
            case "sqrt":
                return Fraction(math.sqrt(self._parse_atom()))
            case "pi":
                return Fraction(math.pi)
        return Fraction(token)
