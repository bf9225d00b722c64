"""The persistent state of a route, and the input and output of a step."""

from enum import StrEnum
from typing import Any, Literal

from msgspec import Struct, field
from msgspec.structs import replace

from tierwise.autopilot.learning.campaign_state import Campaign
from tierwise.core.audit_records import AuditResult, Verdict
from tierwise.routing.certificate import Certificate
from tierwise.routing.plan import FIRST_EPOCH, Plan
from tierwise.stats.detector import BreachDetector


class BlindCause(StrEnum):
    """Why audits yield no verdicts."""

    BUDGET = "budget"  # `audit.daily_usd` is spent
    STALLED = "stalled"  # no audit completes
    FAILING = "failing"  # audits complete without a verdict
    OUTAGE = "outage"  # the last tier does not respond


class EventKind(StrEnum):
    BREACH = "breach"
    RESOLVED = "resolved"
    WOULD_BREACH = "would_breach"
    BLIND = "blind"
    SIGHTED = "sighted"
    VERDICTS_MISSING = "verdicts_missing"
    NOISE_FLOOR = "noise_floor"
    LEARNING = "learning"
    CERTIFIED = "certified"
    CERTIFICATE_REFUSED = "certificate_refused"
    PINNED = "pinned"
    BYPASSED = "bypassed"
    RESUMED = "resumed"
    RECONFIGURED = "reconfigured"
    ACCEPTANCE_DROPPED = "acceptance_dropped"
    TIER_FAILING = "tier_failing"
    TIER_RECOVERED = "tier_recovered"


WHOLE_ROUTE = ""  # in place of a workload id
FAILING_DRAFT_COUNT = 10  # consecutive failures after which a cheap tier is reported


class RequestTotals(Struct, frozen=True):
    """Request counts, cumulative since the route's first request."""

    abstained: int = 0  # escalated because the decider abstained
    failed: int = 0  # failed, or cancelled before any tier responded


class AuditRow(Struct, frozen=True):
    """An audit with its sequence number. `result` is None while it is pending."""

    seq: int
    result: AuditResult | None = None
    workload: str = WHOLE_ROUTE  # the workload whose plan sampled it


class TrafficSnapshot(Struct, frozen=True):
    """The traffic and audit queue figures at the time of a step."""

    now: float  # Unix time; the daily budget resets at midnight UTC
    # Served since the last step.
    requests: int = 0
    cheap: int = 0
    serving_usd: float = 0.0
    top_tier_only_usd: float = 0.0
    rejected: int = 0  # escalated for one of `cascade.REJECTION_REASONS`
    # Of the audit queue.
    audit_usd_today: float = 0.0
    pending: int = 0
    oldest_pending_s: float = 0.0
    typical_audit_usd: float = 0.0  # no audit starts unless this much of `daily_usd` remains
    leased: int = 0  # pending audits that a worker holds
    totals: RequestTotals = RequestTotals()
    # The allowance for learning, as a multiple of the baseline cost. None is the route's cap.
    learning_share: float | None = None


class TrafficWindow(Struct):
    requests: float = 0.0
    cheap: float = 0.0
    serving_usd: float = 0.0
    baseline_usd: float = field(default=0.0, name="top_usd")
    gated: float = 0.0  # accepted or rejected, which leaves out outages and cache hits

    def add_snapshot(self, snapshot: TrafficSnapshot, decay: float = 1.0) -> None:
        self.requests = self.requests * decay + snapshot.requests
        self.cheap = self.cheap * decay + snapshot.cheap
        self.serving_usd = self.serving_usd * decay + snapshot.serving_usd
        # Audits can revise the baseline downward.
        self.baseline_usd = max(self.baseline_usd * decay + snapshot.top_tier_only_usd, 0.0)
        self.gated = self.gated * decay + snapshot.cheap + snapshot.rejected


class MovingAverage(Struct):
    """The mean of approximately the last `span` values."""

    value: float = 0.0
    count: int = 0

    def add_value(self, value: float, span: int = 200) -> None:
        self.count += 1
        self.value += (value - self.value) / min(self.count, span)


class CostMeter(Struct):
    """The recent costs of the route's requests and samples."""

    recent: TrafficWindow = field(default_factory=TrafficWindow)
    requests_per_second: float = field(default=0.0, name="per_second")
    audit_usd: MovingAverage = field(default_factory=MovingAverage)
    label_usd: MovingAverage = field(default_factory=MovingAverage)
    sample_count: int = 0  # of all stored requests, including escalations
    credit_usd: float = 0.0  # the cost cap minus the cost, since the cap last changed
    audit_usd_today: float = 0.0
    pending: int = 0
    oldest_pending_s: float = 0.0


class SavingWindows(Struct):
    """A certificate's traffic, in a short and a long tumbling window."""

    short: TrafficWindow = field(default_factory=TrafficWindow)
    long: TrafficWindow = field(default_factory=TrafficWindow)


