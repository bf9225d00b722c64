"""Spend and saving over a period, by key, workload or route."""

import calendar
from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import date
from typing import Literal

import sqlalchemy as sa
from msgspec import Struct

from tierwise.core.units import DAY_S
from tierwise.reporting.workload_status import sum_measure
from tierwise.stats.saving import compute_net_saving
from tierwise.store import baselines, tallies, usage, workloads
from tierwise.store.engine.database import Database
from tierwise.store.tallies import Measure
from tierwise.store.usage import UsageKey, UsageSums

Grouping = Literal["key", "workload", "route"]

_UNNAMED_KEY, _NO_WORKLOAD, _LEGACY_WORKLOAD = "(unnamed key)", "(no workload)", "(before upgrade)"


class ReportRow(Struct):
    name: str
    route: str | None  # these two are set only in a report by workload
    workload: str | None
    requests: int
    serving_usd: float
    audit_usd: float  # audits and learning
    spend_usd: float
    baseline_usd: float
    net_saving_usd: float
    net_saving_share: float | None
    legacy_requests: int  # stored under schema 0001, so their baseline is provisional


class PeriodReport(Struct, rename={"first_day": "from", "last_day": "to"}):
    first_day: date
    last_day: date  # inclusive
    by: Grouping
    rows: list[ReportRow]  # in descending order of spend
    total: ReportRow
    notes: list[str]
    simulated: bool


def read_period_report(
    database: Database, period: tuple[date, date], by: Grouping, simulated: bool
) -> PeriodReport:
    start, last_midnight = (calendar.timegm(day.timetuple()) for day in period)
    end = last_midnight + int(DAY_S)
    with database.open_connection() as connection:
        # One snapshot, since legacy usage is a difference between tables.
        if database.is_sqlite:
            connection.exec_driver_sql("BEGIN")
        else:
            connection.execution_options(isolation_level="REPEATABLE READ")
        cells = usage.read_usage(connection, start, end)
        names = _apply_audited_baselines(connection, cells)
        cells |= usage.read_legacy_usage(connection, start, end, by_client=by == "key")
        undated_count = usage.count_undated_requests(connection, start)
    _allocate_audit_costs(cells)
    groups: defaultdict[tuple[str, str | None, str | None], list[UsageKey]] = defaultdict(list)
    for key, sums in cells.items():
        if sums.requests or sums.audit_usd:
            groups[_get_row_labels(key, by, names)].append(key)
    rows = [_build_row(labels, keys, cells) for labels, keys in groups.items()]
    rows.sort(key=lambda row: (-row.spend_usd, row.name))
    total = _build_row(("Total", None, None), list(cells), cells)
    return PeriodReport(*period, by, rows, total, _build_notes(total, undated_count), simulated)


def _apply_audited_baselines(
    connection: sa.Connection, cells: Mapping[UsageKey, UsageSums]
) -> dict[tuple[str, str | None], str]:
    """Replace provisional baselines in `cells`, and return the names of their workloads.

    The difference between a workload's baseline in status and its provisional one is allocated
    over all of its days, so that the reports of all periods sum to status.
    """
    lifetime = usage.read_lifetime_usage(connection)
    names: dict[tuple[str, str | None], str] = {}
    for route in {key.route for key in cells}:
        stored = workloads.read_record(connection, route).managed.workloads
        names |= {(route, key): workload.info.name or key for key, workload in stored.items()}
        corrections = _read_corrections(connection, route, list(stored))
        totals: defaultdict[str | None, UsageSums] = defaultdict(UsageSums)
        for (name, workload), sums in lifetime.items():
            if name == route:
                totals[workload if workload in stored else None].add_sums(sums)
        for key, sums in cells.items():
            if key.route == route:
                scope = key.workload if key.workload in stored else None
                sums.baseline_usd += corrections[scope] * _compute_share(sums, totals[scope])
    return names


