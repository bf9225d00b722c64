"""Builds a sweep's report."""

from collections.abc import Iterator, Sequence

from tierwise.core.formatting import format_percent, format_usd
from tierwise.lab.report.document import (
    ChartPoint,
    ChartSeries,
    ReportBar,
    ReportChart,
    ReportDocument,
    ReportMetric,
    ReportSection,
    ReportSeverity,
    format_auroc,
    format_decimal,
    format_estimate,
    format_interval,
    to_chart_point,
)
from tierwise.lab.sweeping.outcomes import PolicyMetrics
from tierwise.lab.sweeping.sweep import (
    CHOSEN_POLICY_NAME,
    CostUnit,
    FrontierPoint,
    Sweep,
    get_metric_names,
)
from tierwise.lab.sweeping.voting import VotingRuleResult

_MAX_TABLE_ROWS = 10
_SMALL_SAMPLE_SIZE = 400


def build_sweep_report(sweep: Sweep) -> ReportDocument:
    severity, verdict, detail = _build_summary(sweep)
    graded = "gold answers" if sweep.labels == "gold" else f"the answers of {sweep.tiers[-1]}"
    sections = [
        _build_frontier_section(sweep),
        *_build_gate_sections(sweep),
        _build_savings_section(sweep),
        _build_error_section(sweep),
    ]
    sections += [build_voting_section(sweep.voting, get_metric_names(sweep.labels)[0])] * bool(
        sweep.voting
    )
    sections += [_build_pairs_section(sweep)] * bool(sweep.pairs)
    return ReportDocument(
        " → ".join(sweep.tiers),
        f"{sweep.rows:,} {'simulated ' * sweep.simulated}tasks of {sweep.name}, against {graded}",
        severity,
        verdict,
        detail,
        _build_metrics(sweep),
        [*sections, *_build_serving_sections(sweep)],
        list(_iter_limitations(sweep)),
    )


def _build_summary(sweep: Sweep) -> tuple[ReportSeverity, str, str]:
    chosen, last_model, (metric_name, _) = (
        sweep.chosen,
        sweep.tiers[-1],
        get_metric_names(sweep.labels),
    )
    objective_text = f"The aim: {chosen.objective}."
    if not chosen.feasible:
        return (
            ReportSeverity.BAD,
            "No policy can be shown to meet the aim.",
            f"{objective_text} Below is the nearest.",
        )
    if not chosen.thresholds:
        reason = "No cascade can be shown to meet it for less."
        if sweep.cost_unit == CostUnit.TOKENS:
            reason += " Every model's tokens count alike here; give prices with --price."
        return ReportSeverity.WARN, f"Use {last_model} alone.", f"{objective_text} {reason}"
    gates = ", then ".join(
        f"{tier} at a score of {_format_threshold(threshold)} or more"
        for tier, threshold in chosen.thresholds.items()
    )
    kept, errors = chosen.intervals["kept"], chosen.mistakes.false_stops
    verdict = f"Saves {format_percent(chosen.saving_after_audits)} after audits"
    if sweep.labels == "gold" and kept:
        verdict += f", and keeps {format_percent(kept.value)} of the {metric_name} of {last_model}"
    elif errors:
        verdict += (
            f", and {format_percent(errors.value)} of cheap answers disagree with {last_model}"
        )
    outcome_text = "meet the aim too" if chosen.held else "miss the aim"
    detail = (
        f"{objective_text} Serve {gates}. That was chosen on {sweep.rows - chosen.rows:,} tasks; "
        f"the figures here are from the other {chosen.rows:,}, which {outcome_text}."
    )
    return (
        ReportSeverity.GOOD
        if chosen.held and chosen.saving_after_audits > 0
        else ReportSeverity.WARN,
        f"{verdict}.",
        detail,
    )


def _format_threshold(threshold: float) -> str:
    """Format a threshold with enough precision for scores very close to 1."""
    gap = 1 - threshold
    return f"1 − {gap:.2g}" if 0 < gap < 1e-4 else f"{threshold:.{6 if gap < 0.01 else 3}g}"


def _build_metrics(sweep: Sweep) -> list[ReportMetric]:
    chosen, intervals = sweep.chosen, sweep.chosen.intervals
    displayed = (
        ("Saving before audits", intervals["saving"]),
        (get_metric_names(sweep.labels)[0].capitalize(), intervals["accuracy"]),
        ("Served cheaply", intervals["served_share"]),
        ("Disagreement when cheap", chosen.disagreement),
    )
    return [
        ReportMetric(name, format_percent(result.value), format_interval(result))
        for name, result in displayed
        if result
    ]


