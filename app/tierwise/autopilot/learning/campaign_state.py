"""The stored state of one workload's certification campaign."""

from enum import StrEnum

from msgspec import Struct, field

from tierwise.core.audit_records import TrainingExample
from tierwise.routing.certificate import UNGROUPED, Metric
from tierwise.stats.betting import Losses


class CampaignStage(StrEnum):
    LEARNING = "learning"
    REFINING = "refining"  # a certificate is in force, and examples are collected at the base rate
    PROBING = "probing"  # no policy is likely to repay its examples
    DONE = "done"


class LossCounts(Struct, array_like=True):
    total: int = 0
    worse: int = 0
    better: int = 0
    judged: int = 0  # of those that are not worse, how many may depend on the judge

    def add_loss(self, loss: int, is_judged: bool = False) -> None:
        self.total += 1
        self.worse += loss > 0
        self.better += loss < 0
        self.judged += is_judged and loss <= 0

    def get_losses(self, metric: Metric, trusts_judge: bool = True) -> Losses:
        if not trusts_judge:
            return Losses(self.total, self.worse + max(self.judged, self.better))
        if metric == "disagreement":
            return Losses(self.total, self.worse + self.better)
        return Losses(self.total, self.worse, self.better)


class Hypothesis(Struct, omit_defaults=True):
    """That the policy with `thresholds` meets the tolerance."""

    thresholds: dict[str, float]
    delta: float = 0.0  # added to the level of the fallback sequence here
    tested: LossCounts = field(default_factory=LossCounts)
    # Examples from before the trial, and copies of its training examples. They place no bet.
    untested: LossCounts = field(default_factory=LossCounts)
    p_value: float = 1.0  # the minimum so far
    distinct_count: int = 0  # of `tested`; counting stops once it suffices
    lost_classes: dict[int, int] = {}  # of `tested`, the worse responses by reference class
    served_usd: float = 0.0  # the baseline cost of the examples that it would serve
    draft_usd: float = 0.0


class Trial(Struct, omit_defaults=True):
    """A fallback sequence of policies that share their gates, strictest first."""

    # The JSON of a `FittedGate` by tier. A string is quick to copy, and is its own cache key.
    gates: str
    hypotheses: list[Hypothesis]
    training_hashes: set[int] = set()  # of the requests that fitted the gates and thresholds
    tested_hashes: set[int] = set()
    example_count: int = 0
    tested_count: int = 0
    copy_count: int = 0  # examples left untested because they repeat a training example
    baseline_usd: float = 0.0
    class_counts: dict[int, int] = {}  # of the tested examples, by reference class
    # By tier and reference class: whether any valid draft has matched the reference.
    matched_classes: dict[str, dict[int, bool]] = {}


class TierRecord(Struct, omit_defaults=True):
    """One cheap tier's drafts in a campaign."""

    counts: LossCounts = field(default_factory=LossCounts)  # an invalid draft is worse
    scored_count: int = 0  # drafts that have a score or a logprob, which need no fitting
    priced_count: int = 0
    draft_usd: float = 0.0  # of the priced drafts
    baseline_usd: float = 0.0  # of the same requests
    failure_count: int = 0  # consecutive
    previous_counts: LossCounts | None = None  # before this round of probes, for status
    trial: Trial | None = None  # of the policy in which it serves every request


class JudgeRecord(Struct, omit_defaults=True):
    control_count: float = 0
    detected_count: float = 0


class ClassAudits(Struct, omit_defaults=True):
    """The recent audits of the certificate in force, by reference class."""

    total: int = 0
    counts: dict[int, int] = {}
    lost_counts: dict[int, int] = {}
    frequencies: dict[int, float] = {}  # among all requests, when it was certified


class QueuedExample(Struct, array_like=True):
    seq: int
    example: TrainingExample
    used_judge: bool


class Race(Struct, omit_defaults=True):
    """The evidence on a workload's candidate policies."""

    # The values under which the hypotheses' `p_value` fields were computed.
    tolerance: float = 0.0
    metric: Metric = "regression"
    group: str = UNGROUPED
    example_count: int = 0
    settled_count: int = 0  # `example_count` when certificates were last considered
    judged_count: int = 0
    tiers: dict[str, TierRecord] = {}
    gate_trials: list[Trial] = []
    # The trials started so far, each with a smaller part of the error budget than the last.
    ungated_trial_count: int = 0
    gate_trial_count: int = 0
    judge: JudgeRecord = field(default_factory=JudgeRecord)
    queue: list[QueuedExample] = []  # completed after an audit that is still pending
    backlog_count: int = 0  # stored examples from before the race, which no trial has tested
    fitted_count: int = 0  # `Campaign.labels` at the last fit
    probe_start: int = 0  # `Campaign.labels` when this round of probes began
    request_count: int = 0
    has_new_signal: bool = False  # a taught signal awaits its first thresholds
    has_certified: bool = False  # it issued the certificate in force
    # The examples that the best candidate needs, and the further saving that it forecasts.
    needed_count: float | None = None
    gain: float = 0.0
    failure_reason: str | None = None  # why the stage is `probing`


class Campaign(Struct):
    number: int = 1
    stage: CampaignStage = CampaignStage.LEARNING
    labels: int = 0
    # Completed fits.
    fit_count: int = field(default=0, name="looks")
    # The example count at which a better certificate is forecast.
    required_label_count: int | None = field(default=None, name="needed")
    failed_probes: int = 0  # consecutive, before this campaign
    acceptance_dropped: bool = False  # the certificate in force accepts far less than it did
    race: Race = field(default_factory=Race)
    class_audits: ClassAudits = field(default_factory=ClassAudits)
    cost_cap: float | None = None  # the last `TrafficSnapshot.learning_share`
