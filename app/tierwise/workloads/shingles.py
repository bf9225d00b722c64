"""Tokenizes text and hashes it as an ordered sequence of three-token shingles.

Dates, times, weekdays and hexadecimal ids are masked: a date is constant in one day's sample, so
it could not be learned as a slot. Other numbers are kept, since "50 words" is an instruction.
Stored templates depend on these hashes, so a change here invalidates them.
"""

import re
import struct
from collections.abc import Sequence
from zlib import crc32

# The low bits of a shingle are the kind of its last token. The kinds up to WORD are the group
# numbers of _TOKEN.
END, MASKED, NEWLINE, SENTENCE_END, DELIMITER, TRUNCATION, WORD, PUNCTUATION = range(8)
KIND_BITS = 7
SHINGLE_BYTES = 4
# The number of shingles after a token's own that also contain it.
OVERLAP = 2
TRUNCATION_CHARACTER = "\0"

_MONTH = (
    "(?i:jan(?:uary|uar|uari|vier|eiro)?|feb(?:ruary|ruar|ruari|rero|braio)?|mar(?:ch|s|zo|ço)?"
    "|apr(?:il|ile)?|may|jun[eiy]?|jul[iy]?|aug(?:ust|ustus)?|sept?(?:ember|embre|iembre)?"
    "|oct(?:ober|obre|ubre)?|nov(?:ember|embre|iembre|embro)?|dec(?:ember)?|märz|mai|oktober"
    "|dezember|février|avril|juin|juillet|août|décembre|enero|abril|mayo|junio|julio|agosto"
    "|diciembre|maart|mei|gennaio|maggio|giugno|luglio|settembre|ottobre|dicembre|fevereiro"
    r"|maio|junho|julho|setembro|outubro|dezembro)\b"
)
_WEEKDAY = (
    r"(?:(?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day|Mon|Tue|Wed|Thu|Fri|Sat|Sun|Montag|Dienstag"
    r"|Mittwoch|Donnerstag|Freitag|Samstag|Sonntag|(?:lun|mar|mercre|jeu|vendre|same)di|dimanche"
    r"|lunes|martes|miércoles|jueves|viernes|sábado|domingo)\b|星期[一二三四五六日天]|[月火水木金土日]曜日"
)
_TIME = r"\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[APap][Mm]\b|Z|[+-]\d\d:?\d\d)?"
_DAY = r"\d\d?(?:st|nd|rd|th|er)?"
MASK_PATTERN = (
    rf"(?=\d)(?:\d{{4}}[-/.]\d\d?[-/.]\d\d?(?:[T ]{_TIME})?|\d\d?[-/.]\d\d?[-/.]\d{{4}}"
    rf"|\d\d/\d\d/\d\d\b|(?:\d{{4}}[年년] ?)?\d\d?[月월] ?\d\d?[日일]|{_TIME}"
    rf"|{_DAY}\.?[ -](?:of |de )?{_MONTH}(?:,?[ -](?:de )?\d{{4}})?)"
    rf"|(?=\w{{3,10}}  ?\d){_MONTH}  ?(?:\d{{4}}|{_DAY}\b(?:,? \d{{4}})?)|{_WEEKDAY}"
    r"|(?:[A-Za-z]{1,12}[-_])?[0-9a-fA-F]{8,}(?:-[0-9a-fA-F]{4,})*(?![0-9A-Za-z])"
)
# Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han have no spaces: each character is a token.
_UNSPACED = r"\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff"
_LETTER = (
    r"[^\s\x00-/:-@\[-^`{-\xbf\u060c\u061f\u0964\u2000-\u206f\u3000-\u303f\uff00-\uff0f"
    rf"\uff1a-\uff20{_UNSPACED}]"
)
_TOKEN = re.compile(
    rf"(?=[^ ])(?:({MASK_PATTERN})|(\n(?:[ \t\r]*\n)*)|([.!?。！？؟।])|([:：\"“”「」])|(\x00)"
    rf"|((?:Mrs?|Ms|Dr|Prof|[A-Z])\.(?= \w)|{_LETTER}+(?:[.'’@-]{_LETTER}+)*|[{_UNSPACED}])|(\S))"
)
# Matches at an index that is inside a word or a series of newlines.
INSIDE_TOKEN_PATTERN = (
    rf"(?<={_LETTER})[.'’@-]?{_LETTER}|(?<={_LETTER}[.'’@-]){_LETTER}|(?<=\n)[ \t\r]*\n"
    r"|(?<=\n )[ \t\r]*\n"
)

type Token = re.Match[str]


def tokenize_text(text: str) -> list[Token]:
    return list(_TOKEN.finditer(text))


def get_token_kind(token: Token) -> int:
    return token.lastindex or PUNCTUATION


def hash_shingles(tokens: Sequence[Token]) -> bytes:
    """Return one shingle per token, ending at that token, and three that mark the end."""
    shingles = []
    first = second = b""
    for token in tokens:
        kind = token.lastindex or PUNCTUATION
        if kind == MASKED:
            third = b"\1"
        elif kind == NEWLINE:
            third = b"\n" if len(token[0]) == 1 else b"\n\n"
        else:
            third = token[0].lower().encode(errors="replace")
        shingles.append(crc32(b" ".join((first, second, third))) & ~KIND_BITS | kind)
        first, second = second, third
    for _ in range(OVERLAP + 1):
        shingles.append(crc32(b" ".join((first, second, b"\2"))) & ~KIND_BITS | END)
        first, second = second, b"\2"
    return pack_shingles(shingles)


def pack_shingles(shingles: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(shingles)}I", *shingles)


def unpack_shingles(packed: bytes) -> tuple[int, ...]:
    return struct.unpack(f"<{len(packed) // SHINGLE_BYTES}I", packed)


def list_kinds(shingles: Sequence[int]) -> list[int]:
    return [shingle & KIND_BITS for shingle in shingles]


def count_words(shingles: Sequence[int]) -> int:
    return list_kinds(shingles).count(WORD)
