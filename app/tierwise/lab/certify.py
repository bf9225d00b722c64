"""Certifies a route's gates on traces, with the certifier that autopilot uses."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import msgspec
from threadpoolctl import threadpool_limits

from tierwise.auditing.examples import GradedDraft, build_training_example, hash_request_content
from tierwise.autopilot.learning.fit_job import TRAINING_STRIDE
from tierwise.config.gate_file import read_gate_file
from tierwise.core.audit_records import DraftExample, TrainingExample, Verdict
from tierwise.core.errors import UsageError
from tierwise.lab.experiment import TraceDataset
from tierwise.lab.fitting import build_graded_example
from tierwise.lab.grading import Grader
from tierwise.lab.origin import GateProvenance, join_fingerprints, read_provenance
from tierwise.lab.replay import replay_draft, replay_ungated
from tierwise.lab.routes import get_tier_signal
from tierwise.lab.splits import compute_split_positions
from tierwise.lab.traces import Trace
from tierwise.routing.certificate import UNGROUPED, Certificate, CertifiedThresholds, FittedGate
from tierwise.routing.preflight import Preflight
from tierwise.routing.route import Route, TierSettings
from tierwise.signals.router import get_feature_extractor
from tierwise.stats.betting import Losses, compute_p_value
from tierwise.stats.certificates import DELTA, compute_min_distinct_count
from tierwise.training.campaign import fit_cascade
from tierwise.training.certifier import (
    build_certificate,
    get_failure_reason,
    retest_certificate,
    run_trial,
)
from tierwise.training.dataset import ThresholdResult

# No correction for domain shift held in confgate's trials; this many gold labels did.
MIN_GOLD_LABELS = 32


class CertificationResult(NamedTuple):
    certificate: Certificate | None  # by group if the route has groups, and else pooled
    provenance: GateProvenance
    example_count: int  # in the holdout
    pooled: Certificate | None = None
    pooled_by_group: dict[str, ThresholdResult] = {}  # the pooled thresholds, per group
    failure_reason: str | None = None  # why more examples would not help
    missing_verdict_count: int = 0  # these drafts count as disagreements


def override_route_settings(
    dataset: TraceDataset, tolerance: float | None, by_group: bool
) -> TraceDataset:
    """Set the tolerance and groups of a dataset that has no configuration."""
    if tolerance is not None and not 0 < tolerance < 1:
        raise UsageError(f"--tolerance: write a share between 0 and 1, not {tolerance:g}")
    groups = sorted({trace.group for trace in dataset.traces if by_group and trace.group})
    changes = {"tolerance": tolerance, "groups": tuple(groups)}
    route = dataset.route.model_copy(update={key: value for key, value in changes.items() if value})
    return replace(dataset, route=route, grader=Grader(dataset.grader.source, route))


def compute_min_example_count(tolerance: float) -> int:
    """Return how many examples a threshold must serve, all agreeing, to be certified."""
    count = compute_min_distinct_count(tolerance)
    while compute_p_value(Losses(count), tolerance) > DELTA:
        count += 1
    return count


def certify_route(
    dataset: TraceDataset, domain: str, preflight: Path | None = None
) -> CertificationResult:
    """`preflight` is a gate file that replaces the first tier's fitted preflight."""
    route = dataset.route
    if not route.uses_autopilot:
        raise UsageError("a certificate needs a cheap tier with no fixed `threshold`")
    examples = _build_examples(dataset.traces, dataset.grader)
    training_mask = compute_split_positions(dataset.traces) < 1 / TRAINING_STRIDE
    overrides = {dataset.tiers[0]: _read_preflight(preflight)} if preflight else {}
    with threadpool_limits(1):
        cascade = fit_cascade(route, examples, training_mask, preflight_overrides=overrides)
    binding, holdout_examples = _compute_binding(dataset), list(compress(examples, ~training_mask))
    pooled_trial = run_trial(cascade.build_trial(DELTA), route, holdout_examples)
    pooled = build_certificate({UNGROUPED: pooled_trial}, route, binding)
    trace_groups = tuple(trace.group or UNGROUPED for trace in dataset.traces)
    holdout = replace(cascade.examples, groups=trace_groups).select_rows(~training_mask)
    pooled_by_group = {
        group: holdout.select_group(group).apply_thresholds(pooled.groups[UNGROUPED].thresholds)
        for group in sorted(set(holdout.groups))
        if pooled
    }
    training_traces = [
        trace
        for trace, is_training in zip(dataset.traces, training_mask, strict=True)
        if is_training
    ]
    provenance = _build_provenance(dataset, domain, join_fingerprints(training_traces))
    missing_verdict_count = sum(
        draft.verdict == Verdict.MISSING for example in examples for draft in example.drafts
    )
    certificate = pooled
    if route.groups:
        groups = sorted({example.group for example in examples})
        trials = {
            group: run_trial(
                cascade.build_trial(DELTA / len(groups), group),
                route,
                (example for example in holdout_examples if example.group == group),
            )
            for group in groups
        }
        certificate = build_certificate(trials, route, binding)
    return CertificationResult(
        certificate,
        provenance,
        len(holdout),
        pooled,
        pooled_by_group,
        get_failure_reason(pooled_trial, route),
        missing_verdict_count,
    )


