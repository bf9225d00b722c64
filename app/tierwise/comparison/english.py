"""Detects English text, the only language whose words and number format the rules interpret."""

import re

# Words that are frequent in English and absent from other common Latin-script languages.
_ENGLISH_WORD = re.compile(
    r"\b(?:the|and|what|which|how|why|who|when|where|many|much|that|this|these|those|with|from"
    r"|it|its|they|their|there|you|your|she|his|are|were|has|have|had|been|does|did|not|would"
    r"|should|could|well|because|therefore|thus|answer|correct|calculate|compute|solve|find"
    r"|than|other|each|can|about|between|is an?|of an?|to be)\b",
    re.IGNORECASE,
)
_OTHER_LOCALE = re.compile(
    r"\b(?:in|into|using|use) [A-Z][a-z]+(?:an|ish|ch|ese|ic|ek)\b|(?i:decimal comma|locale)"
    r"|[0-9]\.[0-9]{3},[0-9]|(?<![0-9,(\[{])[0-9]{1,9},[0-9]{1,2} ?[€%]"
)
_AMBIGUOUS_NUMERAL = re.compile(r"(?<![0-9.,])[1-9][0-9]{0,2}([.,])[0-9]{3}(?![0-9]|[.,][0-9])")
_MAX_WORDS_PER_ENGLISH_WORD = 14


def is_english(text: str) -> bool:
    english_count = len(_ENGLISH_WORD.findall(text))
    if not english_count:
        return False
    # Scripts without spaces have about one word for each character.
    word_count = len(re.findall(r"[A-Za-zÀ-ӿ]{3,}|[\u0590-\u1dff\u3040-\ud7af]", text))
    return english_count * _MAX_WORDS_PER_ENGLISH_WORD >= word_count


def uses_english_numerals(question: str) -> bool:
    """Return whether a response to `question` can be assumed to use a decimal point."""
    return is_english(question) and not _OTHER_LOCALE.search(question)


def find_ambiguous_separator(text: str) -> str | None:
    """Return the separator of a numeral such as `1,125`, whose value depends on the locale."""
    match = _AMBIGUOUS_NUMERAL.search(text)
    return match[1] if match else None


UNCERTAINTY = re.compile(
    r"\b(?:not|no|never|cannot|unable|or|either|between|but|however|unless|than \$?[0-9]"
    r"|at least|at most|up to|(?:over|under) \$?[0-9]{1,20}\.?$)\b|n['’]t\b|[?<>≤≥±]",
    re.IGNORECASE,
)
HEDGE = re.compile(
    r"\b(?:perhaps|maybe|possibly|might|if|suppose|first|initially|some|tempting|worst)\b",
    re.IGNORECASE,
)
RETRACTION = re.compile(
    r"\b(?:wait|actually|correction|my mistake|on second thoughts?|apologi[sz]e|scratch that"
    r"|sorry|oops|hmm+|I (?:was|am|meant?|take|change)|(?:that|this|it)(?: is| was|['’]s) "
    r"(?:wrong|incorrect|a mistake|not (?:right|correct|the answer)))\b|^no\b[,.!]",
    re.IGNORECASE,
)
REJECTION = re.compile(
    r"\b(?:not|no|wrong|incorrect|false|but|however|except|unlike|whereas|while"
    r"|irrelevant|unrelated)\b|n['’]t\b",
    re.IGNORECASE,
)
CONCLUSION = re.compile(
    r"\b(?:so|therefore|thus|hence|total|altogether|in all|finally|overall|result|answer)\b|=",
    re.IGNORECASE,
)
QUANTITY_QUESTION = re.compile(
    r"\b(?:how (?:many|much|old|long|far|fast|tall)|calculate|compute|find the|solve"
    r"|what (?:percent|number|fraction|year|is [-$(0-9]))|[0-9] ?[-+*/×÷^] ?[0-9]"
    r"|\b(?:total|sum|cost|price|number|amount|average|value|difference|profit|age|balance"
    r"|percentage|probability|area|length|weight|speed|change|ratio)\b",
    re.IGNORECASE,
)
COMPOUND_QUESTION = re.compile(
    r"\band (?:how (?:many|much)|what|which|why|who)\b[^.?\n]{0,200}\?|\? {1,2}[^.?\n]{3,200}\?",
    re.IGNORECASE,
)
OPEN_ENDED_QUESTION = re.compile(
    r"\s{0,9}(?:please |can you |could you )?"
    r"(?:write|compose|create|generate|invent|make up|draft|(?:pick|choose|give me) a random)\b",
    re.IGNORECASE,
)
