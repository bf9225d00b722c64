"""The records that an audit produces for one sampled request."""

from enum import StrEnum

from msgspec import Struct


class Verdict(StrEnum):
    """The outcome of comparing two responses."""

    AGREE = "agree"
    DISAGREE = "disagree"  # the response is worse than the reference's, or conflicts with it
    BETTER = "better"  # the judge preferred it to the reference's in both orders
    MISSING = "missing"


def get_loss(verdict: Verdict) -> int:
    """Return the signed loss. A missing verdict is 1, as certificates and recovery require."""
    return -1 if verdict == Verdict.BETTER else int(verdict != Verdict.AGREE)


class ComparisonResult(Struct, frozen=True):
    verdict: Verdict
    by: str  # the rule that decided, or `judge`
    reason: str = ""


class AuditSelection(Struct, frozen=True):
    """The sampling parameters of a request, recorded when it was sampled."""

    probability: float  # its inclusion probability
    weight: float = 1.0  # the minimum inclusion probability of any cheap response / `probability`
    surge: float = 1.0  # the multiplier that was applied to the base rate
    label: bool = False  # sampled uniformly, regardless of score, as a training example


class PlanVersion(Struct, frozen=True):
    """Identifies the plan that was active when the request was sampled."""

    campaign: int = 0
    epoch: int = 0
    learning: bool = False  # a training example gets a draft from every cheap tier


class FeatureVector(Struct, frozen=True, array_like=True):
    """Numeric features of a text, from which the text cannot be reconstructed."""

    values: tuple[float | None, ...] = ()
    words: tuple[int, ...] = ()  # the hash buckets of its words


class DraftExample(Struct, frozen=True, omit_defaults=True):
    """One cheap tier's draft in a training example.

    A draft with no verdict is invalid, unless `is_failed` is set.
    """

    verdict: Verdict | None = None
    score: float | None = None  # from a signal that needs no fitting
    choices: tuple[FeatureVector, ...] = ()  # inputs for a fitted signal
    cost_usd: float | None = None  # including checks; None if the draft was made while serving
    response_class: int | None = None  # as `TrainingExample.reference_class`
    is_failed: bool = False  # the call failed or was not made, so the draft is no evidence
    is_training_copy: bool = False  # its gate's classifier was trained on the same input


class TrainingExample(Struct, frozen=True, omit_defaults=True):
    """The data needed to replay any gate, threshold and preflight on one request."""

    prompt: FeatureVector
    drafts: tuple[DraftExample, ...]  # one for each of `tiers`
    group: str = ""
    last_usd: float | None = None  # the cost of the last tier's response
    tiers: tuple[str, ...] = ()  # if empty, `drafts` are of the route's cheap tiers, in order
    content_hash: int | None = None  # equal for requests that differ only in their template
    reference_class: int | None = None  # a hash of the reference's response, if it is a class


class ShadowTrial(Struct, frozen=True, omit_defaults=True):
    """The result that suspended gates would have produced for a request."""

    verdict: Verdict | None  # None if they would have escalated it
    saving_usd: float  # net of drafts and audits
    last_usd: float


class CachePrediction(Struct, frozen=True, array_like=True, gc=False):
    """The last tier's prompt cache at the time of a request, had it served all traffic."""

    shared_share: float  # of the prompt, the prefix that a recent request also had
    history_share: float  # the prefix that the conversation's previous turn had
    is_warm: bool  # the last tier really received the start of this prompt recently


class BaselineCost(Struct, frozen=True, array_like=True, gc=False):
    """One request at the last tier's prices, in USD: its output, and its prompt in three ways."""

    output: float
    observed: float  # cached as reported, but no warmer than live traffic could have been
    predicted: float  # cached as predicted, where the report was colder
    warmest: float  # cached as much as either suggests

    def get_total(self, reference_caches: bool) -> float:
        return self.output + (self.predicted if reference_caches else self.observed)


class BaselineRecord(Struct, frozen=True, array_like=True, gc=False):
    cost: BaselineCost
    is_measured: bool  # by the last tier's own response; otherwise predicted from a draft
    cache_hit: bool | None = None


class BaselineSample(Struct, frozen=True, omit_defaults=True):
    """A cheaply served request's predicted baseline, and what its audit measured."""

    predicted: BaselineCost
    cache: CachePrediction | None = None
    service_tier: str = ""  # these two are the client's, which background calls do not inherit
    speed: str = ""
    measured: BaselineCost | None = None
    cache_hit: bool | None = None


class AuditResult(Struct, frozen=True, omit_defaults=True):
    """Contains no text except a comparison's reason, so it may outlive the stored request."""

    stamp: PlanVersion
    selection: AuditSelection
    # Set when it counts towards the route's disagreement: the response was served cheaply, or
    # would have been but for `mode: observe`. `tier` and `score` are that response's.
    judgement: ComparisonResult | None = None
    tier: str | None = None
    score: float | None = None
    trial: ShadowTrial | None = None
    label: TrainingExample | None = None
    noise: Verdict | None = None  # a second reference response compared with the first
    cost_usd: float = 0.0  # of the audit's calls
    retry: bool = False  # a verdict is missing, and a retry might produce it
    reference_failed: bool = False  # a verdict is missing because the last tier did not respond
    draft_failures: dict[str, str] = {}  # by tier, for shadow drafts; holds no upstream text
    baseline: BaselineSample | None = None
    control: bool | None = None  # whether the judge detected a control pair, if it was given one
    used_judge: bool = False  # a verdict other than `missing` depends on the judge
    reference_class: int | None = None  # as in `TrainingExample`
    response_class: int | None = None  # of the response that `judgement` concerns
    worse_tiers: tuple[str, ...] = ()  # the tiers whose drafts in `label` were worse

    @property
    def verdicts(self) -> list[Verdict]:
        verdicts = [draft.verdict for draft in self.label.drafts] if self.label else []
        verdicts.append(self.judgement.verdict if self.judgement else None)
        verdicts.append(self.trial.verdict if self.trial else None)
        return [verdict for verdict in verdicts if verdict]
