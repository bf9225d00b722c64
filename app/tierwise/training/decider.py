"""Fits a decider to the calls that a route's reference made."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from scipy import sparse
from sklearn.linear_model import LogisticRegression

from tierwise.comparison.structures import build_calls_key, parse_json
from tierwise.core.request import Request
from tierwise.core.response import ModelResponse, ToolCall
from tierwise.features.mentions import Aliases
from tierwise.features.schemas import (
    JsonLeaf,
    UnsupportedSchemaError,
    compile_schema,
    get_enum_values,
    get_properties,
)
from tierwise.features.tool_catalog import CatalogFunction
from tierwise.tiers.decider import Decider, DeciderQuery
from tierwise.tiers.decider.question_shapes import (
    NAME_PLACEHOLDER,
    EnumOptions,
    QueryTemplate,
    hash_to_bucket,
    tokenize_question,
)
from tierwise.tiers.decider.tool_call_model import (
    MIN_PROBABILITY,
    UNSUPPORTED_CLASS,
    ArgumentMapping,
    ArgumentPattern,
    FunctionModel,
    PredictedCall,
    SoftmaxClassifier,
    ToolCallModel,
)

MIN_EXAMPLES = 100  # of one set of tools
MAX_CONTEXTS = 8
MAX_FUNCTIONS = 32
MIN_PRECISION = 0.98

_MIN_MAPPING_EXAMPLES = 3  # per argument mapping
_MIN_DECISIONS, _TARGET_DECISIONS = 10, 100
_FOLD_COUNT = 5
_THRESHOLDS = [step / 20 for step in range(round(MIN_PROBABILITY * 20), 20)]
_DEFAULT_THRESHOLD = 0.7
_REGULARIZATION = 0.1  # scikit-learn's alpha
# A refit invalidates the certificate, so it must gain this much: as a share of the eligible
# queries, and of all requests.
_MIN_GAIN, _MIN_OVERALL_GAIN = 0.1, 0.02
_ERROR_PENALTY = 10  # correct calls that one incorrect call offsets


class ToolCallExample(NamedTuple):
    request: Request
    question: DeciderQuery
    response: ModelResponse
    function: str | None  # None unless the response is one valid call
    leaves: list[JsonLeaf]  # its arguments

    def matches_prediction(self, prediction: PredictedCall) -> bool:
        tool_call = ToolCall(
            prediction.function, msgspec.json.encode(prediction.arguments).decode()
        )
        return build_calls_key(self.request, (tool_call,)) == build_calls_key(
            self.request, self.response.tool_calls
        )


def fit_improved_decider(
    current: Decider, request_pairs: Sequence[tuple[Request, ModelResponse]]
) -> Decider | None:
    """Return a refitted decider if it beats `current` on the newest of `request_pairs`.

    `request_pairs` are ordered oldest first.
    """
    examples = _build_examples(current, request_pairs)
    split_index = len(examples) - len(examples) // _FOLD_COUNT
    latest, candidate = examples[split_index:], _fit_examples(current, examples[:split_index])
    gain = _score_decider(candidate, latest) - max(_score_decider(current, latest), 0)
    min_gain = max(_MIN_GAIN * len(latest), _MIN_OVERALL_GAIN * len(request_pairs) / _FOLD_COUNT)
    return _fit_examples(current, examples) if latest and gain >= min_gain else None


def fit_decider(
    configured: Decider, request_pairs: Sequence[tuple[Request, ModelResponse]]
) -> Decider:
    return _fit_examples(configured, _build_examples(configured, request_pairs))


def _build_examples(
    decider: Decider, request_pairs: Iterable[tuple[Request, ModelResponse]]
) -> list[ToolCallExample]:
    return [
        ToolCallExample(request, query, response, *_parse_tool_call(query, response))
        for request, response in request_pairs
        if response.finish in ("stop", "tool_calls")
        and isinstance(query := decider.parse_request(request), DeciderQuery)
    ]


def _parse_tool_call(
    query: DeciderQuery, response: ModelResponse
) -> tuple[str | None, list[JsonLeaf]]:
    call = response.tool_calls[0] if len(response.tool_calls) == 1 else ToolCall("", "")
    function, arguments = query.catalog.functions.get(call.name), parse_json(call.arguments)
    if function is None or not isinstance(arguments, dict):
        return None, []
    try:
        found = compile_schema(function.schema).validate_value(arguments)
    except UnsupportedSchemaError:
        return None, []
    is_flat = not any(isinstance(value, dict | list) for value in arguments.values())
    return (call.name, found.leaves) if is_flat and not found.error_message else (None, [])


def _score_decider(decider: Decider, examples: Iterable[ToolCallExample]) -> int:
    return sum(
        1 if example.matches_prediction(prediction) else -_ERROR_PENALTY
        for example in examples
        if isinstance(prediction := decider.predict_call(example.question), PredictedCall)
    )


def _group_by_key[K: Hashable, T](pairs: Iterable[tuple[K, T]]) -> dict[K, list[T]]:
    """Group the items by key, largest group first."""
    groups: dict[K, list[T]] = defaultdict(list)
    for key, item in pairs:
        groups[key].append(item)
    return dict(sorted(groups.items(), key=lambda group: -len(group[1])))


def _fit_examples(configured: Decider, examples: Iterable[ToolCallExample]) -> Decider:
    contexts = list(
        _group_by_key((example.question.context_digest, example) for example in examples).items()
    )
    tool_call_models = {
        context_digest: _fit_tool_call_model(
            group, configured.aliases, _select_threshold(group, configured.aliases)
        )
        for context_digest, group in contexts[:MAX_CONTEXTS]
        if len(group) >= MIN_EXAMPLES
    }
    return configured.model_copy(update={"fit": tool_call_models})


def _select_threshold(examples: Sequence[ToolCallExample], aliases: Aliases) -> float:
    """Return the lowest threshold that reaches `MIN_PRECISION` on held-out templates."""
    folds = [
        hash_to_bucket(" ".join(QueryTemplate(example.question.tokens).words)) % _FOLD_COUNT
        for example in examples
    ]
    decisions: list[tuple[float, bool]] = []
    for test_fold in set(folds):
        training_examples = [
            example for example, fold in zip(examples, folds, strict=True) if fold != test_fold
        ]
        tool_call_model = (
            _fit_tool_call_model(training_examples, aliases, MIN_PROBABILITY)
            if training_examples
            else None
        )
        for example, fold in zip(examples, folds, strict=True):
            prediction = (
                tool_call_model.predict_call(example.question.tokens)
                if tool_call_model and fold == test_fold
                else ""
            )
            if isinstance(prediction, PredictedCall):
                decisions.append((prediction.probability, example.matches_prediction(prediction)))
        if len(decisions) >= _TARGET_DECISIONS:
            break
    for threshold in _THRESHOLDS:
        matches = [is_match for probability, is_match in decisions if probability >= threshold]
        if len(matches) >= _MIN_DECISIONS and sum(matches) >= MIN_PRECISION * len(matches):
            return threshold
    # With few distinct templates nothing can be held out; certification still tests them.
    return _DEFAULT_THRESHOLD if len(decisions) < _MIN_DECISIONS else _THRESHOLDS[-1]


def _fit_tool_call_model(
    examples: Sequence[ToolCallExample], aliases: Aliases, threshold: float
) -> ToolCallModel:
    functions = examples[0].question.catalog.functions
    calls = _group_by_key((example.function, example) for example in examples if example.function)
    names = list(calls)[:MAX_FUNCTIONS]
    classes: dict[str | None, int] = {name: n for n, name in enumerate(names, 1)}
    rows = [
        (QueryTemplate(example.question.tokens), classes.get(example.function, UNSUPPORTED_CLASS))
        for example in examples
    ]
    # Add each description as an example of its function, and the empty query as unsupported.
    rows += [(_parse_description(functions[name]), classes[name]) for name in names]
    rows.append((QueryTemplate([]), UNSUPPORTED_CLASS))
    return ToolCallModel(
        plays=tuple(
            _fit_function_model(name, functions[name], calls[name], aliases) for name in names
        ),
        classifier=_fit_classifier(rows, len(names) + 1),
        vocabulary=_build_vocabulary(template for template, _ in rows),
        threshold=threshold,
    )


def _parse_description(function: CatalogFunction) -> QueryTemplate:
    return QueryTemplate(tokenize_question(function.description.replace("_", " ").lower()))


def _build_vocabulary(templates: Iterable[QueryTemplate]) -> tuple[int, ...]:
    return tuple(sorted({word for template in templates for word in template.extract_vocabulary()}))


def _fit_function_model(
    name: str, function: CatalogFunction, examples: Sequence[ToolCallExample], aliases: Aliases
) -> FunctionModel:
    enum_options = _build_enum_options(function, aliases)
    templated = [
        (QueryTemplate(example.question.tokens, enum_options), example.leaves)
        for example in examples
    ]
    required = compile_schema(function.schema).root.get("required", ())
    mappings = _group_by_key(
        (template.signature, (template, _infer_argument_mapping(template, args, required)))
        for template, args in templated
    )
    return FunctionModel(
        function=name,
        options=dict(enum_options),
        vocabulary=_build_vocabulary(template for template, _ in templated),
        patterns={
            key: found for key, group in mappings.items() if (found := _fit_argument_pattern(group))
        },
    )


def _build_enum_options(function: CatalogFunction, aliases: Aliases) -> EnumOptions:
    """Arguments with the same values share a placeholder, as `from` and `to` currencies do."""
    schema, found = compile_schema(function.schema), {}
    for field in get_properties(schema.root).values():
        branches = schema.expand_branches(field) if isinstance(field, dict) else []
        values = [
            value for node in branches for value in get_enum_values(node) if isinstance(value, str)
        ]
        kind = f"<option{hash_to_bucket(' '.join(sorted(values)))}.>"
        for value in values:
            for spelling in (value, value.replace("_", " "), *aliases.get(value, ())):
                found[spelling.lower()] = (kind, value)
    return found


def _infer_argument_mapping(
    template: QueryTemplate, arguments: Iterable[JsonLeaf], required: Sequence[str]
) -> ArgumentMapping | None:
    """Map the query's entities to arguments; return None if copying cannot produce them."""
    unused = dict(enumerate(template.entities))
    slots: dict[str, tuple[int, int]] = {}
    constants: dict[str, Any] = {}
    for leaf in sorted(arguments, key=lambda leaf: leaf.path):
        name, value = str(leaf.path[0]), leaf.value
        sources = [
            (entity_index, entity.forms.index(value))
            for entity_index, entity in unused.items()
            if not (value is None or isinstance(value, bool)) and value in entity.forms
        ]
        default = any("default" in node and node["default"] == value for node in leaf.schemas)
        if sources:
            slots[name] = min(sources, key=lambda source: source[1])
            del unused[slots[name][0]]
        elif default and name not in required:
            continue
        # Any other constant would persist one user's text and expose it to other users.
        elif (
            default
            or value in (None, 0, 1)
            or any(value in get_enum_values(n) for n in leaf.schemas)
        ):
            constants[name] = value
        else:
            return None
    can_ignore_unused = all(
        example.word == NAME_PLACEHOLDER or example.word.startswith("<option")
        for example in unused.values()
    )
    return ArgumentMapping(slots=slots, constants=constants) if can_ignore_unused else None


