"""Discovers a log's workloads from a random sample, then assigns every call to one."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tierwise.autopilot.workload_discovery import (
    LASTING_SAMPLE_SIZE,
    MAX_SAMPLE_SIZE,
    MAX_WORKLOADS,
    run_discovery,
)
from tierwise.core.errors import RequestError
from tierwise.core.request import Request
from tierwise.lab.estimate.spool import CallSpool
from tierwise.routing.route import Route
from tierwise.workloads.content import build_excerpt
from tierwise.workloads.fingerprint import Fingerprint
from tierwise.workloads.matcher import UNMATCHED, Matcher, format_catch_all_id
from tierwise.workloads.template import Template

MAX_EXAMPLES = 20_000  # for each workload
_DISCOVERY_CALLS, _MAX_DISCOVERY_ROUNDS = 20_000, 8


@dataclass(frozen=True)
class LoggedWorkload:
    id: str
    name: str  # an excerpt of users' text, or the id of a catch-all
    template: Template | None
    group: str
    request_count: int
    baseline_usd: float
    sample_indexes: Sequence[int]  # of the spool, in random order
    may_learn: bool  # False for `unmatched`, unless it has a lasting stream of one-off prompts


def find_workloads(
    spool: CallSpool, route: Route, on_call: Callable[[], object]
) -> tuple[list[LoggedWorkload], list[Template]]:
    """Return the workloads, highest cost first, and all templates, including unused parents."""
    order = spool.shuffle_indexes()
    matcher, one_off_counts = _discover_templates(spool, route, order[:_DISCOVERY_CALLS].tolist())
    numbers: dict[str, int] = {}
    assigned = array("i")
    for index in range(len(spool)):
        workload_id = assign_logged_request(matcher, route, spool.read_call(index).request)
        assigned.append(numbers.setdefault(workload_id, len(numbers)))
        on_call()
    costs_usd = np.bincount(assigned, weights=spool.costs_usd)
    shuffled_numbers = np.asarray(assigned)[order]
    workloads = []
    for workload_id, number in numbers.items():
        indexes, template = order[shuffled_numbers == number], matcher.templates.get(workload_id)
        request = spool.read_call(indexes[0]).request
        workloads.append(
            LoggedWorkload(
                workload_id,
                build_excerpt(request, template) if template else workload_id,
                template,
                route.resolve_group(request.extension.group),
                len(indexes),
                float(costs_usd[number]),
                array("q", indexes[:MAX_EXAMPLES]),
                not workload_id.startswith(UNMATCHED)
                or one_off_counts.get(workload_id, 0) >= LASTING_SAMPLE_SIZE,
            )
        )
    workloads.sort(key=lambda workload: (-workload.baseline_usd, -workload.request_count))
    return workloads, list(matcher.templates.values())


def assign_logged_request(matcher: Matcher, route: Route, request: Request) -> str:
    group = route.resolve_group(request.extension.group)
    try:
        return matcher.assign_request(request, group)
    except RequestError:
        return format_catch_all_id(UNMATCHED, group)


def _discover_templates(
    spool: CallSpool, route: Route, indexes: list[int]
) -> tuple[Matcher, dict[str, int]]:
    """Each round samples the calls that earlier rounds left, so it finds rarer templates."""
    matcher, one_off_counts = Matcher(), dict[str, int]()
    for _ in range(_MAX_DISCOVERY_ROUNDS):
        samples: defaultdict[str, list[Fingerprint]] = defaultdict(list)
        sampled_indexes: defaultdict[str, list[int]] = defaultdict(list)
        remaining_indexes = []
        for index in indexes:
            request = spool.read_call(index).request
            key = assign_logged_request(matcher, route, request)
            if not matcher.needs_samples(key):
                continue
            remaining_indexes.append(index)
            if len(samples[key]) < MAX_SAMPLE_SIZE and request.is_auditable:
                group = route.resolve_group(request.extension.group)
                samples[key].append(matcher.compute_fingerprint(request, group))
                sampled_indexes[key].append(index)
        existing = list(matcher.templates.values())
        result = run_discovery(samples, existing)
        costs_usd: defaultdict[str, float] = defaultdict(float)
        counts: Counter[str] = Counter()
        for key, workload_ids in result.assignments.items():
            counts.update(workload_ids)
            for index, workload_id in zip(sampled_indexes[key], workload_ids, strict=True):
                costs_usd[workload_id] += spool.costs_usd[index]
        added = sorted(
            (template for template in result.templates if counts[template.id]),
            key=lambda template: (-costs_usd[template.id], -counts[template.id]),
        )[: MAX_WORKLOADS - len(existing)]
        indexes, one_off_counts = remaining_indexes, result.one_off_counts
        if not added:
            break
        matcher = Matcher([*existing, *added])
    return matcher, one_off_counts
