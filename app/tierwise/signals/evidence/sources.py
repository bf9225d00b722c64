"""The evidence in a request: its text, words and citations."""

import re
from functools import cached_property

from tierwise.core.request import Request

_QUERY_TAIL_LENGTH = 500
_WORD = re.compile(r"[^\W\d_]{3,}|[0-9]+")
_SENTENCE = re.compile(r"[^.?!\n]+[.?!]?")
_STOP_WORDS = frozenset(
    _WORD.findall(
        "the and for was were are has have had its his her their this that these those with from "
        "what which who whom when where why how many much does did can will would not but they "
        "about into than then there also been answer question according context"
    )
)
_SOURCE_PREFIX = r"(?:\[\^?|(?:source|doc|document|passage|chunk|id|index)\W{0,4}|^ {0,3})"


def extract_content_words(text: str) -> set[str]:
    return set(_WORD.findall(text.casefold())) - _STOP_WORDS


class EvidenceSources:
    """System, user and tool text. The model's own earlier turns are not evidence."""

    def __init__(self, request: Request) -> None:
        self.text = "\n".join(m.text for m in request.messages if m.role != "assistant")
        self._question = request.question

    @cached_property
    def query(self) -> str:
        """The question itself, apart from any documents in the same message."""
        end = self._question.rfind("?", -_QUERY_TAIL_LENGTH) + 1 or len(self._question)
        sentences = _SENTENCE.findall(
            self._question[max(0, end - _QUERY_TAIL_LENGTH) : end].strip()
        )
        return sentences[-1] if sentences else ""

    @cached_property
    def words(self) -> set[str]:
        before, _, after = self.text.rpartition(self.query) if self.query else (self.text, "", "")
        return extract_content_words(f"{before}\n{after}")

    @cached_property
    def _source_numbers(self) -> set[str]:
        return set(
            re.findall(rf"(?im){_SOURCE_PREFIX}([0-9]{{1,3}})(?![0-9]|[.,][0-9])", self.text)
        )

    def has_citation(self, citation: str) -> bool:
        """`[2]` needs a source of that number; any other citation must be there, whole."""
        name = citation.strip("[]^.,;: ")
        if match := re.fullmatch(rf"(?i){_SOURCE_PREFIX}([0-9]{{1,3}})", name):
            return match[1] in self._source_numbers
        return bool(re.search(rf"{re.escape(name)}(?!\w)", self.text))
