import { fetchJson } from "../api.js";
import { computeSegments, renderSegments } from "../diff.js";
import { h } from "../dom.js";
import { formatCount, formatTimestamp, formatScore } from "../format.js";
import {
  renderConversation,
  renderEmptyState,
  renderHeading,
  renderTextBlock,
  renderWorkloadLink,
} from "../components.js";
import { navigateTo, buildHref } from "../navigation.js";

const segmentCache = new WeakMap(); // by `texts`, which every poll renders again, then by tier

/** Returns the segments of the response of `tier`, then those of each reference. */
function getSegments(texts, tier) {
  if (!segmentCache.has(texts)) segmentCache.set(texts, new Map());
  const segmentsByTier = segmentCache.get(texts);
  if (!segmentsByTier.has(tier)) {
    const [response, references] = [texts.answers[tier] ?? "", Object.values(texts.references)];
    segmentsByTier.set(tier, [
      computeSegments(response, references[0] ?? ""),
      ...references.map((reference) => computeSegments(reference, response)),
    ]);
  }
  return segmentsByTier.get(tier);
}

/** Renders the response of `tier` beside each reference response, with the verdict's reason. */
function renderComparison(texts, { tier, title, reasonLabel, reason }) {
  const [cheapSegments, ...referenceSegments] = getSegments(texts, tier);
  return [
    h(
      "div.side-by-side",
      h("div.cheap", renderTextBlock([title, h("code", tier)], renderSegments(cheapSegments))),
      Object.keys(texts.references).map((model, index) =>
        h(
          "div.reference",
          renderTextBlock(["Reference", h("code", model)], renderSegments(referenceSegments[index])),
        ),
      ),
    ),
    h("p.reason", h("b", reasonLabel), reason && [": ", h("bdi", reason)]),
  ];
}

/** Returns the audited response, then each training draft that was worse or better. */
export function listComparisons({ audit, texts, drafts }) {
  if (!texts || !Object.keys(texts.references).length) return [];
  const comparisons = drafts.map(({ tier, verdict, reason }) => ({
    tier,
    title: "Draft, not served",
    reasonLabel: verdict === "better" ? "Better" : "Worse",
    reason,
  }));
  if (!audit?.tier) return comparisons;
  const reasonLabel = audit.by === "judge" ? "The judge" : `Decided by the ${audit.by} rule`;
  const { tier, reason } = audit;
  return [{ tier, title: "Cheap response", reasonLabel, reason }, ...comparisons];
}

/** Renders the conversation, the responses that no comparison shows, and the comparisons. */
export function renderResponses(details) {
  const { request, texts } = details;
  const comparisons = listComparisons(details);
  const isCompared = (tier) =>
    comparisons.some((comparison) => comparison.tier === tier) ||
    (comparisons.length > 0 && texts.references[tier] === texts.answers[tier]);
  const otherResponses = Object.entries(texts.answers).filter(([tier]) => !isCompared(tier));
  return [
    renderConversation(texts.conversation),
    otherResponses.length > 0 &&
      h(
        "div.side-by-side",
        otherResponses.map(([tier, text]) =>
          renderTextBlock([tier === request.tier ? "Served" : "Draft", h("code", tier)], text),
        ),
      ),
    comparisons.map((comparison) => renderComparison(texts, comparison)),
  ];
}

function renderDisagreementCard(details, routes) {
  const { request, audit, texts, drafts } = details;
  const origin = drafts.length ? "Found while learning" : "Found while retesting a gate";
  return h(
    "article.card.request",
    { "data-key": request.id },
    h(
      "header.card-header",
      h("time", formatTimestamp(request.at)),
      request.workload && h("span", renderWorkloadLink(request, routes)),
      audit.score !== null && h("span", `Score ${formatScore(audit.score)}`),
      request.tier !== audit.tier && h("span", audit.tier ? "Observed, not served" : origin),
      h(
        "a",
        { href: buildHref({ view: "requests", route: request.route, id: request.id }) },
        "Request details",
      ),
    ),
    texts ? renderResponses(details) : h("p.muted", "Its text has expired."),
  );
}

/** A workload with no name of its own is recognized by the start of its prompt. */
const formatWorkloadLabel = (id, { name = id, excerpt } = {}) =>
  name === id && excerpt ? `${id}: ${[...excerpt].slice(0, 40).join("")}…` : name;

function renderWorkloadSelect({ workloads }, pageParams) {
  const { workload: selectedId = "" } = pageParams;
  const ids = new Set(["", ...Object.keys(workloads), selectedId]);
  return h(
    "select",
    {
      "aria-label": "Workload",
      onchange: ({ target }) => navigateTo({ ...pageParams, before: null, workload: target.value }),
    },
    // Sorted by id, so that an open list does not change order with the workloads' costs.
    [...ids]
      .sort()
      .map((id) =>
        h(
          "option",
          { value: id, selected: id === selectedId && "" },
          id ? formatWorkloadLabel(id, workloads[id]) : "All workloads",
        ),
      ),
  );
}

const countWorse = ({ audits }) => audits.disagreed - audits.better;

export default {
  title: "Disagreements",
  load: async ({ route, before, workload }, { status }) => ({
    ...(await fetchJson("disagreements", { route, before, workload })),
    loadedCount: countWorse(status),
  }),
  // A non-empty list is not reloaded, so that it does not shift while the user reads it.
  getCacheTtlS: ({ cases }) => (cases.length ? Infinity : 0),
  render({ data: { cases, older, loadedCount }, route, routes, pageParams }) {
    const newestPageParams = { ...pageParams, before: null };
    const newCount = pageParams.workload ? 0 : countWorse(route.status) - loadedCount;
    return [
      renderHeading(
        "Disagreements",
        route.metric === "regression"
          ? "Cheap responses and training drafts that were judged worse than the reference's, or in conflict with it. Newest first."
          : "Cheap responses and training drafts that the reference disagreed with, newest first. Either one may be the wrong one.",
        renderWorkloadSelect(route.status, pageParams),
        newCount > 0 &&
          h(
            "button.primary",
            { onclick: () => navigateTo(newestPageParams) },
            `Show ${formatCount(newCount)} new`,
          ),
      ),
      cases.map((details) => renderDisagreementCard(details, routes)),
      !cases.length &&
        h(
          "section.card",
          renderEmptyState(
            pageParams.before ? "No older disagreements" : "No disagreements",
            h("p", "When an audit finds one, both answers appear here with the reason."),
          ),
        ),
      h(
        "nav.actions",
        { "aria-label": "Pages" },
        pageParams.before && h("a.button", { href: buildHref(newestPageParams) }, "Newest"),
        older && h("a.button", { href: buildHref({ ...pageParams, before: older }) }, "Older"),
      ),
    ];
  },
};
