"""The text around an extracted result, and the allow-list that decides whether it is harmless.

A rule may compare two results only if their residues are equal, or if every token is a function
word, repeats what the question asks for, or appears with the other response's result.
"""

import re
from collections.abc import Iterable
from typing import Self

from msgspec import Struct


def _split_words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Dropped during tokenization. Other function words stay, so `to Tom` differs from `from Tom`.
_IGNORED_TOKENS = _split_words(". , : # the is are was were be")
FUNCTION_WORDS = _IGNORED_TOKENS | _split_words(
    """a an of in on at to for with by from as and that which this these those it its there here
    he she they we you i him her them his their has have had do does did will would been so
    therefore thus hence then finally final answer result correct means equals = numerical
    currently exactly"""
)
# Harmless before a result: they introduce the reasoning, not a property of the result.
_LEAD_IN_WORDS = _split_words(
    """since because now adding add subtracting multiplying dividing get gets gives find number
    amount value sum conclusion based reasoning analysis above given need needs solution json
    question problem format written best most likely option choice letter right appropriate"""
)
_TOTAL_WORDS = _split_words("total altogether overall all together combined")
_LINK_TOKENS = _split_words("= is are was were be equals :")
_IRREGULAR_VERBS = {
    "paid": "pay",
    "spent": "spend",
    "made": "make",
    "bought": "buy",
    "sold": "sell",
    "took": "take",
    "ate": "eat",
    "gave": "give",
    "got": "get",
    "ran": "run",
    "lost": "lose",
    "slept": "sleep",
}

_TOKEN = re.compile(r"[^\W\d_]+|[0-9]+(?:[.,][0-9]+)*|\.{2,}|\S")
_POSSESSIVE = re.compile(r"(?<=[A-Za-z]{2})['’]s\b|(?<=[a-z]s)['’](?= )|\bI think\b")
_OPERATORS = frozenset("-+*/()$%^{}\\_")
# `(boys)` and `pens` in `60 (boys) + 3 pens` describe an operand, not the result.
_OPERAND_LABEL = re.compile(
    r"(?<=[0-9]) \([A-Za-z'’ ]{1,60}\)|(?<=[0-9]) [a-z/]{2,20}(?= [-+*/x] \$?[0-9])"
)
_INTERROGATIVE = re.compile(r"\b(?:how|what)\b", re.IGNORECASE)
_IMPERATIVE = re.compile(r"\b(?:calculate|compute|find|determine)\b", re.IGNORECASE)
_CLAUSE_END = re.compile(r"[?\n]|(?<!Mr)(?<!Mrs)(?<!Ms)\.(?:\s|$)|\b(?:if|given|assuming|when)\b")
_COUNTED_NOUN = re.compile(r"(?i:how many|number of) ((?:[A-Za-z-]{1,30} ?){1,4})")
_REQUESTED_UNIT = re.compile(r"\bin ([A-Za-z]{1,20})(?:,| ?$)")
_SYMBOL_TOPICS = {"°": r"°|\\circ|degree|angle", "$": r"\$|dollar", "%": r"%|per ?cent"}


class Residue(Struct, frozen=True):
    """The tokens before and after a result. Case is kept after it: `mW` is not `MW`."""

    prefix: tuple[str, ...] = ()
    suffix: tuple[str, ...] = ()

    @classmethod
    def from_text(cls, before: str, after: str) -> Self:
        operands, equals_sign, rest = before.rpartition("=")
        before = _OPERAND_LABEL.sub("", operands) + equals_sign + rest
        tokens = [_lower_initial(token) for token in tokenize_text(before)]
        link_index = max((i for i, token in enumerate(tokens) if token in _LINK_TOKENS), default=0)
        # Arithmetic before the last `=` or `is` derives the result; after it, it modifies it.
        prefix = [
            token
            for index, token in enumerate(tokens)
            if index >= link_index or not _is_arithmetic(tokens, index)
        ]
        if all(token in FUNCTION_WORDS for token in prefix):
            prefix = []
        suffix = [token for token in tokenize_text(after) if token not in _IGNORED_TOKENS]
        return cls(tuple(prefix), tuple(suffix))

    def merge_tokens(self, other: Residue) -> Residue:
        if self == other:
            return self
        return Residue(self.prefix + other.prefix, self.suffix + other.suffix)

    def __bool__(self) -> bool:
        return bool(self.prefix or self.suffix)

    @property
    def unit(self) -> str:
        """The token directly after the result, unless it starts a phrase such as `in total`."""
        if not self.suffix or (self.suffix[0] in FUNCTION_WORDS and len(self.suffix) > 1):
            return ""
        return self.suffix[0]


