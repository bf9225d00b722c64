// Route status components, shared by the route list and the overview.

import { h } from "../dom.js";
import {
  formatCount,
  formatCountWithNoun,
  formatUsd,
  formatInterval,
  formatPercent,
  hasDistinctBounds,
  sum,
} from "../format.js";
import { renderEmptyState, renderMetric, renderProgressBar } from "../components.js";
import { getMetricTitle } from "../loss.js";

export const renderTierList = ({ tiers, status: { mode } }) =>
  h("span.tier-list", tiers.join(" → "), mode !== "serve" && ` (mode: ${mode})`);

export function renderLearningProgress({ learning }) {
  if (!learning || learning.labels_needed === null) return null;
  const { labels, labels_needed, version, stage, cost_usd } = learning;
  const goal =
    stage === "probing" ? "the next probe" : version ? "a better certificate" : "a certificate";
  const remainingText = labels_needed
    ? `about ${formatCount(labels_needed)} more for ${goal}`
    : "fitting a gate";
  return h(
    "div.learning",
    renderProgressBar("Learning progress", labels, labels + labels_needed),
    h(
      "p",
      h("b", formatCountWithNoun(labels, "training example")),
      `, ${remainingText}. Learning has cost ${formatUsd(cost_usd)}.`,
    ),
  );
}

export function renderFirstRequestHint(name) {
  const body = JSON.stringify({ model: name, messages: [{ role: "user", content: "Hello" }] });
  const command = [
    `curl ${new URL("v1/chat/completions", location.href)}`,
    '-H "Authorization: Bearer $TIERWISE_API_KEY"',
    "-H 'Content-Type: application/json'",
    `-d '${body}'`,
  ];
  return h(
    "section.card",
    renderEmptyState(
      "Waiting for the first request",
      h("p", "Point a client at this proxy and name the route as its model."),
      h("pre", command.join(" \\\n  ")),
    ),
  );
}

function describeMissingVerdicts({ learning, served_cheaply: cheapCount }) {
  if (!learning?.labels || cheapCount) return "No cheap response has been audited";
  return `Nothing served cheaply yet; ${formatCountWithNoun(learning.labels, "training example")} compared`;
}

export function renderLossMetric(status, metric) {
  const { regression, disagreement, tolerance } = status;
  const [title, toleranceLabel] = [getMetricTitle(metric), `Tolerance ${formatPercent(tolerance)}`];
  if (!regression)
    return renderMetric(title, null, [describeMissingVerdicts(status), h("br"), toleranceLabel]);
  const { estimate, worse, better } = regression;
  return renderMetric(title, formatPercent(estimate), [
    metric === "regression" && [
      `${formatPercent(worse)} worse, ${formatPercent(better)} better`,
      h("br"),
    ],
    `95% interval ${formatInterval(regression)}`,
    h("br"),
    `${toleranceLabel}, ${formatCountWithNoun(disagreement.verdicts, "audit")}`,
  ]);
}

export function renderRouteMetrics({ status, tiers, metric }) {
  const { net_saving: saving, cost_usd: cost, served_cheaply: cheapCount } = status;
  const total = sum(Object.values(status.served_by));
  const share =
    saving.share === null
      ? "Nothing spent yet"
      : `${formatPercent(saving.share)} of ${formatUsd(cost.top_tier_only)} for ${tiers.at(-1)} alone`;
  const bounds = hasDistinctBounds(saving) && [h("br"), `95% interval ${formatInterval(saving)}`];
  return [
    renderMetric("Net saving", total > 0 && formatUsd(saving.usd), [share, bounds]),
    renderMetric(
      "Served cheaply",
      total > 0 && formatPercent(cheapCount / total),
      total
        ? `${formatCount(cheapCount)} of ${formatCountWithNoun(total, "answer")}`
        : "No answers yet",
    ),
    renderLossMetric(status, metric),
  ];
}
