"""Scores a draft by checking it against the evidence in its request.

Reasons identify a number or citation by its position, because the ledger stores no text.
"""

import re
from itertools import islice
from typing import Literal, Self

from msgspec.structs import replace
from pydantic import model_validator

from tierwise.comparison.extraction import strip_thinking
from tierwise.comparison.numbers import ParsedNumber, find_numbers
from tierwise.comparison.patterns import Re2Pattern, find_matches
from tierwise.core.commands import Call, Flow
from tierwise.core.decision import Score
from tierwise.core.request import Request
from tierwise.core.response import ModelResponse
from tierwise.core.settings import Number
from tierwise.signals.base import Signal
from tierwise.signals.evidence.arithmetic import QUOTED_SCORE, NumberVerifier, is_year
from tierwise.signals.evidence.judge import judge_grounding
from tierwise.signals.evidence.sources import EvidenceSources, extract_content_words

# The checks run on the event loop, so their input is bounded.
MAX_CONTEXT_LENGTH, MAX_DRAFT_LENGTH = 200_000, 20_000
MAX_CONTEXT_NUMBERS, MAX_CLAIMS, MAX_CITATIONS = 5000, 200, 50

CITATION_PATTERN = (
    r"\[\^?[A-Za-z _#:-]{0,20}[0-9]{1,3}\]|\b[A-Z]{2,8}(?:-[0-9]+)+\b|https?://[^\s<>()\[\]\"']+"
)
ABSTENTIONS = (
    *("cannot determine", "cannot be determined", "can't determine", "unable to determine"),
    *("cannot answer", "can't answer", "unable to answer", "i don't know", "i do not know"),
    *("not enough information", "insufficient information", "insufficient evidence"),
    *("have enough information", "no information", "not provided in", "not mentioned in"),
    *("does not contain", "does not provide", "does not mention", "does not specify"),
)
_NEGATION = re.compile(r"\b(?:not (?:a case of|because|that)|no longer|rather than|isn't|is not) $")
_LIST_NUMBER = re.compile(r"^ {0,8}[0-9]{1,3}[.)] ", re.MULTILINE)
_ANSWER_MARKER = re.compile(r"\banswer(?: is)?:", re.IGNORECASE)

_SINGLE_UNGROUNDED_SCORE, _VALID_ABSTENTION_SCORE, _MAX_OVERLAP_SCORE = 0.1, 0.5, 0.9
_MIN_RELEVANT_WORDS = 3


