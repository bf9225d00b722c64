"""Reads the drafts, scores and hashes of a training example."""

from collections.abc import Sequence

from tierwise.core.audit_records import DraftExample, FeatureVector, TrainingExample, get_loss
from tierwise.features.extraction import RESPONSE_FEATURE_NAMES
from tierwise.routing.route import Route
from tierwise.signals.free_gate import FreeGate
from tierwise.signals.router import Router
from tierwise.tiers.base import GateSettings

_TOKENS_INDEX, _LOGPROB_INDEX = map(RESPONSE_FEATURE_NAMES.index, ("tokens", "mean_logprob"))


def get_drafts(route: Route, example: TrainingExample) -> dict[str, DraftExample]:
    """Return the drafts that are evidence, by tier."""
    tiers = example.tiers or tuple(tier.model for tier in route.cheap_tiers)
    if len(tiers) != len(example.drafts):  # it names no tiers, and one has since been added
        return {}
    pairs = zip(tiers, example.drafts, strict=True)
    return {tier: draft for tier, draft in pairs if not draft.is_failed}


def truncate_hash(value: int | None) -> int | None:
    """32 bits keep the state small, and a collision only makes a test more conservative."""
    return None if value is None else value & 0xFFFFFFFF


def get_content_key(example: TrainingExample) -> int | None:
    """Return a key that copies of a request share. With None, the request counts as distinct."""
    return truncate_hash(example.content_hash)


def is_loss(draft: DraftExample) -> bool:
    """Return whether `draft` is invalid, worse than the reference, or has a missing verdict."""
    return draft.verdict is None or get_loss(draft.verdict) > 0


def has_score(draft: DraftExample) -> bool:
    """Return whether `draft` can be ranked without a fitted gate."""
    return draft.score is not None or any(
        len(choice.values) == len(RESPONSE_FEATURE_NAMES)
        and choice.values[_LOGPROB_INDEX] is not None
        for choice in draft.choices
    )


def score_draft(
    signal: GateSettings | None, example: TrainingExample, draft: DraftExample
) -> float | None:
    """Return the score under a fitted `signal`, or else the stored one."""
    if draft.verdict is None:
        return None
    if draft.choices and isinstance(signal, Router | FreeGate):
        return _score_stored_features(signal, example.prompt, draft.choices)
    return draft.score


def _score_stored_features(
    signal: Router | FreeGate, prompt: FeatureVector, choices: Sequence[FeatureVector]
) -> float | None:
    """Return a draft's score bit for bit as in serving, so that ties resolve identically."""
    scores = []
    for response in choices:
        if isinstance(signal, Router):
            score = signal.predict_probability(prompt, response)
        else:
            tokens, mean_logprob = response.values[_TOKENS_INDEX], response.values[_LOGPROB_INDEX]
            score = signal.predict_probability(tokens or 0, mean_logprob)
        if score is None:
            return None
        scores.append(score)
    return min(scores, default=None)
