import { fetchJson } from "../api.js";
import { h } from "../dom.js";
import { formatUsd, formatLatency, formatTimestamp, formatScore } from "../format.js";
import { renderBadge, renderEmptyState, renderHeading, renderTable } from "../components.js";
import { navigateTo, buildHref } from "../navigation.js";
import { renderRequestDetails } from "./request-details.js";

function renderSearchForm(pageParams) {
  const onsubmit = (event) => {
    event.preventDefault();
    navigateTo({ ...pageParams, id: event.target.elements.request.value.trim() });
  };
  return h(
    "form.actions",
    { onsubmit, role: "search" },
    h("input", {
      name: "request",
      value: pageParams.id,
      placeholder: "x-tierwise-id",
      "aria-label": "Request id",
      spellcheck: "false",
      autocomplete: "off",
    }),
    h("button", "Find"),
  );
}

const renderRequestTable = (entries, pageParams) =>
  renderTable(
    ["Time", "Tier", "Reason", "Score#", "Latency#", "Cost#"],
    entries.map((entry) => [
      h("a", { href: buildHref({ ...pageParams, id: entry.id }) }, formatTimestamp(entry.at)),
      entry.tier ?? "–",
      renderBadge(entry.ending === "served" ? entry.reason : entry.ending),
      entry.score === null ? "–" : formatScore(entry.score),
      formatLatency(entry.latency_s),
      formatUsd(entry.cost_usd),
    ]),
  );

async function fetchRequestDetails(id) {
  try {
    return { details: await fetchJson("request", { id }) };
  } catch (error) {
    if (error.status !== 404) throw error;
    return { notFoundMessage: error.message };
  }
}

export default {
  title: "Requests",
  load: async ({ route, id }) =>
    id ? fetchRequestDetails(id) : { entries: await fetchJson("requests", { route }) },
  // The list is not reloaded while it is hovered or focused.
  getCacheTtlS: ({ entries }) =>
    entries && document.querySelector("tbody:hover, tbody:focus-within") ? Infinity : 0,
  render: ({ data: { entries, details, notFoundMessage }, routes, pageParams }) => [
    entries
      ? renderHeading(
          "Requests",
          "The latest on this route. Open one, or find any by its id.",
          renderSearchForm(pageParams),
        )
      : renderHeading(
          "Request details",
          h("a", { href: buildHref({ ...pageParams, id: null }) }, "Back to the latest requests"),
          renderSearchForm(pageParams),
        ),
    details && renderRequestDetails(details, routes),
    notFoundMessage && h("section.card", renderEmptyState("Not found", h("p", notFoundMessage))),
    entries &&
      h(
        "section.card",
        entries.length
          ? renderRequestTable(entries, pageParams)
          : renderEmptyState(
              "No recent requests",
              h(
                "p",
                "This route had none of the proxy's last 5,000. An older one can be found by its id.",
              ),
            ),
      ),
  ],
};
