"""The `normalised` and `contains` comparators. None means that the judge decides."""

import re
import unicodedata

from tierwise.comparison import english
from tierwise.comparison.english import uses_english_numerals
from tierwise.comparison.residue import FUNCTION_WORDS, QuestionVocabulary, Residue, is_harmless

# Signs and decimal points stay: `-8` is not `8`, nor `C#` `C`.
_PUNCTUATION = re.compile(r"(?![-.][0-9])[-.,;:!?'\"“”‘’()\[\]*_`。、]|(?<=[^\W\d])[-.]")
_THOUSANDS_SEPARATOR = re.compile(r"(?<=[0-9]),(?=[0-9]{3}(?![0-9]))")
_ARTICLES = frozenset(("a", "an", "the"))
_WORD = re.compile(
    r"[\"'“‘(\[*_`]*([^\W\d_]{2,}(?:[-_'’.,、][^\W\d_]+)*|(?:[^\W\d_]\.){2,})[.,;:!?\"'”’)\]*_`。、]*"
)
_EXPRESSION = re.compile(r"[=<>+/^|&~\\]|\w\*+\w| [-*] ")


def compare_normalised(question: str, a: str, b: str) -> bool | None:
    x, y = _remove_punctuation(a), _remove_punctuation(b)
    if not (x and y):
        return None
    # Texts that are equal only without punctuation or case that may matter go to the judge.
    return x == y and (_normalise_text(question, a) == _normalise_text(question, b) or None)


def compare_containment(question: str, a: str, b: str) -> bool | None:
    x, y = _remove_punctuation(a), _remove_punctuation(b)
    if not (x and y):
        return None
    if f" {x} " not in f" {y} " and f" {y} " not in f" {x} ":
        return False
    inner, outer = sorted((_normalise_text(question, a), _normalise_text(question, b)), key=len)
    before, match, after = f" {outer} ".partition(f" {inner} ")
    if inner != outer and _EXPRESSION.search(outer):
        return None
    if not match or english.UNCERTAINTY.search(f"{before} {after}"):
        return None
    if before and before.split()[-1] not in FUNCTION_WORDS - {"and", "to", "from"}:
        return None
    residue = Residue.from_text(before, after)
    return (
        is_harmless(residue, QuestionVocabulary.from_question(question.lower()), Residue()) or None
    )


def _remove_punctuation(text: str) -> str:
    text = unicodedata.normalize("NFKC", text).casefold().replace("−", "-")
    words = _PUNCTUATION.sub(" ", _THOUSANDS_SEPARATOR.sub("", text)).split()
    return " ".join([word for word in words if word not in _ARTICLES] or words)


def _normalise_text(question: str, text: str) -> str:
    """Remove case, punctuation and articles from words only; numerals and symbols keep theirs."""
    # NFKC would turn `2²` into `22`, so it is applied to full-width forms alone.
    text = re.sub("[！-～]+", lambda match: unicodedata.normalize("NFKC", match[0]), text)
    text = unicodedata.normalize("NFC", text).replace("−", "-")
    if uses_english_numerals(question):
        text = _THOUSANDS_SEPARATOR.sub("", text)
    tokens = text.split()
    if _EXPRESSION.search(text):
        return " ".join(tokens).removesuffix(".")
    normalised = []
    for index, token in enumerate(tokens):
        follows_number = index > 0 and tokens[index - 1][-1].isdigit()
        has_successor = index + 1 < len(tokens)
        word = _WORD.fullmatch(token)
        if (follows_number and len(token.rstrip(".,")) <= 4) or not (word or token in ("a", "A")):
            is_letter = len(tokens) == 1 and re.fullmatch(r"\(?[A-Ja-j][.)]?", token)
            normalised.append(token.strip("().").lower() if is_letter else token.rstrip(".,。"))
        elif token.lower() not in _ARTICLES or not has_successor or (token == "A" and index):
            normalised += _PUNCTUATION.sub(" ", token.casefold()).split()
    return " ".join(normalised)
