"""Scores each tier's recorded drafts, with its signal or one that the traces support."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tierwise.core.errors import UsageError
from tierwise.features.stated_confidence import split_confidence
from tierwise.lab.experiment import TraceDataset
from tierwise.lab.replay import ReplayedDraft, replay_draft, replay_ungated
from tierwise.lab.routes import get_tier_signal
from tierwise.lab.splits import SplitUnit, compute_split_positions
from tierwise.lab.traces import RecordedResponse, Trace
from tierwise.routing.route import TierSettings
from tierwise.signals.base import Signal, read_signal
from tierwise.signals.router import get_feature_extractor
from tierwise.signals.vote import Vote
lazy from tierwise.lab.fitting import build_graded_example, fit_gate

FOLD_COUNT = 5
_MAX_EXAMPLES = 20_000


class TierScores(NamedTuple):
    signal: Signal | None  # None for the last tier
    drafts: list[ReplayedDraft]

    @property
    def cross_validated(self) -> bool:
        return bool(self.signal and self.signal.get_untrained_reason())


def parse_stated_confidence(recorded: RecordedResponse) -> float | None:
    text = recorded.text or ""
    return split_confidence(text)[1] if "confidence" in text[-400:].lower() else None


# The default is the first signal whose inputs most responses have.
_SIGNAL_PREDICATES: tuple[tuple[object, Callable[[RecordedResponse], object]], ...] = (
    (
        "logprob",
        lambda response: (
            response.logprobs
            or response.mean_logprob is not None
            or response.answer_prob is not None
        ),
    ),
    (
        {"type": "monitor", "method": "logprob"},
        lambda response: response.self_check_prob is not None,
    ),
    ("verbal", lambda response: parse_stated_confidence(response) is not None),
    ("vote", lambda response: len(response.samples) >= 2),
    ("router", lambda response: True),
)


def select_signal(tier: TierSettings, traces: Sequence[Trace]) -> Signal:
    responses = [trace.answers[tier.model] for trace in traces]
    signal: Signal = get_tier_signal(tier) or next(
        read_signal(name)
        for name, predicate in _SIGNAL_PREDICATES
        if 2 * sum(map(bool, map(predicate, responses))) > len(responses)
    )
    sample_counts = {1 + len(recorded.samples) for recorded in responses}
    if (
        isinstance(signal, Vote)
        and len(sample_counts) == 1
        and 2 < min(sample_counts) < signal.max_samples
    ):
        return signal.model_copy(update={"max_samples": min(sample_counts)})
    return signal


def score_tier(
    dataset: TraceDataset, tier: TierSettings, by: SplitUnit = "document", seed: int = 0
) -> TierScores:
    if tier.model == dataset.route.last_model:
        return TierScores(None, [replay_ungated(trace, tier.model) for trace in dataset.traces])
    signal = select_signal(tier, dataset.traces)
    if signal.get_untrained_reason():
        return TierScores(signal, _score_out_of_fold(dataset, tier.model, signal, by, seed))
    return TierScores(signal, [replay_draft(trace, tier.model, signal) for trace in dataset.traces])


def _score_out_of_fold(
    dataset: TraceDataset, model: str, signal: Signal, by: SplitUnit, seed: int
) -> list[ReplayedDraft]:
    """Score each draft with a gate fitted on the other folds."""
    feature_extractor = get_feature_extractor(signal)
    if feature_extractor is None:
        raise UsageError(f"`{signal.type}` cannot score yet: {signal.get_untrained_reason()}")
    folds = (
        np.minimum(compute_split_positions(dataset.traces, by, seed) * FOLD_COUNT, FOLD_COUNT - 1)
        .astype(int)
        .tolist()
    )
    sampled_traces = list(zip(dataset.traces, folds, strict=True))[
        :: 1 + len(folds) // _MAX_EXAMPLES
    ]
    graded_examples = [
        (build_graded_example(trace, model, feature_extractor, dataset.grader), fold)
        for trace, fold in sampled_traces
    ]
    gates = {
        fold: fit_gate(
            signal.type,
            [example for example, example_fold in graded_examples if example_fold != fold],
            feature_extractor,
        )
        for fold in set(folds)
    }
    return [
        replay_draft(trace, model, gates[fold])
        for trace, fold in zip(dataset.traces, folds, strict=True)
    ]
