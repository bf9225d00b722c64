"""Recognizes classification responses by the labels that their request lists."""

import re
import zlib
from collections.abc import Iterator
from typing import Any

from tierwise.comparison.extraction import truncate_middle
from tierwise.comparison.structures import COMMENTARY_FIELDS, parse_json
from tierwise.core.request import Request

_MAX_LABEL_LENGTH, _MAX_LABEL_WORDS = 64, 6
_MAX_INSTRUCTION_MESSAGES = 4
_MAX_SCHEMA_NODES = 2000
# A hash outlives the text, so it is too short to identify a value such as a phone number.
_CLASS_HASH_MASK = 2**20 - 1

_DECORATION = " \t\"'`*“”‘’«»「」.。"
_BULLET = re.compile(r"\s*(?:[-*•]|\d{1,3}[.)])\s+")
_DESCRIPTION = re.compile(r"[:：(（]| [-–—=] ")
_LIST_BOUNDARY = re.compile(r"[:：()\[\]{}（）。?!]|\.(?:\s|$)")
_SEPARATOR = re.compile(r"[,;|、，；](?: (?:or|and) )?| or | / ")
_IDENTIFIER = re.compile(r"[^\W_]+(?:_[^\W_]+)+\??")
_CLASSIFICATION_CUE = re.compile(r"\b(?:classif|categor|label|intent\b|intents|one of)", re.I)


def normalize_label(text: str) -> str | None:
    """Return `text` without quotes and case, or None if it is too long to be a label."""
    if len(text) > 2 * _MAX_LABEL_LENGTH:
        return None
    label = text.strip().strip(_DECORATION).casefold()
    is_short = len(label) <= _MAX_LABEL_LENGTH and len(label.split()) <= _MAX_LABEL_WORDS
    return label if label and is_short and "\n" not in label else None


def hash_class(name: str) -> int:
    return zlib.crc32(name.encode(errors="replace")) & _CLASS_HASH_MASK


def are_different_labels(request: Request, a: str, b: str) -> bool:
    """Return whether `a` and `b`, bare or as JSON objects, differ in listed labels only."""
    x, y = parse_json(a), parse_json(b)
    if isinstance(x, dict) and isinstance(y, dict) and x.keys() == y.keys():
        pairs = [(x[name], y[name]) for name in x.keys() - COMMENTARY_FIELDS if x[name] != y[name]]
    else:
        pairs = [(a, b) if x is None or y is None else (x, y)]
    label_pairs = []
    for left, right in pairs:
        if isinstance(left, bool) and isinstance(right, bool):
            continue
        first, second = _parse_labels(left), _parse_labels(right)
        if first is None or second is None or first == second:
            return False
        label_pairs.append((first, second))
    if not label_pairs:
        return False
    label_sets = find_label_sets(request)
    return all(
        any(_is_label_conflict(first, second, labels) for labels in label_sets)
        for first, second in label_pairs
    )


def find_label_sets(request: Request) -> list[set[str]]:
    """Return each list of labels in the instructions, and each `enum` of the schemas."""
    instructions = [m for m in request.messages if m.role in ("system", "developer")]
    label_sets = [
        labels
        for message in instructions[:_MAX_INSTRUCTION_MESSAGES]
        for labels in _parse_lists(truncate_middle(message.text))
    ]
    # A list in the user's message may be data, such as the aliases of one name.
    question = truncate_middle(request.question)
    has_cue = bool(_CLASSIFICATION_CUE.search(question))
    if has_cue or "_" in question:  # every identifier has an underscore
        label_sets += [
            labels
            for labels in _parse_lists(question)
            if has_cue or sum(bool(_IDENTIFIER.fullmatch(label)) for label in labels) > 1
        ]
    return [*label_sets, *_find_enums([*map(request.decode_field, ("response_format", "tools"))])]


def _parse_labels(value: Any) -> set[str] | None:
    items = value if isinstance(value, list) else [value]
    labels = [normalize_label(item) if isinstance(item, str) else None for item in items]
    return None if None in labels else set(filter(None, labels))


def _is_label_conflict(first: set[str], second: set[str], labels: set[str]) -> bool:
    """An unlisted identifier, such as `card_lost`, is an invalid label and not a paraphrase."""
    is_listed = any(side and side <= labels for side in (first, second))
    return is_listed and all(map(_IDENTIFIER.fullmatch, (first | second) - labels))


def _parse_lists(text: str) -> Iterator[set[str]]:
    """Yield the items of each list with one item per line, and of each list within a line."""
    block: set[str] = set()
    for line in (*text.splitlines(), ""):
        bullet = _BULLET.match(line)
        item = line[bullet.end() :] if bullet else line
        label = normalize_label(_DESCRIPTION.split(item, maxsplit=1)[0])
        if label and (bullet or len(label.split()) == 1) and not item.rstrip().endswith(":"):
            block.add(label)
        else:
            if len(block) > 1:
                yield block
            block = set()
        for segment in _LIST_BOUNDARY.split(item):
            labels = set(filter(None, map(normalize_label, _SEPARATOR.split(segment))))
            if len(labels) > 1:
                yield labels


def _find_enums(schema: Any) -> Iterator[set[str]]:
    nodes = [schema]
    for _ in range(_MAX_SCHEMA_NODES):
        if not nodes:
            return
        node = nodes.pop()
        if isinstance(node, dict):
            if isinstance(members := node.get("enum"), list):
                yield {normalize_label(m) or "" for m in members if isinstance(m, str)} - {""}
            node = node.values()
        nodes += [child for child in node if isinstance(child, dict | list)]
