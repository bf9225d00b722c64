"""Formats a route's workloads as terminal text. Names and excerpts are escaped."""

import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum, auto

from tierwise.autopilot.learning.explanation import CandidateReport, CandidateStatus
from tierwise.autopilot.progress import RouteStatusCode
from tierwise.config.schema import Config
from tierwise.core.errors import UsageError
from tierwise.core.formatting import format_percent, format_single_line, format_usd
from tierwise.core.response import Usage
from tierwise.reporting.status import RouteStatus
from tierwise.reporting.summary import format_regression
from tierwise.reporting.workload_status import NetSaving, WorkloadStatus
from tierwise.signals.base import DECIDER
from tierwise.upstream.prices import ModelPricing
from tierwise.workloads.matcher import is_catch_all

_LINE_WIDTH = 100
_OVERVIEW_COUNT = 10
_MAX_NAME_WIDTH = 24
_MAX_EXCERPT_WIDTH = 80

_CANDIDATE_LABELS = {
    CandidateStatus.CERTIFIED: "certified",
    CandidateStatus.TESTING: "under test",
    CandidateStatus.WAITING: "queued behind a cheaper tier",
    CandidateStatus.TESTING_GATE: "under test with a gate",
    CandidateStatus.TOO_MANY_LOSSES: "over the tolerance",
    CandidateStatus.LOSES_RARE_CLASS: "misses a rare response",
    CandidateStatus.TOO_COSTLY: "would save no more",
}


class _Category(Enum):
    """In the order of the opening paragraph."""

    BREACH = auto()
    BLIND = auto()
    CERTIFIED = auto()
    FIXED_THRESHOLD = auto()
    LEARNING = auto()
    LAST_TIER = auto()


