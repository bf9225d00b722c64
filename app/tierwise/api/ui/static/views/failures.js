// The recent failure rates of a route's requests and of its models' calls.

import { h } from "../dom.js";
import { formatCount, formatTimestamp, formatPercent } from "../format.js";
import { renderBadge, renderCard, renderTable } from "../components.js";

function renderError(error) {
  if (!error) return null;
  return h(
    "div.upstream-error",
    h("code", error.code),
    error.message && ` ${error.message}`,
    h("p.muted", `${error.model}, ${formatTimestamp(error.at)}`),
  );
}

const renderRow = (subject, { rate, failed, count: total, rejected, failing, last_error }) => [
  [subject, " ", failing && renderBadge("failing")],
  rate === null ? "–" : formatPercent(rate),
  `${formatCount(failed)} of ${formatCount(total)}`,
  formatCount(rejected),
  renderError(last_error),
];

/** Returns null while no recent request or call has failed. */
export function renderFailures({ recent_failures: { requests, calls } }) {
  const callRates = Object.entries(calls).flatMap(([model, rates]) =>
    Object.entries(rates).map(([purpose, rate]) => [
      `${model}: ${purpose.replaceAll("_", " ")}`,
      rate,
    ]),
  );
  const failedCalls = callRates.filter(([, rate]) => rate.failed);
  if (!failedCalls.length && !requests.failed && !requests.rejected) return null;
  return renderCard(
    "Recent failures",
    "Requests rejected as invalid or over budget are not in a rate. […] marks redacted text.",
    renderTable(
      ["Requests and calls", "Failure rate#", "Failed#", "Rejected#", "Latest upstream error"],
      [["Requests", requests], ...failedCalls].map(([subject, rate]) => renderRow(subject, rate)),
    ),
  );
}
