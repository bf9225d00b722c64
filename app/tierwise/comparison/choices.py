"""Finds the options of a multiple-choice question, and the option that a response selects."""

import re

from tierwise.comparison import english
from tierwise.comparison.english import is_english
from tierwise.comparison.residue import FUNCTION_WORDS, Residue

ChoiceOptions = dict[str, str]

# A longer explanation goes to the judge, which bounds the work on any input.
_MAX_SENTENCES = 40

_OPTION = re.compile(r"(?:^|(?<=\s))\(?([A-Ja-j])[.):][ \t]")
_SECOND_OPTION = re.compile(r"[Bb][.):][ \t]")
_LEADING_LETTER = re.compile(
    r"(?i:option |choice )?(?:[(\[]?([A-Ja-j])(?:[)\]]|[.:,]?$|[.:,] |(?= [-–(]))"
    r"|([A-J]) (?=(?:because|since|as|is correct)\b))"
)
# `A` and `I` are also English words, and a lower-case letter is usually a variable.
_LABEL = re.compile(
    r"(?<![\w'’\\-])(?:([B-HJ])(?![\w'’-])|([AI])(?![\w'’-]| (?!(?:is|and|or|too|also)\b)\w))"
    r"|(?<![\w)])\(([a-j])\)|(?:^|\b(?:and|or|is|option) )([a-j])(?:[.):]|$)"
)
_REASON = re.compile(r",? ?(?:because|since|as(?! well))\b")
_CONFIRMATION = re.compile(
    r"is (?:the )?(?:(?:most \w+|best|correct) ?){1,2}(?:answer|option|choice)?"
)
_HEADING = re.compile(r"(?:explanation|reasoning|reason|rationale|feedback)\b:?", re.IGNORECASE)
_SELECTION_WORD = re.compile(
    r"\b(?:also|too|as well|instead|both|either|alternatively|equally|answer|correct|right|better"
    r"|best|choose|pick|select|go with)\b"
)
_INDIRECT_REFERENCE = re.compile(
    r"\b(?:first|second|third|fourth|fifth|last|next) (?:option|choice|one)\b|\b(?:too|as well)\W?$"
)
_MULTIPLE_SELECTION = re.compile(r"all that apply|(?:select|choose|pick) (?:all|two|three)", re.I)
_SENTENCE_END = re.compile(r"(?<=[^\W_]{2}[.!?])(?<![DM]r\.)\s+|\n")


def parse_options(question: str) -> ChoiceOptions:
    """Return each option's text by letter; empty unless `question` has a list of options."""
    options: ChoiceOptions = {}
    if not _SECOND_OPTION.search(question):  # many times faster than `_OPTION` on a long text
        return options
    for match in _OPTION.finditer(question):
        letter = match[1].upper()
        if letter == "A" and (len(options) > 1 or "A" in options):
            options = {}  # the previous list belongs to a few-shot example
        if ord(letter) - ord("A") == len(options):
            options[letter] = question[match.end() : match.end() + 300].partition("\n")[0].strip()
    return options if len(options) > 1 else {}


def parse_selection(statement: str, options: ChoiceOptions) -> tuple[str, str] | None:
    """Return the letter that `(B)`, `B. Paris` or `Paris` selects, and the remaining text."""
    match = _LEADING_LETTER.match(statement)
    if match and (letter := (match[1] or match[2]).upper()) in options:
        return letter, statement[match.end() :]
    normalised = _normalise_text(statement)
    letters = [letter for letter, text in options.items() if _normalise_text(text) == normalised]
    return (letters[0], "") if len(letters) == 1 else None


def get_residue(
    letter: str, before: str, after: str, question: str, options: ChoiceOptions
) -> Residue:
    """Return the text around a selection, without an English lead-in and explanation."""
    if _is_lead_in(before, letter, options):
        before = ""
    after = _strip_option_text(after, options.get(letter, ""))
    if after and not _MULTIPLE_SELECTION.search(question):
        same_sentence, *explanation = re.split(r"(?<=[.!])\s+|\n", after, maxsplit=1)
        if _REASON.match(same_sentence.strip()):
            same_sentence, explanation = "", [after]
        if _CONFIRMATION.fullmatch(same_sentence.strip(" .")) or not same_sentence.strip(" ."):
            sentences = _SENTENCE_END.split("".join(explanation))
            topic_words = _get_topic_words(question)
            if len(sentences) <= _MAX_SENTENCES and all(
                _is_explanation(text.strip(), letter, topic_words, options) for text in sentences
            ):
                after = ""
    return Residue.from_text(before, after)