class GateDigests(Struct, frozen=True):
    """Identifies a configuration's cheap tiers, independently of their names."""

    models: frozenset[str]
    gates: frozenset[str]  # each covers a model with its signal, threshold and template


class Incident(Struct):
    opened_at: float
    cause: Literal["disagreement", "shift"]  # `shift` occurs only in states of earlier releases
    digests: GateDigests | None = None


class ArchivedVersion(Struct, frozen=True):
    """A certificate that was in force, with no incident, when the configuration changed."""

    version: int
    pinned: bool
    digests: GateDigests | None


class DetectorInput(Struct, frozen=True, array_like=True):
    """The detector's input from one audit."""

    verdict: Verdict
    weight: float
    surge: float
    label: bool


class BufferedAudit(Struct, frozen=True, array_like=True):
    seq: int | None
    observation: DetectorInput | None = None  # None while the audit is pending


class AvailabilityState(Struct):
    """Recent evidence on whether the last tier and the audit workers respond."""

    responded_at: float = 0.0  # the last tier's latest response to a client
    failed_at: float = 0.0
    failure_share: float = 0.0  # of recent client requests that reached the last tier
    reference_failure_count: int = 0  # consecutive audits, since `responded_at`
    audited_at: float = 0.0  # the latest audit in which the last tier did not fail
    down_at: float = 0.0
    worker_seen_at: float = 0.0


class DisagreementCount(Struct):
    count: int = 0
    disagreements: int = 0
    better: int = 0  # not included in `disagreements`


class ShadowTotals(Struct):
    """The shadow results of the gates under `mode: observe`, on a sample of requests."""

    requests: int = 0
    cheap: int = 0
    saving_usd: float = 0.0
    baseline_usd: float = field(default=0.0, name="last_usd")


class RouteState(Struct):
    """The state of a whole route, or of one of its workloads."""

    binding: str
    stepped_at: float
    epoch: int = FIRST_EPOCH
    # The value of `binding` before the last configuration edit.
    previous_binding: str | None = field(default=None, name="retired")
    digests: GateDigests | None = None  # of the configuration that `binding` identifies
    renamed_to: str | None = None  # the route that inherited this state
    totals: RequestTotals | None = None  # at the last step
    workload: str = WHOLE_ROUTE
    # False in a state of an earlier release, until its campaign has ended.
    is_split: bool = False
    workload_epoch_count: int = 0  # the epochs that the route's workloads have ended
    groups: list[str] = []  # the route's at the last step, sorted
    uptime_s: float = 0.0  # excludes downtime and clock jumps, which must not expire workloads

    detector: BreachDetector = BreachDetector()
    buffer: list[BufferedAudit] = []  # from the first pending audit on, in request order
    expired_seqs: list[int] = []  # audits that left `buffer` while they were pending
    # The verdicts since the detector's evidence was last low.
    suspect_counts: DisagreementCount = field(default_factory=DisagreementCount, name="suspicious")
    incident: Incident | None = None
    suspended_incidents: list[Incident] = []  # closed by removing their models
    blind: BlindCause | None = None
    health: AvailabilityState = field(default_factory=AvailabilityState)
    draft_failure_counts: dict[str, int] = {}  # consecutive, by tier
    verdict_at: float = 0.0
    consecutive_missing_count: int = field(default=0, name="missing_run")
    missing: MovingAverage = field(default_factory=MovingAverage)
    missing_reported: bool = False
    noise: DisagreementCount = field(default_factory=DisagreementCount)
    noise_reported: bool = False

    campaign: Campaign = field(default_factory=Campaign)
    certificate: Certificate | None = None
    saving_windows: SavingWindows = field(default_factory=SavingWindows, name="payoff")
    versions: int = 0  # certificates issued so far
    archive: list[ArchivedVersion] = []
    # The policy digests of the certificates that were in force at an alert.
    withdrawn_digests: list[str] = field(default_factory=list, name="withdrawn")
    pinned: bool = False
    # The digest of the last certificate found in the configuration.
    adopted_digest: str | None = field(default=None, name="adopted")
    taught: dict[str, dict[str, Any]] = {}

    meter: CostMeter = field(default_factory=CostMeter)
    learning_usd: float = 0.0
    shadow_totals: ShadowTotals = field(default_factory=ShadowTotals, name="forgone")

    def strip_gates(self) -> RouteState:
        """Return a copy without the fitted gates, which are large, immutable and in the plan."""
        return replace(self, certificate=None, taught={})


class RouteEvent(Struct, frozen=True):
    at: float
    kind: str  # an `EventKind`, or a kind that an earlier release stored
    message: str
    evidence: dict[str, float | str | None] = {}
    workload: str = WHOLE_ROUTE


class StepResult(Struct, frozen=True):
    """To be stored in one transaction."""

    state: RouteState
    plan: Plan
    events: tuple[RouteEvent, ...] = ()
    issued: tuple[Certificate, ...] = ()  # new versions, to keep for listing and pinning
