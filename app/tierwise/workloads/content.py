"""Separates a request's variable content from its template.

In each function, `template` is that of the request's workload, or None for a catch-all. They
tokenize the instructions, so they cost about as much as `compute_fingerprint`.
"""

import msgspec

from tierwise.core.request import Request
from tierwise.workloads.fingerprint import (
    SYSTEM_ROLES,
    WINDOWS,
    Source,
    find_first_user_message,
    hash_bytes,
    read_instructions,
    truncate_instructions,
)
from tierwise.workloads.pattern import locate_characters
from tierwise.workloads.shingles import hash_shingles, tokenize_text
from tierwise.workloads.template import Slot, Template

MAX_EXCERPT_LENGTH = 200


def _read_templated_text(request: Request, template: Template | None) -> tuple[Source, str]:
    return read_instructions(request, skips_system=bool(template and template.partition.parent))


def _locate_slots(template: Template | None, text: str) -> list[tuple[Slot, int, int]] | None:
    """Return each slot with its range of characters in the untruncated `text`."""
    if template is None:
        return None
    source = template.partition.source
    window = truncate_instructions(source, text)
    tokens = tokenize_text(window)
    ranges = template.locate_slots(hash_shingles(tokens))
    if ranges is None:
        return None
    head_size, omitted_size = WINDOWS[source][0], len(text) - len(window)
    located = []
    for slot, token_range in zip(template.slots, ranges, strict=True):
        start, end = (
            index + omitted_size if index > head_size else index
            for index in locate_characters(window, tokens, token_range)
        )
        located.append((slot, start, end))
    return located


def extract_variable_text(request: Request, template: Template | None = None) -> str:
    """Return the content slots and the conversation, without fixed text and filled-in values."""
    source, text = _read_templated_text(request, template)
    slots = _locate_slots(template, text)
    texts = [text[start:end] for slot, start, end in slots or () if slot.kind == "content"]
    templated = find_first_user_message(request) if source == "user" and slots else None
    texts += [m.text for m in request.messages if m.role not in SYSTEM_ROLES and m is not templated]
    return "\n\n".join(filter(None, map(str.strip, texts)))


def compute_content_hash(request: Request, template: Template | None = None) -> str:
    """Return a hash that is equal for requests that differ only in filled-in values."""
    attachments: list[object] = []
    for message in request.messages:
        attachments += [call.function for call in message.tool_calls or ()]
        if isinstance(message.content, list):
            attachments += filter(None, (part.image_url or part.file for part in message.content))
    text = extract_variable_text(request, template).encode(errors="replace")
    return hash_bytes(text + msgspec.json.encode(attachments, order="sorted"))


def build_excerpt(request: Request, template: Template | None = None) -> str:
    """Return the start of the instructions, with "{…}" for each slot. It is users' text."""
    text = _read_templated_text(request, template)[1]
    for _, start, end in reversed(_locate_slots(template, text) or ()):
        text = f"{text[:start]} {{…}} {text[end:]}"
    excerpt = " ".join(text[: 10 * MAX_EXCERPT_LENGTH].split())
    return (
        excerpt if len(excerpt) <= MAX_EXCERPT_LENGTH else excerpt[: MAX_EXCERPT_LENGTH - 1] + "…"
    )
