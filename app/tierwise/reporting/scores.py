"""Regression and disagreement by score bin, among the responses that a gate accepted."""

from bisect import bisect
from collections import Counter, defaultdict
from itertools import groupby

import sqlalchemy as sa
from msgspec import Struct

from tierwise.autopilot.state import EventKind
from tierwise.reporting.workload_status import estimate_regression
from tierwise.routing.certificate import Certificate
from tierwise.routing.route import Route
from tierwise.stats.intervals import Estimate, RegressionEstimate, WeightedCount
from tierwise.stats.verdict_counts import VerdictCounts
from tierwise.store import history, ledger, routes, verdicts, workloads
from tierwise.store.verdicts import VerdictRow, get_score

_MAX_AUDITS = 5000
_VERSION_EVENT_KINDS, _MAX_VERSION_EVENTS = (EventKind.CERTIFIED, EventKind.PINNED), 400
_MAX_VERSIONS = 4
_MAX_BINS = 8
_MIN_BIN_SIZE = 25


class ScoreBin(Struct, frozen=True):
    lowest: float
    highest: float
    share: float  # of the responses that the tier served
    disagreement: Estimate
    regression: RegressionEstimate


class GateDescription(Struct, frozen=True):
    """A field is None if it was not recorded, or its record has expired."""

    version: int | None = None  # of the certificate
    signal: str | None = None
    threshold: float | None = None


class GateScores(Struct, frozen=True):
    """One tier's gate under one version, since another version scores on another scale."""

    tier: str
    first: float  # the times of its first and last audited responses
    last: float
    present: bool
    bands: list[ScoreBin]
    gate: GateDescription
    workload: str = ""  # empty for a gate of the whole route


def read_scores(connection: sa.Connection, name: str, route: Route, now: float) -> list[GateScores]:
    """Newest first. Epoch 0 holds audits made under some other configuration."""
    events = history.read_event_times(connection, name, _VERSION_EVENT_KINDS, _MAX_VERSION_EVENTS)
    epochs = workloads.read_epochs(connection, name)
    changes = {
        workload: sorted(at for at, _, owner in events if owner in (workload, ""))
        for workload in epochs
    }
    # By whether it is current, then by workload, epoch, version and tier.
    grouped: defaultdict[tuple[bool, str, int, int, str], list[VerdictRow]] = defaultdict(list)
    since = now - route.audit.window_s
    for row in verdicts.read_latest(connection, name, since, _MAX_AUDITS):
        if row.epoch and row.score is not None:
            times = changes.get(row.workload, [])
            version = bisect(times, row.at)
            is_current = (row.epoch, version) == (epochs.get(row.workload), len(times))
            workload = row.workload if route.uses_autopilot else ""
            grouped[is_current, workload, 0 if is_current else row.epoch, version, row.tier].append(
                row
            )
    gates = []
    certificates = {c.version: c for _, c in routes.read_versions(connection, name)}
    keys = sorted(grouped, key=lambda key: (key[0], *key[2:], len(grouped[key])), reverse=True)
    for key in keys[: _MAX_VERSIONS * len(route.cheap_tiers)]:
        if bins := _build_bins(route, grouped[key]):
            times = [row.at for row in grouped[key]]
            gate = _describe_gate(connection, route, certificates, grouped[key], key[0])
            gates.append(GateScores(key[4], min(times), max(times), key[0], bins, gate, key[1]))
    return gates


def _describe_gate(
    connection: sa.Connection,
    route: Route,
    certificates: dict[int, Certificate],
    rows: list[VerdictRow],
    is_current: bool,
) -> GateDescription:
    # The first and last rows can overlap with a change of version, so the middle one is read.
    row = rows[len(rows) // 2]
    entry = ledger.find_entry(connection, row.request_id)
    details = entry.story if entry else ledger.RequestDetails([], [])
    threshold = next((a.threshold for a in details.attempts if a.tier == row.tier), None)
    certificate = certificates.get(details.version or 0)
    if certificate and row.tier in certificate.gates:
        signal = certificate.gates[row.tier].signal["type"]
        return GateDescription(certificate.version, signal, threshold)
    tier = next((tier for tier in route.cheap_tiers if tier.model == row.tier), None)
    if is_current and tier and tier.signal:
        return GateDescription(details.version, tier.signal.type, threshold or tier.threshold)
    return GateDescription(details.version, None, threshold)


def _build_bins(route: Route, rows: list[VerdictRow]) -> list[ScoreBin]:
    """Return bins of about equal size, without splitting equal scores."""
    size = len(rows) // min(_MAX_BINS, len(rows) // _MIN_BIN_SIZE or 1)
    groups: list[list[VerdictRow]] = []
    remaining_count = len(rows)
    for _, tied in groupby(sorted(rows, key=get_score), get_score):
        audits = list(tied)
        if not groups or (
            max(len(groups[-1]), len(audits)) >= size and 2 * remaining_count >= size
        ):
            groups.append([])
        groups[-1] += audits
        remaining_count -= len(audits)
    bins, total = [], _sum_weights(rows)
    for group in groups:
        counts = _count_verdicts(group)
        estimate, regression = counts.estimate_disagreement(), estimate_regression(route, counts)
        if estimate and regression:
            lowest, highest = get_score(group[0]), get_score(group[-1])
            bins.append(
                ScoreBin(lowest, highest, _sum_weights(group) / total, estimate, regression)
            )
    return bins


def _count_verdicts(rows: list[VerdictRow]) -> VerdictCounts:
    counts: defaultdict[str, WeightedCount] = defaultdict(WeightedCount)
    for (verdict, probability), count in Counter((r.verdict, r.probability) for r in rows).items():
        counts[verdict] += WeightedCount.from_probability(probability, count)
    return VerdictCounts(**counts)


def _sum_weights(rows: list[VerdictRow]) -> float:
    return sum(1 / row.probability for row in rows)