def _fit_argument_pattern(
    examples: Sequence[tuple[QueryTemplate, ArgumentMapping | None]],
) -> ArgumentPattern | None:
    groups = _group_by_key(
        (mapping and mapping.model_dump_json(), (template, mapping))
        for template, mapping in examples
    )
    mappings: list[ArgumentMapping] = []
    rows: list[tuple[QueryTemplate, int]] = []
    for group in groups.values():
        mapping = group[0][1] if len(group) >= _MIN_MAPPING_EXAMPLES else None
        if mapping:
            cues = sorted({cue for template, _ in group for cue in template.extract_cues()})
            mappings.append(mapping.model_copy(update={"cues": tuple(cues)}))
        rows += [
            (template, len(mappings) if mapping else UNSUPPORTED_CLASS) for template, _ in group
        ]
    return (
        ArgumentPattern(ways=tuple(mappings), classifier=_fit_classifier(rows, len(mappings) + 1))
        if mappings
        else None
    )


def _fit_classifier(rows: Iterable[tuple[QueryTemplate, int]], classes: int) -> SoftmaxClassifier:
    """Each distinct template has weight 1, divided among its classes by frequency."""
    pairs = Counter((template.extract_features(), class_index) for template, class_index in rows)
    class_indexes = np.array([class_index for _, class_index in pairs])
    bias = np.full(classes, -100.0)  # for a class with no example
    if len(set(class_indexes)) == 1:
        bias[class_indexes[0]] = 0
        return SoftmaxClassifier(bias=tuple(bias.tolist()))
    features = sorted({feature for template, _ in pairs for feature in template})
    columns = np.searchsorted(features, [f for template, _ in pairs for f in template]).astype(
        np.int32
    )
    starts = np.cumsum([0, *(len(template) for template, _ in pairs)], dtype=np.int32)
    matrix = sparse.csr_array((np.ones(len(columns)), columns, starts))
    model = LogisticRegression(alpha=_REGULARIZATION, max_iter=1000)
    model.fit(matrix, class_indexes, sample_weight=_compute_sample_weights(pairs, class_indexes))
    # With two classes scikit-learn gives the second one's odds against the first.
    fitted = model.classes_[-len(model.coef_) :]
    weights = np.zeros((len(features), classes))
    bias[model.classes_] = 0
    bias[fitted], weights[:, fitted] = model.intercept_, model.coef_.T
    return SoftmaxClassifier.from_weights(
        bias.round(3).tolist(), dict(zip(features, weights.tolist(), strict=True))
    )


def _compute_sample_weights(
    pairs: Mapping[tuple[frozenset[int], int], int], class_indexes: Any
) -> Any:
    totals: Counter[frozenset[int]] = Counter()
    for (template, _), count in pairs.items():
        totals[template] += count
    shares = np.array([count / totals[template] for (template, _), count in pairs.items()])
    sizes = np.bincount(class_indexes, shares)
    return shares * np.clip(sizes.sum() / np.count_nonzero(sizes) / sizes[class_indexes], 0.5, 3)
