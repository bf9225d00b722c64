import { fetchJson } from "../api.js";
import { renderRect, renderChart, renderPoint, renderLegend, renderLine } from "../chart.js";
import { h } from "../dom.js";
import { formatTimestamp, formatPercent, formatScore } from "../format.js";
import {
  renderBadge,
  renderCard,
  renderEmptyState,
  renderHeading,
  renderTable,
} from "../components.js";
import { buildLossRows, createLossScale, getMetricTitle } from "../loss.js";

function formatScoreRange({ lowest, highest }) {
  const [from, to] = [formatScore(lowest), formatScore(highest)];
  return from === to ? from : `${from} to ${to}`;
}

const formatGateTitle = ({ tier, workload, gate: { version, signal, threshold } }, { workloads }) =>
  [
    tier,
    workloads[workload]?.name ?? workload,
    signal,
    threshold !== null && `threshold ${formatScore(threshold)}`,
    version && `version ${version}`,
  ]
    .filter(Boolean)
    .join(" · ");

function renderGateCard(gateScores, { status, metric }) {
  const { first, last, present, bands } = gateScores;
  const { tolerance } = status;
  const title = formatGateTitle(gateScores, status);
  const y = createLossScale(bands, tolerance);
  const x = (index) => index / bands.length;
  const halfWidth = Math.min(0.3, bands.length / 16);
  const marks = bands.map(({ regression: { estimate: value, low, high } }, index) => [
    renderRect("band", x(index + 0.5 - halfWidth), x(index + 0.5 + halfWidth), y(low), y(high)),
    renderLine(
      "estimate",
      x(index + 0.5 - halfWidth),
      y(value),
      x(index + 0.5 + halfWidth),
      y(value),
    ),
    renderPoint("point", x(index + 0.5), y(value)),
  ]);
  return renderCard(
    [title, " ", renderBadge(present ? "present" : "earlier")],
    `Answers served from ${formatTimestamp(first)} to ${formatTimestamp(last)}, in bands named by their lowest score.`,
    renderChart({
      label: `${getMetricTitle(metric)} by score for ${title} since ${formatTimestamp(first)}`,
      y,
      xTicks: bands.map((band, index) => [x(index + 0.5), formatScore(band.lowest)]),
      marks: [marks, renderLine("tolerance", 0, y(tolerance), 1, y(tolerance))],
      segments: bands.map((band, index) => ({
        from: x(index),
        to: x(index + 1),
        title: `Score ${formatScoreRange(band)}`,
        rows: buildLossRows(band, metric),
      })),
    }),
    renderLegend(
      ["estimate", getMetricTitle(metric)],
      ["band", "95% interval"],
      ["tolerance", `Tolerance, ${formatPercent(tolerance)}`],
    ),
    renderTable(
      ["Score", ...buildLossRows(bands[0], metric).map(([name]) => `${name}#`), "Share of answers#"],
      bands.map((band) => [
        formatScoreRange(band),
        ...buildLossRows(band, metric).map(([, value]) => value),
        formatPercent(band.share),
      ]),
    ),
  );
}

export default {
  title: "Scores",
  load: ({ route }) => fetchJson("scores", { route }),
  getCacheTtlS: () => 5,
  render({ data, route }) {
    const cards = data.map((gateScores) => renderGateCard(gateScores, route));
    return [
      renderHeading(
        `Score against ${route.metric}`,
        `Under a sound gate, ${route.metric} falls as the score rises. The tolerance applies to all bands together.`,
      ),
      cards.length
        ? cards
        : h(
            "section.card",
            renderEmptyState(
              "No audited answers yet",
              h("p", "Bands appear once a cheap tier serves and its audits return."),
            ),
          ),
    ];
  },
};
