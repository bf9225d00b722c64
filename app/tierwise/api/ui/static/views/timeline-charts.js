// The overview's three time-series charts.

import {
  renderRect,
  renderChart,
  renderPoint,
  renderLegend,
  renderPath,
  renderLine,
  createScale,
} from "../chart.js";
import { h } from "../dom.js";
import {
  formatCount,
  formatDay,
  formatDayAndMinute,
  formatUsd,
  formatMinute,
  formatPercent,
  formatSecond,
  sum,
  formatCompactUsd,
} from "../format.js";
import { renderCard, renderEmptyState } from "../components.js";
import { buildLossRows, createLossScale, getMetricTitle } from "../loss.js";

const HOUR_S = 3600;
const DAY_S = 24 * HOUR_S;
const TICK_INTERVALS_S = [
  5,
  10,
  15,
  30,
  60,
  120,
  300,
  600,
  900,
  1800,
  HOUR_S,
  2 * HOUR_S,
  3 * HOUR_S,
  6 * HOUR_S,
  12 * HOUR_S,
].concat([1, 2, 7, 14, 28, 91, 364, 1820].map((days) => days * DAY_S));

function createTimeAxis({ start, end, step_s }, maxTickCount) {
  const durationS = Math.max(end - start, 1);
  const x = (at) => (at - start) / durationS;
  const tickIntervalS = TICK_INTERVALS_S.find((step) => durationS / step <= maxTickCount);
  const formatTick =
    tickIntervalS < 60 ? formatSecond : tickIntervalS < DAY_S ? formatMinute : formatDay;
  const utcOffsetS = new Date(end * 1000).getTimezoneOffset() * 60;
  const ticks = [];
  for (
    let at = Math.ceil((start - utcOffsetS) / tickIntervalS) * tickIntervalS + utcOffsetS;
    at < end;
    at += tickIntervalS
  ) {
    if (x(at) < 0.96) ticks.push([x(at), formatTick(at)]);
  }
  const formatTime = step_s < 60 ? formatSecond : formatDayAndMinute;
  const buildSegment = (from, to, rows) => ({
    from: x(from),
    to: x(to),
    title: `${formatTime(from)} to ${formatTime(to)}`,
    rows,
  });
  return { x, ticks, buildSegment };
}

const renderIncidentIntervals = (timeline, x) =>
  timeline.spells.map(({ kind, start, end }) => [
    renderRect(`incident.${kind}`, x(start), x(end ?? timeline.end), 0, 1),
    x(start) >= 0 &&
      x(start) <= 1 &&
      renderLine(`incident-start.${kind}`, x(start), 0, x(start), 1),
  ]);

export function renderLossChart(timeline, { metric, status: { tolerance } }) {
  const title = `${getMetricTitle(metric)} against the tolerance`;
  const description =
    metric === "regression"
      ? "The share of cheaply served answers that are worse than the reference's, minus the share that are better, from random audits."
      : "The share of cheaply served answers that the reference disagrees with, from random audits.";
  if (!timeline.pools.length && !timeline.spells.length) {
    return renderCard(
      title,
      description,
      renderEmptyState(
        "No audited answers in this period",
        h("p", "The chart starts once a cheap tier serves and its audits return."),
      ),
    );
  }
  const { x, ticks, buildSegment } = createTimeAxis(timeline, 8);
  const y = createLossScale(timeline.pools, tolerance);
  const marks = [
    renderIncidentIntervals(timeline, x),
    timeline.pools.map(({ start, end, regression: { low, high } }) =>
      renderRect("band", x(start), x(end), y(low), y(high)),
    ),
    timeline.certified.map((at) => renderPoint("certified", x(at), 1)),
    renderLine("tolerance", 0, y(tolerance), 1, y(tolerance)),
    timeline.pools.map(({ start, end, regression: { estimate: value } }, index) => {
      const previousPool = timeline.pools[index - 1];
      const connector =
        previousPool?.end === start &&
        renderLine("connector", x(start), y(previousPool.regression.estimate), x(start), y(value));
      return [connector, renderLine("estimate", x(start), y(value), x(end), y(value))];
    }),
  ];
  const segments = timeline.pools.map((pool) =>
    buildSegment(pool.start, pool.end, buildLossRows(pool, metric)),
  );
  const hasIncident = (kind) => timeline.spells.some((incident) => incident.kind === kind);
  return renderCard(
    title,
    description,
    renderChart({ label: title, y, xTicks: ticks, marks, segments }),
    renderLegend(
      ["estimate", "Estimate"],
      ["band", "95% interval"],
      ["tolerance", `Tolerance, ${formatPercent(tolerance)}`],
      hasIncident("breach") && ["incident.breach", "Incident"],
      hasIncident("blind") && ["incident.blind", "Blind"],
      timeline.certified.length > 0 && ["certified", "New certificate"],
    ),
  );
}