def _build_table_header(sweep: Sweep, first: str) -> list[str]:
    cost = "Per 1,000 tasks" if sweep.cost_unit == CostUnit.USD else "Tokens a task"
    return [
        first,
        "Served cheaply",
        get_metric_names(sweep.labels)[0].capitalize(),
        "Saving",
        cost,
        "Latency",
    ]


def _build_table_row(sweep: Sweep, name: str, result: PolicyMetrics) -> list[str]:
    cost = (
        format_usd(1000 * result.cost) if sweep.cost_unit == CostUnit.USD else f"{result.cost:,.0f}"
    )
    latency = "unknown" if result.latency_s is None else f"{result.latency_s:.2f} s"
    shares = result.served_share, result.accuracy, round(result.saving, 9) + 0
    return [name, *map(format_percent, shares), cost, latency]


def _build_frontier_section(sweep: Sweep) -> ReportSection:
    steps: list[FrontierPoint] = []  # the Pareto front on cost and accuracy alone
    for point in sweep.frontier:
        if not steps or point.accuracy > steps[-1].accuracy:
            steps.append(point)
    baseline_points = {
        name: ChartPoint(1 - result.saving, result.accuracy)
        for name, result in sweep.baselines.items()
    }
    tier_points = [baseline_points[f"{model} alone"] for model in sweep.tiers]
    series = [
        ChartSeries("Cascade", [ChartPoint(1 - point.saving, point.accuracy) for point in steps]),
        ChartSeries("Random mixing", [tier_points[0], tier_points[-1]], "dashed"),
        ChartSeries("Each tier alone", tier_points, "dots"),
        ChartSeries("Chosen", [baseline_points[CHOSEN_POLICY_NAME]], "ring"),
        ChartSeries("Oracle", [baseline_points["oracle"]], "dots"),
    ]
    indexes = {round(n * (len(steps) - 1) / (_MAX_TABLE_ROWS - 1)) for n in range(_MAX_TABLE_ROWS)}
    displayed = [steps[index] for index in sorted(indexes)]
    rows = [_build_table_row(sweep, _format_thresholds(sweep, point), point) for point in displayed]
    metric_name = get_metric_names(sweep.labels)[0]
    return ReportSection(
        "Frontier",
        f"The best {metric_name} at each cost, over all tasks. Rejected drafts are paid for.",
        ReportChart(
            f"Cost, as a share of {sweep.tiers[-1]} alone", metric_name.capitalize(), series
        ),
        table=[_build_table_header(sweep, "Threshold"), *rows],
    )


def _format_thresholds(sweep: Sweep, point: FrontierPoint) -> str:
    thresholds = point.thresholds
    return ", ".join(
        _format_threshold(thresholds[tier]) if tier in thresholds else "off"
        for tier in sweep.tiers[:-1]
    )


def _build_gate_sections(sweep: Sweep) -> list[ReportSection]:
    metric_name, error_name = get_metric_names(sweep.labels)
    bins = [
        ChartSeries(
            gate.tier,
            [to_chart_point(entry.score, entry.good) for entry in gate.reliability],
            "dots",
        )
        for gate in sweep.gates
    ]
    risks = [
        ChartSeries(gate.tier, [ChartPoint(point.coverage, point.risk) for point in gate.risks])
        for gate in sweep.gates
    ]
    ideal = ChartSeries("A true probability", [ChartPoint(0, 0), ChartPoint(1, 1)], "dashed")
    rows = [
        [
            f"{gate.tier}: {gate.signal}{', cross-validated' * gate.cross_validated}",
            format_auroc(gate.auroc),
            *map(format_decimal, (gate.ece, gate.brier, gate.aurc, gate.apgr)),
            f"{gate.unscored:,}",
        ]
        for gate in sweep.gates
    ]
    return [
        ReportSection(
            "Reliability",
            f"The {metric_name} at each score, with 95% intervals.",
            ReportChart("Score", metric_name.capitalize(), [*bins, ideal], "{:g}".format),
            narrow=True,
        ),
        ReportSection(
            "Risk and coverage",
            f"The {error_name} among the answers that a gate is surest of.",
            ReportChart("Share served", error_name.capitalize(), risks),
            narrow=True,
        ),
        ReportSection(
            "Gates",
            "Chance gets 0.5 on AUROC and APGR. ECE, Brier and AURC are better when lower.",
            table=[["Gate", "AUROC", "ECE", "Brier", "AURC", "APGR", "Unscored"], *rows],
        ),
    ]