def _read_corrections(
    connection: sa.Connection, route: str, workload_ids: Sequence[str]
) -> dict[str | None, float]:
    """Return audited minus provisional baselines, by workload. None is the rest of the route."""
    route_sums = tallies.read_totals(connection, route)
    sums = tallies.read_workload_totals(connection, route, workload_ids)
    baseline, estimates = baselines.estimate_baselines(route_sums, sums)
    corrections: dict[str | None, float] = {
        key: estimates[key].usd - sum_measure(sums[key], Measure.TOP_TIER_USD) for key in sums
    }
    route_correction = baseline.usd - sum_measure(route_sums, Measure.TOP_TIER_USD)
    return corrections | {None: route_correction - sum(corrections.values())}


def _compute_share(part: UsageSums, total: UsageSums) -> float:
    """Audits revise the baseline of cheap responses, so those are the weight if there are any."""
    if total.cheap_baseline_usd:
        return part.cheap_baseline_usd / total.cheap_baseline_usd
    return part.baseline_usd / total.baseline_usd if total.baseline_usd else 0.0


def _allocate_audit_costs(cells: Mapping[UsageKey, UsageSums]) -> None:
    """Divide each workload's audit cost in proportion to baseline, whichever key was sampled.

    The audits of a whole route's plan have an empty workload, and are divided over the route.
    """
    costs: defaultdict[tuple[str, str | None], float] = defaultdict(float)
    members: defaultdict[tuple[str, str | None], list[UsageSums]] = defaultdict(list)
    for key, sums in cells.items():
        if sums.requests and sums.baseline_usd > 0:
            for workload in {key.workload, ""} if key.workload else {key.workload}:
                members[key.route, workload].append(sums)
    for key, sums in cells.items():
        if (key.route, key.workload) in members:
            costs[key.route, key.workload] += sums.audit_usd
            sums.audit_usd = 0.0
    for scope, cost_usd in costs.items():
        total_usd = sum(sums.baseline_usd for sums in members[scope])
        for sums in members[scope]:
            sums.audit_usd += cost_usd * sums.baseline_usd / total_usd


def _get_row_labels(
    key: UsageKey, by: Grouping, names: Mapping[tuple[str, str | None], str]
) -> tuple[str, str | None, str | None]:
    if by != "workload":
        return key.route if by == "route" else key.client or _UNNAMED_KEY, None, None
    default_name = _LEGACY_WORKLOAD if key.workload is None else key.workload or _NO_WORKLOAD
    return names.get((key.route, key.workload), default_name), key.route, key.workload or None


def _build_row(
    labels: tuple[str, str | None, str | None],
    keys: Sequence[UsageKey],
    cells: Mapping[UsageKey, UsageSums],
) -> ReportRow:
    sums = UsageSums()
    for key in keys:
        sums.add_sums(cells[key])
    saving_usd = compute_net_saving(
        baseline_cost=sums.baseline_usd,
        serving_cost=sums.serving_usd,
        audit_cost=sums.audit_usd,
        audit_rate=1,
    )
    return ReportRow(
        *labels,
        requests=round(sums.requests),
        serving_usd=sums.serving_usd,
        audit_usd=sums.audit_usd,
        spend_usd=sums.serving_usd + sums.audit_usd,
        baseline_usd=sums.baseline_usd,
        net_saving_usd=saving_usd,
        net_saving_share=saving_usd / sums.baseline_usd if sums.baseline_usd else None,
        legacy_requests=round(sum(cells[key].requests for key in keys if key.workload is None)),
    )


def _build_notes(total: ReportRow, undated_count: int) -> list[str]:
    notes = []
    if total.legacy_requests:
        notes.append(
            f"An earlier version of tierwise stored {total.legacy_requests:,} of these requests. "
            "They have no workload, and audits do not correct their baseline."
        )
    if undated_count:
        notes.append(
            f"The dates of {undated_count:,} older requests have expired, "
            "so they are in status but in no report."
        )
    return notes