class Evidence(Signal):
    type: Literal["evidence"] = "evidence"
    judge: str | None = None  # with one, the rules and the judge must both pass
    rules: bool = True
    citation: Re2Pattern = CITATION_PATTERN
    abstentions: tuple[str, ...] = ABSTENTIONS
    exempt: tuple[Number, ...] = ()  # numbers that need no source, such as a standard tax rate

    @model_validator(mode="after")
    def _validate_checks(self) -> Self:
        if not (self.rules or self.judge):
            raise ValueError("with `rules: false`, name a `judge`")
        return self

    def get_model_names(self) -> frozenset[str]:
        return frozenset([self.judge] if self.judge else [])

    def assess_draft(
        self, call: Call, request: Request, response: ModelResponse
    ) -> Flow[tuple[Score, ModelResponse]]:
        if response.tool_calls:
            return Score.from_unknown("the draft is a tool call, not an answer"), response
        text, sources = strip_thinking(response.text), EvidenceSources(request)
        rule_score = self._apply_rules(text, sources) if self.rules else None
        if self.judge is None:
            return rule_score or _score_word_overlap(text, sources), response
        if rule_score and (rule_score.veto or rule_score.value is None):
            return rule_score, response
        judge_score = yield from judge_grounding(self.judge, request, replace(response, text=text))
        if rule_score is None or rule_score.value is None or judge_score.value is None:
            return judge_score, response
        reasons = (*rule_score.reasons, *judge_score.reasons)
        return Score(min(rule_score.value, judge_score.value), reasons, judge_score.veto), response

    def _apply_rules(self, text: str, sources: EvidenceSources) -> Score | None:
        """Return None if no check fails and the draft has no number to verify."""
        if len(sources.text) > MAX_CONTEXT_LENGTH or len(text) > MAX_DRAFT_LENGTH:
            return Score.from_unknown("the context or the draft is too long to check")
        citations = list(dict.fromkeys(filter(None, find_matches(self.citation, text))))
        if len(citations) > MAX_CITATIONS:
            return Score.from_unknown("the draft has too many citations to check")
        if missing_citations := [c for c in citations if not sources.has_citation(c)]:
            line = _get_line_number(text, text.index(missing_citations[0]))
            return Score.from_failure(f"a citation on line {line} is not in the context")
        abstains = self._is_abstention(text)
        if (
            abstains
            and len(extract_content_words(sources.query) & sources.words) >= _MIN_RELEVANT_WORDS
        ):
            return Score.from_failure(
                "it declines to answer, though the context covers the question"
            )
        for citation in sorted(citations, key=len, reverse=True):
            text = text.replace(citation, " ")
        number_score = self._score_numbers(_LIST_NUMBER.sub("", text), sources)
        if abstains and (
            number_score is None or number_score.meets_threshold(_VALID_ABSTENTION_SCORE)
        ):
            return Score(
                _VALID_ABSTENTION_SCORE, ("it declines, and the context seems off the subject",)
            )
        return number_score

    def _is_abstention(self, text: str) -> bool:
        text = text.casefold().replace("’", "'")
        matches = (m for p in self.abstentions for m in re.finditer(re.escape(p.casefold()), text))
        return any(not _NEGATION.search(text[max(0, m.start() - 20) : m.start()]) for m in matches)

    def _score_numbers(self, text: str, sources: EvidenceSources) -> Score | None:
        claims = list(islice(find_numbers(text), MAX_CLAIMS + 1))
        if all(map(self._is_exempt, claims)) and len(claims) <= MAX_CLAIMS:
            return None
        context_numbers = list(islice(find_numbers(sources.text), MAX_CONTEXT_NUMBERS + 1))
        if len(claims) > MAX_CLAIMS or len(context_numbers) > MAX_CONTEXT_NUMBERS:
            return Score.from_unknown("the context or the draft has too many figures to check")
        verifier = NumberVerifier(sources.text, context_numbers)
        supports: dict[object, tuple[float, str]] = {}
        for ordinal, claim in enumerate(claims, 1):
            if self._is_exempt(claim):
                verifier.accept_number(claim)
            elif abs(claim.value) not in supports:
                name = f"number {ordinal} (line {_get_line_number(text, claim.start)})"
                supports[abs(claim.value)] = verifier.compute_support(claim), name
        if ungrounded := [name for support, name in supports.values() if not support]:
            reason = f"not in the context, nor worked out from it: {', '.join(ungrounded[:5])}"
            return (
                Score.from_failure(reason)
                if len(ungrounded) > 1
                else Score(_SINGLE_UNGROUNDED_SCORE, (reason,))
            )
        if all(is_year(claim) or self._is_exempt(claim) for claim in claims):
            return None
        support, name = min(supports.values())
        if support == QUOTED_SCORE:
            return Score(support, ("every figure is in the context",))
        return Score(support, (f"{name} is not in the context, but can be worked out from it",))

    def _is_exempt(self, number: ParsedNumber) -> bool:
        is_bare = not (number.power or number.currency or number.decimals)
        magnitude = abs(number.written)
        return (is_bare and (magnitude <= 10 or magnitude == 100)) or float(
            magnitude
        ) in self.exempt


def _score_word_overlap(text: str, sources: EvidenceSources) -> Score:
    """Score by word overlap with the context, the fallback with no number and no judge."""
    words = extract_content_words(_ANSWER_MARKER.split(text)[-1]) - extract_content_words(
        sources.query
    )
    if not words:
        return Score.from_unknown("the draft has nothing that the context can confirm")
    share = len(words & sources.words) / len(words)
    return Score(_MAX_OVERLAP_SCORE * share, (f"{share:.0%} of its words are in the context",))


def _get_line_number(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1
