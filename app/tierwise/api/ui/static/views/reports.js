// Spend and saving over a period, across all routes.

import { callApi, fetchJson } from "../api.js";
import {
  renderCard,
  renderEmptyState,
  renderHeading,
  renderMetric,
  renderTable,
} from "../components.js";
import { h, scheduleRender } from "../dom.js";
import { formatCount, formatPercent, formatUsd } from "../format.js";
import { buildHref, navigateTo } from "../navigation.js";

const GROUPINGS = { key: "Key", workload: "Workload", route: "Route" };
const DEFAULT_GROUPING = "key";
const CACHE_TTL_S = 30;

let downloadError = null;

async function loadReport({ from, to, by = DEFAULT_GROUPING }) {
  try {
    return { report: await fetchJson("report", { from, to, by }) };
  } catch (error) {
    if (error.status !== 400) throw error;
    return { errorMessage: error.message };
  }
}

async function downloadCsv({ from, to, by }) {
  try {
    const href = URL.createObjectURL(await (await callApi("report.csv", { from, to, by })).blob());
    h("a", { href, download: `tierwise-${by}-${from}-${to}.csv` }).click();
    URL.revokeObjectURL(href);
    downloadError = null;
  } catch (error) {
    downloadError = error.message;
  }
  scheduleRender();
}

function renderPeriodForm(pageParams, report) {
  function onsubmit(event) {
    event.preventDefault();
    const { from, to } = event.target.elements;
    navigateTo({ ...pageParams, from: from.value, to: to.value });
  }
  const period = report ?? pageParams;
  const renderDateInput = (name, label) =>
    h("input", {
      type: "date",
      name,
      value: period[name],
      "aria-label": label,
      style: { width: "auto", flex: "none" },
    });
  // The key replaces the inputs when the period changes, since edited ones ignore `value`.
  return h(
    "form.actions",
    { onsubmit, "data-key": `${period.from} ${period.to}` },
    renderDateInput("from", "First day"),
    renderDateInput("to", "Last day"),
    h("button", "Show"),
    h(
      "button",
      {
        type: "button",
        onclick: () => navigateTo({ ...pageParams, from: "last month", to: "last month" }),
      },
      "Last month",
    ),
    report && h("button", { type: "button", onclick: () => downloadCsv(report) }, "Download CSV"),
  );
}

const renderGroupingLinks = (pageParams, current) =>
  h(
    "div.actions",
    h(
      "nav.segments",
      { "aria-label": "Group by" },
      Object.entries(GROUPINGS).map(([by, title]) =>
        h(
          "a",
          { href: buildHref({ ...pageParams, by }), "aria-current": by === current && "true" },
          title,
        ),
      ),
    ),
  );

const formatShare = (share) => (share === null ? "–" : formatPercent(share));

const renderTotals = (total) =>
  h(
    "section.card.metrics",
    renderMetric("Requests", formatCount(total.requests), "Through routes and to models"),
    renderMetric("Spend", formatUsd(total.spend_usd), `${formatUsd(total.audit_usd)} on audits`),
    renderMetric("Baseline", formatUsd(total.baseline_usd), "With the last tier alone"),
    renderMetric(
      "Net saving",
      formatUsd(total.net_saving_usd),
      `${formatShare(total.net_saving_share)} of the baseline`,
    ),
  );

const renderRows = ({ by, rows }) =>
  renderTable(
    [GROUPINGS[by], "Requests#", "Spend#", "Of which audits#", "Baseline#", "Net saving#", "Share#"],
    rows.map((row) => [
      row.route ? `${row.route}: ${row.name}` : row.name,
      formatCount(row.requests),
      ...[row.spend_usd, row.audit_usd, row.baseline_usd, row.net_saving_usd].map(formatUsd),
      formatShare(row.net_saving_share),
    ]),
  );

const renderReport = (report, pageParams) => [
  report.rows.length > 0 && renderTotals(report.total),
  renderCard(
    `${report.from} to ${report.to}`,
    report.notes.join(" "),
    renderGroupingLinks(pageParams, report.by),
    report.rows.length ? renderRows(report) : renderEmptyState("No requests in this period"),
  ),
];

export default {
  title: "Reports",
  load: loadReport,
  getCacheTtlS: () => CACHE_TTL_S,
  onLeave: () => (downloadError = null),
  render: ({ data: { report, errorMessage }, pageParams }) => [
    renderHeading(
      "Reports",
      "Spend and saving of all routes. Days are UTC, and both dates are included.",
      renderPeriodForm(pageParams, report),
    ),
    (errorMessage || downloadError) &&
      h("p.notice.bad", { role: "alert" }, errorMessage ?? downloadError),
    report && renderReport(report, pageParams),
  ].flat(),
};
