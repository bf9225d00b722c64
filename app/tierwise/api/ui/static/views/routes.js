import { h } from "../dom.js";
import { renderBadge, renderEmptyState, renderHeading } from "../components.js";
import { buildHref } from "../navigation.js";
import { renderTierList, renderRouteMetrics, renderLearningProgress } from "./route-status.js";

const renderRouteCard = (route) =>
  h(
    "section.card.route",
    h(
      "div.route-status",
      h(
        "h2",
        h("a", { href: buildHref({ view: "workloads", route: route.name }) }, route.name),
        renderBadge(route.state),
        renderTierList(route),
      ),
      h("p.headline", route.sentence),
      renderLearningProgress(route.status),
    ),
    h("div.metrics", renderRouteMetrics(route)),
  );

export default {
  title: "All routes",
  isGlobal: true,
  render: ({ routes }) => [
    renderHeading("All routes", "Those that need attention come first."),
    routes.map(renderRouteCard),
    !routes.length &&
      h(
        "section.card",
        renderEmptyState(
          "No routes are configured",
          h(
            "p",
            "Add one under ",
            h("code", "routes"),
            " in tierwise.yaml, with its tiers and a tolerance.",
          ),
        ),
      ),
  ],
};
