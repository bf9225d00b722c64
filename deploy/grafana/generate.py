"""Writes the dashboards' JSON. Run `python -m deploy.grafana.generate` after a change."""

from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder

from deploy.grafana.panels import (
    Panel,
    build_dashboard,
    build_stat_panel,
    build_text_panel,
    build_thresholds,
    build_time_series,
    build_timeline,
    build_value_mappings,
    override_series_style,
    stack_series,
)

OUTPUT_DIRECTORY = Path(__file__).with_name("dashboards")

SINGLE_ROUTE, SELECTED_ROUTES = 'route="$route"', 'route=~"$route"'
SHARE, USD = "percentunit", "currencyUSD"
MAX_PLOTTED_WORKLOADS = 15
STATES = {
    1: ("ok", "green"),
    2: ("inconclusive", "yellow"),
    3: ("learning", "blue"),
    4: ("bypassed", "purple"),
    5: ("failing", "dark-red"),
    6: ("blind", "orange"),
    7: ("breach", "red"),
}


def build_state_query(
    routes: str, metric: str = "route_state:tierwise_route_state:max", by: str = "route"
) -> str:
    numbered = (
        f'{metric}{{{routes}, state="{label}"}} * {number}' for number, (label, _) in STATES.items()
    )
    return f"max by ({by}) ({' or '.join(numbered)})"


def build_increase_query(total: str) -> str:
    """Return the increase of a monotonic `total` over the range, with no extrapolation."""
    return f"sum(max_over_time({total}[$__range]) - min_over_time({total}[$__range]))"


def build_delta_query(total: str) -> str:
    """Return the change over the dashboard's range of a `total` that can also decrease."""
    return f"sum(delta({total}[$__range]))"


def build_hourly_query(total: str, by: str) -> str:
    return f"sum by ({by}) (deriv({total}[$__rate_interval])) * 3600"


def build_rate_query(counter: str, by: str) -> str:
    return f"sum by ({by}) (rate(tierwise_{counter}[$__rate_interval]))"


def build_quantile_query(share: float, histogram: str, by: str) -> str:
    buckets = build_rate_query(f"{histogram}_bucket{{{SELECTED_ROUTES}}}", f"le, {by}")
    return f"histogram_quantile({share}, {buckets})"


def build_route_query(gauge: str, extra_matchers: str = "") -> str:
    return f"max(tierwise_{gauge}{{{SINGLE_ROUTE}{extra_matchers}}})"


def build_bound_query(name: str) -> str:
    return build_route_query("regression_ratio", f', bound="{name}"')


def build_source_panel() -> Panel:
    description = "Whether these figures come from real models or from a simulation."
    value_labels = build_value_mappings({0: ("real", "text"), 1: ("simulated", "orange")})
    return build_stat_panel("Models", description, "max(tierwise_simulated)").mappings(value_labels)


def build_regression_panel() -> Panel:
    panel = build_time_series(
        "Regression against the reference",
        "The share of cheaply served answers that are worse, minus the share that are better. "
        "The noise floor is how often the reference disagrees with itself.",
        {
            **{name: build_bound_query(name) for name in ("estimate", "low", "high")},
            **{name: build_route_query(f"{name}_ratio") for name in ("worse", "better")},
            "tolerance": build_route_query("tolerance_ratio"),
            "noise floor": build_route_query("noise_floor_ratio", ', bound="estimate"'),
        },
        SHARE,
        width=24,
    )
    override_series_style(panel, "estimate", "blue")
    override_series_style(panel, "low", "light-blue", lineWidth=0)
    override_series_style(
        panel, "high", "light-blue", lineWidth=0, fillBelowTo="low", fillOpacity=20
    )
    override_series_style(panel, "tolerance", "red", lineStyle={"fill": "dash", "dash": [10, 10]})
    override_series_style(panel, "worse", "orange", lineWidth=1)
    override_series_style(panel, "better", "green", lineWidth=1)
    override_series_style(panel, "noise floor", "gray", lineWidth=1)
    return panel.height(10)


