"""Fits the free gate and routers, and selects among them on held-out examples."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from tierwise.core.audit_records import FeatureVector
from tierwise.features.extraction import PROMPT_FEATURE_NAMES, RESPONSE_FEATURE_NAMES
from tierwise.signals import free_gate, router
from tierwise.signals.free_gate import FreeGate, RegressionTerm
from tierwise.signals.router import Router
from tierwise.stats.ranking import compute_auroc
from tierwise.training.logistic import FeatureBlock, RegressionConfig, RegressionTrainer

_FREE_GATE_FEATURES = ("tokens", "mean_logprob")
_SURPRISAL_FEATURES = ("mean_doubt", "worst_doubt")
# The AUROC gain that justifies a larger model's variance and latency.
_MIN_AUROC_GAIN = 0.005
# Drafts that lack a feature escalate, so features with lower coverage are excluded.
_MIN_FEATURE_COVERAGE = 0.2
TUNING_FEATURE_COVERAGE = 0.8
WORD_FEATURE_SCALE = 0.35
_C_VALUES = (0.01, 0.1, 1.0, 10.0)
_MAX_TUNING_EXAMPLES = 3000  # tuning runs many fits, and more examples change little
_MIN_GROUP_SIZE, _MAX_GROUPS = 10, 200
_GROUP_FEATURE_PREFIX = "group "


class GateExample(NamedTuple):
    prompt: FeatureVector
    response: FeatureVector  # from `Router.extract_features`
    good: bool
    group: str = ""  # a router learns an offset for each large group


class GateSelection(NamedTuple):
    signal: Router | FreeGate
    auroc: float | None  # cross-validated; None unless there were good and bad examples


class GateTrainingSet:
    """One tier's examples as feature blocks; `feature_extractor` produced the features."""

    def __init__(
        self, examples: Sequence[GateExample], feature_extractor: Router | None = None
    ) -> None:
        self.feature_extractor = feature_extractor or Router()
        self.good = [example.good for example in examples]
        self.prompt = FeatureBlock(PROMPT_FEATURE_NAMES, [example.prompt for example in examples])
        self.response = FeatureBlock(
            self.feature_extractor.response_feature_names,
            [example.response for example in examples],
        )
        self.groups = _build_group_block([example.group for example in examples])

    def get_available_features(self, share: float = 1.0) -> tuple[str, ...]:
        return (
            *self.prompt.get_available_features(share),
            *self.response.get_available_features(share),
        )

    def build_regression(self, config: RegressionConfig) -> RegressionTrainer:
        return RegressionTrainer((self.prompt, self.response, self.groups), self.good, config)

    def cross_validate_auroc(self, config: RegressionConfig) -> float | None:
        auroc = compute_auroc(
            self.build_regression(config).predict_out_of_fold().tolist(), self.good
        )
        return auroc.value if auroc else None


def fit_router(examples: GateTrainingSet, config: RegressionConfig) -> Router:
    config = replace(config, features=(*config.features, *examples.groups.names))
    (prompt, response, groups), bias = examples.build_regression(config).fit_model()
    offsets = {
        name.removeprefix(_GROUP_FEATURE_PREFIX): weight for name, weight in groups.values.items()
    }
    fit = router.RouterFit(prompt=prompt, reply=response, bias=bias, groups=offsets or None)
    return Router(signals=examples.feature_extractor.signals, fit=fit)


def fit_free_gate(examples: GateTrainingSet) -> FreeGate:
    """Fit on length and mean logprob, or on length alone if the model returns no logprobs."""
    (_, response, _), bias = examples.build_regression(
        _build_free_gate_config(examples)
    ).fit_model()
    tokens, mean_logprob = (
        RegressionTerm(mean=0, scale=1, weight=response.values.get(name, 0.0))
        for name in _FREE_GATE_FEATURES
    )
    logprob_term = mean_logprob if mean_logprob.weight else None
    return FreeGate(fit=free_gate.FreeGateFit(tokens=tokens, mean_logprob=logprob_term, bias=bias))


