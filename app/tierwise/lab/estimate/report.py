"""Builds the report of an estimate, for the terminal and for a file."""

from collections.abc import Sequence

from tierwise.autopilot.learning.explanation import CandidateReport
from tierwise.core.formatting import format_percent, format_single_line, format_usd
from tierwise.lab.estimate.summary import LogEstimate, WorkloadEstimate
from tierwise.lab.report.document import (
    ReportDocument,
    ReportMetric,
    ReportSection,
    ReportSeverity,
)

_MAX_NAME_LENGTH = 24
_WORKLOAD_HEADER = ("Workload", "Requests", "Bill", "Use", "Regression", "Saving", "A month")
_CANDIDATE_HEADER = ("Tier, with no gate", "Tested", "Worse", "Better", "Passes at", "Would save")


def build_document(
    estimate: LogEstimate, source: str, route_name: str, notes: Sequence[str]
) -> ReportDocument:
    """`notes` precede the general limits."""
    route, workloads, factor = estimate.route, estimate.workloads, estimate.period.monthly_factor
    cheap_count = sum(workload.regression is not None for workload in workloads)
    incomplete_count = sum(not workload.is_complete for workload in workloads)
    request_count = sum(workload.workload.request_count for workload in workloads)
    tolerance = format_percent(route.tolerance)
    monthly_usd = format_usd(estimate.saving_usd * factor)
    verdict = (
        f"Tierwise would save {format_percent(estimate.saving)}, or {monthly_usd} a month."
        if cheap_count
        else "No workload was certified for a cheaper model."
    )
    detail = (
        f"A cheaper model is certified for {cheap_count} of {len(workloads)} workloads, at a "
        f"tolerance of {tolerance}. {route.last_model} serves the rest."
    )
    if incomplete_count:
        verdict = f"Incomplete. {verdict}"
        detail += f" Workloads whose test did not finish: {incomplete_count}."
    return ReportDocument(
        "Estimate",
        f"{source}, on the route {route_name}",
        ReportSeverity.GOOD if cheap_count and not incomplete_count else ReportSeverity.WARN,
        verdict,
        detail,
        [
            ReportMetric("Saving a month", monthly_usd, "net of drafts and audits"),
            ReportMetric(
                "Bill a month", format_usd(estimate.baseline_usd * factor), f"on {route.last_model}"
            ),
            ReportMetric("Requests", f"{request_count:,}", f"in {estimate.period.days:.3g} days"),
            ReportMetric("Workloads", f"{len(workloads)}", f"{cheap_count} on a cheaper model"),
        ],
        [
            ReportSection(
                "Workloads",
                "A > B: a gate accepts the drafts of A, or escalates to B. Regression is the share "
                "of cheap responses that were worse than the logged ones, less those that were "
                "better.",
                table=[_WORKLOAD_HEADER, *(_build_row(estimate, row) for row in workloads)],
            ),
            *(_build_workload_section(row) for row in workloads if row.candidates),
            *_build_untested_sections([row for row in workloads if not row.candidates]),
        ],
        [
            estimate.period.description,
            *notes,
            "Each certificate holds with 90% confidence, for traffic like the log's. The saving "
            "is a point estimate, and excludes what autopilot spends on further learning.",
        ],
    )


def _build_row(estimate: LogEstimate, row: WorkloadEstimate) -> tuple[str, ...]:
    workload, regression = row.workload, row.regression
    name = format_single_line(workload.name, _MAX_NAME_LENGTH)
    return (
        f"{workload.id} {name}" if workload.template else workload.id,
        f"{workload.request_count:,}",
        format_percent(workload.baseline_usd / (estimate.baseline_usd or 1)),
        " > ".join(row.tiers),
        format_percent(regression.estimate) if regression else "",
        format_percent(row.saving) if regression else "" if row.is_complete else "unknown",
        format_usd(row.saving_usd * estimate.period.monthly_factor) if regression else "",
    )


def _build_workload_section(row: WorkloadEstimate) -> ReportSection:
    sentences = [f"“{row.workload.name}”"] if row.workload.template else []
    sentences.append(row.reason)
    if regression := row.regression:
        low, high = map(format_percent, (regression.low, regression.high))
        sentences.append(f"The 95% interval of its regression is {low} to {high}.")
    table = [_CANDIDATE_HEADER, *map(_build_candidate_row, row.candidates)]
    return ReportSection(row.workload.id, " ".join(sentences), table=table)


def _build_untested_sections(rows: Sequence[WorkloadEstimate]) -> list[ReportSection]:
    table = [("Workload and reason",), *((f"{row.workload.id}: {row.reason}",) for row in rows)]
    return [ReportSection("Not tested", "These have no verdicts.", table=table)] if rows else []


def _build_candidate_row(candidate: CandidateReport) -> tuple[str, ...]:
    return (
        candidate.tier,
        *(f"{count:,}" for count in (candidate.examples, candidate.worse, candidate.better)),
        *(
            "" if share is None else format_percent(share)
            for share in (candidate.passing_tolerance, candidate.saving)
        ),
    )
