// The page header and the sign-in form.

import { adminKey } from "./api.js";
import { h, scheduleRender } from "./dom.js";
import { navigateTo, buildHref } from "./navigation.js";

const THEME_STORAGE_KEY = "tierwise.theme";
const root = document.documentElement;
root.style.colorScheme = localStorage.getItem(THEME_STORAGE_KEY) ?? "";

function renderThemeButton() {
  const systemTheme = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const nextTheme = (root.style.colorScheme || systemTheme) === "dark" ? "light" : "dark";
  function onclick() {
    root.style.colorScheme = nextTheme === systemTheme ? "" : nextTheme;
    localStorage.setItem(THEME_STORAGE_KEY, root.style.colorScheme);
    scheduleRender();
  }
  const label = `Use the ${nextTheme} theme`;
  return h(
    "button.ghost.icon",
    { onclick, "aria-label": label, title: label },
    h(
      "svg",
      { viewBox: "0 0 16 16" },
      h("circle", { cx: 8, cy: 8, r: 6.5 }),
      h("path", { d: "M8 1.5a6.5 6.5 0 0 1 0 13z" }),
    ),
  );
}

const renderLogo = () =>
  h(
    "a.logo",
    { href: buildHref({}) },
    h("img", { src: "ui/static/icon.svg", alt: "" }),
    h("span", "tierwise"),
  );

const renderRouteSelect = (routes, route, view) =>
  h(
    "select",
    {
      "aria-label": "Route",
      onchange: ({ target }) => navigateTo({ view, route: target.value }),
    },
    routes.map(({ name }) => h("option", { value: name, selected: name === route && "" }, name)),
  );

function signOut() {
  adminKey.clear();
  location.reload();
}

export function renderHeader({ routeList, pageParams, views, loadError }) {
  const tabs = Object.entries(views).filter(([, { isGlobal }]) =>
    isGlobal ? routeList?.routes.length > 1 : pageParams.route,
  );
  const routeView = views[pageParams.view]?.isGlobal ? "workloads" : pageParams.view;
  return h(
    "header.page-header",
    h(
      "div.toolbar",
      renderLogo(),
      h("div", pageParams.route && renderRouteSelect(routeList.routes, pageParams.route, routeView)),
      h(
        "div.actions",
        routeList &&
          h(`span.connection-status.${loadError ? "bad" : "good"}`, loadError ? "Stale" : "Live"),
        renderThemeButton(),
        adminKey.get() && h("button.ghost", { onclick: signOut }, "Sign out"),
      ),
    ),
    h(
      "nav.tabs",
      { "aria-label": "Views" },
      tabs.map(([view, { title }]) =>
        h(
          "a",
          {
            href: buildHref({ view, route: pageParams.route }),
            "aria-current": view === pageParams.view && "page",
          },
          title,
        ),
      ),
    ),
  );
}

export function renderSignInForm(message, onSignIn) {
  function onsubmit(event) {
    event.preventDefault();
    adminKey.set(event.target.elements.key.value.trim());
    onSignIn();
  }
  return h(
    "main.sign-in",
    h(
      "form.card",
      { onsubmit },
      renderLogo(),
      h("h1", "Enter the admin key"),
      h(
        "p.muted",
        "It is the proxy's ",
        h("code", "TIERWISE_ADMIN_KEY"),
        ", and stays in this tab.",
      ),
      h("input", {
        type: "password",
        name: "key",
        required: "",
        autocomplete: "current-password",
        "aria-label": "Admin key",
      }),
      h("button.primary", "Open the dashboard"),
      message && h("p.notice.bad", { role: "alert" }, message),
    ),
  );
}