def build_quality_panels() -> list[Panel]:
    audits = f"route_verdict:tierwise_audits:max{{{SINGLE_ROUTE}}}"
    verdicts = build_time_series(
        "Audits an hour",
        "A missing verdict widens the interval.",
        {"{{verdict}}": build_hourly_query(audits, "verdict")},
        "short",
    )
    for verdict, colour in {"agree": "green", "disagree": "red", "missing": "gray"}.items():
        override_series_style(verdicts, verdict, colour)
    learning = build_time_series(
        "Learning",
        "Labels in autopilot's current campaign, and about how many more a certificate needs.",
        {"labels": build_route_query("labels"), "still needed": build_route_query("labels_needed")},
        "short",
    )
    return [
        build_stat_panel(
            "State", "As in `tierwise status`.", build_state_query(SINGLE_ROUTE)
        ).mappings(build_value_mappings(STATES)),
        build_stat_panel(
            "Regression",
            "The estimate, over the audit window.",
            build_bound_query("estimate"),
            SHARE,
        ),
        build_stat_panel("At most", "The interval's upper end.", build_bound_query("high"), SHARE),
        build_stat_panel(
            "Tolerance",
            "The maximum regression in each workload.",
            build_route_query("tolerance_ratio"),
            SHARE,
        ),
        build_stat_panel("Audits", "Finished in this range.", build_increase_query(audits)),
        build_source_panel(),
        build_regression_panel(),
        build_timeline(
            "Incidents and states", "Of every route.", build_state_query('route!=""'), STATES
        ),
        stack_series(verdicts),
        learning.no_value("No tier is under autopilot"),
    ]


def build_workload_panels() -> list[Panel]:
    def build_workload_query(metric: str, extra_matchers: str = "") -> str:
        return f"max by (workload) (tierwise_workload_{metric}{{{SINGLE_ROUTE}{extra_matchers}}})"

    def build_top_panel(title: str, description: str, query: str, unit: str = SHARE) -> Panel:
        top_query = f"{query} and on (workload) topk({MAX_PLOTTED_WORKLOADS}, {baseline})"
        return build_time_series(title, description, {"{{workload}}": top_query}, unit)

    baseline, estimate = build_workload_query("baseline_usd"), ', bound="estimate"'
    states = build_state_query(SINGLE_ROUTE, "tierwise_workload_state", "workload")
    plotted = (
        f"topk({MAX_PLOTTED_WORKLOADS}, {baseline}) "
        f"or max by (workload) (max_over_time(tierwise_workload_breach{{{SINGLE_ROUTE}}}[6h])) > 0"
    )
    responses = f"tierwise_workload_served_total{{{SINGLE_ROUTE}}}"
    served = f"max by (workload, tier) (rate({responses}[$__rate_interval]))"
    return [
        build_stat_panel("Workloads", "With requests.", f"count({baseline})", width=7),
        build_stat_panel(
            "Within tolerance",
            "Workloads in the state `ok`.",
            f"count({build_workload_query('state', ', state="ok"')}) or vector(0)",
            width=7,
        ),
        build_stat_panel(
            "In breach",
            "Workloads with an open incident.",
            f"sum({build_workload_query('breach')})",
            width=6,
        ).thresholds(build_thresholds("green", (1, "red"))),
        build_source_panel(),
        build_timeline(
            "States",
            f"Of the {MAX_PLOTTED_WORKLOADS} largest workloads, and any with a recent breach. "
            "`tierwise workloads show ID` gives a workload's name, prompt and reason.",
            f"{states} and on (workload) ({plotted})",
            STATES,
            "{{workload}}",
        ).height(10),
        build_top_panel(
            "Share of the bill",
            "Of the route's cost on the last tier alone.",
            f"{baseline} / scalar({build_route_query('top_tier_only_usd_total')})",
        ),
        build_top_panel(
            "Share saved",
            "Since each workload began, net of drafts, audits and learning.",
            build_workload_query("net_saving_ratio", estimate),
        ),
        build_top_panel(
            "Regression",
            "Worse minus better, over the audit window.",
            build_workload_query("regression_ratio", estimate),
        ),
        build_top_panel(
            "Regression, at most",
            "The upper end of the 95% interval.",
            build_workload_query("regression_ratio", ', bound="high"'),
        ),
        build_top_panel("Worse", "Of cheap answers.", build_workload_query("worse_ratio")),
        build_top_panel("Better", "Of cheap answers.", build_workload_query("better_ratio")),
        build_time_series(
            "Answers, by workload and tier",
            f"The {MAX_PLOTTED_WORKLOADS} highest rates.",
            {"{{workload}} {{tier}}": f"topk({MAX_PLOTTED_WORKLOADS}, {served})"},
            "reqps",
        ),
        build_top_panel(
            "Labels still needed",
            "About how many more a certificate needs.",
            build_workload_query("labels_needed"),
            "short",
        ),
    ]


