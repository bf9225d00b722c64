"""Accuracy against the number of samples, from one recorded pool for every rule."""

from statistics import fmean

from msgspec import Struct

from tierwise.lab.experiment import TraceDataset
from tierwise.lab.replay import replay_draft, replay_ungated
from tierwise.signals.vote import Vote

_MAX_TASKS = 1000
_LEAD_MARGINS = (2, 3, 4)


class VotingRuleResult(Struct, frozen=True):
    rule: str
    samples: float  # the mean number drawn
    accuracy: float  # of the leading response, whether or not the vote was decided


def evaluate_voting_rules(dataset: TraceDataset) -> list[VotingRuleResult]:
    """Evaluate the first tier. The result is empty unless every task has several samples."""
    model, traces = dataset.tiers[0], dataset.traces[:_MAX_TASKS]
    pool_size = min(64, 1 + min(len(trace.answers[model].samples) for trace in traces))
    if pool_size == 1:
        return []
    sizes = sorted({size for size in (2, 3, 5, 8, 16, 32, pool_size) if size <= pool_size})
    votes: dict[str, Vote | None] = {"single": None}
    votes |= {f"fixed {size}": Vote(rule="fixed", max_samples=size) for size in sizes}
    votes |= {
        f"lead {lead}": Vote(lead=lead, max_samples=pool_size)
        for lead in _LEAD_MARGINS
        if lead < pool_size
    }
    rule_results = []
    for rule, vote in votes.items():
        drafts = [
            replay_draft(trace, model, vote) if vote else replay_ungated(trace, model)
            for trace in traces
        ]
        good = [
            bool(dataset.grader.grade_response(trace, draft.response))
            for trace, draft in zip(traces, drafts, strict=True)
        ]
        rule_results.append(
            VotingRuleResult(rule, fmean(draft.cost.calls for draft in drafts), fmean(good))
        )
    return rule_results