def _strip_option_text(text: str, option_text: str) -> str:
    """Remove `option_text` from the start of `text` if it completes the selection's sentence."""
    words = r"\s+".join(map(re.escape, option_text.rstrip(".").split()))
    pattern = rf"[ .:,(\"'–-]{{0,5}}({words})[)\"']?(?=[.,!]?\s*(?:$|\n|because|since)|[.!] )"
    match = re.match(pattern, text, re.IGNORECASE)
    is_same_text = match and words and _normalise_text(match[1]) == _normalise_text(option_text)
    return text[match.end() :] if match and is_same_text else text


def _is_lead_in(text: str, letter: str, options: ChoiceOptions) -> bool:
    clause = text.rpartition(", ")[2].strip()
    if english.UNCERTAINTY.search(clause) or english.HEDGE.search(text):
        return False
    if english.REJECTION.search(clause) or _find_labels(text, options) - {letter}:
        return False
    words = clause.lower().rstrip(":").split()
    return not words or (words[-1] in FUNCTION_WORDS - {"and", "with"} and is_english(text))


def _get_topic_words(question: str) -> set[str]:
    return set(re.findall(r"[a-z]{5,}", question.casefold())) if is_english(question) else set()


def _is_explanation(
    sentence: str, letter: str, topic_words: set[str], options: ChoiceOptions
) -> bool:
    """Return whether `sentence` is English that neither rejects `letter` nor adds an option."""
    normalised = _normalise_text(_HEADING.sub("", sentence))
    if normalised in ("", letter.lower(), _normalise_text(options.get(letter, ""))):
        return True
    if english.RETRACTION.search(sentence) or re.search(r"</?\w+>|\[/\w+\]|<\|", sentence):
        return False
    labels = _find_labels(sentence, options)
    is_rejection = bool(english.REJECTION.search(sentence))
    if _INDIRECT_REFERENCE.search(sentence) and not is_rejection:
        return False
    if labels - {letter} and (letter in labels or not is_rejection):
        return False
    own_text = _normalise_text(options.get(letter, "")) or "\0"
    subject = rf"\b(?:{letter}\)?|(?i:{re.escape(own_text)}))"
    if re.search(rf"{subject}(?: is| was)?(?: not|n['’]t| wrong| incorrect| false)\b", sentence):
        return False
    remainder, other_count = normalised.casefold().replace(own_text.casefold(), ""), 0
    for text in options.values():
        if (other := _normalise_text(text).casefold()) and other in remainder:
            remainder, count = re.subn(rf"(?<!\w){re.escape(other)}(?!\w)", "", remainder)
            other_count += count
    may_select = len(remainder.split()) < 5 or _SELECTION_WORD.search(remainder)
    if other_count and may_select and not is_rejection:
        return False
    if is_english(sentence) or (
        "=" in sentence and not re.search(r"(?<![\\a-z])[^\W\d_]{4}", sentence)
    ):
        return True
    # A terse sentence has no function words, but continues the topic of an English question.
    is_on_topic = own_text in normalised or not topic_words.isdisjoint(
        re.findall(r"\w+", remainder)
    )
    return is_on_topic and not other_count and sentence.isascii() and bool(topic_words)


def _find_labels(text: str, options: ChoiceOptions) -> set[str]:
    letters = {"".join(groups).upper() for groups in _LABEL.findall(text)}
    return letters & options.keys() if options else letters


def _normalise_text(text: str) -> str:
    """Fold case, except next to numbers, where it distinguishes units."""
    text = " ".join(text.split()).strip(" .\"'")
    return text if re.search(r"[0-9] ?[A-Za-z]{1,3}\b", text) else text.casefold()