def build_deployment_panels() -> list[Panel]:
    by, legend = "model, deployment", "{{model}} {{deployment}}"
    calls = build_rate_query("deployment_calls_total", by)
    failed = build_rate_query('deployment_calls_total{result="failed"}', by)
    circuits = f"sum by ({by}) (tierwise_deployment_circuit_open)"
    fallbacks = build_rate_query(f"fallbacks_total{{{SELECTED_ROUTES}}}", "route, model")
    return [
        build_time_series("Deployment calls", "Retries included.", {legend: calls}, "reqps"),
        build_time_series(
            "Deployment failures", "Of its attempts.", {legend: f"{failed} / {calls}"}, SHARE
        ),
        build_time_series(
            "Open circuits", "Replicas that skip a deployment.", {legend: circuits}, "short"
        ),
        build_time_series(
            "Fallbacks",
            "Requests answered after every deployment of the model failed.",
            {"{{route}}: {{model}}": fallbacks},
            "reqps",
        ).no_value("No fallback is configured"),
    ]


def build_cost_panels() -> list[Panel]:
    cost = f"route_purpose:tierwise_cost_usd:max{{{SELECTED_ROUTES}}}"
    baseline_cost = f"route:tierwise_top_tier_only_usd:max{{{SELECTED_ROUTES}}}"
    net = f"route:tierwise_net_saving_usd:max{{{SELECTED_ROUTES}}}"
    by_model = f"route_model:tierwise_model_cost_usd:max{{{SELECTED_ROUTES}}}"
    net_description = "Against the last tier alone, net of rejected drafts, audits and judging."
    signed = build_thresholds("red", (0, "green"))
    by_purpose = build_time_series(
        "Spend an hour, by purpose",
        "Serving includes rejected drafts. Audit includes judging and learning.",
        {
            "{{purpose}}": build_hourly_query(cost, "purpose"),
            "last tier alone": build_hourly_query(baseline_cost, ""),
        },
        USD,
    )
    override_series_style(
        by_purpose, "last tier alone", "gray", stacking={"mode": "none"}, fillOpacity=0
    )
    by_tier = {"{{model}}": build_hourly_query(by_model, "model")}
    served = {"{{tier}}": build_rate_query(f"requests_total{{{SELECTED_ROUTES}}}", "tier")}
    saving, baseline, spent = map(build_delta_query, (net, baseline_cost, cost))
    saving_ratio = f"max by (route, bound) (tierwise_net_saving_ratio{{{SELECTED_ROUTES}}})"
    saving_bounds = build_time_series(
        "Share saved since the route began",
        "With its 95% interval. Audits revise the estimate in either direction.",
        {"{{route}} {{bound}}": saving_ratio},
        SHARE,
        width=24,
    )
    return [
        build_stat_panel("Net saving", net_description, saving, USD, 5).thresholds(signed),
        build_stat_panel(
            "Share saved", net_description, f"{saving} / {baseline}", SHARE, 5
        ).thresholds(signed),
        build_stat_panel("Spent", "Serving and audits, in this range.", spent, USD, 5),
        build_stat_panel(
            "Last tier alone", "Estimated, with revisions made in this range.", baseline, USD, 5
        ),
        build_source_panel(),
        build_time_series(
            "Net saving an hour",
            net_description,
            {"{{route}}": build_hourly_query(net, "route")},
            USD,
        ),
        stack_series(by_purpose),
        stack_series(
            build_time_series("Spend an hour, by tier", "With references and judges.", by_tier, USD)
        ),
        stack_series(build_time_series("Answers, by tier", "Which tier served.", served, "reqps")),
        saving_bounds,
        *build_budget_panels(),
    ]


def build_budget_panels() -> list[Panel]:
    def build_utilization_queries(spent: str, budget: str, by: str) -> dict[str, str]:
        query = f"max by ({by}) (tierwise_{spent}) / max by ({by}) (tierwise_{budget} > 0)"
        return {f"{{{{{by}}}}}": query}

    audit = build_utilization_queries(
        f"audit_spent_today_usd{{{SELECTED_ROUTES}}}", "audit_budget_usd", "route"
    )
    keys = build_utilization_queries("key_spent_usd", "key_budget_usd", "key")
    panels = [
        build_time_series(
            "Audit budget used", "Of `audit.daily_usd`, since midnight UTC.", audit, SHARE
        ),
        build_time_series("Key budgets used", "In each key's running period.", keys, SHARE),
    ]
    return [panel.axis_soft_max(1).no_value("No budget is set") for panel in panels]


def build_health_panels() -> list[Panel]:
    def build_flag_panel(title: str, description: str, query: str, bad: str, good: str) -> Panel:
        return build_stat_panel(title, description, query).mappings(
            build_value_mappings({0: (bad, "red"), 1: (good, "green")})
        )

    up = build_stat_panel("Replicas", "Those that can be scraped.", 'sum(up{job="tierwise"})')
    in_flight = build_stat_panel("In flight", "Requests being answered.", "sum(tierwise_in_flight)")
    dropped = build_stat_panel(
        "Records dropped",
        "Lost in this range while the database was away.",
        "ceil(sum(increase(tierwise_dropped_total[$__range])))",
    )
    return [
        up.thresholds(build_thresholds("red", (1, "green"))),
        build_flag_panel(
            "Database", "Down if any replica says so.", "min(tierwise_database_up)", "down", "up"
        ),
        build_flag_panel(
            "Configuration", "On disk.", "min(tierwise_config_loaded)", "refused", "loaded"
        ),
        in_flight,
        dropped.thresholds(build_thresholds("green", (1, "red"))),
        build_source_panel(),
    ]


