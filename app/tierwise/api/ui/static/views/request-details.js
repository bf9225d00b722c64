// The details of one request: attempts, audit result, stored text and upstream calls.

import { h } from "../dom.js";
import {
  formatCount,
  formatUsd,
  formatLatency,
  formatTimestamp,
  formatPercent,
  formatScore,
} from "../format.js";
import {
  renderBadge,
  renderCard,
  renderMetric,
  renderTable,
  renderWorkloadLink,
  getSeverity,
} from "../components.js";
import { listComparisons, renderResponses } from "./disagreements.js";

function renderScore({ score: value, threshold }) {
  if (value === undefined || threshold === undefined) return null;
  // Use full precision if rounding would make the score equal the threshold.
  const formatValue = formatScore(value) === formatScore(threshold) ? String : formatScore;
  return h(
    "p",
    `It scored ${formatValue(value)} against a threshold of ${formatValue(threshold)}.`,
  );
}

const renderStep = (keyword, title, ...body) =>
  h(`li.${getSeverity(keyword)}`, h("h3", title, renderBadge(keyword)), body);

function renderSteps(details) {
  const { request, audit, feedback } = details;
  const { attempts, repeats } = request.story;
  const attemptSteps = attempts.map((attempt, index) =>
    index === attempts.length - 1 && !request.cheap
      ? renderStep(
          request.ending,
          attempt.tier,
          h("p", `The last tier, asked for the reason: ${attempt.reason.replaceAll("_", " ")}.`),
        )
      : renderStep(
          attempt.reason,
          attempt.tier,
          renderScore(attempt),
          attempt.reasons?.map((reason) => h("p", reason)),
        ),
  );
  const probabilityText = `at a chance of ${formatPercent(request.audit_probability)}`;
  return h(
    "ol.steps",
    repeats &&
      renderStep(
        "cached",
        request.tier,
        h("p", `The answer to ${repeats.request_id}, which cost ${formatUsd(repeats.cost_usd)}.`),
      ),
    attemptSteps.length ? attemptSteps : !repeats && renderStep(request.ending, "No decision"),
    audit
      ? renderStep(
          audit.result,
          "Audit",
          h("p", `Drawn ${probabilityText}, for ${formatUsd(audit.cost_usd)}.`),
          audit.reason && !listComparisons(details).length && h("p", audit.reason),
        )
      : renderStep(
          "not drawn",
          "Audit",
          h(
            "p",
            request.audit_probability ? `Passed over ${probabilityText}.` : "It was not eligible.",
          ),
        ),
    feedback !== null && renderStep(feedback ? "correct" : "wrong", "Its client's feedback"),
  );
}

const renderCallTable = (calls) =>
  renderTable(
    ["Model", "Purpose", "Tokens in#", "Cached#", "Tokens out#", "Time#", "Cost#"],
    calls.map((call) => [
      call.model,
      [
        call.purpose,
        call.failure && ` (failed: ${call.failure})`,
        call.usage.estimated && " (tokens estimated)",
      ],
      ...["prompt", "cached", "completion"].map((kind) => formatCount(call.usage[kind] ?? 0)),
      formatLatency(call.latency_s),
      formatUsd(call.cost_usd),
    ]),
  );

const renderStoredText = (details) =>
  details.texts
    ? renderResponses(details)
    : h("p.muted", "Text is stored only for requests that were drawn for an audit, and it expires.");

export function renderRequestDetails(details, routes) {
  const { request } = details;
  const origin = [
    `Route ${request.route}`,
    `${request.api} API`,
    request.client && `key ${request.client}`,
    request.request_group && `group ${request.request_group}`,
  ];
  return [
    h(
      "section.card.metrics",
      renderMetric(
        request.ending === "served" ? "Served by" : "Result",
        request.ending === "served" ? request.tier : request.ending,
        [
          origin.filter(Boolean).join(", "),
          request.workload && [", workload ", renderWorkloadLink(request, routes)],
        ],
      ),
      renderMetric(
        "Cost",
        formatUsd(request.cost_usd),
        `Baseline cost: ${formatUsd(request.top_tier_usd)}`,
      ),
      renderMetric("Time", formatLatency(request.latency_s), formatTimestamp(request.at)),
    ),
    details.failures.length > 0 &&
      renderCard(
        "Failures and retries",
        null,
        h(
          "ol.notes.failures",
          details.failures.map((failure) => h("li", failure)),
        ),
      ),
    renderCard("Attempts and audit", h("code", request.id), renderSteps(details)),
    h(
      "section.card.request",
      h("header", h("h2", "Conversation and responses")),
      renderStoredText(details),
    ),
    request.story.calls.length > 0 &&
      renderCard("Calls made while serving", null, renderCallTable(request.story.calls)),
  ];
}
