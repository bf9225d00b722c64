"""Recognizes a closed-set workload from the reference's responses, and fits its classifier."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tierwise.core.request import Request
from tierwise.core.response import FinishReason, ModelResponse
from tierwise.features.classification import (
    OTHER_CLASS,
    ResponseClass,
    TextClassifier,
    build_bloom_filter,
    build_class_key,
    compute_format_digest,
    get_unsupported_reason,
    read_input,
    remove_segments,
    split_segments,
)
lazy from tierwise.training.linear_model import fit_linear_model

MIN_EXAMPLES = 100  # distinct inputs
MAX_CLASSES = 255

# The Good-Turing estimate of the probability that the next response has been seen before.
_MIN_REPEATED_SHARE = 0.8
_MIN_CLASS_EXAMPLES = 3
_SAMPLE_SIZE = 500  # examples from which fixed text is detected
_MIN_FIXED_SHARE = 0.5
_MIN_COPIED_SHARE, _MIN_TEMPLATE_SHARE = 0.8, 0.95
_JSON_KEY = re.compile(r'"[^"]*"\s*:|\b(?:true|false|null|json)\b')
_VALUE = re.compile(r"[\w@-]{2,}")


class ClassExample(NamedTuple):
    request: Request
    response: ModelResponse  # the reference's


def fit_classifier(
    request_pairs: Sequence[tuple[Request, ModelResponse]], min_examples: int = MIN_EXAMPLES
) -> TextClassifier | None:
    """Return None unless the responses form a closed set. `request_pairs` are oldest first."""
    format_digest, examples = _select_examples(request_pairs)
    sample = examples[:_SAMPLE_SIZE]
    reads_system_prompt = _is_input_in_system_prompt(sample)
    fixed_hashes = _find_fixed_segments(read_input(e.request, reads_system_prompt) for e in sample)
    # Copies of one input count once, with the newest response.
    examples_by_text: dict[str, ClassExample] = {}
    for example in examples:
        text = remove_segments(read_input(example.request, reads_system_prompt), fixed_hashes)
        examples_by_text.setdefault(text, example)
    if len(examples_by_text) < min_examples:
        return None
    keys = [build_class_key(example.response) for example in examples_by_text.values()]
    classes = _select_classes(keys, list(examples_by_text.values()))
    if not classes:
        return None
    indexes: dict[str | None, int] = {key: index for index, key in enumerate(classes, 1)}
    targets = [indexes.get(key, OTHER_CLASS) for key in keys]
    if (model := fit_linear_model(list(examples_by_text), targets)) is None:
        return None
    return TextClassifier(
        format_digest=format_digest,
        reads_system_prompt=reads_system_prompt,
        fixed_segments=tuple(sorted(fixed_hashes)),
        classes=tuple(classes.values()),
        model=model,
        example_count=len(examples_by_text),
        training_filter=build_bloom_filter(examples_by_text),
    )


def _select_examples(
    request_pairs: Sequence[tuple[Request, ModelResponse]],
) -> tuple[str, list[ClassExample]]:
    """Return the most frequent recent format and its examples, newest first."""
    usable = [
        (compute_format_digest(request), ClassExample(request, response))
        for request, response in reversed(request_pairs)
        if _is_complete(request, response) and not get_unsupported_reason(request)
    ]
    counts = Counter(digest for digest, _ in usable[:_SAMPLE_SIZE])
    selected = max(counts, key=counts.__getitem__, default="")
    return selected, [example for digest, example in usable if digest == selected]


def _is_complete(request: Request, response: ModelResponse) -> bool:
    """A client may set `max_tokens` to the length of a class."""
    is_limited = response.finish == "length" and request.max_tokens is not None
    return is_limited or response.finish in ("stop", "tool_calls")


def _is_input_in_system_prompt(sample: Sequence[ClassExample]) -> bool:
    """Return whether the other messages have too few distinct values to explain the classes."""
    inputs = {read_input(example.request, False) for example in sample}
    return len(inputs) < len(sample) / 20


def _find_fixed_segments(texts: Iterable[str]) -> frozenset[int]:
    distinct = set(texts)
    counts = Counter(digest for text in distinct for digest in dict(split_segments(text)))
    return frozenset(
        digest for digest, count in counts.items() if count > _MIN_FIXED_SHARE * len(distinct)
    )


def _select_classes(
    keys: Sequence[str | None], examples: Sequence[ClassExample]
) -> dict[str, ResponseClass]:
    """Return the classes to store by key, or none if the responses are not a closed set."""
    groups: dict[str, list[ClassExample]] = defaultdict(list)
    for key, example in zip(keys, examples, strict=True):
        if key is not None:
            groups[key].append(example)
    repeated = [item for item in groups.items() if len(item[1]) > 1]
    repeated.sort(key=lambda item: -len(item[1]))
    if sum(len(group) for _, group in repeated) < _MIN_REPEATED_SHARE * len(examples):
        return {}
    sample_texts = [_read_all_text(example.request) for example in examples[:MIN_EXAMPLES]]
    classes = {
        key: _select_spelling(group)
        for key, group in repeated[:MAX_CLASSES]
        if len(group) >= _MIN_CLASS_EXAMPLES
    }
    return {
        key: entry
        for key, entry in classes.items()
        if not _copies_input(entry, groups[key][:MIN_EXAMPLES], sample_texts)
    }


def _select_spelling(examples: Sequence[ClassExample]) -> ResponseClass:
    responses = [example.response for example in examples[:MIN_EXAMPLES]]
    spellings = [_get_spelling(response) for response in responses]
    spelling = Counter(spellings).most_common(1)[0][0]
    usage = responses[spellings.index(spelling)].usage
    return ResponseClass(*spelling, 0 if usage.estimated else usage.completion - usage.reasoning)


def _get_spelling(response: ModelResponse) -> tuple[str, str | None, str, FinishReason]:
    if response.tool_calls:  # text beside a call can quote the request
        return "", response.tool_calls[0].name, response.tool_calls[0].arguments, response.finish
    return response.text, None, "", response.finish


def _read_all_text(request: Request) -> str:
    schemas = (bytes(request.options.get(name, b"")) for name in ("tools", "response_format"))
    texts = [*(m.text for m in request.messages), *(s.decode(errors="replace") for s in schemas)]
    return "\n".join(texts).casefold()


def _copies_input(
    entry: ResponseClass, examples: Sequence[ClassExample], sample_texts: Sequence[str]
) -> bool:
    """Return whether the class is extracted from its requests, and is not in their template.

    Storing such a class would persist one user's text and expose it to other users.
    """
    own_texts = [_read_all_text(example.request) for example in examples]
    values = _VALUE.findall(_JSON_KEY.sub(" ", f"{entry.text} {entry.arguments}").casefold())
    return any(
        sum(value in text for text in own_texts) >= _MIN_COPIED_SHARE * len(own_texts)
        and sum(value in text for text in sample_texts) < _MIN_TEMPLATE_SHARE * len(sample_texts)
        for value in values
    )