class WorkloadFormatter:
    def __init__(self, config: Config, route_name: str, status: RouteStatus) -> None:
        self._models, self._route, self._status = config.models, config.routes[route_name], status
        self._route_option = f" --route '{route_name}'" if len(config.routes) > 1 else ""

    def format_overview(self) -> Iterator[str]:
        """Yield the opening and a bounded number of workloads: incidents, then the largest."""
        workloads = self._status.workloads
        if not workloads:
            return
        ids = sorted(workloads, key=lambda key: workloads[key].state != RouteStatusCode.BREACH)
        ids, omitted_ids = ids[:_OVERVIEW_COUNT], ids[_OVERVIEW_COUNT:]
        yield from self._format_list(ids)
        if omitted_ids:
            yield (
                f"  and {len(omitted_ids)} more, with {self._format_bill_share(omitted_ids)} of "
                f"the bill: `tierwise workloads list{self._route_option}`"
            )
        for key in ids:
            workload = workloads[key]
            if self._get_category(workload) in (_Category.CERTIFIED, _Category.FIXED_THRESHOLD):
                continue
            yield ""
            yield from _wrap_text(f"{_format_name(workload)}: {workload.reason}", "  ", "    ")
            if workload.excerpt:
                yield f"    prompt: {format_single_line(workload.excerpt, _MAX_EXCERPT_WIDTH)}"
            for candidate in workload.candidates:
                if candidate.examples:
                    yield from _wrap_text(format_candidate(candidate), "    ", "      ")
        yield ""

    def format_list(self) -> Iterator[str]:
        """Yield the opening, and one line for every workload."""
        return self._format_list(list(self._status.workloads))

    def _format_list(self, ids: Sequence[str]) -> Iterator[str]:
        yield from _wrap_text(self.format_opening(), "  ")
        if ids:
            yield ""
            yield from self._format_table(ids)

    def format_opening(self) -> str:
        """Return how many prompts the route has, and who serves them."""
        workloads, groups = self._status.workloads, defaultdict(list)
        catch_all_ids = [key for key in workloads if is_catch_all(key)]
        for key, workload in workloads.items():
            if key not in catch_all_ids:
                groups[self._get_category(workload)].append(key)
        prompt_count = len(workloads) - len(catch_all_ids)
        if not prompt_count:
            return "No recurring prompt has been discovered yet."
        sentences = [f"You have {prompt_count} prompt{'s' * (prompt_count != 1)}."]
        sentences += (self._describe_group(c, groups[c]) for c in _Category if groups[c])
        if catch_all_ids:
            share = self._format_bill_share(catch_all_ids)
            sentences.append(f"Requests that matched no prompt are {share} of the bill.")
        return " ".join(sentences)

    def _describe_group(self, category: _Category, ids: Sequence[str]) -> str:
        subject = f"{len(ids)} ({self._format_bill_share(ids)} of the bill)"
        last, is_single = self._route.last_model, len(ids) == 1
        be, suffix = ("is", "s") if is_single else ("are", "")
        run = f"now run{suffix}" if self._route.mode == "serve" else "would run"
        match category:
            case _Category.BREACH:
                return f"{subject} {be} in breach."
            case _Category.BLIND:
                return f"{subject} {be} getting no audit verdicts."
            case _Category.CERTIFIED:
                tiers = {t for key in ids for t in _list_certified(self._status.workloads[key])}
                return (
                    f"{subject} {run} on {self._format_tiers(tiers)}, certified to a tolerance "
                    f"of {format_percent(self._status.tolerance)}."
                )
            case _Category.FIXED_THRESHOLD:
                tiers = {tier.model for tier in self._route.cheap_tiers}
                return f"{subject} {run} on {self._format_tiers(tiers)}, under fixed thresholds."
            case _Category.LEARNING:
                return f"{subject} stay{suffix} on {last} while cheaper tiers are tested."
            case _Category.LAST_TIER:
                return f"{subject} stay{suffix} on {last}."

    def _format_tiers(self, names: set[str]) -> str:
        tiers = [tier.model for tier in self._route.cheap_tiers if tier.model in names]
        return " or ".join(tier + self._format_price(tier) for tier in tiers) or "a cheap tier"

    def _format_price(self, tier: str) -> str:
        """Compare the price of `tier` with the last tier's, by the higher of the token ratios."""
        if tier == DECIDER:
            return " at no cost"
        try:
            pricings = [ModelPricing(n, self._models[n]) for n in (tier, self._route.last_model)]
        except UsageError:  # `tierwise check` reports a missing price
            return ""
        usages = (Usage(prompt=1), Usage(completion=1))
        costs = [[pricing.compute_cost(usage) for pricing in pricings] for usage in usages]
        if not all(last_usd for _, last_usd in costs):
            return ""
        ratio = max(usd / last_usd for usd, last_usd in costs)
        if not ratio:
            return " at no cost"
        fraction = f"1/{1 / ratio:.0f}" if ratio <= 0.1 else format_percent(ratio)
        return f" at {fraction} of the price"

    def _get_category(self, workload: WorkloadStatus) -> _Category:
        match workload.state:
            case RouteStatusCode.BREACH:
                return _Category.BREACH
            case RouteStatusCode.BLIND:
                return _Category.BLIND
            case RouteStatusCode.LEARNING:
                return _Category.LEARNING
            case RouteStatusCode.BYPASSED:
                return _Category.LAST_TIER
        if self._route.uses_autopilot:
            return _Category.CERTIFIED
        return _Category.FIXED_THRESHOLD if self._route.cheap_tiers else _Category.LAST_TIER

    def _format_bill_share(self, ids: Iterable[str]) -> str:
        total_usd = self._status.cost_usd.top_tier_only
        baseline_usd = sum(self._status.workloads[key].baseline_usd for key in ids)
        return _format_share(baseline_usd / total_usd if total_usd else 0.0)

    def _format_table(self, ids: Iterable[str]) -> Iterator[str]:
        """Yield a header and one line for each workload."""
        rows = [
            ("workload", "state", "bill", "served by", "saving", "worse", "better", "regression")
        ]
        for key in ids:
            workload = self._status.workloads[key]
            regression, saving = workload.regression, workload.net_saving
            losses = ("-", "-", "-")
            if regression:
                losses = (
                    _format_share(regression.worse),
                    _format_share(regression.better),
                    _format_estimate(regression.estimate, regression.low, regression.high),
                )
            rows.append(
                (
                    _format_name(workload),
                    workload.state,
                    self._format_bill_share([key]),
                    _format_main_tier(workload),
                    _format_estimate(saving.share, saving.low, saving.high),
                    *losses,
                )
            )
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return (f"  {'  '.join(map(str.ljust, row, widths, strict=True))}".rstrip() for row in rows)

    def format_details(self, workload_id: str) -> Iterator[str]:
        workload = self._status.workloads[workload_id]
        name = f" ({format_single_line(workload.name)})" if workload.name != workload_id else ""
        yield from _wrap_text(f"{workload_id}{name}: {workload.state}. {workload.reason}", "", "  ")
        for heading, text in self._format_fields(workload_id):
            yield from _wrap_text(text, f"  {heading:<13}", " " * 15)

    def _format_fields(self, workload_id: str) -> Iterator[tuple[str, str]]:
        workload = self._status.workloads[workload_id]
        if workload.excerpt:
            yield "prompt", format_single_line(workload.excerpt)
        served = ", ".join(f"{count:,} by {tier}" for tier, count in workload.served_by.items())
        yield "requests", f"{workload.requests:,}" + (f" ({served})" if served else "")
        share, baseline = self._format_bill_share([workload_id]), format_usd(workload.baseline_usd)
        yield "bill", f"{share} of the route's; {baseline} on {self._route.last_model} alone"
        yield "net saving", _format_saving(workload.net_saving)
        tolerance = f"the tolerance is {format_percent(self._status.tolerance)}"
        yield "regression", f"{format_regression(workload.regression)}; {tolerance}"
        if learning := workload.learning:
            yield "learning", f"{learning.labels:,} examples; cost {format_usd(learning.cost_usd)}"
        yield from (("candidate", format_candidate(c)) for c in workload.candidates)


