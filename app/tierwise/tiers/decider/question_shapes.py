"""Converts a question to a template: its words, with a placeholder for each entity.

Fitted deciders depend on these definitions.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any
from zlib import crc32

from msgspec import Struct

from tierwise.comparison.dates import DATE, parse_date_candidates
from tierwise.comparison.numbers import parse_number, to_json_number
from tierwise.features.mentions import CARDINALS, stem_words

BUCKET_COUNT = 2**16
NAME_PLACEHOLDER = "<name>"

# An enum's value by its lower-case words, with the placeholder that its enum has.
EnumOptions = Mapping[str, tuple[str, Any]]
_MAX_OPTION_WORDS = 3

_TOKEN = re.compile(
    rf"""(?P<quoted>"[^"]+"|“[^”]+”|(?<!\w)'[^']+'(?!\w))
    |(?P<date>(?i-x:{DATE.pattern}))
    |(?P<chunk>[-+$€£¥₹\#@.]{{0,2}}\w(?:[^\s"“”()?!;]*[\w%€+\#])?
        (?:(?<=\d)\ (?:hundred|thousand|[mb]illion|percent)\b)?)
    |[.!?;,\n]
    |(?P<symbol>[^\s:()"“”'’—–])""",
    re.VERBOSE,
)
_PREFIX = re.compile(r"[A-Za-z]{1,8}[-_#]|#")
# These can negate a request or make it conditional.
_LOGICAL_MODIFIERS = re.compile(
    r"no|not|never|cannot|dont|\w+n't|stop|undo|if|unless|until|except|without|but|instead"
    r"|or|and|also|then|why|should|symbol\d+"
)
_CONNECTIVES = re.compile(
    r"to|from|for|on|in|into|of|at|by|with|as|up|is|are|has|have|do|does|what|what's|which|there"
)
# Politeness and filler words, which do not affect the call.
_STOP_WORDS = re.compile(
    r"i|i'[dm]|me|my|we|us|our|you|your|a|an|the|it|be|can|could|would|want|needs?|like|please"
    r"|kindly|just|hi|hello|hey|ok|okay|thanks?|cheers|good|morning|any|some|[.!?;,\n]"
)


class QueryToken(Struct, frozen=True):
    word: str  # in lower case, or a placeholder such as `<date>`
    forms: tuple[Any, ...] = ()  # a placeholder's candidate argument values; None if ambiguous
    source_text: str = ""
    starts_sentence: bool = False


def hash_to_bucket(text: str) -> int:
    return crc32(text.encode(errors="replace")) % BUCKET_COUNT


def tokenize_question(question: str) -> list[QueryToken]:
    tokens: list[QueryToken] = []
    for match in _TOKEN.finditer(question):
        text, starts_sentence = match[0], not tokens or tokens[-1].word in ".!?\n"
        if match.lastgroup == "quoted":
            tokens.append(QueryToken("<text>", (text[1:-1],), text[1:-1]))
        elif match.lastgroup == "symbol":
            tokens.append(QueryToken(f"symbol{ord(text)}"))
        elif match.lastgroup == "date":
            dates = parse_date_candidates(text, "")
            tokens.append(QueryToken("<date>", (dates[0] if len(dates) == 1 else None, text)))
        else:
            tokens.append(_classify_token(text, starts_sentence))
    return tokens


def _classify_token(text: str, starts_sentence: bool) -> QueryToken:
    word = text.lower().replace("’", "'")
    if "@" in text:
        return QueryToken("<address>", (text,))
    if word in CARDINALS and word != "one":  # which is as often a pronoun
        return QueryToken("<number>", (CARDINALS[word], CARDINALS[word], None, None), text)
    if not any(map(str.isdigit, text)):
        return QueryToken(word, (), text, starts_sentence)
    if not re.match(r"0\d", text) and (number := parse_number(text)):
        unit = "%" if number.is_percent else number.currency
        amounts = (number.value, number.written, number.value * 100)  # the last is in cents
        return QueryToken(f"<number{unit}>", (*map(to_json_number, amounts), text), text)
    prefix = _PREFIX.match(text)
    return QueryToken(
        f"<code{prefix[0] if prefix else ''}>", (text, text.upper(), text.lstrip("#")), text
    )


class QueryTemplate:
    def __init__(self, tokens: list[QueryToken], options: EnumOptions | None = None) -> None:
        self.tokens = list(
            _merge_name_tokens(_merge_option_tokens(tokens, options) if options else tokens)
        )
        # By kind, so that rewording a question seldom renumbers them.
        self.entities = sorted((t for t in self.tokens if t.forms), key=lambda token: token.word)
        self.signature = format(crc32(" ".join(t.word for t in self.entities).encode()), "x")
        seen: Counter[str] = Counter()
        self.words: list[str] = []
        for token in self.tokens:
            if token.forms:
                seen[token.word] += 1
                self.words.append(f"{token.word}{seen[token.word]}")
            elif not _STOP_WORDS.fullmatch(token.word):
                self.words.append(stem_words(token.word) or token.word)
        self._repeated = {f"{kind}{n}" for kind, count in seen.items() for n in range(2, count + 1)}

    def extract_features(self) -> frozenset[int]:
        pairs = map("{} {}".format, ("^", *self.words), (*self.words, "$"), strict=False)
        return frozenset(map(hash_to_bucket, (*self.words, *pairs)))

    def extract_vocabulary(self) -> list[int]:
        return [
            hash_to_bucket(w) for w in self.words if w[0] != "<" and not _CONNECTIVES.fullmatch(w)
        ]

    def extract_cues(self) -> frozenset[int]:
        """Return the features that can change the call, and so must occur in its training data."""
        cues = [t.word for t in self.tokens if _LOGICAL_MODIFIERS.fullmatch(t.word)]
        # Two entities of one type could be swapped; the words between them disambiguate.
        previous_word = "^"
        for word in self.words:
            if word in self._repeated:
                cues.append(f"{previous_word} {word}")
            if (
                word[0] == "<"
                or _CONNECTIVES.fullmatch(word)
                or not _CONNECTIVES.fullmatch(previous_word)
            ):
                previous_word = word
        for token, following in zip(self.tokens, self.tokens[1:], strict=False):
            # `Email Ann Lee` names one person, and `New York weather` another place than York.
            if (
                token.starts_sentence
                and token.source_text.istitle()
                and following.word == NAME_PLACEHOLDER
            ):
                cues.append(f"{token.word} {NAME_PLACEHOLDER}")
        return frozenset(map(hash_to_bucket, cues))

    def extract_qualifiers(self) -> list[int]:
        """Return the words that follow a number or name, which may be its unit or continuation."""
        return [
            hash_to_bucket(stem_words(following.word))
            for token, following in zip(self.tokens, self.tokens[1:], strict=False)
            if token.word.startswith(("<number", NAME_PLACEHOLDER))
            and not (following.forms or _CONNECTIVES.fullmatch(following.word))
            and not _STOP_WORDS.fullmatch(following.word)
        ]


def _merge_option_tokens(tokens: list[QueryToken], options: EnumOptions) -> list[QueryToken]:
    source_words = [token.source_text.lower() for token in tokens]
    merged, index = [], 0
    while index < len(tokens):
        for size in range(_MAX_OPTION_WORDS, 0, -1):
            if option := options.get(" ".join(source_words[index : index + size])):
                merged.append(QueryToken(option[0], (option[1],)))
                break
        else:
            merged.append(tokens[index])
        index += size
    return merged


def _merge_name_tokens(tokens: list[QueryToken]) -> Iterator[QueryToken]:
    """A run of capitalised words within a sentence is a name."""
    name_parts: list[str] = []
    for token in (*tokens, None):
        if token and _is_proper_noun(token):
            name_parts.append(token.source_text)
            continue
        if name_parts:
            yield QueryToken(NAME_PLACEHOLDER, (re.sub("['’]s$", "", " ".join(name_parts)),))
            name_parts = []
        if token:
            yield token


def _is_proper_noun(token: QueryToken) -> bool:
    is_pronoun = token.word.partition("'")[0] == "i"
    return token.source_text[:1].isupper() and not (
        token.forms or token.starts_sentence or is_pronoun
    )
