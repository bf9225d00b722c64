"""Builders for the dashboards' panel types."""

from collections.abc import Mapping, Sequence
from string import ascii_uppercase

from grafana_foundation_sdk.builders import common, dashboard, prometheus, statetimeline, timeseries
from grafana_foundation_sdk.builders import stat as stats
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models import dashboard as model

SOURCE = options.DataSourceRef(type_val="prometheus", uid="${datasource}")

Panel = stats.Panel | timeseries.Panel | statetimeline.Panel
# Maps a value to its label and colour.
ValueLabels = Mapping[int, tuple[str, str]]


def build_stat_panel(
    title: str, description: str, query: str, unit: str = "short", width: int = 4
) -> stats.Panel:
    return (
        stats.Panel()
        .title(title)
        .description(description)
        .datasource(SOURCE)
        .with_target(prometheus.Dataquery().ref_id("A").expr(query).instant())
        .unit(unit)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .graph_mode(options.BigValueGraphMode.NONE)
        .color_mode(options.BigValueColorMode.VALUE)
        .thresholds(build_thresholds("text"))
        .no_value("–")
        .span(width)
        .height(4)
    )


def build_text_panel(title: str, description: str, query: str, legend: str) -> stats.Panel:
    """Return a panel that shows the `legend` of each series as one line of text."""
    return (
        build_stat_panel(title, description, query, width=24)
        .targets([prometheus.Dataquery().ref_id("A").expr(query).legend_format(legend).instant()])
        .text_mode(options.BigValueTextMode.NAME)
        .text(common.VizTextDisplayOptions().value_size(14))
        .orientation(options.VizOrientation.HORIZONTAL)
    )


def build_time_series(
    title: str, description: str, queries: Mapping[str, str], unit: str, width: int = 12
) -> timeseries.Panel:
    """`queries` maps each legend to its query."""
    tooltip = common.VizTooltipOptions().mode(options.TooltipDisplayMode.MULTI)
    panel = (
        timeseries.Panel()
        .title(title)
        .description(description)
        .datasource(SOURCE)
        .unit(unit)
        .color_scheme(dashboard.FieldColor().mode(model.FieldColorModeId.PALETTE_CLASSIC))
        .axis_soft_min(0)
        .line_width(2)
        .show_points(options.VisibilityMode.NEVER)
        .legend(_build_legend())
        .tooltip(tooltip.sort(options.SortOrder.DESCENDING))
        .span(width)
        .height(8)
    )
    for ref_id, (legend, query) in zip(ascii_uppercase, queries.items(), strict=False):
        panel.with_target(_build_range_query(ref_id, query, legend))
    return panel


def stack_series(panel: timeseries.Panel) -> timeseries.Panel:
    stacking = common.StackingConfig().mode(options.StackingMode.NORMAL)
    return panel.stacking(stacking).fill_opacity(40).line_width(1)


def build_timeline(
    title: str, description: str, query: str, value_labels: ValueLabels, legend: str = "{{route}}"
) -> statetimeline.Panel:
    return (
        statetimeline.Panel()
        .title(title)
        .description(description)
        .datasource(SOURCE)
        .with_target(_build_range_query("A", query, legend))
        .mappings(build_value_mappings(value_labels))
        # Coloured by thresholds, a timeline shows their ranges instead of the labels.
        .color_scheme(dashboard.FieldColor().mode(model.FieldColorModeId.FIXED))
        .legend(_build_legend().show_legend(False))
        .span(24)
        .height(5)
    )


def build_value_mappings(value_labels: ValueLabels) -> list[model.ValueMapping]:
    results = {
        str(value): model.ValueMappingResult(*label) for value, label in value_labels.items()
    }
    return [model.ValueMap(results)]


def build_thresholds(base: str, *steps: tuple[float, str]) -> dashboard.ThresholdsConfig:
    levels = [model.Threshold(None, base), *(model.Threshold(*step) for step in steps)]
    return dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(levels)


def override_series_style(
    panel: timeseries.Panel, series: str, colour: str, **custom: object
) -> None:
    settings = {f"custom.{name}": value for name, value in custom.items()}
    settings["color"] = {"mode": "fixed", "fixedColor": colour}
    panel.override_by_name(series, [model.DynamicConfigValue(*s) for s in settings.items()])


def build_dashboard(
    name: str, panels: Sequence[Panel], *, one_route: bool = False
) -> model.Dashboard:
    route = (
        dashboard.QueryVariable("route")
        .label("Route")
        .datasource(SOURCE)
        .query("label_values(tierwise_tolerance_ratio, route)")
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.ALPHABETICAL_ASC)
    )
    if not one_route:
        all_routes = model.VariableOption(text="All", value="$__all")
        route.multi(True).include_all(True).all_value(".+").current(all_routes)
    dashboard_links = dashboard.DashboardLink("tierwise").type(model.DashboardLinkType.DASHBOARDS)
    builder = (
        dashboard.Dashboard(f"tierwise: {name}")
        .uid(f"tierwise-{name}")
        .tags(["tierwise"])
        .time("now-6h", "now")
        .refresh("30s")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .link(dashboard_links.tags(["tierwise"]).keep_time(True))
        .with_variable(
            dashboard.DatasourceVariable("datasource").label("Source").type("prometheus")
        )
        .with_variable(route)
        .annotation(_build_incident_annotation())
    )
    for number, panel in enumerate(panels, 1):
        builder.with_panel(panel.id(number))
    built = builder.build()
    # The library's default collapses these into a menu.
    for control in (*built.links, *built.annotations.list_val):
        control.placement = None
    return built


def _build_incident_annotation() -> dashboard.AnnotationQuery:
    return (
        dashboard.AnnotationQuery()
        .name("Incidents")
        .datasource(SOURCE)
        .expr("route_workload:tierwise_breach:max == 1")
        .title_format("Breach on {{route}} {{workload}}")
        .icon_color("red")
    )


def _build_range_query(ref_id: str, query: str, legend: str) -> prometheus.Dataquery:
    return prometheus.Dataquery().ref_id(ref_id).expr(query).legend_format(legend).range()


def _build_legend() -> common.VizLegendOptions:
    legend = common.VizLegendOptions().display_mode(options.LegendDisplayMode.LIST)
    return legend.placement(options.LegendPlacement.BOTTOM).show_legend(True)