def format_candidate(candidate: CandidateReport) -> str:
    if not candidate.examples or candidate.regression is None:
        return f"{candidate.tier}: no example yet."
    sentences = [
        f"{candidate.tier}: {_CANDIDATE_LABELS[candidate.status]}.",
        f"Ungated, its regression is {format_percent(candidate.regression)} ({candidate.worse:,} "
        f"worse and {candidate.better:,} better of {candidate.examples:,}).",
    ]
    if candidate.status == CandidateStatus.CERTIFIED:
        return " ".join(sentences)
    outcomes = []
    tolerance = candidate.passing_tolerance
    # No tolerance certifies a tier that misses a rare class.
    if tolerance is not None and candidate.status != CandidateStatus.LOSES_RARE_CLASS:
        outcomes.append(f"pass at a tolerance of {format_percent(max(tolerance, 0))}")
    if candidate.saving is not None:
        share = format_percent(abs(candidate.saving))
        outcomes.append(f"save {share}" if candidate.saving >= 0 else f"cost {share} more")
    if outcomes:
        sentences.append(f"It would {' and '.join(outcomes)}.")
    if candidate.requests_needed:
        sentences.append(f"About {candidate.requests_needed:,} more requests should certify it.")
    elif candidate.examples_needed:
        sentences.append(f"About {candidate.examples_needed:,} more examples should certify it.")
    return " ".join(sentences)


def _format_saving(saving: NetSaving) -> str:
    if saving.share is None:
        return format_usd(saving.usd)
    interval = ""
    if saving.low is not None and saving.high is not None and saving.low < saving.high:
        interval = f"; 95% interval {format_percent(saving.low)} to {format_percent(saving.high)}"
    return f"{format_usd(saving.usd)} ({format_percent(saving.share)}{interval})"


def _format_estimate(value: float | None, low: float | None, high: float | None) -> str:
    if value is None:
        return "-"
    if low is None or high is None or _format_share(low) == _format_share(high):
        return _format_share(value)
    return f"{_format_share(value)} ({_format_share(low)[:-1]} to {_format_share(high)[:-1]})"


def _format_share(share: float) -> str:
    return f"{share:z.0%}" if abs(share) >= 0.0995 or not share else f"{share:z.1%}"


def _format_name(workload: WorkloadStatus) -> str:
    return format_single_line(workload.name, _MAX_NAME_WIDTH)


def _format_main_tier(workload: WorkloadStatus) -> str:
    """Return the certified tiers, or else the tier that served most, with their request share."""
    served = workload.served_by
    if not (total_count := sum(served.values())):
        return "-"
    certified = _list_certified(workload) if workload.state == RouteStatusCode.OK else []
    tiers = certified or [max(served, key=served.__getitem__)]
    return f"{'+'.join(tiers)} {sum(served.get(tier, 0) for tier in tiers) / total_count:.0%}"


def _list_certified(workload: WorkloadStatus) -> list[str]:
    return [c.tier for c in workload.candidates if c.status == CandidateStatus.CERTIFIED]


def _wrap_text(text: str, indent: str, subsequent_indent: str | None = None) -> list[str]:
    return textwrap.wrap(
        text,
        _LINE_WIDTH,
        initial_indent=indent,
        subsequent_indent=subsequent_indent or indent,
        break_on_hyphens=False,
    )