class QuestionVocabulary(Struct, frozen=True):
    """The stems that a question makes harmless, from the widest set to the narrowest."""

    all_stems: frozenset[str]
    clause_stems: frozenset[str]  # of the clause that asks, without its conditions
    unit_stems: frozenset[str]  # `hours` in `how many hours`

    @classmethod
    def from_question(cls, question: str) -> Self:
        clause = _find_question_clause(question)
        # `a gain or a loss?` makes the qualifier part of the answer.
        if re.search(r"\bor\b", clause) or re.search(r"\bor\b[^.?\n]{0,200}\?", question):
            return cls(frozenset(), frozenset(), frozenset())
        units = {s for s, topic in _SYMBOL_TOPICS.items() if re.search(topic, question)}
        if noun := _COUNTED_NOUN.search(clause):
            for word in tokenize_text(noun[1]):
                if word in FUNCTION_WORDS or word == "per":
                    break
                units.add(word)
        elif requested := _REQUESTED_UNIT.search(clause):
            units.add(requested[1])
        elif re.match(r"(?i)how old", clause):
            units.add("years")
        elif "$" in units and "cent" not in question:
            units.add("dollars")
        clause_words = {*tokenize_text(clause), *units}
        if not clause_words & {"each", "per", "every", "average"}:
            clause_words |= _TOTAL_WORDS
        words = {_lower_initial(token) for token in tokenize_text(question) if token.isalnum()}
        words |= _TOTAL_WORDS | {"plus", "before", "after", "both", "up", "remaining"}
        return cls(_get_stems(words | clause_words), _get_stems(clause_words), _get_stems(units))


def tokenize_text(text: str) -> list[str]:
    return _TOKEN.findall(_POSSESSIVE.sub("", text))


def is_harmless(residue: Residue, vocabulary: QuestionVocabulary, other: Residue) -> bool:
    """Return whether `vocabulary` or `other`, the other response's residue, covers every token."""
    unit = _get_stem(residue.unit)
    # `5 per day` and `5 left` have a qualifier but no unit.
    has_unit = unit and residue.unit not in _TOTAL_WORDS | {"per", "each", "left", "more"}
    if has_unit and unit not in vocabulary.unit_stems and unit != _get_stem(other.unit):
        return False
    shared_stems = _get_stems(other.prefix + other.suffix)
    # The token directly before a result can modify it, as in `lost 500`.
    adjacent_tokens = (*residue.prefix[-1:], *residue.suffix)
    lead_in_tokens = (token for token in residue.prefix if token not in _LEAD_IN_WORDS)
    return _get_content_stems(adjacent_tokens) <= vocabulary.clause_stems | shared_stems and (
        _get_content_stems(lead_in_tokens) <= vocabulary.all_stems | shared_stems
    )


def are_nested(a: Residue, b: Residue) -> bool:
    """Return whether one residue only adds to the other, so that no qualifier is replaced."""
    x, y = (
        _get_content_stems(t for t in r.prefix + r.suffix if t not in _LEAD_IN_WORDS)
        for r in (a, b)
    )
    suffixes_match = all(p == q or f"{p}s" == q or p == f"{q}s" for p, q in zip(a.suffix, b.suffix))  # noqa: B905
    return suffixes_match and (x <= y or y <= x)


def _find_question_clause(question: str) -> str:
    matches = list(_INTERROGATIVE.finditer(question)) or list(_IMPERATIVE.finditer(question))
    if not matches:
        return ""
    start = matches[-1].start()
    return _CLAUSE_END.split(question[start : start + 400], maxsplit=1)[0]


def _is_arithmetic(tokens: list[str], index: int) -> bool:
    if tokens[index] == "x":
        return index > 0 and tokens[index - 1][0].isdigit()
    if not tokens[index][0].isdigit():
        return tokens[index] in _OPERATORS
    # A numeral that is no operand identifies the result, as in `day 2 is`.
    return not (_OPERATORS | {"=", "x"}).isdisjoint(tokens[max(0, index - 1) : index + 2])


def _lower_initial(token: str) -> str:
    return token.lower() if token.istitle() and (len(token) > 1 or token in "AI") else token


def _get_content_stems(tokens: Iterable[str]) -> frozenset[str]:
    return _get_stems(token for token in tokens if token not in FUNCTION_WORDS)


def _get_stems(tokens: Iterable[str]) -> frozenset[str]:
    return frozenset(map(_get_stem, tokens))


def _get_stem(token: str) -> str:
    """Remove an English inflection. Short tokens may be unit symbols, and stay unchanged."""
    token = _IRREGULAR_VERBS.get(token, token)
    if len(token) <= 3:
        return token
    token = token.lower() if len(token) > 4 and token.istitle() else token
    return re.sub(r"(?<=[a-z]{3})(?:ing|ed|es|e|s)$", "", token)
