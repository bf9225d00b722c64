"""A route with no sockets and no database: the product's logic, on recorded responses."""

import json
from collections import deque
from collections.abc import Iterable, Mapping
from functools import partial
from random import Random
from typing import NamedTuple

from msgspec.structs import replace

from tierwise.auditing.audit import AuditSample, run_audit
from tierwise.auditing.budget import has_budget
from tierwise.autopilot.learning.gate_trials import get_due_fit_job
from tierwise.autopilot.progress import get_quality_status
from tierwise.autopilot.state import RouteEvent, RouteState, StepResult, TrafficSnapshot
from tierwise.autopilot.step import advance_state, finish_fit
from tierwise.comparison.control import damage_response
from tierwise.core.audit_records import AuditResult, TrainingExample
from tierwise.core.commands import Call, Outcome, run_flow
from tierwise.core.request import Request
from tierwise.core.response import ModelResponse
from tierwise.core.units import DAY_S
from tierwise.routing.cascade import REJECTION_REASONS, Policy, run_cascade
from tierwise.routing.certificate import Certificate
from tierwise.routing.plan import build_policy, get_effective_plan
from tierwise.routing.route import Route
from tierwise.routing.sampling import draw_selection
from tierwise.training.campaign import run_fit_job

JUDGE = "judge"
_DAMAGE_VERDICT = ModelResponse(json.dumps({"verdict": "disagree", "better": "answer_2"}))


class SimulatedCase(NamedTuple):
    request: Request
    outcomes: Mapping[str, Outcome]  # by model, and JUDGE
    disagreeing: frozenset[str] = frozenset()  # the models that differ from the last tier
    correct: frozenset[str] = frozenset()

    def perform_call(self, call: Call) -> Outcome:
        if call.purpose == "judge":
            return self.get_judge_outcome(call.request.question)
        return self.outcomes[call.model]

    def get_judge_outcome(self, judge_message: str) -> Outcome:
        """The recorded verdict concerns the draft, so it does not apply to a control pair."""
        first_text = json.loads(judge_message)["answer_1"]["text"].strip()
        responses = (outcome.response for outcome in self.outcomes.values() if outcome.response)
        damaged_copies = filter(None, map(damage_response, responses))
        if any(damaged.text.strip() == first_text for damaged in damaged_copies):
            return replace(self.outcomes[JUDGE], response=_DAMAGE_VERDICT)
        return self.outcomes[JUDGE]


class ServedResponse(NamedTuple):
    case: SimulatedCase
    tier: str
    reason: str
    cheap: bool
    serving_usd: float
    baseline_usd: float


class RequestWindow(NamedTuple):
    """Consecutive requests, and the audit cost incurred during them."""

    responses: list[ServedResponse]
    audit_usd: float

    @property
    def cheap_share(self) -> float:
        return sum(response.cheap for response in self.responses) / len(self.responses)

    @property
    def disagreement_count(self) -> int:
        return sum(response.tier in response.case.disagreeing for response in self.responses)

    @property
    def disagreement(self) -> float:
        return self.disagreement_count / max(sum(response.cheap for response in self.responses), 1)

    @property
    def cost_ratio(self) -> float:
        """The total cost as a multiple of the baseline cost."""
        spent = self.audit_usd + sum(response.serving_usd for response in self.responses)
        return spent / sum(response.baseline_usd for response in self.responses)