def select_router(examples: GateTrainingSet) -> GateSelection:
    best, best_auroc = None, None
    for config in _iter_router_configs(examples):
        auroc = examples.cross_validate_auroc(config)
        if best is None or _exceeds_margin(auroc, best_auroc):
            best, best_auroc = config, auroc
    assert best
    return GateSelection(fit_router(examples, best), best_auroc)


def tune_router_config(
    examples: Sequence[GateExample], feature_extractor: Router
) -> RegressionConfig:
    """Minimize the Brier score on the last quarter of `examples`, which must be shuffled.

    The search covers the penalty and class weights first, and then one feature to drop.
    """
    examples = examples[:_MAX_TUNING_EXAMPLES]
    split_index = -len(examples) // 4
    training_set = GateTrainingSet(examples[:split_index], feature_extractor)

    def compute_brier_score(config: RegressionConfig) -> float:
        predict = fit_router(training_set, config).predict_probability
        return sum(
            ((predict(prompt, response, group) or 0) - good) ** 2
            for prompt, response, good, group in examples[split_index:]
        )

    features = training_set.get_available_features(TUNING_FEATURE_COVERAGE)
    options = product((0.0, WORD_FEATURE_SCALE), _C_VALUES, (False, True))
    best = min((RegressionConfig(features, *option) for option in options), key=compute_brier_score)
    fit = fit_router(training_set, best).fit
    assert fit
    ablations = (
        replace(best, features=tuple(name for name in features if name != dropped))
        for dropped in (*fit.prompt.values, *fit.reply.values)
    )
    return min([best, *ablations], key=compute_brier_score)


def select_gate(examples: GateTrainingSet, kind: str | None = None) -> GateSelection:
    """`kind` is `router`, `free_gate`, or None to select by cross-validated AUROC."""
    if kind == "router":
        return select_router(examples)
    free_gate_selection = GateSelection(
        fit_free_gate(examples), examples.cross_validate_auroc(_build_free_gate_config(examples))
    )
    if kind == "free_gate":
        return free_gate_selection
    router_selection = select_router(examples)
    return (
        router_selection
        if _exceeds_margin(router_selection.auroc, free_gate_selection.auroc)
        else free_gate_selection
    )


def _build_group_block(groups: Sequence[str]) -> FeatureBlock:
    """One-hot encode the groups that have at least `_MIN_GROUP_SIZE` examples."""
    sizes = Counter(filter(None, groups)).most_common(_MAX_GROUPS)
    names = [name for name, size in sizes if size >= _MIN_GROUP_SIZE]
    vectors = {
        group: FeatureVector(tuple(float(group == name) for name in names)) for group in set(groups)
    }
    return FeatureBlock(
        [_GROUP_FEATURE_PREFIX + name for name in names], [vectors[group] for group in groups]
    )


def _exceeds_margin(candidate_auroc: float | None, current_auroc: float | None) -> bool:
    return (
        candidate_auroc is not None
        and current_auroc is not None
        and candidate_auroc > current_auroc + _MIN_AUROC_GAIN
    )


def _build_free_gate_config(examples: GateTrainingSet) -> RegressionConfig:
    return RegressionConfig(
        tuple(
            name
            for name in _FREE_GATE_FEATURES
            if name in examples.get_available_features(_MIN_FEATURE_COVERAGE)
        )
    )


def _iter_router_configs(examples: GateTrainingSet) -> Iterator[RegressionConfig]:
    """Yield configurations in order of increasing complexity."""
    for features in dict.fromkeys(
        (examples.get_available_features(), examples.get_available_features(_MIN_FEATURE_COVERAGE))
    ):
        # A few hundred examples suffice for the strongest features, but not for all of them.
        if strong_features := tuple(
            name
            for name in features
            if name in _SURPRISAL_FEATURES
            or name not in (*PROMPT_FEATURE_NAMES, *RESPONSE_FEATURE_NAMES)
        ):
            yield RegressionConfig(strong_features)
        yield RegressionConfig(features, c=0.1)
        yield RegressionConfig(features, words=WORD_FEATURE_SCALE, c=0.1)
