import { h } from "../dom.js";
import { renderEmptyState } from "../components.js";
import { buildHref, getPageParams } from "../navigation.js";

export default {
  title: "Unknown route",
  render: () =>
    h(
      "section.card",
      { role: "alert" },
      renderEmptyState(
        `There is no route “${getPageParams().route}”`,
        h("p", "It may have been renamed or removed."),
        h("a.button", { href: buildHref({ view: "routes" }) }, "Show all routes"),
      ),
    ),
};