export function renderSavingChart(timeline) {
  const { x, ticks, buildSegment } = createTimeAxis(timeline, 5);
  const points = [];
  const segments = [];
  let total = 0;
  for (const { start, serving_usd, audit_usd, top_tier_only_usd } of timeline.periods) {
    const saved = top_tier_only_usd - serving_usd - audit_usd;
    points.push([start, total], [start + timeline.step_s, (total += saved)]);
    segments.push(
      buildSegment(start, start + timeline.step_s, [
        ["Baseline cost", formatUsd(top_tier_only_usd)],
        ["Serving", formatUsd(serving_usd)],
        ["Audits and learning", formatUsd(audit_usd)],
        ["Net saving", formatUsd(saved)],
        ["Running total", formatUsd(total)],
      ]),
    );
  }
  const totals = points.map(([, usd]) => usd);
  const y = createScale(Math.min(...totals), Math.max(...totals), formatCompactUsd);
  const curve = [[0, y(0)], ...points.map(([at, usd]) => [x(at), y(usd)]), [1, y(total)]];
  const marks = [
    renderIncidentIntervals(timeline, x),
    renderPath("saving-area", [...curve, [1, y(0)]]),
    renderPath("saving", curve),
  ];
  return renderCard(
    "Net saving",
    "Against the last tier alone, after drafts, audits and judging.",
    renderChart({ label: "Net saving", y, xTicks: ticks, marks, segments }),
    renderLegend(["saving", `Running total in this period: ${formatUsd(total)}`]),
  );
}

export function renderTierChart(timeline, configuredTiers) {
  const { x, ticks, buildSegment } = createTimeAxis(timeline, 5);
  const tiers = [
    ...new Set([
      ...configuredTiers,
      ...timeline.periods.flatMap((period) => Object.keys(period.served_by)),
    ]),
  ];
  const getTierClass = (tier) =>
    tier === configuredTiers.at(-1) ? "tier-last" : `tier-${tiers.indexOf(tier) % 3}`;
  const y = createScale(0, 1, formatPercent);
  const marks = [];
  const segments = [];
  for (const { start, served_by } of timeline.periods) {
    const served = new Map(Object.entries(served_by));
    const total = sum([...served.values()]);
    const activeTiers = tiers.filter((tier) => served.has(tier));
    let cumulativeShare = 0;
    for (const tier of activeTiers) {
      marks.push(
        renderRect(
          `column.${getTierClass(tier)}`,
          x(start),
          x(start + timeline.step_s),
          cumulativeShare,
          (cumulativeShare += served.get(tier) / total),
        ),
      );
    }
    const buildTooltipRow = (tier) => [
      tier,
      `${formatCount(served.get(tier))} (${formatPercent(served.get(tier) / total)})`,
    ];
    if (total)
      segments.push(buildSegment(start, start + timeline.step_s, activeTiers.map(buildTooltipRow)));
  }
  return renderCard(
    "Responses by tier",
    "Each tier's share of the answers served.",
    renderChart({ label: "Responses by tier", y, xTicks: ticks, marks, segments }),
    renderLegend(...tiers.map((tier) => [getTierClass(tier), tier])),
  );
}