def _build_savings_section(sweep: Sweep) -> ReportSection:
    rows = [_build_table_row(sweep, name, result) for name, result in sweep.baselines.items()]
    bars = [
        ReportBar(name, result.cost, f"{row[4]} at {row[2]}", name == CHOSEN_POLICY_NAME)
        for (name, result), row in zip(sweep.baselines.items(), rows, strict=True)
    ]
    text = "Over all tasks, before audits. The oracle stops at the first good answer."
    return ReportSection(
        "Savings", text, bars=bars, table=[_build_table_header(sweep, "Policy"), *rows]
    )


def _build_error_section(sweep: Sweep) -> ReportSection:
    error_rates, gold = sweep.chosen.mistakes, sweep.labels == "gold"
    bad, first, last_model = "wrong" if gold else "disagreeing", sweep.tiers[0], sweep.tiers[-1]
    kinds = [
        (f"False stops: {bad}, of the answers served cheaply", error_rates.false_stops),
        (
            "Stops below the minimum sufficient tier, of solvable tasks",
            error_rates.stops_below_sufficient,
        ),
        ("Needless escalations, of all tasks", error_rates.needless_escalations),
    ]
    if gold:
        kinds.append((f"Rescued, of the escalated errors of {first}", error_rates.rescue_rate))
        kinds.append(
            (f"Shared by {last_model}, of the errors of {first}", error_rates.shared_errors)
        )
    shares = zip([*sweep.tiers, "none"], sweep.minimum_sufficient, strict=True)
    sufficient = ", ".join(f"{tier} on {format_percent(share)}" for tier, share in shares if share)
    return ReportSection(
        "Mistakes",
        f"The minimum sufficient tier is {sufficient}.",
        table=[
            ["On held-out tasks", "Rate (95% interval)"],
            *([name, format_estimate(estimate)] for name, estimate in kinds),
        ],
    )


def build_voting_section(
    rule_results: Sequence[VotingRuleResult], metric_name: str
) -> ReportSection:
    fixed, adaptive = (
        [
            ChartPoint(entry.samples, entry.accuracy)
            for entry in rule_results
            if entry.rule.startswith("lead") == is_adaptive
        ]
        for is_adaptive in (False, True)
    )
    series = [
        ChartSeries("A fixed number", fixed),
        ChartSeries("Until one answer leads", adaptive, "dots"),
    ]
    rows = [
        [entry.rule, f"{entry.samples:.1f}", format_percent(entry.accuracy)]
        for entry in rule_results
    ]
    return ReportSection(
        "Voting",
        "The first tier's leading answer. Every rule draws on the same recorded samples.",
        ReportChart("Samples a task", metric_name.capitalize(), series, "{:g}".format),
        table=[["Rule", "Samples", metric_name.capitalize()], *rows],
    )


def _build_pairs_section(sweep: Sweep) -> ReportSection:
    rows = [
        _build_table_row(sweep, " → ".join(pair.tiers), pair.held_out)
        for pair in sweep.pairs[:_MAX_TABLE_ROWS]
    ]
    text = (
        f"The best of {len(sweep.pairs)}, on held-out tasks: by cost among those near the best "
        "model, and then by quality. A saving is against the pair's own last tier."
    )
    return ReportSection("Pairs", text, table=[_build_table_header(sweep, "Pair"), *rows])


def _build_serving_sections(sweep: Sweep) -> list[ReportSection]:
    if not (sweep.chosen.feasible and sweep.chosen.thresholds):
        return []
    if sweep.route is None:
        text = "The gate was fitted only to be measured. Train it, then sweep with its file."
        kind, pair = sweep.gates[0].signal, f"{sweep.tiers[0]},{sweep.tiers[-1]}"
        code = f"tierwise train {sweep.name} --tiers {pair} --gate {kind}\n"
        return [ReportSection("Serve it", text, code=code)]
    text = "Put this in tierwise.yaml. The tolerance is the disagreement to expect at most."
    return [ReportSection("Serve it", text, code=sweep.route)]


def _iter_limitations(sweep: Sweep) -> Iterator[str]:
    yield "These figures hold for traffic like these tasks. Audits show when it differs."
    yield (
        f"Audits are taken to ask {sweep.tiers[-1]} again about "
        f"{format_percent(sweep.audit_rate)} of cheap answers. A judge adds to that."
    )
    if sweep.labels == "reference":
        yield "Disagreement is not error: both models can be wrong together."
    if sweep.cost_unit == CostUnit.TOKENS:
        yield "Costs are in tokens, since a model has no price. Uncounted tokens are estimated."
    if sweep.rows < _SMALL_SAMPLE_SIZE:
        yield f"With {sweep.rows} tasks the choice must be cautious. More would allow more saving."
    yield from sweep.notes
