"""Scores a draft by how many of a model's samples agree."""

from dataclasses import dataclass, field
from typing import Literal

from msgspec.structs import replace
from pydantic import Field, field_validator

from tierwise.comparison.compare import compare_by_rule, extract_answer_key
from tierwise.comparison.extraction import strip_thinking, truncate_middle
from tierwise.comparison.settings import ComparisonSettings
from tierwise.comparison.structures import parse_json
from tierwise.core.audit_records import Verdict
from tierwise.core.commands import Call, Flow, Outcome, ParallelCalls
from tierwise.core.decision import Score
from tierwise.core.request import Request
from tierwise.core.response import ModelResponse, VoteTally
from tierwise.core.settings import Number
from tierwise.features.stated_confidence import split_confidence
from tierwise.features.validity import get_invalid_reason
from tierwise.signals.base import Signal
from tierwise.signals.vote.stopping import StoppingRule

# At lower temperatures, samples agree whether or not they are correct.
MIN_TEMPERATURE = 0.7
# A response this short, such as a class name, is compared whole.
MAX_CLASS_NAME_LENGTH = 60


@dataclass
class _Cluster:
    key: str | None
    response: ModelResponse
    outcomes: list[Outcome] = field(default_factory=list)


class Vote(Signal, StoppingRule):
    type: Literal["vote"] = "vote"
    temperature: Number | None = Field(None, gt=0, le=2)
    compare: ComparisonSettings = Field(default_factory=ComparisonSettings)

    @field_validator("compare")
    @classmethod
    def _validate_comparison(cls, compare: ComparisonSettings) -> ComparisonSettings:
        if compare.comparator == "judge" or compare.rubric:
            raise ValueError("a vote compares by rule alone: remove the judge and its rubric")
        return compare

    def prepare_call(self, call: Call, threshold: float | None) -> Call:
        request = call.request
        changes: dict[str, object] = {n: None for n in ("seed", "top_k") if n in request.options}
        # Some models reject `temperature`, so by default none is added.
        temperature = request.decode_field("temperature")
        if self.temperature or (
            isinstance(temperature, int | float) and temperature < MIN_TEMPERATURE
        ):
            changes["temperature"] = self.temperature or MIN_TEMPERATURE
        top_p = request.decode_field("top_p")
        if isinstance(top_p, int | float) and top_p < 0.9:
            changes["top_p"] = None
        return replace(call, request=request.replace_fields(**changes)) if changes else call

    def generate_draft(self, call: Call) -> Flow[Outcome]:
        """Return the first sample of the largest cluster, with the tally."""
        if call.request.choices > 1:
            return (yield from super().generate_draft(call))
        samples: list[Outcome] = []
        clusters: list[_Cluster] = []
        tally = VoteTally()
        while batch_size := self.get_next_batch_size(tally):
            outcomes = yield ParallelCalls((call,) * batch_size)
            samples += outcomes
            for outcome in outcomes:
                self._assign_to_cluster(call, outcome, clusters)
            clusters.sort(key=lambda cluster: -len(cluster.outcomes))
            tally = VoteTally(tuple(len(cluster.outcomes) for cluster in clusters), len(samples))
            if not any(outcome.response for outcome in outcomes):
                break  # every call failed
        chosen = clusters[0].outcomes[0] if clusters else samples[0]
        return replace(chosen, response=chosen.response and replace(chosen.response, tally=tally))

    def score_response(self, request: Request, response: ModelResponse) -> Score:
        tally = response.tally
        if tally is None:
            return Score.from_unknown("a vote gives one answer, and the client asked for several")
        if not tally.votes:
            return Score.from_unknown(f"none of {tally.drawn} samples has an answer to compare")
        vote_count = sum(tally.votes)
        split = " to ".join(map(str, (tally.votes[0], *(tally.votes[1:] or [0]))))
        reasons = [f"{tally.drawn} samples voted {split}"]
        if vote_count < tally.drawn:
            reasons.append(f"{tally.drawn - vote_count} of them had no answer to compare")
        if not self.is_decided(tally):
            return Score.from_failure(*reasons, "the vote is undecided")
        return Score(tally.votes[0] / tally.drawn, tuple(reasons))

    def _assign_to_cluster(self, call: Call, outcome: Outcome, clusters: list[_Cluster]) -> None:
        request, response = call.request, outcome.response
        if response is None or get_invalid_reason(response, call):
            return
        normalized = replace(response, text=strip_thinking(split_confidence(response.text)[0]))
        key = None
        if self.compare.comparator == "auto" and self.compare.extractor == "identity":
            key = extract_answer_key(request, normalized)
            if key is None and not 0 < len(normalized.text) <= MAX_CLASS_NAME_LENGTH:
                return
        elif not (
            normalized.tool_calls
            or self.compare.extract_part(truncate_middle(request.question), normalized.text)
        ):
            return
        cluster = next((c for c in clusters if key is not None and c.key == key), None)
        # A comparison parses both responses again, so it runs only if keys are inconclusive.
        if cluster is None and (
            key is None or normalized.tool_calls or parse_json(normalized.text)
        ):
            cluster = next(
                (c for c in clusters if self._matches_cluster(request, c, normalized)), None
            )
        if cluster is None:
            clusters.append(cluster := _Cluster(key, normalized))
        cluster.outcomes.append(outcome)

    def _matches_cluster(
        self, request: Request, cluster: _Cluster, normalized: ModelResponse
    ) -> bool:
        comparison = compare_by_rule(self.compare, request, cluster.response, normalized)
        return comparison is not None and comparison.verdict == Verdict.AGREE
