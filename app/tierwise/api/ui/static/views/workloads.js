// A route's workloads: who serves each, what it saves, and why the others save nothing.

import { h } from "../dom.js";
import {
  formatCount,
  formatCountWithNoun,
  formatInterval,
  formatPercent,
  formatUsd,
  hasDistinctBounds,
  sum,
} from "../format.js";
import { getSeverity, renderBadge, renderEmptyState, renderProgressBar } from "../components.js";
import { buildHref, navigateTo } from "../navigation.js";
import { renderFirstRequestHint, renderRouteMetrics, renderTierList } from "./route-status.js";

const MAX_GROUP_SIZE = 10; // until `expanded` names the group
const MIN_SEARCHABLE_COUNT = 8;
const ATTENTION_STATES = ["breach", "blind", "over tolerance"];
const LAST_TIER_STATES = ["learning", "bypassed"];

function getGroupKey({ state }) {
  if (ATTENTION_STATES.includes(state)) return "attention";
  return LAST_TIER_STATES.includes(state) ? "last" : "cheap";
}

const getGroupTitles = ({ tiers, status }) => ({
  attention: "Need attention",
  cheap: status.mode === "serve" ? "On a cheap tier" : "Would run on a cheap tier",
  last: `On ${tiers.at(-1)}, and why`,
});

/** Returns the workloads by urgency, then by descending baseline cost. */
function listWorkloads({ status, explanations }) {
  const getRank = ({ state }) => [...ATTENTION_STATES, state].indexOf(state);
  return Object.entries(status.workloads)
    .map(([id, workload]) => ({ id, ...workload, ...explanations[id] }))
    .sort((a, b) => getRank(a) - getRank(b) || b.baseline_usd - a.baseline_usd);
}

function filterWorkloads(workloads, search = "") {
  const exactMatch = workloads.find(({ id }) => id === search);
  const matchesSearch = (text) => text?.toLowerCase().includes(search.toLowerCase());
  return exactMatch
    ? [exactMatch]
    : workloads.filter(({ id, name, excerpt }) => [id, name, excerpt].some(matchesSearch));
}

const getBillShare = (workloads, { cost_usd: { top_tier_only: totalUsd } }) =>
  totalUsd ? sum(workloads.map((workload) => workload.baseline_usd)) / totalUsd : 0;

const renderField = (title, value, ...notes) =>
  h(
    "div",
    h("dt", title),
    h("dd", h(value ? "b" : "b.unknown", value || "–"), notes.map((note) => note && h("p", note))),
  );

function renderServingTier({ state, candidates, served_by: servedBy }, { tiers, status }) {
  const counts = new Map(Object.entries(servedBy).sort((a, b) => b[1] - a[1]));
  const total = sum([...counts.values()]);
  let names = candidates.filter((c) => c.status === "certified").map(({ tier }) => tier);
  const isRetreating = state === "breach" && status.on_breach === "retreat";
  if (status.mode !== "serve" || isRetreating || LAST_TIER_STATES.includes(state))
    names = [tiers.at(-1)];
  else if (!names.length) names = [...counts.keys()].slice(0, 1);
  const share = sum(names.map((name) => counts.get(name) ?? 0)) / total;
  return renderField(
    "Served by",
    names.join(" + "),
    total > 0 && `${formatPercent(share)} so far`,
  );
}

function renderRates({ regression: rates }, metric) {
  const renderRate = (title, field, prefix = "") =>
    renderField(
      title,
      rates && formatPercent(rates[field]),
      rates && formatInterval({ low: rates[`${prefix}low`], high: rates[`${prefix}high`] }),
    );
  if (metric === "disagreement") return renderRate("Disagreement", "estimate");
  return [
    renderRate("Worse", "worse", "worse_"),
    renderRate("Better", "better", "better_"),
    renderRate("Regression", "estimate"),
  ];
}