def build_failure_panels() -> list[Panel]:
    requests = f"max by (route) (tierwise_request_failure_ratio{{{SELECTED_ROUTES}}})"
    calls = f"max by (route, model, purpose) (tierwise_model_failure_ratio{{{SELECTED_ROUTES}}})"
    errors = (
        f"max by (model, code, message) (tierwise_upstream_error_info{{{SELECTED_ROUTES}}})"
        ' or on () label_replace(vector(0), "message", "None", "", "")'
    )
    return [
        build_time_series(
            "Request failure rate",
            "Of the latest 50, excluding those rejected as invalid.",
            {"{{route}}": requests},
            SHARE,
        ),
        build_time_series(
            "Call failure rate",
            "Of each model's latest 50 calls for one purpose, including background calls.",
            {"{{route}}: {{model}} {{purpose}}": calls},
            SHARE,
        ),
        build_text_panel(
            "Latest upstream errors",
            "Request text and credentials are redacted.",
            errors,
            "{{model}} {{code}} {{message}}",
        ),
    ]


def build_operations_panels() -> list[Panel]:
    def build_percentile_queries(histogram: str) -> dict[str, str]:
        return {
            f"{{{{tier}}}} p{n}": build_quantile_query(n / 100, histogram, "tier")
            for n in (50, 95, 99)
        }

    def build_max_queries(gauge: str) -> dict[str, str]:
        return {"{{route}}": f"max by (route) (tierwise_{gauge}{{{SELECTED_ROUTES}}})"}

    traffic = {"{{route}}": build_rate_query(f"requests_total{{{SELECTED_ROUTES}}}", "route")}
    errors = {
        "{{ending}}": build_rate_query(f"unanswered_total{{{SELECTED_ROUTES}}}", "ending"),
        "refused with {{status}}": build_rate_query("refused_total", "status"),
    }
    failed, total_calls = (
        build_rate_query(f'upstream_calls_total{{result=~"{results}"}}', "model")
        for results in ("failed", "ok|failed")
    )
    upstream = {"{{model}}": f"{failed} / {total_calls}"}
    paused = {"{{model}}": "sum by (model) (tierwise_circuit_open)"}
    unwritten = {"{{instance}}": "tierwise_unwritten_rows"}
    latency, first = (
        build_percentile_queries("request_duration_seconds"),
        build_percentile_queries("first_token_seconds"),
    )
    return [
        *build_health_panels(),
        *build_failure_panels(),
        stack_series(build_time_series("Answers", "By route.", traffic, "reqps", 8)),
        build_time_series(
            "Latency", "To the whole answer, by the tier that served.", latency, "s", 8
        ),
        build_time_series(
            "First-token delay", "Of streams, with the wait for drafts.", first, "s", 8
        ),
        build_time_series("Errors", "Refusals are of all routes.", errors, "reqps", 8),
        build_time_series(
            "Upstream failures", "Of the calls made for clients.", upstream, SHARE, 8
        ),
        build_time_series(
            "Paused models", "Replicas that skip a failing model.", paused, "short", 8
        ),
        build_time_series(
            "Audit queue", "Waiting for a worker.", build_max_queries("audits_pending"), "short", 8
        ),
        build_time_series(
            "Oldest audit",
            "Its wait so far.",
            build_max_queries("audit_oldest_pending_seconds"),
            "s",
            8,
        ),
        build_time_series(
            "Unwritten rows", "In memory, waiting for the database.", unwritten, "short", 8
        ),
        *build_deployment_panels(),
    ]


def render_dashboards() -> dict[Path, str]:
    dashboards = {
        "workloads": build_dashboard("workloads", build_workload_panels(), one_route=True),
        "quality": build_dashboard("quality", build_quality_panels(), one_route=True),
        "money": build_dashboard("money", build_cost_panels()),
        "operations": build_dashboard("operations", build_operations_panels()),
    }
    encode = JSONEncoder(sort_keys=True, indent=1).encode
    return {
        OUTPUT_DIRECTORY / f"{name}.json": encode(dashboard_model) + "\n"
        for name, dashboard_model in dashboards.items()
    }


if __name__ == "__main__":
    for path, text in render_dashboards().items():
        path.write_text(text)
