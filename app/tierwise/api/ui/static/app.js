// Polls the data of the view that the URL fragment names, and renders it.
//
// A view defines `title` and `render`. Optional: `load` with `getCacheTtlS` (how long its data is
// reused), `getShortcuts`, `onLeave` and `isGlobal` (it needs no route). `TABS` lists the views.

import { adminKey, fetchJson, ApiError } from "./api.js";
import { h, patchChildren } from "./dom.js";
import { renderSignInForm, renderHeader } from "./layout.js";
import { getPageParams } from "./navigation.js";
import disagreements from "./views/disagreements.js";
import labeling from "./views/labeling.js";
import overview from "./views/overview.js";
import reports from "./views/reports.js";
import requests from "./views/requests.js";
import routes from "./views/routes.js";
import scores from "./views/scores.js";
import unknownRoute from "./views/unknown-route.js";
import workloads from "./views/workloads.js";

const TABS = { workloads, overview, scores, disagreements, requests, labelling: labeling, reports, routes };
const VIEWS = { ...TABS, unknownRoute };
const POLL_MS = 2000;
const STALE_AFTER_MS = 4000;

const scrollPositions = new Map(); // by page key

let routeList = null; // every route's status
let currentPage = null; // page parameters and their data, replaced together
let loadError = null;
let authFailure = null;
let hasNavigated = true; // the URL has changed since `currentPage` was loaded
let latestRefreshId = 0;
let refreshTimer; // of the next refresh, or of the current one becoming overdue

function resolvePage(requested, allRoutes) {
  const route = requested.route
    ? allRoutes.find(({ name }) => name === requested.route)
    : allRoutes[0];
  let view = allRoutes.length === 1 || requested.route ? "workloads" : "routes";
  if (Object.hasOwn(TABS, requested.view)) view = requested.view;
  if (!route && !VIEWS[view].isGlobal) view = requested.route ? "unknownRoute" : "routes";
  return [{ ...requested, view, route: route?.name }, route];
}

async function loadPage(latestRouteList) {
  const [pageParams, route] = resolvePage(getPageParams(), latestRouteList.routes);
  const view = VIEWS[pageParams.view];
  const isSamePage = !hasNavigated && currentPage.pageParams.route === pageParams.route;
  if (
    isSamePage &&
    view.load &&
    Date.now() - currentPage.loadedAtMs < 1000 * view.getCacheTtlS(currentPage.data)
  )
    return { ...currentPage, route };
  return { pageParams, route, data: await view.load?.(pageParams, route), loadedAtMs: Date.now() };
}

async function refreshPage() {
  const refreshId = ++latestRefreshId;
  clearTimeout(refreshTimer);
  refreshTimer = setTimeout(() => {
    setLoadError("The proxy is not responding.");
    renderApp();
  }, STALE_AFTER_MS);
  const before = currentPage?.pageParams;
  try {
    const latestRouteList = await fetchJson("routes");
    if (refreshId !== latestRefreshId) return;
    [routeList, authFailure] = [latestRouteList, null];
    const loaded = await loadPage(latestRouteList);
    if (refreshId !== latestRefreshId) return;
    [currentPage, hasNavigated, loadError] = [loaded, false, null];
  } catch (error) {
    if (!(error instanceof ApiError)) throw error;
    if (refreshId !== latestRefreshId) return;
    if (error.status === 401) return requireSignIn(error);
    setLoadError(error.message);
  }
  clearTimeout(refreshTimer);
  const hasPageChanged = before && getPageKey(before) !== getPageKey(currentPage.pageParams);
  if (hasPageChanged) {
    scrollPositions.set(getPageKey(before), scrollY);
    VIEWS[before.view].onLeave?.();
  }
  renderApp();
  if (hasPageChanged) scrollTo(0, scrollPositions.get(getPageKey(currentPage.pageParams)) ?? 0);
  if (!document.hidden) refreshTimer = setTimeout(refreshPage, POLL_MS);
}

function setLoadError(message) {
  loadError = message;
  if (authFailure) authFailure = { message };
}

function requireSignIn(error) {
  clearTimeout(refreshTimer);
  authFailure = { message: adminKey.get() && error.message };
  [routeList, currentPage, hasNavigated] = [null, null, true];
  adminKey.clear();
  renderApp();
  document.querySelector("input").focus();
  document.querySelector("input").select();
}

const getPageKey = ({ view, route, id, before, workload }) =>
  JSON.stringify([view, route, id, before, workload]);

function renderApp() {
  const app = document.getElementById("app");
  if (authFailure) return patchChildren(app, [renderSignInForm(authFailure.message, refreshPage)]);
  const pageParams =
    currentPage?.pageParams ?? resolvePage(getPageParams(), routeList?.routes ?? [])[0];
  const view = routeList ? VIEWS[pageParams.view] : {};
  const hasBreach = routeList?.routes.some(({ status }) => status.state === "breach");
  document.title = [
    hasBreach && "Breach",
    view.title,
    routeList?.simulated && "simulated",
    "tierwise",
  ]
    .filter(Boolean)
    .join(" · ");
  patchChildren(app, [
    renderHeader({ routeList, pageParams, views: TABS, loadError }),
    h(
      "div.banners",
      routeList?.simulated &&
        h("p.info", h("b", "Simulated data."), " No real model is behind these figures."),
      loadError &&
        h(
          "p.bad",
          { role: "alert" },
          h("b", loadError),
          currentPage && " These are the last figures that loaded.",
          " Trying again…",
        ),
    ),
    h(
      "main",
      { "data-key": getPageKey(pageParams) },
      currentPage && view.render({ ...currentPage, routes: routeList.routes }),
    ),
  ]);
}

function handleShortcut(event) {
  if (event.repeat || event.ctrlKey || event.metaKey || event.altKey) return;
  if (!currentPage || hasNavigated || event.target.matches("input:not([type=file]), select"))
    return;
  VIEWS[currentPage.pageParams.view].getShortcuts?.(currentPage)[event.key.toLowerCase()]?.();
}

history.scrollRestoration = "manual";
addEventListener("hashchange", () => {
  hasNavigated = true;
  refreshPage();
});
addEventListener("render", renderApp);
addEventListener("keydown", handleShortcut);
document.addEventListener(
  "visibilitychange",
  () => document.hidden || authFailure || refreshPage(),
);
refreshPage();