function renderWorkload(workload, route) {
  const { id, name, state, excerpt, reason, net_saving: saving, sentences } = workload;
  const billShare = getBillShare([workload], route.status);
  const isSaving = getGroupKey(workload) === "cheap";
  const candidateList =
    sentences.length > 0 &&
    h(
      "ul.candidates",
      sentences.map((sentence) => h("li", sentence)),
    );
  const disagreementsLink = h(
    "a",
    { href: buildHref({ view: "disagreements", route: route.name, workload: id }) },
    "Disagreements",
  );
  return h(
    "article.workload",
    { "data-key": id },
    h(
      "header",
      h("h3", h("bdi", name), renderBadge(state)),
      excerpt && h("p.excerpt", { title: excerpt }, excerpt),
      h("div.links", `${formatCountWithNoun(workload.requests, "request")} · `, disagreementsLink),
    ),
    h(
      "dl.fields",
      renderField("Share of bill", formatPercent(billShare), [
        formatUsd(workload.baseline_usd),
        renderProgressBar("Share of bill", billShare, 1),
      ]),
      renderServingTier(workload, route),
      renderField(
        "Net saving",
        saving.share !== null && formatPercent(saving.share),
        hasDistinctBounds(saving) ? formatInterval(saving) : formatUsd(saving.usd),
      ),
      renderRates(workload, route.metric),
    ),
    h(
      "div.explanation",
      h("p", reason),
      candidateList &&
        (isSaving ? h("details", h("summary", "Candidates"), candidateList) : candidateList),
    ),
  );
}

function renderGroup(key, title, workloads, route, pageParams) {
  const visibleCount = pageParams.expanded === key ? Infinity : MAX_GROUP_SIZE;
  const billShare = formatPercent(getBillShare(workloads, route.status));
  return h(
    "section.card.workloads",
    { "data-key": key },
    h(
      "header",
      h("h2", title),
      h("p", `${formatCountWithNoun(workloads.length, "workload")}, ${billShare} of the bill`),
    ),
    workloads.slice(0, visibleCount).map((workload) => renderWorkload(workload, route)),
    workloads.length > visibleCount &&
      h(
        "a.button",
        { href: buildHref({ ...pageParams, expanded: key }) },
        `Show ${formatCount(workloads.length - visibleCount)} more`,
      ),
  );
}

function renderSearchForm(pageParams) {
  const onsubmit = (event) => {
    event.preventDefault();
    navigateTo({ ...pageParams, search: event.target.elements.search.value.trim() });
  };
  return h(
    "form.actions",
    { onsubmit, role: "search", "data-key": pageParams.search },
    h("input", {
      name: "search",
      value: pageParams.search,
      placeholder: "Name or prompt text",
      "aria-label": "Workload name or prompt text",
      autocomplete: "off",
    }),
    h("button", "Find"),
    pageParams.search &&
      h("a", { href: buildHref({ ...pageParams, search: null }) }, "Show all workloads"),
  );
}

function renderGroups(workloads, route, pageParams) {
  const matches = filterWorkloads(workloads, pageParams.search);
  if (!matches.length) return h("section.card", renderEmptyState("No workload matches"));
  const groups = Object.groupBy(matches, getGroupKey);
  return [
    Object.entries(getGroupTitles(route)).map(
      ([key, title]) => groups[key] && renderGroup(key, title, groups[key], route, pageParams),
    ),
    h(
      "p.muted",
      "Ranges are 95% intervals. ",
      route.metric === "regression" &&
        "Worse and better compare audited cheap responses with the reference; regression is their difference. ",
      "Net saving includes the cost of learning and audits.",
    ),
  ];
}

function renderNoWorkloads({ name, tiers, status }) {
  if (!status.requests) return renderFirstRequestHint(name);
  const cause =
    tiers.length > 1
      ? "Workloads appear here as their prompts recur."
      : "A route with one tier has no cheaper model to test. Add one to its tiers.";
  return h("section.card", renderEmptyState("No workloads", h("p", cause)));
}

export default {
  title: "Workloads",
  render({ route, pageParams }) {
    const workloads = listWorkloads(route);
    const isSearchable = workloads.length >= MIN_SEARCHABLE_COUNT || Boolean(pageParams.search);
    const severity = getSeverity(route.state);
    return [
      h(
        "div.route-status",
        h(
          "div.heading",
          h("h1", route.name, renderBadge(route.state), renderTierList(route)),
          isSearchable && renderSearchForm(pageParams),
        ),
        h("p.opening", route.opening),
        ["bad", "warn"].includes(severity) && h(`p.notice.${severity}`, route.sentence),
      ),
      h("section.card.metrics", renderRouteMetrics(route)),
      workloads.length ? renderGroups(workloads, route, pageParams) : renderNoWorkloads(route),
    ];
  },
};
