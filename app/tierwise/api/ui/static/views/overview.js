import { fetchJson } from "../api.js";
import { h } from "../dom.js";
import {
  formatCount,
  formatCountWithNoun,
  formatUsd,
  formatInterval,
  formatTimestamp,
  formatPercent,
} from "../format.js";
import {
  renderBadge,
  renderCard,
  renderEmptyState,
  renderDefinitionList,
  renderTrueError,
} from "../components.js";
import { buildHref } from "../navigation.js";
import { renderFailures } from "./failures.js";
import { renderLossChart, renderSavingChart, renderTierChart } from "./timeline-charts.js";
import {
  renderFirstRequestHint,
  renderLearningProgress,
  renderRouteMetrics,
  renderTierList,
} from "./route-status.js";

const TIME_RANGES = [
  ["15 min", "900"],
  ["1 h", "3600"],
  ["24 h", "86400"],
  ["7 d", "604800"],
  ["30 d", "2592000"],
  ["All"],
];

const renderRangeSelector = (pageParams) =>
  h(
    "nav.segments",
    { "aria-label": "Period" },
    TIME_RANGES.map(([name, seconds]) =>
      h(
        "a",
        {
          href: buildHref({ ...pageParams, seconds }),
          "aria-current": seconds === pageParams.seconds && "true",
        },
        name,
      ),
    ),
  );

function renderCharts(timeline, route, pageParams) {
  const emptyCard = h(
    "section.card",
    renderEmptyState("No traffic in this period", h("p", "Choose a longer one.")),
  );
  return [
    h("div.heading", h("h2", "Over time"), renderRangeSelector(pageParams)),
    timeline.periods.length
      ? [
          renderLossChart(timeline, route),
          h("div.two-columns", renderSavingChart(timeline), renderTierChart(timeline, route.tiers)),
        ]
      : emptyCard,
  ];
}

const renderEvents = (events) =>
  renderCard(
    "Events",
    "Each change of state, with its evidence. Newest first.",
    events.length
      ? h(
          "ol.events",
          events.map(({ at, kind, message }) =>
            h("li", h("div", renderBadge(kind), h("time", formatTimestamp(at))), h("p", message)),
          ),
        )
      : renderEmptyState("Nothing has changed yet"),
  );

function renderAuditSummary({ status, notes }) {
  const { audits, cost_usd: cost, noise_floor: noiseFloor, observed, learning } = status;
  const noiseWarning = noiseFloor?.above_tolerance ? ". The tolerance lies below it." : "";
  return renderCard(
    "Audits and cost",
    "Since the route began.",
    renderDefinitionList([
      ["Requests", formatCount(status.requests)],
      [
        "Audits",
        `${formatCount(audits.done)} done, ${formatCount(audits.pending)} pending, ${formatCount(audits.missing)} missing`,
      ],
      audits.daily_usd !== null && [
        "Today's audit budget",
        `${formatUsd(audits.spent_today_usd)} of ${formatUsd(audits.daily_usd)}`,
      ],
      noiseFloor && [
        "Reference against itself",
        `${formatPercent(noiseFloor.estimate)} disagree (${formatInterval(noiseFloor)})${noiseWarning}`,
      ],
      observed && ["Serving would answer", `${formatPercent(observed.cheap_share)} cheaply`],
      observed &&
        observed.saving !== null && ["Serving would save", `${formatPercent(observed.saving)} net`],
      learning && [
        "Campaign",
        `${learning.campaign}: ${learning.stage}, ${formatCountWithNoun(learning.labels, "training example")}${learning.pinned ? ", pinned" : ""}`,
      ],
      status.cache.hits > 0 && [
        "Cache, apart from the net saving",
        `${formatCountWithNoun(status.cache.hits, "hit")}, ${formatUsd(status.cache.saved_usd)}`,
      ],
      ["Baseline cost", formatUsd(cost.top_tier_only)],
      ["Serving, with drafts", formatUsd(cost.serving)],
      ["Audits and learning", formatUsd(cost.audit)],
    ]),
    notes.length > 0 &&
      h(
        "ul.notes",
        notes.map((note) => h("li", note)),
      ),
  );
}

export default {
  title: "Overview",
  load: ({ route, seconds }) => fetchJson("timeline", { route, seconds }),
  getCacheTtlS: (timeline) => (timeline.step_s < 3600 ? 0 : 30),
  render: ({ data, route, pageParams }) => [
    h(
      "div.route-status",
      h("h1", route.name, renderBadge(route.state), renderTierList(route)),
      h("p.headline", route.sentence),
      renderLearningProgress(route.status),
    ),
    h(
      "section.card.metrics",
      renderRouteMetrics(route),
      renderTrueError(route.status.true_error, [
        h(
          "a",
          { href: buildHref({ view: "labelling", route: route.name }) },
          "Label a blind sheet",
        ),
        " to measure it",
      ]),
    ),
    renderFailures(route.status),
    route.status.requests
      ? renderCharts(data, route, pageParams)
      : renderFirstRequestHint(route.name),
    h("div.two-columns", renderEvents(route.status.events), renderAuditSummary(route)),
  ],
};