class Simulation:
    """Audit results reach autopilot every `batch` requests, and a fit takes one more batch."""

    def __init__(self, route: Route, seed: int = 0, batch: int = 20, per_second: float = 10):
        self.random, self.batch, self.per_second = Random(seed), batch, per_second
        self.now = 0.0
        self.worker_enabled = True  # False stops the audit worker
        self.state: RouteState | None = None
        self.events: list[tuple[int, RouteEvent]] = []  # each with its request count
        self.versions: list[Certificate] = []
        self.responses: list[ServedResponse] = []
        self.labels: dict[int, list[TrainingExample]] = {}  # by campaign
        self.usd_by_day: dict[int, float] = {}
        self._audit_usd: list[tuple[int, float]] = []
        self._queue: deque[tuple[float, SimulatedCase, AuditSample]] = deque()
        self._processed_count = 0
        self.configure_route(route)

    def configure_route(self, route: Route) -> None:
        self.route = route
        self.binding = route.compute_binding({model: model for model in route.get_model_names()})
        self.plan = get_effective_plan(self.binding, None)
        self._policies: dict[str, Policy] = {}
        self._run_step()

    @property
    def status(self) -> str:
        return get_quality_status(self.route, self.state, None)

    def find_event_indices(self, kind: str) -> list[int]:
        return [count for count, event in self.events if event.kind == kind]

    def get_window(self, start: int, end: int | None = None) -> RequestWindow:
        end = len(self.responses) if end is None else end
        spent = sum(usd for count, usd in self._audit_usd if start < count <= end)
        return RequestWindow(self.responses[start:end], spent)

    def serve_cases(
        self, cases: Iterable[SimulatedCase], until: str | None = None
    ) -> RequestWindow:
        """Serve `cases` until they are exhausted or an event of kind `until` occurs."""
        start, event_count = len(self.responses), len(self.events)
        for case in cases:
            self._serve_case(case)
            if len(self.responses) % self.batch == 0:
                self._run_step()
                if any(event.kind == until for _, event in self.events[event_count:]):
                    break
        return self.get_window(start)

    def apply_step(self, step: StepResult) -> None:
        if step.plan != self.plan:
            self._policies.clear()
        self.state, self.plan = step.state, step.plan
        self.events += [(len(self.responses), event) for event in step.events]
        self.versions += step.issued

    def _serve_case(self, case: SimulatedCase) -> None:
        self.now += 1 / self.per_second
        route, plan, costs = self.route, self.plan, []
        group = route.resolve_group(case.request.extension.group)
        if group not in self._policies:
            self._policies[group] = build_policy(route, plan, group)
        decision = run_flow(
            run_cascade(self._policies[group], case.request),
            partial(_perform_billed_call, case, costs),
        )
        served = decision.served
        baseline_usd = case.outcomes[route.last_model].cost_usd
        self.responses.append(
            ServedResponse(
                case, served.tier, served.reason, decision.cheap, sum(costs), baseline_usd
            )
        )
        score = served.score.value if decision.cheap else None
        if selection := draw_selection(
            route.audit, plan.sampling_factors, score, self.random.random()
        ):
            sample = AuditSample(case.request, decision, selection, plan.stamp, group)
            self._queue.append((self.now, case, sample))

    def _run_step(self) -> None:
        route, count = self.route, len(self.responses)
        if self.worker_enabled and self.state and (job := get_due_fit_job(route, self.state)):
            result = run_fit_job(job, self.labels[job.campaign][: job.labels])
            self.apply_step(finish_fit(route, self.state, result, self.now))
        audit_results = self._run_audits()
        responses, self._processed_count = self.responses[self._processed_count :], count
        snapshot = TrafficSnapshot(
            self.now,
            len(responses),
            sum(response.cheap for response in responses),
            sum(response.serving_usd for response in responses),
            sum(response.baseline_usd for response in responses),
            sum(response.reason in (*REJECTION_REASONS, "abstained") for response in responses),
            self.usd_by_day[int(self.now // DAY_S)],
            len(self._queue),
            self.now - self._queue[0][0] if self._queue else 0.0,
        )
        self.apply_step(advance_state(route, self.binding, self.state, audit_results, snapshot))

    def _run_audits(self) -> list[AuditResult]:
        audit_results, day = [], int(self.now // DAY_S)
        self.usd_by_day.setdefault(day, 0.0)
        daily_usd = self.route.audit.daily_usd
        while self.worker_enabled and self._queue and has_budget(daily_usd, self.usd_by_day[day]):
            _, case, sample = self._queue.popleft()
            flow = run_audit(self.route, self.plan, sample, self.random.random())
            audit_result = run_flow(flow, case.perform_call).result
            audit_results.append(audit_result)
            self.usd_by_day[day] += audit_result.cost_usd
            if audit_result.label:
                self.labels.setdefault(audit_result.stamp.campaign, []).append(audit_result.label)
        self._audit_usd.append(
            (len(self.responses), sum(audit_result.cost_usd for audit_result in audit_results))
        )
        return audit_results


def _perform_billed_call(case: SimulatedCase, costs: list[float], call: Call) -> Outcome:
    outcome = case.perform_call(call)
    costs.append(outcome.cost_usd)
    return outcome
