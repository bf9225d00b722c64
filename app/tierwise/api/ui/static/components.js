// Components shared by several views.

import { h } from "./dom.js";
import { formatCountWithNoun, formatInterval, formatPercent } from "./format.js";
import { buildHref } from "./navigation.js";

const KEYWORDS_BY_SEVERITY = {
  good: ["ok", "agree", "better", "certified", "resolved", "sighted", "accepted", "tier_recovered"],
  bad: ["breach", "disagree", "failed", "failing", "over tolerance", "tier_failing", "would_breach"],
  warn: [
    "blind",
    "inconclusive",
    "missing",
    "verdicts_missing",
    "noise_floor",
    "certificate_refused",
    "acceptance_dropped",
  ],
  info: ["learning", "pending", "label", "present"],
};

export const getSeverity = (keyword) =>
  Object.keys(KEYWORDS_BY_SEVERITY).find((name) => KEYWORDS_BY_SEVERITY[name].includes(keyword)) ??
  "neutral";

export const renderBadge = (keyword) =>
  h(`span.badge.${getSeverity(keyword)}`, keyword.replaceAll("_", " "));

export const renderCard = (title, description, ...body) =>
  h("section.card", h("header", h("h2", title), description && h("p", description)), body);

export const renderHeading = (title, description, ...actions) =>
  h("div.heading", h("div", h("h1", title), h("p", description)), h("div.actions", actions));

export const renderEmptyState = (title, ...body) => h("div.empty", h("h3", title), body);

export const renderDefinitionList = (rows) =>
  h(
    "dl.definition-list",
    rows.filter(Boolean).map(([name, value]) => h("div", h("dt", name), h("dd", value))),
  );

export const renderMetric = (title, value, note) =>
  h(
    "div.metric",
    h("h3", title),
    h(value ? "strong" : "strong.unknown", value || "–"),
    h("p", note),
  );

export const renderProgressBar = (label, value, max) =>
  h("progress", { value, max, "aria-label": label });

export function renderWorkloadLink({ route, workload }, routes) {
  const { workloads } = routes.find(({ name }) => name === route)?.status ?? {};
  const href = buildHref({ view: "workloads", route, search: workload });
  return h("a", { href }, h("bdi", workloads?.[workload]?.name ?? workload));
}

/** A title that ends in `#` marks a numeric column. */
export function renderTable(titles, rows) {
  const renderCell = (tag, column, content) =>
    h(titles[column].endsWith("#") ? `${tag}.number` : tag, content);
  const head = h(
    "tr",
    titles.map((title, column) => renderCell("th", column, title.replace(/#$/, ""))),
  );
  const body = rows.map((row) =>
    h(
      "tr",
      row.map((content, column) => renderCell("td", column, content)),
    ),
  );
  return h("div.table", h("table", h("thead", head), h("tbody", body)));
}

/** Renders untrusted user or model text. */
export const renderTextBlock = (title, ...text) =>
  h("div.text-block", h("h3", title), h("pre", text));

/** Shows the user's latest message and the last turn, and collapses the other turns. */
export function renderConversation(turns) {
  const blocks = turns.map((turn) => renderTextBlock(turn.role.replaceAll("_", " "), turn.text));
  const renderCollapsed = (title, noun, hidden) =>
    hidden.length > 0 &&
    h("details", h("summary", `${title}: ${formatCountWithNoun(hidden.length, noun)}`), hidden);
  const userIndex = turns.findLastIndex(({ role }) => role === "user");
  const questionIndex = userIndex < 0 ? turns.length - 1 : userIndex;
  const laterBlocks = blocks.slice(questionIndex + 1);
  return [
    renderCollapsed("Context", "earlier part", blocks.slice(0, questionIndex)),
    blocks[questionIndex],
    renderCollapsed("Since then", "turn", laterBlocks.slice(0, -1)),
    laterBlocks.at(-1),
  ];
}

export function renderTrueError(error, placeholder) {
  if (!error) return renderMetric("True error", null, placeholder);
  const staleNote = error.current ? "" : ", drawn before the route last changed";
  const note = [
    `95% interval ${formatInterval(error)}`,
    h("br"),
    `From ${formatCountWithNoun(error.labels, "blind label")}${staleNote}`,
  ];
  return renderMetric("True error", formatPercent(error.estimate), note);
}
