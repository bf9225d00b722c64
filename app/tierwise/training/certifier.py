"""Certifies policies in one pass over stored examples, with the trials that autopilot runs."""

from collections.abc import Iterable, Mapping, Sequence

from tierwise.autopilot.learning.campaign_state import Hypothesis, Trial
from tierwise.autopilot.learning.trial import (
    Blocker,
    build_thresholds,
    compute_saving,
    decode_gates,
    encode_gates,
    get_blocker,
    iter_certified,
    record_example,
    update_p_values,
)
from tierwise.core.audit_records import TrainingExample
from tierwise.core.formatting import format_percent
from tierwise.routing.certificate import Certificate
from tierwise.routing.route import Route
from tierwise.stats.certificates import DELTA, compute_min_distinct_count
from tierwise.stats.intervals import compute_clopper_pearson
from tierwise.stats.rare_classes import MIN_CLASS_EXAMPLES

_AUDIT_COST = 1.0  # relative to the baseline cost; stored examples record no audit


def run_trial(trial: Trial, route: Route, examples: Iterable[TrainingExample]) -> Trial:
    """Stored examples may be sorted, so the bets are settled only after the last one."""
    for example in examples:
        record_example(trial, route, example)
    update_p_values(trial, route)
    return trial


def _select_policy(trial: Trial, route: Route) -> tuple[float, Hypothesis] | None:
    """Return the certified policy that saves most, with its saving, if it has one."""
    policies = [
        (compute_saving(trial, hypothesis, route, _AUDIT_COST), hypothesis)
        for hypothesis in iter_certified(trial, route)
    ]
    return max((p for p in policies if p[0] > 0), key=lambda policy: policy[0], default=None)


def build_certificate(
    trials: Mapping[str, Trial], route: Route, binding: str
) -> Certificate | None:
    """`trials` is keyed by group. They have been run, and share their gates and `DELTA`."""
    selected = {
        g: policy for g, trial in trials.items() if (policy := _select_policy(trial, route))
    }
    if not selected:
        return None
    gates = {
        tier: gate
        for group, (_, hypothesis) in selected.items()
        for tier, gate in decode_gates(trials[group].gates).items()
        if tier in hypothesis.thresholds
    }
    is_priced = any(trial.baseline_usd for trial in trials.values())
    weights = {g: t.baseline_usd if is_priced else t.example_count for g, t in trials.items()}
    served_count = sum(h.tested.total + h.untested.total for _, h in selected.values())
    return Certificate(
        binding,
        gates,
        {group: build_thresholds(hypothesis) for group, (_, hypothesis) in selected.items()},
        served_count / sum(trial.example_count for trial in trials.values()),
        sum(saving * weights[g] for g, (saving, _) in selected.items()) / sum(weights.values()),
        metric=route.audit.metric,
    )


def get_failure_reason(trial: Trial, route: Route) -> str | None:
    """Return why `trial` certifies nothing, or None if it only lacks examples."""
    strictest = next((h for h in trial.hypotheses if h.tested.total), None)
    if strictest is None:
        return "no draft could be scored; each failed, was cut short or lacked what its gate reads"
    counts, tolerance = strictest.tested, route.tolerance
    rate = compute_clopper_pearson(max(counts.worse - counts.better, 0), counts.total)
    if rate.low > tolerance:
        return (
            f"even the most confident drafts disagreed {format_percent(rate.value)} of the time "
            f"(on {rate.n} labels), against a tolerance of {format_percent(tolerance)}"
        )
    if all(compute_saving(trial, h, route, _AUDIT_COST) <= 0 for h in trial.hypotheses):
        return "their drafts cost more than serving them would save"
    passing = [h for h in trial.hypotheses if h.p_value <= h.delta]
    match get_blocker(trial, passing[-1], tolerance) if passing else None:
        case Blocker.RARE_CLASS:
            return "the drafts miss too much of a response that the reference seldom gives"
        case Blocker.CLASS_SAMPLE:
            return (
                f"the responses are classes, so {MIN_CLASS_EXAMPLES} test examples are needed "
                f"to find a rare one, and there are {trial.tested_count}"
            )
        case Blocker.REPEATS:
            return f"fewer than {compute_min_distinct_count(tolerance)} requests are distinct"
    return None


def retest_certificate(
    certificate: Certificate,
    binding: str,
    datasets: Sequence[Sequence[TrainingExample]],
    route: Route,
) -> Certificate | None:
    """Return `certificate` with only the groups whose thresholds pass on all of `datasets`.

    The first dataset provides the new certificate's counts and saving.
    """
    gates, delta, trials = encode_gates(certificate.gates), DELTA / len(certificate.groups), {}
    for group in sorted({example.group for example in datasets[0]}):
        certified = certificate.groups.get(group)
        first, *others = (
            run_trial(
                Trial(gates, [Hypothesis(certified.thresholds, delta)] if certified else []),
                route,
                (example for example in dataset if example.group == group),
            )
            for dataset in datasets
        )
        if any(h.p_value > delta for other in others for h in other.hypotheses):
            first.hypotheses = []
        trials[group] = first
    return build_certificate(trials, route, binding)