def reuse_certificate(dataset: TraceDataset, domain: str, path: Path) -> CertificationResult:
    """Test another certificate's gates and thresholds, unchanged, on this route's models."""
    source_certificate, provenance = _remap_certificate_tiers(dataset, path)
    route = dataset.route.replace_signals(
        {tier: gate.signal for tier, gate in source_certificate.gates.items()}
    )
    if not dataset.config:
        route = route.model_copy(
            update={"groups": tuple(source_certificate.groups.keys() - {UNGROUPED})}
        )
    example_sets = [_build_examples(dataset.traces, Grader(dataset.grader.source, route))]
    if provenance.domain != domain:
        gold_grader = Grader("gold", route)
        if len(gold_traces := gold_grader.filter_gradable(dataset.traces)) < MIN_GOLD_LABELS:
            raise UsageError(
                f"{path} was certified on the domain {provenance.domain!r}, not {domain!r}. Reuse "
                f"across domains needs {MIN_GOLD_LABELS} tasks with gold answers, and there are "
                f"{len(gold_traces)}. If the traffic is the same, pass --domain {provenance.domain}"
            )
        example_sets.append(_build_examples(gold_traces, gold_grader))
    certificate = retest_certificate(
        source_certificate, _compute_binding(dataset), example_sets, route
    )
    return CertificationResult(
        certificate, _build_provenance(dataset, domain, ""), len(example_sets[0])
    )


def _remap_certificate_tiers(
    dataset: TraceDataset, path: Path
) -> tuple[Certificate, GateProvenance]:
    """Read the certificate, and rename each tier to this route's tier at the same index."""
    stored, provenance = read_gate_file(path).certificate, read_provenance(path)
    if stored is None or not provenance.tiers:
        raise UsageError(f"{path} holds no certificate from `tierwise certify`")
    if len(provenance.tiers) != len(dataset.tiers):
        raise UsageError(f"{path} is for {len(provenance.tiers)} tiers, not {len(dataset.tiers)}")
    try:
        source_certificate = Route.model_validate(
            {"tiers": provenance.tiers, "certificate": stored}
        ).certificate
    except ValueError:
        raise UsageError(f"{path} holds a damaged certificate") from None
    assert source_certificate
    tier_mapping = dict(zip(provenance.tiers, dataset.tiers, strict=True))
    gates = {
        tier_mapping[tier]: FittedGate(gate.signal, gate.preflight)
        for tier, gate in source_certificate.gates.items()
    }
    groups = {
        name: CertifiedThresholds(
            {tier_mapping[tier]: value for tier, value in certified.thresholds.items()}, 0, 0
        )
        for name, certified in source_certificate.groups.items()
    }
    return msgspec.structs.replace(source_certificate, gates=gates, groups=groups), provenance


def _read_preflight(path: Path) -> Preflight:
    try:
        return Preflight.model_validate(read_gate_file(path).preflight)
    except ValueError:
        raise UsageError(f"{path} holds no preflight") from None


def _build_examples(traces: Sequence[Trace], grader: Grader) -> list[TrainingExample]:
    return [_replay_example(trace, grader) for trace in traces]


def _compute_binding(dataset: TraceDataset) -> str:
    """A route guarantees agreement, so a certificate graded on gold has no binding."""
    if not dataset.config or dataset.grader.source != "reference":
        return ""
    # The binding covers local tiers too. They get no threshold, and so are not called.
    model_tiers = {tier.model: tier for tier in dataset.route.tiers}
    tiers = tuple(model_tiers.get(tier.model, tier) for tier in dataset.configured_tiers)
    return dataset.config.compute_binding(dataset.route.model_copy(update={"tiers": tiers}))


def _build_provenance(dataset: TraceDataset, domain: str, training_traces: str) -> GateProvenance:
    inherited_fingerprints = (read_provenance(path).seen for path in dataset.gate_files)
    return GateProvenance(
        domain,
        dataset.grader.source,
        dataset.tiers,
        " ".join([training_traces, *inherited_fingerprints]).strip(),
    )


def _replay_example(trace: Trace, grader: Grader) -> TrainingExample:
    route, request = grader.route, trace.to_request()
    last = replay_ungated(trace, route.last_model)
    return build_training_example(
        request,
        {tier.model: _grade_draft(trace, tier, grader) for tier in route.cheap_tiers},
        last.response.to_response(trace),
        group=route.resolve_group(trace.group),
        last_usd=last.cost.usd,
        content_hash=hash_request_content(request),
    )


def _grade_draft(trace: Trace, tier: TierSettings, grader: Grader) -> GradedDraft:
    feature_extractor = get_feature_extractor(tier.signal)
    signal = feature_extractor or get_tier_signal(tier)
    assert signal
    draft = replay_draft(trace, tier.model, signal)
    graded_example = feature_extractor and build_graded_example(
        trace, tier.model, feature_extractor, grader
    )
    if not graded_example and draft.score is None:
        return GradedDraft(DraftExample(cost_usd=draft.cost.usd))
    example = DraftExample(
        grader.get_verdict(trace, draft.response),
        draft.score,
        (graded_example.example.response,) if graded_example else (),
        draft.cost.usd,
    )
    return GradedDraft(example, draft.response.to_response(trace))
